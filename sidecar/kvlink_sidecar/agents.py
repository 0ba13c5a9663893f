"""The life of this node's agents and engines: created, published, retired. Sans-IO."""

from collections import deque
from dataclasses import dataclass

from kvlink_proto import payload_hash
from kvlink_proto.v1.engine_pb2 import AgentSettings, Assignment, WorkerState
from kvlink_proto.v1.record_pb2 import AgentState, EngineEntry, WorkerEntry

# The record shows a retirement this long. A reader that misses it finds out by probing.
RETIRED_FOR = 60.0
MAX_RETIRED = 256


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
        self._engines: dict[str, EngineEntry] = {}
        self._retired: deque[tuple[float, Agent | EngineEntry]] = deque(maxlen=MAX_RETIRED)
        self.revision = 0

    def on_worker(self, session: str, state: WorkerState) -> Assignment:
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
        if state.payload:
            entry.state = AgentState.AGENT_STATE_PUBLISHED
            entry.payload_hash = payload_hash(state.payload)
        settings = state.settings if state.HasField("settings") else self._settings
        self._agents[session] = Agent(entry, settings, state.payload)
        self._revive(name)
        return Assignment(agent_name=name, settings=self._settings)

    def on_scheduler(self, session: str, engine: EngineEntry, now: float) -> None:
        known = self._engines.get(session)
        if known is not None and known.incarnation != engine.incarnation:
            self.on_exit(session, now)
        self._engines[session] = engine
        self._revive(engine.incarnation)

    def on_exit(self, session: str, now: float) -> None:
        if agent := self._agents.pop(session, None):
            agent.entry.state = AgentState.AGENT_STATE_RETIRED
            agent.payload = b""
            self._retired.append((now, agent))
        if engine := self._engines.pop(session, None):
            self._retired.append((now, EngineEntry(incarnation=engine.incarnation, retired=True)))
        self.revision += 1

    def tick(self, now: float) -> None:
        while self._retired and now - self._retired[0][0] >= RETIRED_FOR:
            self._retired.popleft()
            self.revision += 1

    def agents(self) -> list[Agent]:
        retired = (item for _, item in self._retired if isinstance(item, Agent))
        return [*self._agents.values(), *retired]

    def engines(self) -> list[EngineEntry]:
        retired = (item for _, item in self._retired if isinstance(item, EngineEntry))
        return [*self._engines.values(), *retired]

    def payload(self, wanted: bytes) -> bytes | None:
        published = (agent for agent in self._agents.values() if agent.payload)
        return next((a.payload for a in published if a.entry.payload_hash == wanted), None)

    def _revive(self, name: str) -> None:
        """A stream can break while its process lives. Attaching again takes the retirement back."""
        for retirement in list(self._retired):
            item = retirement[1]
            if name == (item.entry.agent_name if isinstance(item, Agent) else item.incarnation):
                self._retired.remove(retirement)
        self.revision += 1
