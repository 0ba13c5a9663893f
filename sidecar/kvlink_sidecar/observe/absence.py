"""Which of the nodes that have stopped or died still matter. Sans-IO.

Gossip keeps such a node, and the engines that it last listed, for an hour. It cannot tell a pod
that has vanished in a scale-down from one whose engines serve on without their sidecar.
"""

from collections import defaultdict
from collections.abc import Collection

from kvlink_proto.v1.admin_pb2 import EngineState, NodeState
from kvlink_proto.v1.record_pb2 import EngineEntry
from kvlink_sidecar.core.directory import Engine
from kvlink_sidecar.core.node import Node


def offered(node: Node) -> dict[str, str]:
    """By address, the role of each API that one of this node's feeds offers."""
    standings = (item for report in node.feeds.reports() for item in report.engines.items())
    return {address: standing.role for address, standing in standings if not standing.reason}


class Absence:
    def __init__(self, node: Node) -> None:
        self._everyone = node.gossip.everyone()
        self._absent = {m.record.node: m for m in self._everyone if not m.live}
        engines = node.directory.engines.values() if self._absent else ()
        self._stranded = [e for e in engines if e.state == EngineState.ENGINE_STATE_UNREACHABLE]
        self._present = [engine.entry for engine in engines if engine.vouched_for]
        self._offered = offered(node)
        self._fed = any(member.live and member.record.has_feed for member in self._everyone)

    def apis(self) -> set[str]:
        """The addresses of the engines that no live sidecar speaks for."""
        return {engine.entry.http_address for engine in self._stranded} - {""}

    def left_to_feeds(self) -> set[str]:
        """The ids of those engines that feeds watch, and that they leave out once silent."""
        return {e.entry.engine_id for e in self._stranded if self._fed and e.entry.http_address}

    def stopped(self, answering: Collection[str] = ()) -> dict[str, list[str]]:
        """The ids of the engines that run on, by each node whose sidecar was stopped."""
        running = self._by_node(self._running(answering))
        return {name: ids for name, ids in running.items() if self._absent[name].record.left}

    def lost(self, answering: Collection[str] = ()) -> list[str]:
        """The dead nodes, but for those that took their engines along and are not missed."""
        dead = [name for name, m in self._absent.items() if m.state == NodeState.NODE_STATE_DEAD]
        if not self._fed or len(dead) > len(self._everyone) - len(self._absent):
            return sorted(dead)
        jobs = set(map(_job, self._present))
        irreplaceable = [engine for engine in self._stranded if _job(engine.entry) not in jobs]
        missed = self._by_node(self._running(answering) + irreplaceable)
        records = (self._absent[name].record for name in dead)
        return sorted(
            r.node
            for r in records
            if r.node in missed or r.has_feed or not (r.workers or r.engines)
        )

    def _running(self, answering: Collection[str]) -> list[Engine]:
        """An engine with no address cannot be asked, so it counts until another has its id."""
        ids = {entry.engine_id for entry in self._present}
        apis = {*answering, *self._offered} - {entry.http_address for entry in self._present}
        return [
            engine
            for engine in self._stranded
            if (address := engine.entry.http_address) in apis
            or not (address or engine.entry.engine_id in ids)
        ]

    def _by_node(self, engines: list[Engine]) -> dict[str, list[str]]:
        found = defaultdict(list)
        for engine in engines:
            for name in self._absent.keys() & engine.nodes:
                found[name].append(engine.entry.engine_id)
        return found


def _job(entry: EngineEntry) -> tuple[int, str, str]:
    return entry.profile.role, entry.profile.pool, entry.served_model
