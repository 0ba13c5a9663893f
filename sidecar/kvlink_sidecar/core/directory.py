"""Joins the nodes' records into whole engines."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvlink_proto import whole_id
from kvlink_proto.pairing import meant_to_pair, obstacle
from kvlink_proto.v1.admin_pb2 import EngineState
from kvlink_proto.v1.record_pb2 import AgentState, Ending, EngineEntry, Record, WorkerEntry
from kvlink_sidecar.core.gossip.members import Member

Source = Hashable
RETIRED = AgentState.AGENT_STATE_RETIRED
_VOUCHED_FOR = EngineState.ENGINE_STATE_READY, EngineState.ENGINE_STATE_DRAINING


@dataclass(frozen=True)
class Engine:
    entry: EngineEntry
    state: EngineState.ValueType
    scheduler_node: str
    # The node that holds each rank's payload, by hash. A rank that has not published is missing.
    homes: dict[bytes, str]

    @property
    def nodes(self) -> list[str]:
        return sorted({self.scheduler_node, *self.homes.values()})

    @property
    def whole(self) -> bool:
        return len(self.homes) == len(self.entry.ranks)

    @property
    def vouched_for(self) -> bool:
        """Whether live sidecars will say so when any part of it exits."""
        return self.state in _VOUCHED_FOR


@dataclass(frozen=True)
class _Hosted:
    """What a node lists. As bytes, entries compare fast and keep no outdated record in memory."""

    workers: dict[bytes, AgentState.ValueType] = field(default_factory=dict)  # By payload hash.
    engines: dict[str, bytes] = field(default_factory=dict)  # By incarnation.

    @classmethod
    def of(cls, record: Record) -> "_Hosted":
        return cls(
            {worker.payload_hash: worker.state for worker in record.workers},
            {entry.incarnation: entry.SerializeToString() for entry in record.engines},
        )

    def without(self, other: "_Hosted") -> "_Hosted":
        return _Hosted(
            {key: s for key, s in self.workers.items() if other.workers.get(key) != s},
            {key: e for key, e in self.engines.items() if other.engines.get(key) != e},
        )


class Directory:
    """Ranks are matched by payload hash, so the workers of two lives of one id never mix.

    Only the entries that have changed are joined again, whatever the size of the cluster.

    Each record comes under a *source*. Another node's source is its name. This node's record comes
    in small parts, each a source of its own, so that a change costs the same however many it hosts.
    """

    def __init__(self) -> None:
        self.engines: dict[str, Engine] = {}  # By incarnation.
        self.retired: set[str] = set()
        self.owners: dict[bytes, Engine] = {}  # By payload hash.
        self._readers: dict[str, Engine] = {}  # Those of `engines` that read KV.
        self._members: dict[Source, Member] = {}
        self._hosted: dict[Source, _Hosted] = {}
        # A sidecar can come back under a new name, so two nodes may list the same thing.
        self._workers: dict[bytes, dict[Source, AgentState.ValueType]] = {}  # By hash.
        self._entries: dict[str, dict[Source, EngineEntry]] = {}  # By incarnation.
        self._listers: dict[bytes, dict[tuple[Source, str], None]] = {}  # Incarnations, by hash.
        self._unlisted: set[bytes] = set()  # Workers with no lister.

    def update(self, changes: Mapping[Any, Member | None]) -> list[str]:
        """Takes members that are new, changed or forgotten. Returns the incarnations affected."""
        affected: set[str] = set()
        for source, member in changes.items():
            before, gone = self._members.pop(source, None), self._hosted.pop(source, _Hosted())
            come = _Hosted()
            if member:
                self._members[source] = member
                self._hosted[source] = come = _Hosted.of(member.record)
                if before and before.live == member.live:
                    gone, come = gone.without(come), come.without(gone)
            affected.update(self._touched_by(gone))
            self._remove(source, gone)
            self._add(source, come)
            affected.update(self._touched_by(come))
        for incarnation in affected:
            self._drop(incarnation)
        for incarnation in (ordered := sorted(affected)):
            self._join(incarnation)
        return ordered

    def unclaimed(self) -> dict[str, set[str]]:
        """The nodes of workers that no scheduler has listed yet, by engine id."""
        found: dict[str, set[str]] = defaultdict(set)
        for worker, node in self.unclaimed_workers():
            found[worker.engine_id].add(node)
        return found

    def unclaimed_workers(self) -> Iterator[tuple[WorkerEntry, str]]:
        for source in {source for key in self._unlisted for source in self._workers[key]}:
            member = self._members[source]
            for worker in member.record.workers if member.live else ():
                if worker.payload_hash in self._unlisted and worker.state != RETIRED:
                    yield worker, member.record.node

    def named(self, engine_id: str) -> list[Engine]:
        """The lives of an engine id, without those that a live one has replaced."""
        lives = [engine for engine in self.engines.values() if engine.entry.engine_id == engine_id]
        return [e for e in lives if e.state != EngineState.ENGINE_STATE_UNREACHABLE] or lives

    def of_api(self, engine_id: str) -> list[Engine]:
        """That engine, and the other data-parallel engines of its API."""
        ids = {engine.entry.engine_id for engine in self.engines.values()}
        ranks = sorted(each for each in ids if whole_id(each) == whole_id(engine_id))
        return [life for each in ranks for life in self.named(each)]

    def replaced(self, engine_id: str, incarnation: str) -> bool:
        """Whether the engine says that this life has ended, although nobody saw it retire."""
        return incarnation not in self.engines and any(
            incarnation in engine.entry.replaces for engine in self.named(engine_id)
        )

    def ending(self, incarnation: str) -> tuple[str, Ending] | None:
        """How its engine has ended, and on which node."""
        for source, entry in self._entries.get(incarnation, {}).items():
            if entry.HasField("ending"):
                return self._members[source].record.node, entry.ending
        return None

    def nodes_that_read(self, source: Engine) -> set[str]:
        """The nodes with workers that may link to this engine ahead of traffic."""
        profile = source.entry.profile
        return {
            node
            for engine in self._readers.values()
            if meant_to_pair(engine.entry.profile, profile)
            and engine.vouched_for
            and not obstacle(engine.entry.profile, profile)
            for node in engine.homes.values()
        }

    def _touched_by(self, hosted: _Hosted) -> Iterator[str]:
        yield from hosted.engines
        for key in hosted.workers:
            yield from (listed for _, listed in self._listers.get(key, ()))

    def _add(self, source: Source, hosted: _Hosted) -> None:
        for key, state in hosted.workers.items():
            self._workers.setdefault(key, {})[source] = state
            if key not in self._listers:
                self._unlisted.add(key)
        for entry in map(EngineEntry.FromString, hosted.engines.values()):
            lister = source, entry.incarnation
            self._entries.setdefault(entry.incarnation, {})[source] = entry
            for rank in entry.ranks:
                self._listers.setdefault(rank.payload_hash, {})[lister] = None
                self._unlisted.discard(rank.payload_hash)

    def _remove(self, source: Source, hosted: _Hosted) -> None:
        for key in hosted.workers:
            _discard(self._workers, key, source)
            if key not in self._workers:
                self._unlisted.discard(key)
        for entry in map(EngineEntry.FromString, hosted.engines.values()):
            _discard(self._entries, entry.incarnation, source)
            for key in (rank.payload_hash for rank in entry.ranks):
                _discard(self._listers, key, (source, entry.incarnation))
                if key in self._workers and key not in self._listers:
                    self._unlisted.add(key)

    def _drop(self, incarnation: str) -> None:
        self.retired.discard(incarnation)
        self._readers.pop(incarnation, None)
        if engine := self.engines.pop(incarnation, None):
            for key in engine.homes:
                if self.owners.get(key) is engine:
                    del self.owners[key]

    def _join(self, incarnation: str) -> None:
        if (entries := self._entries.get(incarnation)) is None:
            return
        entry = entries[lister := self._best(entries)]
        hashes = [rank.payload_hash for rank in entry.ranks]
        hosts = {key: self._workers[key] for key in hashes if key in self._workers}
        states = {state for by_source in hosts.values() for state in by_source.values()}
        if RETIRED in states or any(listed.retired for listed in entries.values()):
            self.retired.add(incarnation)
            return
        members = {key: self._members[self._best(sources)] for key, sources in hosts.items()}
        homes, head = {key: m.record.node for key, m in members.items()}, self._members[lister]
        reachable = all(member.live for member in (head, *members.values()))
        draining = entry.draining or AgentState.AGENT_STATE_DRAINING in states
        state = _state(reachable, len(homes) == len(hashes), draining)
        engine = self.engines[incarnation] = Engine(entry, state, head.record.node, homes)
        self.owners |= dict.fromkeys(homes, engine)
        if entry.profile.reads:
            self._readers[incarnation] = engine

    def _best(self, sources: Iterable[Source]) -> Source:
        return max(sources, key=lambda s: (self._members[s].live, self._members[s].record.node))


def _discard(index: dict[Any, dict[Any, Any]], key: object, inner_key: object) -> None:
    if (inner := index.get(key)) is not None:
        inner.pop(inner_key, None)
        if not inner:
            del index[key]


def _state(reachable: bool, whole: bool, draining: bool) -> EngineState.ValueType:
    if not reachable:
        return EngineState.ENGINE_STATE_UNREACHABLE
    if not whole:
        return EngineState.ENGINE_STATE_STARTING
    return EngineState.ENGINE_STATE_DRAINING if draining else EngineState.ENGINE_STATE_READY
