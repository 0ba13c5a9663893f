"""The streams of vLLM's workers and schedulers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import grpc

from kvlink_proto import PROTOCOL_VERSION
from kvlink_proto.v1.engine_pb2 import AttachRequest, AttachResponse
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceServicer
from kvlink_sidecar.rpc.runtime import Runtime

log = logging.getLogger(__name__)


class EngineService(EngineServiceServicer):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Attach(
        self,
        request_iterator: AsyncIterator[AttachRequest],
        context: grpc.aio.ServicerContext[AttachRequest, AttachResponse],
    ) -> AsyncIterator[AttachResponse]:
        requests = aiter(request_iterator)
        first = await anext(requests, AttachRequest())
        if first.protocol_version != PROTOCOL_VERSION:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the sidecar speaks protocol {PROTOCOL_VERSION}, not {first.protocol_version}",
            )
        session, sessions = first.session, self._runtime.sessions
        if replaced := sessions.get(session):
            replaced.put_nowait(None)
        orders = sessions[session] = asyncio.Queue()
        orders.put_nowait(AttachResponse(welcome=self._runtime.node.name))

        async def receive() -> None:
            try:
                self._feed(session, first)
                async for request in requests:
                    self._feed(session, request)
            except Exception:
                log.exception("dropped the stream of a worker or scheduler")
            finally:
                orders.put_nowait(None)

        receiving = asyncio.create_task(receive())
        try:
            while (order := await orders.get()) is not None:
                yield order
        finally:
            receiving.cancel()
            # No keepalive runs here, so the stream of a frozen process stays open.
            if sessions.get(session) is orders:
                del sessions[session]
                self._runtime.node.on_exit(session, time.monotonic())
                self._runtime.wake()

    def _feed(self, session: str, request: AttachRequest) -> None:
        self._runtime.node.on_events(session, request.events, time.monotonic())
        self._runtime.wake()
