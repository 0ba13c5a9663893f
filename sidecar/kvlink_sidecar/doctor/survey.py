"""Asks other nodes what only they know, for the operator's tool."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from kvlink_proto.v1.admin_pb2 import ListLinksResponse
from kvlink_proto.v1.peer_pb2 import InspectRequest, InspectResponse
from kvlink_sidecar.doctor.sidecar import shut_out
from kvlink_sidecar.doctor.usefulness import moving_kv
from kvlink_sidecar.feeds.reports import FeedReports
from kvlink_sidecar.observe import listings
from kvlink_sidecar.rpc.peer_client import PeerClient, Unreachable
from kvlink_sidecar.rpc.peers import Peers
from kvlink_sidecar.rpc.runtime import Runtime
from kvlink_sidecar.tls.credentials import Credentials

TIMEOUT = 2.0
CALLS_AT_ONCE = 256
NO_LINKS = InspectRequest(no_links=True)
FOR_DRAIN = InspectRequest(no_links=True, for_drain=True)


class Survey:
    def __init__(self, runtime: Runtime, peers: Peers, credentials: Credentials | None) -> None:
        self._node = runtime.node
        self._count_leases = runtime.count_leases
        self._peers = peers
        self._credentials = credentials
        self._room = asyncio.Semaphore(CALLS_AT_ONCE)

    async def answer(self, request: InspectRequest) -> InspectResponse:
        node, failure = self._node, ""
        if request.call_back:
            _, silent = await self.ask([request.call_back], NO_LINKS, TIMEOUT)
            failure = silent.get(request.call_back, "")
        return InspectResponse(
            node=node.name,
            links=() if request.no_links else listings.links(node, request.engine_id),
            leases=await self._count_leases() if request.for_drain else listings.lease_counts(node),
            call_back_failure=failure,
            activity=listings.activity(node, time.monotonic()),
            feeds=node.feeds.reports() if request.for_drain else (),
            moving_kv=moving_kv(node, time.monotonic()),
            shut_out=shut_out(self._credentials, node.name),
        )

    async def ask(
        self, nodes: Iterable[str], request: InspectRequest, timeout: float = TIMEOUT
    ) -> tuple[dict[str, InspectResponse], dict[str, str]]:
        """The answers by node, and why the other nodes gave none."""
        answers: dict[str, InspectResponse] = {}
        silent: dict[str, str] = {}

        async def ask_one(name: str) -> None:
            try:
                answers[name] = await self._ask(name, request, timeout)
            except Unreachable as error:
                silent[name] = str(error)

        await asyncio.gather(*map(ask_one, nodes))
        return answers, silent

    async def ask_with_feeds(
        self, nodes: set[str]
    ) -> tuple[dict[str, InspectResponse], FeedReports]:
        """Also asks every node that has a feed."""
        hosts = set(self._node.feeds.hosts)
        answers, _ = await self.ask(nodes | hosts, FOR_DRAIN)
        reports = [report for answer in answers.values() for report in answer.feeds]
        reporting = {name for name, answer in answers.items() if answer.feeds}
        return answers, FeedReports(reports, sorted(hosts - reporting))

    async def at(self, address: str, request: InspectRequest, timeout: float) -> InspectResponse:
        async with self.connection(address) as peer:
            return await peer.inspect(request, timeout)

    @asynccontextmanager
    async def connection(self, address: str) -> AsyncIterator[PeerClient]:
        """A new connection, since a shared one could hide a fault in connecting."""
        async with self._room:
            peer = self._peers.open(address)
            try:
                yield peer
            finally:
                await peer.close()

    async def links(self, engine_id: str, most_nodes: int | None = None) -> ListLinksResponse:
        """The whole cluster's, or some nodes'. With an engine id, only those from or to it."""
        directory = self._node.directory
        subjects = directory.named(engine_id)
        is_read = any(e.entry.profile.serves or e.entry.profile.prefix_scheme for e in subjects)
        engines = directory.engines.values() if is_read or not engine_id else subjects
        readers = (e for e in engines if e.entry.profile.reads or e.entry.profile.fetches)
        nodes = {node for engine in readers for node in engine.homes.values()}
        asked = random.sample(sorted(nodes), min(len(nodes), most_nodes or len(nodes)))
        answers, silent = await self.ask(asked, InspectRequest(engine_id=engine_id))
        rows = (row for answer in answers.values() for row in answer.links)
        return ListLinksResponse(links=listings.worst_of_each_pair(rows), silent=silent)

    async def _ask(self, name: str, request: InspectRequest, timeout: float) -> InspectResponse:
        if name == self._node.name:
            return await self.answer(request)
        member = self._node.gossip.members.by_name.get(name)
        if member is None or not member.live:
            raise Unreachable("it is dead, or has left")
        answer = await self.at(member.record.address, request, timeout)
        if answer.node != name:
            raise Unreachable(f"node {answer.node!r} answers there")
        return answer
