"""Turns changes in what a node knows into lines for its log."""

from collections.abc import Iterable, Iterator, Mapping

from kvlink_proto import word
from kvlink_proto.v1.admin_pb2 import EngineState, NodeState
from kvlink_sidecar.core.directory import Engine
from kvlink_sidecar.core.gossip.members import Member

_Told = dict[str, tuple[str, str]]  # The subject and the state in the last line about each key.


class StateLog:
    def __init__(self) -> None:
        self._nodes: _Told = {}
        self._engines: _Told = {}

    def of_nodes(self, changes: Mapping[str, Member | None]) -> Iterator[str]:
        for name, member in changes.items():
            state = (f"node {name}", word(NodeState.DESCRIPTOR, member.state)) if member else None
            yield from _tell(self._nodes, name, state)

    def of_engines(self, changed: Iterable[str], engines: Mapping[str, Engine]) -> Iterator[str]:
        for incarnation in changed:
            state = None
            if engine := engines.get(incarnation):
                subject = f"engine {engine.entry.engine_id} ({incarnation[:8]})"
                state = subject, word(EngineState.DESCRIPTOR, engine.state)
            yield from _tell(self._engines, incarnation, state)


def _tell(told: _Told, key: str, state: tuple[str, str] | None) -> Iterator[str]:
    before = told.pop(key, None)
    if state:
        told[key] = state
        if state != before:
            yield ": ".join(state)
    elif before:
        yield f"{before[0]}: gone"
