"""What other sidecars call."""

import time
from collections.abc import AsyncIterator

import grpc

from kvlink_proto.v1.peer_pb2 import (
    AwaitLinksRequest,
    AwaitLinksResponse,
    ExamineRequest,
    ExamineResponse,
    FetchPayloadsRequest,
    FetchPayloadsResponse,
    GossipRequest,
    GossipResponse,
    InspectRequest,
    InspectResponse,
    MeasureHereRequest,
    MeasureHereResponse,
    NotifyRequest,
    NotifyResponse,
)
from kvlink_proto.v1.peer_pb2_grpc import PeerServiceServicer
from kvlink_sidecar.core.gossip.admission import wrong_cluster
from kvlink_sidecar.rpc.doctor import Doctor
from kvlink_sidecar.rpc.guard import Context
from kvlink_sidecar.rpc.measuring import Measuring
from kvlink_sidecar.rpc.peer_client import CLUSTER_KEY
from kvlink_sidecar.rpc.runtime import SILENT_WORKER, Runtime
from kvlink_sidecar.rpc.survey import Survey


class PeerService(PeerServiceServicer):
    def __init__(
        self, runtime: Runtime, survey: Survey, doctor: Doctor, measuring: Measuring, cluster: str
    ) -> None:
        self._measuring = measuring
        self._doctor = doctor
        self._runtime = runtime
        self._node = runtime.node
        self._survey = survey
        self._cluster = cluster

    async def Gossip(
        self, request_iterator: AsyncIterator[GossipRequest], context: Context
    ) -> AsyncIterator[GossipResponse]:
        with self._runtime.streams.serve(request_iterator) as messages:
            async for message in messages:
                yield GossipResponse(gossip=message)

    async def FetchPayloads(
        self, request: FetchPayloadsRequest, context: Context
    ) -> AsyncIterator[FetchPayloadsResponse]:
        self._admit(context)
        if request.if_answering and not await self._runtime.workers_answer(request.hashes):
            await context.abort(grpc.StatusCode.UNAVAILABLE, SILENT_WORKER)
        for wanted in request.hashes:
            if (payload := self._node.agents.payload(wanted)) is None:
                await context.abort(grpc.StatusCode.NOT_FOUND, "no worker has that payload")
            yield FetchPayloadsResponse(payload=payload)

    async def Notify(self, request: NotifyRequest, context: Context) -> NotifyResponse:
        self._admit(context)
        now = time.monotonic()
        for notice in request.notices:
            self._node.ledger.on_notice(notice, now)
        self._runtime.wake()
        return NotifyResponse()

    async def AwaitLinks(self, request: AwaitLinksRequest, context: Context) -> AwaitLinksResponse:
        self._admit(context)
        await self._runtime.until(lambda: self._node.planner.settled(request.incarnation))
        return AwaitLinksResponse()

    async def Inspect(self, request: InspectRequest, context: Context) -> InspectResponse:
        self._admit(context)
        return await self._survey.answer(request)

    async def Examine(self, request: ExamineRequest, context: Context) -> ExamineResponse:
        self._admit(context)
        # The caller dials every member, so each need not.
        return ExamineResponse(findings=await self._doctor.check_node(request.expiry_days, False))

    async def MeasureHere(
        self, request: MeasureHereRequest, context: Context
    ) -> MeasureHereResponse:
        self._admit(context)
        return MeasureHereResponse(response=await self._measuring.here(request.request))

    def _admit(self, context: Context) -> None:
        named = dict(tuple(context.invocation_metadata() or ())).get(CLUSTER_KEY)
        cluster = named.decode(errors="replace") if isinstance(named, bytes) else ""
        if cluster != self._cluster:
            raise wrong_cluster(self._node.name, self._cluster, cluster)
