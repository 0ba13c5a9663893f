"""The life of this node's agents and engines: created, published, draining, retired. Sans-IO."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from kvlink_proto import payload_hash
from kvlink_proto.v1.engine_pb2 import AgentSettings, Assignment, WorkerState
from kvlink_proto.v1.record_pb2 import AgentState, Ending, EngineEntry, Record, WorkerEntry
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.core.limits import MAX_PAYLOAD_BYTES, MAX_RECORD_BYTES
from kvlink_sidecar.errors import RefusalError

# The record shows a retirement this long. A reader that misses it finds out by probing.
RETIRED_FOR = 60.0
MAX_RETIRED = 256
# With these two, no mix of live and retired entries takes the record past its limit.
MAX_ENTRY_BYTES = 1000  # Of one that stays when it is retired.
MAX_LIVE_BYTES = MAX_RECORD_BYTES - (MAX_RETIRED + 4) * (MAX_ENTRY_BYTES + 8)

_Entry = WorkerEntry | EngineEntry
_Identity = tuple[str, bytes] | str  # An agent's name and payload hash, or an incarnation.
Part = tuple[str, _Identity]  # ("live", a session), or ("retired", an identity).


@dataclass
class Agent:
    entry: WorkerEntry
    settings: AgentSettings
    payload: bytes


class Agents:
    def __init__(self, node: str, settings: AgentSettings) -> None:
        self._node = node
        self._settings = settings
        self._agents: dict[str, Agent] = {}
        self.schedulers: dict[str, EngineEntry] = {}  # By session, as are the agents.
        self.loading: dict[str, WorkerEntry] = {}  # These stand for engines with no process yet.
        self._sizes: dict[str, int] = {}  # In the record, by session.
        # Oldest first. A stream can break while its process lives, and its return takes these back.
        self._retired: dict[_Identity, tuple[float, Agent | EngineEntry]] = {}
        self._changes: dict[Part, Record | None] = {}

    def on_worker(self, session: str, state: WorkerState, now: float) -> Assignment:
        # The session is random, so no two process starts share a name.
        name = state.agent_name or (
            f"{self._node}/{state.engine_id}/pp{state.pp_rank}-tp{state.tp_rank}/{session}"
        )
        entry = WorkerEntry(
            agent_name=name,
            engine_id=state.engine_id,
            tp_rank=state.tp_rank,
            pp_rank=state.pp_rank,
            state=AgentState.AGENT_STATE_CREATED,
        )
        if len(state.payload) > MAX_PAYLOAD_BYTES:
            raise RefusalError(
                RefusalCause.REFUSAL_CAUSE_PAYLOAD_SIZE,
                f"the payload of engine {state.engine_id!r} has {len(state.payload)} bytes, "
                f"and the limit is {MAX_PAYLOAD_BYTES}",
            )
        if state.payload:
            entry.state = AgentState.AGENT_STATE_PUBLISHED
            entry.payload_hash = payload_hash(state.payload)
        if state.draining:
            entry.state = AgentState.AGENT_STATE_DRAINING
        size = self._check_room(session, entry, entry)
        # A copy, or a retired agent would keep the whole message, with its payload.
        settings = copy(state.settings) if state.HasField("settings") else self._settings
        known = self._agents.get(session)
        if known is not None and known.payload not in (b"", state.payload):
            self.on_exit(session, now)  # It has gone to sleep, and that payload is void.
        self._agents[session], self._sizes[session] = Agent(entry, settings, state.payload), size
        self._forget((name, entry.payload_hash))
        self._note_session(session)
        return Assignment(agent_name=name, settings=self._settings)

    def on_scheduler(self, session: str, engine: EngineEntry, now: float) -> None:
        size = self._check_room(session, engine, EngineEntry(incarnation=engine.incarnation))
        known = self.schedulers.get(session)
        if known is not None and known.incarnation != engine.incarnation:
            self.on_exit(session, now)
        self.schedulers[session], self._sizes[session] = engine, size
        self._forget(engine.incarnation)
        self._note_session(session)

    def on_loading(self, session: str, told: WorkerEntry) -> None:
        entry = WorkerEntry(engine_id=told.engine_id, state=AgentState.AGENT_STATE_CREATED)
        entry.http_address, entry.scheme = told.http_address, told.scheme
        self._sizes[session] = self._check_room(session, entry, entry)
        self.loading[session] = entry
        self._changes["live", session] = Record(node=self._node, workers=[entry])

    def worker(self, session: str) -> WorkerEntry | None:
        return self._agents[session].entry if session in self._agents else None

    def mark_hang(self, session: str, hangs: bool) -> None:
        if self.schedulers[session].hangs != hangs:
            self.schedulers[session].hangs = hangs
            self._note_session(session)

    def on_exit(self, session: str, now: float, ending: Ending | None = None) -> None:
        self._sizes.pop(session, None)
        self.loading.pop(session, None)
        if agent := self._agents.pop(session, None):
            agent.entry.state = AgentState.AGENT_STATE_RETIRED
            agent.payload = b""
            identity = agent.entry.agent_name, agent.entry.payload_hash
            self._retired[identity] = now, agent
            self._changes["retired", identity] = Record(node=self._node, workers=[agent.entry])
        if engine := self.schedulers.pop(session, None):
            entry = EngineEntry(incarnation=engine.incarnation, retired=True, ending=ending)
            self._retired[engine.incarnation] = now, entry
            self._changes["retired", entry.incarnation] = Record(node=self._node, engines=[entry])
        while len(self._retired) > MAX_RETIRED:
            self._forget(next(iter(self._retired)))
        self._changes["live", session] = None

    def tick(self, now: float) -> None:
        for identity in [i for i, (at, _) in self._retired.items() if now - at >= RETIRED_FOR]:
            self._forget(identity)

    def take_changes(self) -> dict[Part, Record | None]:
        """The parts of the node's record that have changed. None is one that is gone."""
        changes, self._changes = self._changes, {}
        return changes

    def agents(self) -> list[Agent]:
        retired = (item for _, item in self._retired.values() if isinstance(item, Agent))
        return [*self._agents.values(), *retired]

    def engines(self) -> list[EngineEntry]:
        retired = (item for _, item in self._retired.values() if isinstance(item, EngineEntry))
        return [*self.schedulers.values(), *retired]

    def processes(self) -> Iterator[tuple[str, str, bool]]:
        """Each live worker's and scheduler's session and engine id, and whether it is draining."""
        for session, agent in self._agents.items():
            entry = agent.entry
            yield session, entry.engine_id, entry.state == AgentState.AGENT_STATE_DRAINING
        for session, engine in self.schedulers.items():
            yield session, engine.engine_id, engine.draining

    def payload(self, wanted: bytes) -> bytes | None:
        published = (agent for agent in self._agents.values() if agent.payload)
        return next((a.payload for a in published if a.entry.payload_hash == wanted), None)

    def _note_session(self, session: str) -> None:
        self._changes["live", session] = part = Record(node=self._node)
        if agent := self._agents.get(session):
            part.workers.append(agent.entry)
        if engine := self.schedulers.get(session):
            part.engines.append(engine)

    def _forget(self, identity: _Identity) -> None:
        if self._retired.pop(identity, None):
            self._changes["retired", identity] = None

    def _check_room(self, session: str, entry: _Entry, retired: _Entry) -> int:
        """Returns what the entry takes of the record."""
        size = entry.ByteSize() + 4
        if retired.ByteSize() > MAX_ENTRY_BYTES:
            reason = f"an engine's names take more than {MAX_ENTRY_BYTES} bytes: shorten engine_id"
        elif sum(self._sizes.values()) - self._sizes.get(session, 0) + size > MAX_LIVE_BYTES:
            reason = (
                f"with engine {entry.engine_id!r}, this node's workers and engines "
                f"would take more than {MAX_LIVE_BYTES} bytes of its record"
            )
        else:
            return size
        raise RefusalError(RefusalCause.REFUSAL_CAUSE_RECORD_SIZE, reason)
