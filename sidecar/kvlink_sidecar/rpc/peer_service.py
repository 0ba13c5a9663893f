"""What other sidecars call."""

import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from kvlink_proto.v1.peer_pb2 import (
    AwaitLinksRequest,
    AwaitLinksResponse,
    FetchPayloadsRequest,
    FetchPayloadsResponse,
    GossipRequest,
    GossipResponse,
    NotifyRequest,
    NotifyResponse,
)
from kvlink_proto.v1.peer_pb2_grpc import PeerServiceServicer
from kvlink_sidecar.rpc.peers import CLUSTER_KEY
from kvlink_sidecar.rpc.runtime import Runtime

Context = grpc.aio.ServicerContext[Any, Any]


class PeerService(PeerServiceServicer):
    def __init__(self, runtime: Runtime, cluster: str) -> None:
        self._runtime = runtime
        self._node = runtime.node
        self._cluster = cluster

    async def Gossip(
        self, request_iterator: AsyncIterator[GossipRequest], context: Context
    ) -> AsyncIterator[GossipResponse]:
        await self._admit(context)
        with self._runtime.streams.serve(request_iterator) as messages:
            async for message in messages:
                yield GossipResponse(gossip=message)

    async def FetchPayloads(
        self, request: FetchPayloadsRequest, context: Context
    ) -> AsyncIterator[FetchPayloadsResponse]:
        await self._admit(context)
        for wanted in request.hashes:
            if (payload := self._node.agents.payload(wanted)) is None:
                await context.abort(grpc.StatusCode.NOT_FOUND, "no worker has that payload")
            yield FetchPayloadsResponse(payload=payload)

    async def Notify(self, request: NotifyRequest, context: Context) -> NotifyResponse:
        await self._admit(context)
        now = time.monotonic()
        for notice in request.notices:
            self._node.ledger.on_notice(notice, now)
        self._runtime.wake()
        return NotifyResponse()

    async def AwaitLinks(self, request: AwaitLinksRequest, context: Context) -> AwaitLinksResponse:
        await self._admit(context)
        await self._runtime.until(lambda: self._node.planner.settled(request.incarnation))
        return AwaitLinksResponse()

    async def _admit(self, context: Context) -> None:
        if (CLUSTER_KEY, self._cluster.encode()) not in tuple(context.invocation_metadata() or ()):
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED,
                f"node {self._node.name!a} is in cluster {self._cluster!a}: check --cluster",
            )
