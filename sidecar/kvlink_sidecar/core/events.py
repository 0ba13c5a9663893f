"""What has lately happened to engines, nodes and feeds, as this node has seen it. Sans-IO."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kvlink_proto import word
from kvlink_proto.v1.admin_pb2 import EngineState, NodeState
from kvlink_sidecar.core.directory import Directory
from kvlink_sidecar.core.gossip.members import Member

MAX_KEPT = 1000  # Of the grave ones and of the rest, so that a rollout does not push out a crash.


class Happening(NamedTuple):
    at: float
    node: str
    subject: str
    event: str
    cause: str = ""

    @property
    def is_grave(self) -> bool:
        return self.event in ("crashed", "dead")


class EventBook:
    """It takes what has changed, and gives a line for the log for each piece of news."""

    def __init__(self, node: str) -> None:
        self.grave = deque[Happening](maxlen=MAX_KEPT)
        self._node, self._others = node, deque[Happening](maxlen=MAX_KEPT)
        self._nodes: dict[str, str] = {}  # The last line about each.
        self._engines: dict[str, tuple[str, str]] = {}  # By incarnation, its name and last event.
        self._feeds: set[str] = set()

    def kept(self) -> list[Happening]:
        return sorted([*self._others, *self.grave], key=lambda happening: happening.at)

    def on_nodes(self, changes: Mapping[str, Member | None], now: float) -> Iterator[str]:
        for name, member in changes.items():
            if bool(member and member.record.has_feed) != (name in self._feeds):
                self._feeds ^= {name}
                event = "started" if name in self._feeds else "stopped"
                self._note(Happening(now, name, "feed", event))
            before = self._nodes.pop(name, None)
            if member and name != self._node:
                self._nodes[name] = state = word(NodeState.DESCRIPTOR, member.state)
                if state != before:
                    self._note(Happening(now, name, f"node {name}", state))
                    yield f"node {name}: {state}"
            elif before:
                yield f"node {name}: gone"

    def on_engines(self, changed: Iterable[str], directory: Directory, now: float) -> Iterator[str]:
        for life in changed:
            engine_id, before = self._engines.pop(life, ("", ""))
            if engine := directory.engines.get(life):
                node, engine_id, cause = engine.scheduler_node, engine.entry.engine_id, ""
                event = word(EngineState.DESCRIPTOR, engine.state)
            elif ended := directory.ending(life):
                node, engine_id, cause = ended[0], ended[1].engine_id, ended[1].cause
                event = "crashed" if ended[1].crashed else "stopped"
            else:
                if before not in ("", "crashed", "stopped"):
                    yield f"engine {engine_id} ({life[:8]}): gone"
                continue
            self._engines[life] = engine_id, event
            if event != before:
                self._note(Happening(now, node, f"engine {engine_id}", event, cause))
                yield f"engine {engine_id} ({life[:8]}): {event}" + f": {cause}" * bool(cause)

    def _note(self, happening: Happening) -> None:
        (self.grave if happening.is_grave else self._others).append(happening)
