"""Decides when a node's changed entries go to gossip. Sans-IO.

Gossip carries a record whole, to every node. So a node with many engines would cost the cluster the
square of their number as they start. Each publication therefore spends a budget of entries, and
while that is used up, changes share the next publication. An ordinary node never uses it up.
"""

from kvlink_sidecar.core.agents import Agents
from kvlink_sidecar.core.gossip.protocol import Protocol

ENTRIES_A_SECOND = 4000  # About 1% of a core on each node.
BURST = 0.25  # The budget holds this many seconds' worth.


class Publisher:
    def __init__(self, agents: Agents, gossip: Protocol) -> None:
        self._agents = agents
        self._gossip = gossip
        self._pending = False
        self._allowed_at = float("-inf")

    def advance(self, changed: bool, now: float) -> None:
        self._pending |= changed
        if self._pending and now >= self._allowed_at:
            self.flush()
            entries = len(self._gossip.record.workers) + len(self._gossip.record.engines)
            self._allowed_at = max(self._allowed_at, now - BURST) + entries / ENTRIES_A_SECOND

    def flush(self) -> None:
        self._pending = False
        workers = [agent.entry for agent in self._agents.agents()]
        workers += self._agents.loading.values()
        self._gossip.publish(workers, self._agents.engines())
