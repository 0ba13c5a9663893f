"""Turns changes in what a node knows into lines for its log."""

from collections.abc import Iterator

from kvlink_proto import word
from kvlink_proto.v1.admin_pb2 import EngineState, NodeState
from kvlink_sidecar.node import Node


class News:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._revision = node.gossip.revision
        self._states: dict[str, str] = {}

    def take(self) -> Iterator[str]:
        if self._revision == self._node.gossip.revision:
            return
        self._revision = self._node.gossip.revision
        before, self._states = self._states, dict(self._current())
        for subject, state in self._states.items():
            if before.get(subject) != state:
                yield f"{subject}: {state}"
        for subject in before.keys() - self._states.keys():
            yield f"{subject}: gone"

    def _current(self) -> Iterator[tuple[str, str]]:
        for name, member in self._node.gossip.members.by_name.items():
            yield f"node {name}", word(NodeState.DESCRIPTOR, member.state)
        for incarnation, engine in self._node.directory.engines.items():
            subject = f"engine {engine.entry.engine_id} ({incarnation[:8]})"
            yield subject, word(EngineState.DESCRIPTOR, engine.state)
