"""Gathers the findings of `kvlink doctor`: for this node, for every node, or for one pair."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence

from kvlink_proto.v1.admin_pb2 import Finding, LinkInfo
from kvlink_proto.v1.peer_pb2 import ExamineRequest
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor import engines, fabric, sidecar, usefulness
from kvlink_sidecar.doctor.findings import advice, fault, once_each
from kvlink_sidecar.doctor.links import of_links
from kvlink_sidecar.doctor.reach import Reach, of_members, unreachable
from kvlink_sidecar.doctor.survey import TIMEOUT, Survey
from kvlink_sidecar.observe import listings
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.tls.credentials import Credentials

EXAMINE_TIMEOUT = 3 * TIMEOUT  # The node that is asked dials other nodes itself.
NODES_COMPARED = 16


class Doctor:
    def __init__(
        self,
        node: Node,
        reach: Reach,
        survey: Survey,
        refusals: Refusals,
        credentials: Credentials | None,
        warnings: Sequence[str],
    ) -> None:
        self._reach = reach
        self._warnings = warnings
        self._node = node
        self._survey = survey
        self._refusals = refusals
        self._credentials = credentials

    def watched(self) -> list[Finding]:
        """The findings for `kvlink_faults`. A scrape cannot wait, so this dials no node."""
        links = listings.links(self._node)
        slow = fabric.of_links(links, links, sidecar.rdma_device())
        return [*self._reach.watched, *self._unmetered(), *slow]

    async def check_node(self, expiry_days: float, thorough: bool = True) -> list[Finding]:
        node, links = self._node, listings.links(self._node)
        dialled, like = await asyncio.gather(
            self._reach.check(thorough), self._links_like(links if thorough else [])
        )
        found = [
            *dialled,
            *self._unmetered(),
            *sidecar.of_settings(self._warnings),
            *sidecar.of_certificates(self._credentials, expiry_days),
            *sidecar.of_refusals(self._refusals, apart_from={finding.check for finding in dialled}),
            *of_members(node),
            *of_links(links),
            *fabric.of_links(links, like, sidecar.rdma_device()),
            *usefulness.of_loads(node, time.monotonic()),
        ]
        return once_each(found, node.name)

    async def check_for_peer(self, expiry_days: float) -> list[Finding]:
        """The node that asks dials every member itself, so this node need not."""
        return await self.check_node(expiry_days, thorough=False)

    async def check_fleet(self, expiry_days: float) -> list[Finding]:
        members = self._node.gossip.members
        others = (
            self._examine(name, members.by_name[name].record.address, expiry_days)
            for name in sorted(members.live)
        )
        listing, by_node = await asyncio.gather(
            self._survey.links(""), asyncio.gather(self.check_node(expiry_days), *others)
        )
        found = [finding for of_one in by_node for finding in of_one]
        return once_each([*found, *fabric.of_fleet(listing.links, found)], self._node.name)

    async def check_pair(self, decoder_id: str, prefiller_id: str) -> list[Finding]:
        lives = {name: self._node.directory.named(name) for name in (decoder_id, prefiller_id)}
        if unknown := [name for name, known in lives.items() if not known]:
            remedy = (
                "check the id in `kvlink engines`, or run `kvlink doctor` on that engine's node"
            )
            return [fault("unknown", f"no engine {name!r} has started", remedy) for name in unknown]
        decoder, prefiller = lives[decoder_id][-1], lives[prefiller_id][-1]
        if obstacles := list(engines.of_pairing(decoder, prefiller)):
            return obstacles
        listing = await self._survey.links(decoder_id)
        links = [x for x in listing.links if (x.decoder, x.prefiller) == (decoder_id, prefiller_id)]
        silent = {name: why for name, why in listing.silent.items() if name in decoder.nodes}
        found = [
            *engines.of_engine(decoder),
            *engines.of_engine(prefiller),
            *engines.of_quantization(decoder, prefiller),
            *of_links(links),
            *fabric.of_links(links, await self._links_like(links)),
            *(
                fault(
                    "silent", f"node {name!r} does not answer: {why}", "run `kvlink doctor` there"
                )
                for name, why in sorted(silent.items())
            ),
        ]
        if not links and not silent and decoder.vouched_for and prefiller.vouched_for:
            cause = "the pair is not linked ahead, so its first request will wait for a link"
            found.append(advice("unlinked", cause, "raise --max-links, unless one is draining"))
        return found

    async def _links_like(self, links: list[LinkInfo]) -> list[LinkInfo]:
        if not listings.ready(links):
            return []
        others = (await self._survey.links("", NODES_COMPARED)).links
        pairs = {(link.decoder, link.prefiller) for link in links}
        return [*links, *(x for x in others if (x.decoder, x.prefiller) not in pairs)]

    async def _examine(self, name: str, address: str, expiry_days: float) -> Iterable[Finding]:
        try:
            async with self._survey.connection(address) as peer:
                request = ExamineRequest(expiry_days=expiry_days)
                return (await peer.examine(request, EXAMINE_TIMEOUT)).findings
        except Unreachable as error:
            return [unreachable(name, address, str(error))]

    def _unmetered(self) -> Iterator[Finding]:
        """The findings that no other metric shows."""
        node, now = self._node, time.monotonic()
        yield from sidecar.shut_out(self._credentials, node.name)
        yield from engines.of_local_engines(node)
        yield from usefulness.of_engines(node, now)
        yield from usefulness.of_feeds(node, now)
