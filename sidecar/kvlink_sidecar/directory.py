"""Joins the nodes' records into whole engines, and says which may pair."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvlink_proto.v1.admin_pb2 import EngineState
from kvlink_proto.v1.record_pb2 import AgentState, EngineEntry, Profile
from kvlink_sidecar.gossip.members import Member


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
        return self.state in (EngineState.ENGINE_STATE_READY, EngineState.ENGINE_STATE_DRAINING)


@dataclass(frozen=True)
class Directory:
    engines: dict[str, Engine] = field(default_factory=dict)  # By incarnation.
    retired: frozenset[str] = frozenset()
    # The nodes of workers that no scheduler has listed yet, by engine id.
    unclaimed: dict[str, set[str]] = field(default_factory=dict)
    owners: dict[bytes, Engine] = field(default_factory=dict)  # By payload hash.

    def nodes_that_read(self, source: Engine) -> set[str]:
        """The nodes with workers that may link to this engine ahead of traffic."""
        return {
            node
            for engine in self.engines.values()
            if engine.vouched_for
            and meant_to_pair(engine.entry.profile, source.entry.profile)
            and not obstacle(engine.entry.profile, source.entry.profile)
            for node in engine.homes.values()
        }


def join(members: Iterable[Member]) -> Directory:
    """Ranks are matched by payload hash, so the workers of two lives of one id never mix."""
    members = list(members)
    silent = {member.record.node for member in members if not member.live}
    homes: dict[bytes, str] = {}
    exited: set[bytes] = set()
    for member in members:
        for worker in member.record.workers:
            if worker.state == AgentState.AGENT_STATE_RETIRED:
                exited.add(worker.payload_hash)
            elif worker.payload_hash:
                homes[worker.payload_hash] = member.record.node

    engines: dict[str, Engine] = {}
    retired: set[str] = set()
    listed: set[bytes] = set()
    for member in members:
        node = member.record.node
        for entry in member.record.engines:
            hashes = [rank.payload_hash for rank in entry.ranks]
            listed.update(hashes)
            if entry.retired or exited.intersection(hashes):
                retired.add(entry.incarnation)
            elif member.live or entry.incarnation not in engines:
                found = {wanted: homes[wanted] for wanted in hashes if wanted in homes}
                reachable = silent.isdisjoint([node, *found.values()])
                state = _state(entry, reachable, whole=len(found) == len(hashes))
                engines[entry.incarnation] = Engine(entry, state, node, found)

    unclaimed: dict[str, set[str]] = defaultdict(set)
    for member in members:
        for worker in member.record.workers if member.live else ():
            if worker.state != AgentState.AGENT_STATE_RETIRED and worker.payload_hash not in listed:
                unclaimed[worker.engine_id].add(member.record.node)
    owners = {wanted: engine for engine in engines.values() for wanted in engine.homes}
    return Directory(engines, frozenset(retired), dict(unclaimed), owners)


def _state(entry: EngineEntry, reachable: bool, whole: bool) -> EngineState.ValueType:
    if not reachable:
        return EngineState.ENGINE_STATE_UNREACHABLE
    if not whole:
        return EngineState.ENGINE_STATE_STARTING
    return EngineState.ENGINE_STATE_DRAINING if entry.draining else EngineState.ENGINE_STATE_READY


def meant_to_pair(reader: Profile, source: Profile) -> bool:
    return (
        reader.reads
        and source.serves
        and (reader.pool, reader.model) == (source.pool, source.model)
    )


def obstacle(reader: Profile, source: Profile) -> str | None:
    """Why the reader must not load the source's KV, naming the first field that differs."""
    fields = [("pool", reader.pool, source.pool)]
    if not reader.lenient:
        fields.append(("model", reader.model, source.model))
    if reader.model == source.model:
        fields.append(("revision", reader.revision, source.revision))
    if not reader.lenient and reader.compatibility_hash != source.compatibility_hash:
        fields += [(k, v, source.traits.get(k, "")) for k, v in sorted(reader.traits.items())]
        fields.append(("compatibility_hash", reader.compatibility_hash, source.compatibility_hash))
    for name, ours, theirs in fields:
        if ours != theirs:
            return f"{name} differs: the decoder has {ours!r} and the prefiller {theirs!r}"
    return None
