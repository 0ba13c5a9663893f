"""What other sidecars call."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing

import grpc

from kvlink_proto.v1 import peer_pb2 as peer
from kvlink_proto.v1.admin_pb2 import (
    DrainRequest,
    DrainResponse,
    Finding,
    MeasureRequest,
    MeasureResponse,
)
from kvlink_proto.v1.peer_pb2_grpc import PeerServiceServicer
from kvlink_sidecar.core.gossip.admission import wrong_cluster
from kvlink_sidecar.rpc import compat
from kvlink_sidecar.rpc.guard import Context
from kvlink_sidecar.rpc.peer_client import CLUSTER_KEY
from kvlink_sidecar.rpc.runtime import SILENT_WORKER, Runtime


class PeerService(PeerServiceServicer):
    def __init__(
        self,
        runtime: Runtime,
        cluster: str,
        inspect: Callable[[peer.InspectRequest], Awaitable[peer.InspectResponse]],
        examine: Callable[[float], Awaitable[list[Finding]]],
        measure: Callable[[MeasureRequest], Awaitable[MeasureResponse]],
        drain: Callable[[DrainRequest], Awaitable[DrainResponse]],
    ) -> None:
        self._runtime = runtime
        self._node = runtime.node
        self._cluster = cluster
        self._inspect, self._examine, self._measure = inspect, examine, measure
        self._drain = drain

    async def Gossip(
        self, request_iterator: AsyncIterator[peer.GossipRequest], context: Context
    ) -> AsyncIterator[peer.GossipResponse]:
        with self._runtime.streams.serve(request_iterator) as messages:
            async for message in messages:
                yield peer.GossipResponse(gossip=message)

    async def FetchPayloads(
        self, request: peer.FetchPayloadsRequest, context: Context
    ) -> AsyncIterator[peer.FetchPayloadsResponse]:
        self._admit(context)
        if request.if_answering and not await self._runtime.workers_answer(request.hashes):
            await context.abort(grpc.StatusCode.UNAVAILABLE, SILENT_WORKER)
        for wanted in request.hashes:
            if (payload := self._node.agents.payload(wanted)) is None:
                await context.abort(grpc.StatusCode.NOT_FOUND, "no worker has that payload")
            yield peer.FetchPayloadsResponse(payload=payload)

    async def WatchSummaries(
        self, request: peer.WatchSummariesRequest, context: Context
    ) -> AsyncIterator[peer.WatchSummariesResponse]:
        self._admit(context)
        async with aclosing(self._runtime.summaries.serve(set(request.incarnations))) as pages:
            async for summaries in pages:
                yield peer.WatchSummariesResponse(summaries=summaries)

    async def Notify(self, request: peer.NotifyRequest, context: Context) -> peer.NotifyResponse:
        self._admit(context)
        now = time.monotonic()
        for notice in request.notices:
            self._node.ledger.on_notice(notice, now)
        self._runtime.wake()
        return peer.NotifyResponse()

    async def AwaitLinks(
        self, request: peer.AwaitLinksRequest, context: Context
    ) -> peer.AwaitLinksResponse:
        self._admit(context)
        await self._runtime.until(lambda: self._node.planner.settled(request.incarnation))
        return peer.AwaitLinksResponse()

    async def Inspect(self, request: peer.InspectRequest, context: Context) -> peer.InspectResponse:
        self._admit(context)
        return await self._inspect(compat.from_wire(request))

    async def Examine(self, request: peer.ExamineRequest, context: Context) -> peer.ExamineResponse:
        self._admit(context)
        return peer.ExamineResponse(findings=await self._examine(request.expiry_days))

    async def MeasureHere(
        self, request: peer.MeasureHereRequest, context: Context
    ) -> peer.MeasureHereResponse:
        self._admit(context)
        return peer.MeasureHereResponse(response=await self._measure(request.request))

    async def DrainHere(
        self, request: peer.DrainHereRequest, context: Context
    ) -> peer.DrainHereResponse:
        await self._admit_if_meant(request.node, context)
        return peer.DrainHereResponse(response=await self._drain(request.request))

    async def ListLoadsHere(
        self, request: peer.ListLoadsHereRequest, context: Context
    ) -> peer.ListLoadsHereResponse:
        await self._admit_if_meant(request.node, context)
        found = self._node.loads.find(request.request_id, request.limit, time.monotonic())
        return peer.ListLoadsHereResponse(loads=found)

    async def _admit_if_meant(self, node: str, context: Context) -> None:
        self._admit(context)
        if node != self._node.name:
            await context.abort(grpc.StatusCode.NOT_FOUND, "another node answers there")

    def _admit(self, context: Context) -> None:
        named = dict(tuple(context.invocation_metadata() or ())).get(CLUSTER_KEY)
        cluster = named.decode(errors="replace") if isinstance(named, bytes) else ""
        if cluster != self._cluster:
            raise wrong_cluster(self._node.name, self._cluster, cluster)
