"""Decides which remote agents each local worker loads, probes and removes. Sans-IO.

Events only change state. `plan` compares that state with the directory and returns what to do.

A silent sidecar is not a dead engine: a link closes when its engine is retired, when the worker's
own probe has failed, or when it is idle and over the cap. Silence only brings probes.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from kvlink_proto.pairing import meant_to_pair, obstacle, origin
from kvlink_proto.v1 import engine_pb2 as api
from kvlink_proto.v1.admin_pb2 import EngineState
from kvlink_proto.v1.engine_pb2 import AttachResponse, LinkCause, LinkReport, LinkState, RankPayload
from kvlink_proto.v1.record_pb2 import Profile, Role, Trouble
from kvlink_sidecar.core.directory import Directory, Engine
from kvlink_sidecar.core.gossip.rings import hash64

# How often a link is probed while no sidecar vouches for its engine, and while one does. A sidecar
# cannot see that a worker is frozen, or that the data path is cut.
PROBE_INTERVAL = 1.0
ROUTINE_PROBE_INTERVAL = 10.0
FED_PROBE_INTERVAL = 2.0  # In place of that, while routers can act on the result.
FIRST_RETRY = 1.0
LAST_RETRY = 30.0
# Over the cap, a link must be idle this long before it closes, so that busy ones do not churn.
IDLE_AFTER = 60.0
# A link that takes longer than this to make is one that routers should not count on yet.
SLOW_CONNECT = 2.0
# A failed link that is this late for its retry has no place under the cap, and gets none. A feed
# keeps away the requests that would retry it, so it is forgotten. One that only a request may
# retry stays, lest it be made ahead again, but is no longer held against the pair.
FORGET_AFTER = 15.0
# The mean time between two readers' links to a new engine's prefixes. They all learn of it at once,
# while it has none yet and is making its own links.
TURN = 0.25
MAX_REASON_LENGTH = 200

CONNECTING = LinkState.LINK_STATE_CONNECTING
READY = LinkState.LINK_STATE_READY
STALLED = LinkState.LINK_STATE_STALLED
FAILED = LinkState.LINK_STATE_FAILED
INCOMPATIBLE = LinkState.LINK_STATE_INCOMPATIBLE
CLOSING = LinkState.LINK_STATE_CLOSING
NO_CAUSE = LinkCause.LINK_CAUSE_UNSPECIFIED


@dataclass(frozen=True)
class Order:
    session: str
    message: AttachResponse


@dataclass(frozen=True)
class Fetch:
    engine: Engine


@dataclass
class PlannedLink:
    engine_id: str
    state: LinkState.ValueType = CONNECTING
    reason: str = ""
    cause: LinkCause.ValueType = NO_CAUSE
    last_used: float = 0.0
    fetching_since: float | None = None
    on_request: bool = False
    retry_delay: float = 0.0
    retry_at: float = 0.0
    probed_at: float = 0.0
    probe_seconds: float = 0.0
    failure: str = ""  # The last failure's reason. It outlasts the retries, until one succeeds.
    failure_cause: LinkCause.ValueType = NO_CAUSE
    awaits_request: bool = False
    for_prefixes: bool = False  # No request depends on it.
    path: api.Path = field(default_factory=api.Path)
    measured: api.Measured = field(default_factory=api.Measured)

    @property
    def open(self) -> bool:
        return self.state not in (FAILED, INCOMPATIBLE, CLOSING)

    def is_overdue(self, now: float) -> bool:
        return self.state == FAILED and now >= self.retry_at + FORGET_AFTER

    def is_due(self, now: float) -> bool:
        return self.state == FAILED and now >= self.retry_at and not self.awaits_request

    def fault(self, now: float) -> str:
        if self.state in (STALLED, INCOMPATIBLE):
            return self.reason
        if self.awaits_request and self.is_overdue(now):
            return ""
        slow = self.state == CONNECTING and now - self.last_used >= SLOW_CONNECT
        return self.failure or ("it is still being made" if slow and not self.on_request else "")

    def move(
        self, state: LinkState.ValueType, reason: str, cause: LinkCause.ValueType, now: float
    ) -> None:
        self.state, self.reason, self.cause, self.fetching_since = state, reason, cause, None
        if state == FAILED:
            self.failure, self.failure_cause = reason, cause
            self.retry_delay = min(max(2 * self.retry_delay, FIRST_RETRY), LAST_RETRY)
            self.retry_at = now + self.retry_delay
        elif state == READY:
            self.retry_delay, self.probed_at = 0.0, now
            self.failure, self.failure_cause = "", NO_CAUSE


@dataclass
class Reader:
    session: str
    engine_id: str
    payload_hash: bytes
    profile: Profile
    # These three are by incarnation.
    links: dict[str, PlannedLink] = field(default_factory=dict)
    lookups: dict[str, float] = field(default_factory=dict)
    incompatible: dict[str, PlannedLink] = field(default_factory=dict)
    # The engines to link ahead, each with its place in the queue, and the same best first.
    places: dict[str, tuple[int, int]] = field(default_factory=dict)
    candidates: list[str] = field(default_factory=list)
    own: str | None = None  # Its engine's incarnation, once the scheduler has listed it.
    origin: str = ""  # Set if its engine fetches prefixes.
    sharing: set[str] = field(default_factory=set)  # The engines that it can fetch from.
    turns: dict[str, float] = field(default_factory=dict)  # When it may link for their prefixes.
    on_request_only: bool = False
    unprotected: str = ""


class Planner:
    def __init__(self, max_links: int, directory: Directory) -> None:
        self._max_links = max_links
        self._directory = directory
        self.fed = False  # Whether the cluster has a feed.
        self.readers: dict[str, Reader] = {}
        self._origins: dict[str, str] = {}  # By incarnation.

    def on_reader(self, reader: Reader, links: Iterable[LinkReport], now: float) -> None:
        self.readers[reader.session] = reader
        for report in links:
            self.on_report(reader.session, report, now)
        self._choose_candidates(reader, ())

    def on_exit(self, session: str) -> None:
        self.readers.pop(session, None)

    def on_engines(self, changed: Collection[str]) -> None:
        """Takes the incarnations that have changed in the directory."""
        for incarnation in changed:
            self._origins.pop(incarnation, None)
        for reader in self.readers.values():
            self._choose_candidates(reader, changed)

    def on_report(self, session: str, report: LinkReport, now: float) -> None:
        if (reader := self.readers.get(session)) is None:
            return
        if report.state == LinkState.LINK_STATE_CLOSED:
            reader.links.pop(report.incarnation, None)
            return
        link = reader.links.setdefault(
            report.incarnation, PlannedLink(report.engine_id, last_used=now)
        )
        if link.state == CLOSING:
            return  # The report crossed the order to close, or answers it.
        if engine := self._directory.engines.get(report.incarnation):
            link.for_prefixes = _is_for_prefixes(reader, engine)
        link.probe_seconds, link.awaits_request = report.probe_seconds, report.awaits_request
        link.path.CopyFrom(report.path)
        if not link.state == report.state == READY:  # A repeated `ready` only brings new figures.
            link.move(report.state, report.reason, report.cause, now)

    def on_measured(self, session: str, measured: api.Measured) -> None:
        if (reader := self.readers.get(session)) and (
            link := reader.links.get(measured.incarnation)
        ):
            link.measured.CopyFrom(measured)

    def on_used(self, session: str, incarnation: str, now: float) -> None:
        if (reader := self.readers.get(session)) and (link := reader.links.get(incarnation)):
            link.last_used = now

    def on_lookup(self, session: str, lookup: api.Lookup, now: float) -> None:
        if reader := self.readers.get(session):
            # In push mode a router gives only the id of one of an API's engines.
            named = () if lookup.incarnation else self._directory.of_api(lookup.engine_id)
            for incarnation in [e.entry.incarnation for e in named] or [lookup.incarnation]:
                reader.lookups[incarnation] = now + lookup.timeout_seconds

    def on_fetched(
        self, incarnation: str, payloads: Sequence[RankPayload], now: float
    ) -> list[Order]:
        @functools.cache  # The ranks of one decoder share a message, which can be large.
        def message(engine_id: str, on_request: bool, since: float) -> AttachResponse:
            connect = api.Connect(
                engine_id=engine_id,
                incarnation=incarnation,
                payloads=payloads,
                on_request=on_request,
                lookup_seconds=now - since,
            )
            return AttachResponse(connect=connect)

        orders = []
        for reader, link, since in self._fetching(incarnation):
            link.fetching_since = None
            orders.append(Order(reader.session, message(link.engine_id, link.on_request, since)))
        return orders

    def on_fetch_failed(self, incarnation: str, reason: str, now: float) -> list[Order]:
        orders = []
        for reader, link, _ in self._fetching(incarnation):
            link.move(FAILED, reason, LinkCause.LINK_CAUSE_FETCH, now)
            if link.on_request:
                orders.append(_refuse(reader, incarnation, reason))
        return orders

    def plan(self, now: float) -> list[Order | Fetch]:
        actions: list[Order | Fetch] = []
        for reader in [r for r in self.readers.values() if r.links or r.lookups or r.candidates]:
            actions += self._tend(reader, now)
            actions += self._answer_lookups(reader, now)
            actions += self._trim(reader, now)
            actions += self._link_ahead(reader, now)
        return actions

    def settled(self, incarnation: str) -> bool:
        """Whether the engine is whole, and no local link from or to it is still connecting."""
        engine = self._directory.engines.get(incarnation)
        return (
            engine is not None
            and engine.whole
            and not any(
                link.state == CONNECTING
                for reader in self.readers.values()
                if reader.links
                for target, link in reader.links.items()
                if target == incarnation or reader.payload_hash in engine.homes
            )
        )

    def faults(self, now: float) -> list[Trouble]:
        """One for each pair of engines with a link that does not work."""
        found = {
            (reader.own, target): Trouble(
                incarnation=reader.own,
                prefiller=target,
                reason=reason[:MAX_REASON_LENGTH],
                incompatible=link.state == INCOMPATIBLE,
            )
            for reader in self.readers.values()
            for target, link in reader.links.items()
            if reader.own
            and reader.profile.reads
            and not link.for_prefixes
            and (reason := link.fault(now))
        }
        return list(found.values())

    def holders(self, incarnation: str) -> set[str]:
        """The engines whose prefixes all that engine's workers here are ready to fetch."""
        ready = [
            {target for target, link in reader.links.items() if link.state == READY}
            & reader.sharing
            for reader in self.readers.values()
            if reader.own == incarnation
        ]
        return set.intersection(*ready) if ready else set()

    def _origin(self, engine: Engine) -> str:
        if (incarnation := engine.entry.incarnation) not in self._origins:
            self._origins[incarnation] = origin(engine.entry.profile)
        return self._origins[incarnation]

    def _choose_candidates(self, reader: Reader, changed: Collection[str]) -> None:
        owner = self._directory.owners.get(reader.payload_hash)
        own = owner.entry.incarnation if owner else None
        if own != reader.own:
            reader.own, reader.places, reader.incompatible = own, {}, {}
            reader.origin = self._origin(owner) if owner and owner.entry.profile.fetches else ""
            reader.sharing, changed = set(), self._directory.engines
            reader.turns = dict.fromkeys(changed, 0.0)  # A new engine gains from these at once.
        if not (reader.profile.reads or reader.origin):
            reader.candidates = []
            return
        # A worker that its scheduler has not listed may be capturing CUDA graphs, which a load on
        # another thread would break.
        for incarnation in changed if own else ():
            self._consider(reader, incarnation)
        reader.candidates = sorted(reader.places, key=reader.places.__getitem__)

    def _consider(self, reader: Reader, incarnation: str) -> None:
        reader.places.pop(incarnation, None)
        reader.incompatible.pop(incarnation, None)
        reader.sharing.discard(incarnation)
        engine = self._directory.engines.get(incarnation)
        if engine is None or incarnation == reader.own:
            reader.turns.pop(incarnation, None)
            return
        if reader.origin and reader.origin == self._origin(engine):
            reader.sharing.add(incarnation)  # Its prefixes are wanted also while it drains.
        if replayed := reader.links.get(incarnation):
            replayed.for_prefixes = _is_for_prefixes(reader, engine)
        if engine.state != EngineState.ENGINE_STATE_READY:
            return
        # All ranks of a reader choose alike, on any node, and different readers spread out.
        draw = hash64(f"{reader.engine_id}/{engine.entry.engine_id}")
        if not meant_to_pair(reader.profile, engine.entry.profile):
            if incarnation in reader.sharing:
                reader.places[incarnation] = 2, draw
            return
        if reason := obstacle(reader.profile, engine.entry.profile):
            link = PlannedLink(engine.entry.engine_id, INCOMPATIBLE, reason, api.LINK_CAUSE_PROFILE)
            reader.incompatible[incarnation] = link
        else:
            reader.places[incarnation] = not _is_producer(engine), draw

    def _tend(self, reader: Reader, now: float) -> Iterator[Order]:
        due, routine = [], FED_PROBE_INTERVAL if self.fed else ROUTINE_PROBE_INTERVAL
        for incarnation, link in reader.links.items():
            engine = self._directory.engines.get(incarnation)
            vouched_for = engine is not None and engine.vouched_for
            interval = routine if vouched_for else PROBE_INTERVAL
            if link.state == CLOSING:
                continue
            if engine and engine.entry.hangs and vouched_for:
                yield _refuse(reader, incarnation, "its sidecar says that it hangs", link.engine_id)
            if incarnation in self._directory.retired:
                yield _close(reader, incarnation, "the prefiller has exited")
            elif self._directory.replaced(link.engine_id, incarnation):
                yield _close(reader, incarnation, "the prefiller has a new incarnation")
            elif (link.state in (FAILED, INCOMPATIBLE) and not vouched_for) or (
                self.fed and link.is_overdue(now) and not link.awaits_request
            ):
                yield _close(reader, incarnation, link.reason)
            # On a common beat, so that a worker wakes once for all its links.
            elif link.state == READY and now // interval > link.probed_at // interval:
                link.probed_at = now
                due.append(incarnation)
        if due:
            yield Order(reader.session, AttachResponse(probe=api.Probe(incarnations=due)))

    def _answer_lookups(self, reader: Reader, now: float) -> Iterator[Order | Fetch]:
        for incarnation, deadline in list(reader.lookups.items()):
            engine, link = self._directory.engines.get(incarnation), reader.links.get(incarnation)
            if incarnation in self._directory.retired:
                yield _refuse(reader, incarnation, "the prefiller has exited")
            elif link is not None and link.open:
                link.on_request, link.last_used = True, now
            elif engine is None or not engine.whole or (link is not None and link.state == CLOSING):
                if now < deadline:
                    continue  # Gossip, or the end of the close, may still come in time.
            elif reader.payload_hash in engine.homes:
                yield _refuse(reader, incarnation, "an engine does not link to itself")
            elif reason := obstacle(reader.profile, engine.entry.profile):
                yield _refuse(reader, incarnation, reason, engine.entry.engine_id)
            else:
                yield _connect(reader, engine, now, on_request=True)
            del reader.lookups[incarnation]

    def _trim(self, reader: Reader, now: float) -> Iterator[Order]:
        open_links = {target: link for target, link in reader.links.items() if link.open}
        excess = len(open_links) - self._max_links
        if excess < 0:
            return
        by_use = sorted(open_links, key=lambda target: open_links[target].last_used)
        spare = [target for target in by_use if open_links[target].for_prefixes]
        idle = [target for target in by_use if now - open_links[target].last_used >= IDLE_AFTER]
        for target in [*dict.fromkeys(spare + idle)][:excess]:
            yield _close(reader, target, "idle, and over --max-links")
        engines, waiting = self._directory.engines, next(_lacking(reader, now), None)
        if excess == 0 and waiting and spare and not _is_for_prefixes(reader, engines[waiting]):
            yield _close(reader, spare[0], "a link that requests depend on needs its place")
        elif excess == 0 and waiting and reader.profile.reads and _is_producer(engines[waiting]):
            lesser = [t for t in idle if t in engines and not _is_producer(engines[t])]
            for target in lesser[:1]:
                yield _close(reader, target, "idle, and a kv_producer needs its place")

    def _link_ahead(self, reader: Reader, now: float) -> Iterator[Fetch]:
        own = self._directory.owners.get(reader.payload_hash)
        if reader.on_request_only or (own and own.state == EngineState.ENGINE_STATE_DRAINING):
            return
        # A worker that closes nothing may be stuck, and must not collect links without end.
        closing = sum(link.state == CLOSING for link in reader.links.values())
        room = min(self._max_links, 2 * self._max_links - closing)
        room -= sum(link.open for link in reader.links.values())
        for target in islice(_lacking(reader, now), max(0, room)):
            engine = self._directory.engines[target]
            if not _is_for_prefixes(reader, engine) or now >= self._turn(reader, target, now):
                yield _connect(reader, engine, now, on_request=False)

    def _turn(self, reader: Reader, target: str, now: float) -> float:
        rivals, (_, draw) = min(len(reader.sharing), self._max_links) - 1, reader.places[target]
        return reader.turns.setdefault(target, now + rivals * TURN * draw / 2**64)

    def _fetching(self, incarnation: str) -> Iterator[tuple[Reader, PlannedLink, float]]:
        for reader in self.readers.values():
            link = reader.links.get(incarnation)
            if link is not None and link.fetching_since is not None:
                yield reader, link, link.fetching_since


def _lacking(reader: Reader, now: float) -> Iterator[str]:
    """The engines that it would link to now, the best first."""
    links = reader.links
    return (each for each in reader.candidates if each not in links or links[each].is_due(now))


def _is_producer(engine: Engine) -> bool:
    return engine.entry.profile.role == Role.ROLE_KV_PRODUCER


def _is_for_prefixes(reader: Reader, engine: Engine) -> bool:
    pairs = reader.profile.reads and engine.entry.profile.serves
    return not pairs and engine.entry.incarnation in reader.sharing


def _connect(reader: Reader, engine: Engine, now: float, on_request: bool) -> Fetch:
    link = reader.links.setdefault(engine.entry.incarnation, PlannedLink(engine.entry.engine_id))
    link.state, link.reason, link.cause = CONNECTING, "", NO_CAUSE
    link.fetching_since, link.on_request, link.last_used = now, on_request, now
    link.for_prefixes = _is_for_prefixes(reader, engine)
    return Fetch(engine)


def _close(reader: Reader, incarnation: str, reason: str) -> Order:
    link = reader.links[incarnation]
    link.state, link.reason, link.cause, link.fetching_since = CLOSING, reason, NO_CAUSE, None
    return Order(reader.session, AttachResponse(close=incarnation))


def _refuse(reader: Reader, incarnation: str, reason: str, unfit: str = "") -> Order:
    refusal = api.Refusal(incarnation=incarnation, reason=reason, unfit_engine_id=unfit)
    return Order(reader.session, AttachResponse(refusal=refusal))
