"""Gathers the findings of `kvlink doctor`: for this node, for every node, or for one pair."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvlink_proto.v1.admin_pb2 import Finding, LinkInfo, Severity
from kvlink_proto.v1.peer_pb2 import ExamineRequest
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor import clients, engines, prefixes, sidecar, usefulness
from kvlink_sidecar.doctor.findings import advice, fault, once_each
from kvlink_sidecar.doctor.links import of_fleet, of_links, of_transports
from kvlink_sidecar.doctor.members import of_absent
from kvlink_sidecar.doctor.reach import DIALS, WITNESSES, Reach, answering, sample, unreachable
from kvlink_sidecar.doctor.survey import NO_LINKS, TIMEOUT, Survey
from kvlink_sidecar.observe import listings
from kvlink_sidecar.observe.absence import Absence
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.tls.credentials import Credentials

EXAMINE_TIMEOUT = 3 * TIMEOUT  # The node that is asked dials other nodes itself.
NODES_COMPARED, NODES_TIMED = 16, 6
WATCH_INTERVAL, TIMING_INTERVAL = 5.0, 30.0
_WATCHED_CHECKS = (
    *("seeds", "cluster", "tls", "shut_out", "unreachable", "nodes", "stopped"),
    *("ranks", "weights", "hung", "unpaired", "bypassed", "feed", "serving"),
    *("crashes", "differs", "slow"),
    *("transport", "stalled", "nixl", "fetch", "load", "incompatible", prefixes.CHECK),
)


@dataclass(eq=False)
class Doctor(Collector):
    node: Node
    reach: Reach
    survey: Survey
    refusals: Refusals
    credentials: Credentials | None
    warnings: Sequence[str]  # About the sidecar's settings.
    # For the metrics, which cannot wait for a dial.
    _dialled: list[Finding] = field(default_factory=list)
    _excused: set[str] = field(default_factory=set)
    _slow: list[Finding] = field(default_factory=list)
    _timed_at: float = 0.0

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            self._dialled, _ = await asyncio.gather(
                self.reach.glance(), self._excuse_decoders(WITNESSES)
            )
            if time.monotonic() >= self._timed_at + TIMING_INTERVAL:
                await self._time_engines()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """A scrape cannot wait, so this dials no node."""
        links, absence = listings.links(self.node), Absence(self.node)
        found = [
            *self._dialled,
            *self._unmetered(),
            *of_absent(absence),
            *of_links(links, absence.left_to_feeds()),
            *of_transports(links, links, sidecar.rdma_device()),
        ]
        counts = Counter(f.check for f in found if f.severity == Severity.SEVERITY_FAULT)
        gauge = GaugeMetricFamily(
            "kvlink_faults", "Faults of kvlink doctor that alerts use.", labels=["check"]
        )
        for check in _WATCHED_CHECKS:
            gauge.add_metric([check], counts[check])
        yield gauge

    async def check_node(self, expiry_days: float, thorough: bool = True) -> list[Finding]:
        node, links, absence = self.node, listings.links(self.node), Absence(self.node)
        dialled, like, apis, _, _ = await asyncio.gather(
            self.reach.check(thorough),
            self._links_like(links if thorough else []),
            answering(absence.apis()),
            self._excuse_decoders(DIALS),
            self._time_engines(),
        )
        found = [
            *dialled,
            *self._unmetered(),
            *engines.of_local_pairs(node),
            *prefixes.of_engines(node),
            *sidecar.of_settings(self.warnings),
            *sidecar.of_certificates(self.credentials, expiry_days),
            *sidecar.of_refusals(self.refusals, apart_from={finding.check for finding in dialled}),
            *of_absent(absence, apis),
            *of_links(links, absence.left_to_feeds()),
            *of_transports(links, like, sidecar.rdma_device()),
            *usefulness.of_loads(node, time.monotonic()),
        ]
        return once_each(found, node.name)

    async def check_for_peer(self, expiry_days: float) -> list[Finding]:
        """The node that asks dials every member itself, so this node need not."""
        return await self.check_node(expiry_days, thorough=False)

    async def check_fleet(self, expiry_days: float) -> list[Finding]:
        members = self.node.gossip.members
        others = (
            self._examine(name, members.by_name[name].record.address, expiry_days)
            for name in sorted(members.live)
        )
        listing, by_node = await asyncio.gather(
            self.survey.links(""), asyncio.gather(self.check_node(expiry_days), *others)
        )
        found = [finding for of_one in by_node for finding in of_one]
        return once_each([*found, *of_fleet(listing.links, found)], self.node.name)

    async def check_pair(self, decoder_id: str, prefiller_id: str) -> list[Finding]:
        lives = {name: self.node.directory.named(name) for name in (decoder_id, prefiller_id)}
        if unknown := [name for name, known in lives.items() if not known]:
            remedy = "check the id in `kvlink engines`, or run `kvlink doctor` on the engine's node"
            return [fault("unknown", f"no engine {name!r} has started", remedy) for name in unknown]
        decoder, prefiller = lives[decoder_id][-1], lives[prefiller_id][-1]
        if obstacles := list(engines.of_pairing(decoder, prefiller)):
            return obstacles
        listing = await self.survey.links(decoder_id)
        links = [x for x in listing.links if (x.decoder, x.prefiller) == (decoder_id, prefiller_id)]
        silent = {name: why for name, why in listing.silent.items() if name in decoder.nodes}
        found = [
            *engines.of_engine(decoder),
            *engines.of_engine(prefiller),
            *engines.of_quantization(decoder, prefiller),
            *of_links(links),
            *of_transports(links, await self._links_like(links)),
        ]
        for name, why in sorted(silent.items()):
            cause = f"node {name!r} does not answer: {why}"
            found.append(fault("silent", cause, "run `kvlink doctor` there"))
        if not links and not silent and decoder.vouched_for and prefiller.vouched_for:
            cause = "the pair is not linked ahead, so its first request will wait for a link"
            if engines.only_for_prefixes(decoder, prefiller):
                cause = "the two have no link, so no prefix crosses"
            found.append(advice("unlinked", cause, "raise --max-links, unless one is draining"))
        return found

    async def _excuse_decoders(self, most_nodes: int) -> None:
        """A router may send one decoder only short prompts, while KV moves between the rest."""
        schedulers = self.node.agents.schedulers
        self._excused &= schedulers.keys()
        suspects = {
            session: usefulness.kin(self.node, entry)
            for session, entry in schedulers.items()
            if session not in self._excused and usefulness.bypassing(self.node, session)
        }
        nodes = {name for kin in suspects.values() for name in kin.values()}
        answers, _ = await self.survey.ask(sample(nodes, most_nodes), NO_LINKS)
        moving = {incarnation for answer in answers.values() for incarnation in answer.moving_kv}
        self._excused |= {session for session, kin in suspects.items() if moving & kin.keys()}

    async def _time_engines(self) -> None:
        self._timed_at = now = time.monotonic()
        nodes = sample(clients.peers_to_time(self.node, now), NODES_TIMED)
        answers, _ = await self.survey.ask(nodes, NO_LINKS)
        activity = {life: a for answer in answers.values() for life, a in answer.activity.items()}
        self._slow = [*clients.of_speed(self.node, now, activity)]

    async def _links_like(self, links: list[LinkInfo]) -> list[LinkInfo]:
        if not listings.ready(links):
            return []
        others = (await self.survey.links("", NODES_COMPARED)).links
        pairs = {(link.decoder, link.prefiller) for link in links}
        return [*links, *(x for x in others if (x.decoder, x.prefiller) not in pairs)]

    async def _examine(self, name: str, address: str, expiry_days: float) -> Iterable[Finding]:
        try:
            async with self.survey.connection(address) as peer:
                request = ExamineRequest(expiry_days=expiry_days)
                return (await peer.examine(request, EXAMINE_TIMEOUT)).findings
        except Unreachable as error:
            return [unreachable(name, address, str(error))]

    def _unmetered(self) -> Iterator[Finding]:
        """The findings that need no dial, and that only `kvlink_faults` shows."""
        node, now = self.node, time.monotonic()
        yield from sidecar.shut_out(self.credentials, node.name)
        yield from engines.of_local_engines(node)
        yield from usefulness.of_engines(node, now, self._excused)
        yield from usefulness.of_feeds(node, now)
        yield from prefixes.of_fetches(node, now)
        yield from (*clients.of_crashes(node, now), *clients.of_settings(node), *self._slow)
