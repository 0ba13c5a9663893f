"""The streams of vLLM's workers and schedulers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import grpc

from kvlink_proto import versions
from kvlink_proto.v1.engine_pb2 import AttachRequest, AttachResponse
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceServicer
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.errors import RefusalError
from kvlink_sidecar.rpc.guard import Context
from kvlink_sidecar.rpc.runtime import Runtime
from kvlink_sidecar.rpc.sessions import Session

log = logging.getLogger(__name__)


class EngineService(EngineServiceServicer):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Attach(
        self, request_iterator: AsyncIterator[AttachRequest], context: Context
    ) -> AsyncIterator[AttachResponse]:
        requests = aiter(request_iterator)
        if (first := await anext(requests, None)) is None:
            return
        if mismatch := versions.mismatch(first.oldest_protocol_version, first.protocol_version):
            raise RefusalError(RefusalCause.REFUSAL_CAUSE_PROTOCOL, f"the sidecar {mismatch}")
        session, sessions = first.session, self._runtime.sessions
        if replaced := sessions.get(session):
            replaced.close()
        orders = sessions[session] = Session()
        orders.put(AttachResponse(welcome=self._runtime.node.name))

        async def receive() -> RefusalError | None:
            try:
                async for request in requests:
                    self._feed(session, request)
                    orders.answered = max([orders.answered, *(e.roll_call for e in request.events)])
            except RefusalError as refusal:
                return refusal
            except grpc.aio.BaseError:
                pass  # The server is stopping.
            except Exception:
                log.exception("dropped the stream of a worker or scheduler")
            finally:
                orders.close()
            return None

        receiving = asyncio.create_task(receive())
        try:
            self._feed(session, first)  # Before the welcome leaves, as it may be refused.
            while (order := await orders.take()) is not None:
                yield order
            if receiving.done() and not receiving.cancelled() and (refusal := receiving.result()):
                raise refusal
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
