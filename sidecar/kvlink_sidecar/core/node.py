"""One sidecar's cores, wired together. Sans-IO: feed it events, then call `advance`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvlink_proto import payload_hash, run_of, whole_id
from kvlink_proto.v1.engine_pb2 import (
    Assignment,
    AttachResponse,
    Event,
    Release,
    SchedulerState,
    WorkerState,
)
from kvlink_proto.v1.lease_pb2 import Notice
from kvlink_proto.v1.record_pb2 import EngineEntry, Record, Trouble, WorkerEntry
from kvlink_proto.v1.serving_pb2 import FeedReport
from kvlink_sidecar.core.agents import Agents, Part
from kvlink_sidecar.core.directory import Directory
from kvlink_sidecar.core.endings import Endings
from kvlink_sidecar.core.events import EventBook
from kvlink_sidecar.core.feeds import FeedBook, missing_roles
from kvlink_sidecar.core.gossip import actions as gossip_actions
from kvlink_sidecar.core.gossip.members import Member
from kvlink_sidecar.core.gossip.protocol import Protocol
from kvlink_sidecar.core.ledger import Ledger
from kvlink_sidecar.core.loads import LoadBook
from kvlink_sidecar.core.planner import CONNECTING, READY, Fetch, Order, Planner, Reader
from kvlink_sidecar.core.publisher import Publisher
from kvlink_sidecar.core.pulses import Pulses
from kvlink_sidecar.core.summaries import SummaryLogs
from kvlink_sidecar.core.totals import TotalsBook

# The planner's shortest timer is a second, and a plan visits every link.
PLAN_INTERVAL = 1.0
SLOW_PULSE = 3  # Plans between two pulses of an engine that no feed serves.
SILENT_WORKER = "one of its workers does not answer"


@dataclass(frozen=True)
class Arrival:
    """When a scheduler attached to this sidecar, and what it warns of."""

    at: float
    warnings: Sequence[str]


@dataclass(frozen=True)
class Forward:
    """Hand a notice to another node's ledger."""

    node: str
    notice: Notice


@dataclass(frozen=True)
class WarmUp:
    """Tell a starting engine when its links are ready."""

    session: str
    incarnation: str
    timeout: float


@dataclass(frozen=True)
class CallRoll:
    """Ask a worker for a sign of life."""

    session: str


@dataclass(frozen=True)
class Tell:
    """Write a line in the log."""

    text: str


Action = gossip_actions.Action | Order | Fetch | Forward | WarmUp | CallRoll | Tell


class Node:
    def __init__(self, gossip: Protocol, agents: Agents, max_links: int) -> None:
        self.gossip = gossip
        self.agents = agents
        self.publisher = Publisher(agents, gossip)
        self.directory = Directory()
        self.planner = Planner(max_links, self.directory)
        self.ledger = Ledger()
        self.totals = TotalsBook()
        self.loads = LoadBook(self.name)
        self.feeds = FeedBook()
        self.pulses = Pulses()
        self.summaries = SummaryLogs()
        self.has_new_summaries = False  # Of its own engines.
        # By a scheduler's session, the engines that it can fetch from. A change replaces it.
        self.holders: dict[str, set[str]] = {}
        self.arrivals: dict[str, Arrival] = {}  # By session.
        # Changes with the records, and differs between two lives of a sidecar.
        self.revision = gossip.record.generation
        self.events, self._endings = EventBook(self.name), Endings()
        self._actions: list[Action] = []
        self._beat = 0.0
        self._replan = self._links_changed = False

    @property
    def name(self) -> str:
        return self.gossip.record.node

    def on_events(self, session: str, events: Iterable[Event], now: float) -> None:
        for event in events:
            match event.WhichOneof("kind"):
                case "notice":
                    self._route(event.notice, now)
                case "held" if engine := self.agents.schedulers.get(session):
                    self.ledger.on_held(engine.incarnation, event.held, now)
                case "freed" if engine := self.agents.schedulers.get(session):
                    self.ledger.on_freed(engine.incarnation, event.freed)
                case "summary" if engine := self.agents.schedulers.get(session):
                    if event.summary.incarnation == engine.incarnation:
                        self.summaries.add(event.summary)
                        self.has_new_summaries = True
                case "used":
                    self.planner.on_used(session, event.used, now)
                case "totals":
                    self.totals.on_totals(session, event.totals, now)
                    if engine := self.agents.schedulers.get(session):
                        for report in event.totals.loads:
                            self.loads.on_report(engine.engine_id, report, now)
                case "activity":
                    self.pulses.on_answer(session, event.activity, now)
                    self._replan |= bool(self.pulses.fault(session))
                case "roll_call":
                    self.pulses.on_heard(session)
                case "link":
                    self.planner.on_report(session, event.link, now)
                    self._links_changed = True
                    # A plan visits every link, so none is made for a link that is only opening.
                    self._replan |= event.link.state not in (CONNECTING, READY)
                case "measured":
                    self.planner.on_measured(session, event.measured)
                case "lookup":
                    self.planner.on_lookup(session, event.lookup, now)
                    self._replan = True
                case "worker":
                    self._on_worker(session, event.worker, now)
                case "scheduler":
                    self._on_scheduler(session, event.scheduler, now)
                case "farewell":
                    self._endings.on_farewell(session, event.farewell)
                case "loading":
                    self.agents.on_loading(session, event.loading)
                    self._actions.append(Order(session, AttachResponse(assignment=Assignment())))

    def on_exit(self, session: str, now: float) -> None:
        ending = None
        if engine := self.agents.schedulers.get(session):
            self.ledger.on_replay(engine.incarnation, [], now)
            del self.arrivals[session]
            ending = self._endings.of_scheduler(session, engine)
        elif worker := self.agents.worker(session):
            self._endings.on_worker_exit(session, worker, self._scheduler_of(worker.payload_hash))
        self._endings.forget(session)
        self.agents.on_exit(session, now, ending)
        self.planner.on_exit(session)
        self.totals.on_exit(session)
        self.pulses.on_exit(session)

    def tick(self, now: float) -> None:
        self.gossip.tick(now)
        self.agents.tick(now)
        if now // PLAN_INTERVAL != self._beat:
            self._beat, self._replan = now // PLAN_INTERVAL, True
            self.feeds.tick(now)
            for session, engine in self.agents.schedulers.items():
                self.agents.mark_hang(session, self.pulses.hangs(session, now))
                fed = self.feeds.hosts and engine.http_address
                if fed or self._beat % SLOW_PULSE == 0:
                    self.pulses.on_asked(session)
                    self._actions.append(Order(session, AttachResponse(pulse=True)))
            for session, engine in self._workers():
                if (self.feeds.hosts and engine.http_address) or self._beat % SLOW_PULSE == 0:
                    self.pulses.on_asked(session)
                    self._actions.append(CallRoll(session))

    def advance(self, now: float) -> list[Action]:
        """Brings each core up to date with the others, and returns what to do."""
        self._end_loading(now)
        own = self.agents.take_changes()
        self.publisher.advance(bool(own), now)
        has_feed = bool(self.feeds.reports())
        if self._replan or has_feed != self.gossip.record.has_feed:
            self.gossip.remark(has_feed, self._faults(now) if self.feeds.hosts else [])
        if (members := self.gossip.take_changes()) or own:
            self._on_changes(members, own, now)
        actions, self._actions = self._actions, []
        if self._replan:
            self._replan, self.planner.fed = False, bool(self.feeds.hosts)
            actions += self.planner.plan(now)
            self._links_changed = True
        if self._links_changed:
            self._follow_links()
        releases, renewed = self.ledger.take_due(now), self.ledger.take_renewed()
        if releases or renewed:
            sessions = {e.incarnation: session for session, e in self.agents.schedulers.items()}
            for prefiller, lease_id in renewed:
                if prefiller in sessions:
                    actions.append(Order(sessions[prefiller], AttachResponse(renew=lease_id)))
            for release in releases:
                prefiller, lease_id = release.key
                order = Release(lease_id=lease_id, cause=release.cause)
                for decoder, attempt in self.ledger.attempts(release.key):
                    order.heard.add(decoder=decoder, attempt=attempt)
                if prefiller in sessions:  # Otherwise the scheduler's replay makes it due again.
                    actions.append(Order(sessions[prefiller], AttachResponse(release=order)))
        return [*self.gossip.take_actions(), *actions]

    def drain(self, engine_id: str, draining: bool, run: str = "") -> dict[str, bool]:
        """For this engine or for all, whether its processes here have already taken the order."""
        marked: dict[str, bool] = {}
        for session, owner, is_draining in self.agents.processes():
            if _belongs(session, owner, engine_id, run):
                marked[owner] = marked.get(owner, True) and is_draining == draining
                if is_draining != draining:
                    self._actions.append(Order(session, AttachResponse(drain=draining)))
        return marked

    def schedulers_of(self, engine_id: str, run: str = "") -> dict[str, str] | None:
        """By incarnation, the node that has the leases of an engine with a process here.

        None while one of its workers has no scheduler, which may only be slower to attach again.
        """
        processes, schedulers = self.agents.processes(), self.agents.schedulers
        its = [s for s, id_, _ in processes if id_ == engine_id and _belongs(s, id_, id_, run)]
        homes = {schedulers[s].incarnation: self.name for s in its if s in schedulers}
        for worker in filter(None, map(self.agents.worker, its)):
            if (engine := self.directory.owners.get(worker.payload_hash)) is not None:
                homes[engine.entry.incarnation] = engine.scheduler_node
            elif worker.payload_hash and not homes:
                return None
        return homes

    def silent_workers(self) -> list[EngineEntry]:
        """The engines with a worker here that does not answer."""
        return [engine for session, engine in self._workers() if self.pulses.is_silent(session)]

    def missing_roles(self, report: FeedReport) -> list[str]:
        """A new fleet lacks none while its models load."""
        return [] if report.young and self.directory.unclaimed() else missing_roles(report)

    def address_of(self, node: str) -> str | None:
        member = self.gossip.members.by_name.get(node)
        return member.record.address if member else None

    def _follow_links(self) -> None:
        self._links_changed, engines = False, self.agents.schedulers
        fetchers = ((session, e.incarnation) for session, e in engines.items() if e.profile.fetches)
        holders = {session: self.planner.holders(incarnation) for session, incarnation in fetchers}
        if holders != self.holders:
            self.holders = holders
        self.summaries.keep_only({e.incarnation for e in engines.values()}.union(*holders.values()))

    def _faults(self, now: float) -> list[Trouble]:
        hung = {e.incarnation: SILENT_WORKER for e in self.silent_workers() if e.http_address}
        for session, engine in self.agents.schedulers.items():
            if reason := self.pulses.fault(session):
                hung[engine.incarnation] = reason
        hangs = [Trouble(incarnation=incarnation, reason=why) for incarnation, why in hung.items()]
        return hangs + self.planner.faults(now)

    def _workers(self) -> Iterator[tuple[str, EngineEntry]]:
        """The session and engine of each worker that has been listed."""
        for session, reader in self.planner.readers.items():
            if engine := self.directory.owners.get(reader.payload_hash):
                yield session, engine.entry

    def _scheduler_of(self, payload: bytes) -> str | None:
        schedulers = self.agents.schedulers.items()
        return next((s for s, e in schedulers for r in e.ranks if r.payload_hash == payload), None)

    def _end_loading(self, now: float) -> None:
        for session, entry in [*self.agents.loading.items()]:
            processes, run = self.agents.processes(), run_of(session)
            here = any(_belongs(each, id_, entry.engine_id, run) for each, id_, _ in processes)
            if here or (self._replan and self._has_ranks_elsewhere(entry)):
                self.agents.on_exit(session, now)
                self._actions.append(Order(session, AttachResponse(warm=run)))

    def _has_ranks_elsewhere(self, head: WorkerEntry) -> bool:
        """A data-parallel API may have all its ranks on other nodes."""
        return any(
            engine.vouched_for
            and engine.entry.http_address == head.http_address != ""
            and whole_id(engine.entry.engine_id) == head.engine_id != engine.entry.engine_id
            for engine in self.directory.engines.values()
        )

    def _on_changes(
        self, members: Mapping[str, Member | None], own: Mapping[Part, Record | None], now: float
    ) -> None:
        self.feeds.on_members(members, now)
        self._actions += map(Tell, self.events.on_nodes(members, now))
        others = {name: member for name, member in members.items() if name != self.name}
        parts = {part: record and Member(record) for part, record in own.items()}
        changed = self.directory.update(others | parts)
        self.revision += bool(members or changed)
        if changed:
            self.planner.on_engines(changed)
            self.ledger.on_retired(frozenset(self.directory.retired), now)
            engines = self.directory.engines
            self.ledger.on_running({i for i in changed if i in engines and engines[i].vouched_for})
            self._actions += map(Tell, self.events.on_engines(changed, self.directory, now))
            self._replan = True

    def _on_worker(self, session: str, state: WorkerState, now: float) -> None:
        assignment = self.agents.on_worker(session, state, now)
        if not state.agent_name:
            self._actions.append(Order(session, AttachResponse(assignment=assignment)))
        if state.payload:
            reader = Reader(session, state.engine_id, payload_hash(state.payload), state.profile)
            reader.on_request_only = state.links_on_request_only
            reader.unprotected = state.unprotected
            self.planner.on_reader(reader, state.links, now)
            self._replan = True
        else:
            self.planner.on_exit(session)  # It may have gone to sleep.

    def _on_scheduler(self, session: str, state: SchedulerState, now: float) -> None:
        incarnation = state.engine.incarnation
        previous = self.agents.schedulers.get(session, state.engine).incarnation
        self.agents.on_scheduler(session, state.engine, now)
        if state.says_farewell:
            self._endings.expect_farewell(session)
        at = self.arrivals[session].at if session in self.arrivals else now
        self.arrivals[session] = Arrival(at, list(state.warnings))  # It may have more by now.
        if previous != incarnation:
            self.ledger.on_replay(previous, [], now)
        self.ledger.on_replay(incarnation, state.leases, now)
        if state.warm_up_seconds:
            self._actions.append(WarmUp(session, incarnation, state.warm_up_seconds))

    def _route(self, notice: Notice, now: float) -> None:
        engine = self.directory.engines.get(notice.prefiller)
        node = engine.scheduler_node if engine else notice.node_hint
        if node == self.name:
            self.ledger.on_notice(notice, now)
        elif node and notice.prefiller not in self.directory.retired:  # A stock engine has none.
            self._actions.append(Forward(node, notice))


def _belongs(session: str, owner: str, engine_id: str, run: str) -> bool:
    """Two engines may have one id, and the nodes of one engine may have been given two."""
    if run and run_of(session):
        return run_of(session) == run
    return engine_id in ("", owner, whole_id(owner))
