"""Gathers the findings of `kvlink doctor`: for this node, for every node, or for one pair."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kvlink_proto.v1.admin_pb2 import Finding, LinkInfo
from kvlink_proto.v1.peer_pb2 import ExamineRequest
from kvlink_sidecar.daemon.config import Settings
from kvlink_sidecar.node import Node
from kvlink_sidecar.observe import fabric, findings, listings, usefulness
from kvlink_sidecar.observe.findings import advice, fault
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.rpc.peers import Peers
from kvlink_sidecar.rpc.reach import Reach
from kvlink_sidecar.rpc.survey import TIMEOUT, Survey
from kvlink_sidecar.tls.credentials import Credentials

EXAMINE_TIMEOUT = 3 * TIMEOUT  # The node dials others in turn.
RECENT = 60.0
NODES_COMPARED = 16
RDMA_DEVICES = Path("/sys/class/infiniband")
# Refusals that no other check may show.
_REMEDIES = {
    "cluster": "give that node the same --cluster, or correct its --join",
    "message_size": "see the limits in docs/security.md",
    "node_name": "give each node its own --node-name",
    "protocol": "upgrade one release at a time, as docs/migration.md describes",
    "members": "split the fleet with --cluster",
    "payload_size": "see the limits in docs/security.md",
    "record_size": "see the limits in docs/security.md",
}


class Doctor:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        peers: Peers,
        survey: Survey,
        refusals: Refusals,
        credentials: Credentials | None,
    ) -> None:
        self.reach = Reach(settings, node, peers, survey)
        self._settings = settings
        self._node = node
        self._peers = peers
        self._survey = survey
        self._refusals = refusals
        self._credentials = credentials

    def watched(self) -> list[Finding]:
        """For the metrics, so it waits for nothing."""
        links = listings.links(self._node)
        slow = fabric.of_links(links, links, _rdma_device())
        return [*self.reach.watched, *self._unmetered(), *slow]

    async def check_node(self, expiry_days: float, thorough: bool = True) -> list[Finding]:
        node, links = self._node, listings.links(self._node)
        dialled, like = await asyncio.gather(
            self.reach.check(thorough), self._links_like(links if thorough else [])
        )
        found = [
            *dialled,
            *self._unmetered(),
            *self._settings_and_certificates(expiry_days),
            *self._recent_refusals(apart_from={finding.check for finding in dialled}),
            *findings.of_members(node),
            *findings.of_links(links),
            *fabric.of_links(links, like, _rdma_device()),
            *usefulness.of_loads(node, time.monotonic()),
        ]
        return _once_each(found, node.name)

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
        # No node has compared its links with the whole fleet's, but some have judged a few.
        judged = "".join(f.cause for f in found if f.check in ("transport", "bandwidth"))
        rest = (x for x in listing.links if findings.pair_of(x.decoder, x.prefiller) not in judged)
        return _once_each([*found, *fabric.of_links(rest, listing.links)], self._node.name)

    async def check_pair(self, decoder_id: str, prefiller_id: str) -> list[Finding]:
        lives = {name: self._node.directory.named(name) for name in (decoder_id, prefiller_id)}
        if unknown := [name for name, engines in lives.items() if not engines]:
            remedy = (
                "check the id in `kvlink engines`, or run `kvlink doctor` on that engine's node"
            )
            return [fault("unknown", f"no engine {name!r} has started", remedy) for name in unknown]
        decoder, prefiller = lives[decoder_id][-1], lives[prefiller_id][-1]
        if obstacles := list(findings.of_pairing(decoder, prefiller)):
            return obstacles
        listing = await self._survey.links(decoder_id)
        links = [x for x in listing.links if (x.decoder, x.prefiller) == (decoder_id, prefiller_id)]
        silent = {name: why for name, why in listing.silent.items() if name in decoder.nodes}
        found = [
            *findings.of_engine(decoder),
            *findings.of_engine(prefiller),
            *findings.of_quantization(decoder, prefiller),
            *findings.of_links(links),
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
        if not fabric.ready(links):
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
            return [findings.unreachable(name, address, str(error))]

    def _unmetered(self) -> Iterator[Finding]:
        """Those that no metric of their own shows."""
        node, now = self._node, time.monotonic()
        yield from self._peers.shut_out(node.name)
        yield from findings.of_local_engines(node)
        yield from usefulness.of_engines(node, now)
        yield from usefulness.of_feeds(node, now)

    def _settings_and_certificates(self, days: float) -> Iterator[Finding]:
        for warning in self._settings.warnings:
            yield advice("settings", warning, "correct it, and restart the sidecar")
        if (credentials := self._credentials) is None:
            return
        for warning in credentials.warnings:
            yield advice("certificate", warning, "correct the file")
        if credentials.rejection:
            cause = f"the sidecar could not start again with its files: {credentials.rejection}"
            yield fault("certificate", cause, "correct the file; the former ones are still in use")
        remedies = {
            "node": "renew it; the sidecar takes up new files by itself",
            "ca": "replace the CA, as docs/security.md describes",
        }
        for which, expiry in credentials.expiry.items():
            if (left := expiry - datetime.now(UTC)) < timedelta(days):
                owner = "this node's" if which == "node" else "the CA's"
                verb = "expires" if left > timedelta() else "expired"
                cause = f"{owner} certificate {verb} at {expiry:%F %T} UTC"
                yield fault("certificate", cause, remedies[which])

    def _recent_refusals(self, apart_from: set[str]) -> Iterator[Finding]:
        for cause, (at, text) in self._refusals.latest.items():
            if cause in _REMEDIES.keys() - apart_from and time.monotonic() - at < RECENT:
                yield fault(cause, f"a refusal {text}", _REMEDIES[cause])


def _rdma_device() -> str:
    """One with an active port. Containers see them here also without the right to open them."""
    for state in sorted(RDMA_DEVICES.glob("*/ports/*/state")):
        with suppress(OSError):
            if "ACTIVE" in state.read_text():
                return state.parents[2].name
    return ""


def _once_each(found: Iterable[Finding], node: str) -> list[Finding]:
    """Many nodes can see one fault. Those that name no finder yet are this node's."""
    unique: dict[tuple[int, str], Finding] = {}
    for finding in found:
        finding.node = finding.node or node
        unique.setdefault((finding.severity, finding.cause), finding)
    return list(unique.values())
