"""Keeps the connection of a closed link for the next link to that prefiller, until it has died.

UCX never frees a connection that is closed in good order. To close it by force would break the
prefiller's own link to this engine, if it has one, since UCX gives the two one connection. But it
does free a connection that has failed, and a probe now and then finds those.
"""

import time
from collections.abc import Callable, Iterable

from kvlink_connector.nixl.agent import Agent
from kvlink_connector.wire.fence import RemoteTable, Transfer
from kvlink_connector.wire.messages import Payload

PROBE_INTERVAL = 10.0


class Keeper:
    def __init__(self, agent: Agent, probe: Callable[[RemoteTable], Transfer]) -> None:
        self._agent = agent
        self._probe = probe
        self._tables: dict[bytes, RemoteTable] = {}  # By agent, as are the probes.
        self._probes: dict[bytes, Transfer | None] = {}
        self._deregistrations = agent.deregistrations
        self._next_round = 0.0

    def before_load(self, ranks: Iterable[Payload]) -> None:
        """No link is to begin on a connection that is known to be broken, or is about to be."""
        self.follow_sleep()
        # A stock prefiller has only its KV cache to probe, which may be gone when it sleeps.
        for rank in (rank for rank in ranks if rank.fence_slots):
            if (name := self._agent.known_as(rank.family.encode())) in self._probes:
                self._check(name)
                self._forget(name)
            self._tables[name] = rank.table(name)

    def follow_sleep(self) -> None:
        """The readers of an engine that has slept must load it anew, and so will close these."""
        if self._deregistrations != self._agent.deregistrations:
            self._deregistrations = self._agent.deregistrations
            for name in list(self._probes):
                self._drop(name)

    def after_unload(self) -> None:
        """Also for after a load that has failed."""
        for name in self._agent.idle.keys() - self._probes.keys():
            self._probes[name] = None
            self._check(name)
        known = self._agent.loaded | self._agent.idle.keys()
        for name in self._tables.keys() - known:
            self._forget(name)

    def advance(self) -> float | None:
        """Returns how long until it has more to do."""
        if not self._probes:
            return None
        if time.monotonic() >= self._next_round:
            self._next_round = time.monotonic() + PROBE_INTERVAL
            for name in list(self._probes):
                self._check(name)
        return max(0.0, self._next_round - time.monotonic())

    def stop(self) -> None:
        for name in list(self._probes):
            self._forget(name)

    def _check(self, name: bytes) -> None:
        if self._agent.on_libfabric:  # It frees nothing, and a silent peer would block the agent.
            return
        connection = self._agent.connections.get(name)
        try:
            if name not in self._tables or (connection and connection.received() is None):
                self._drop(name)
            elif (probe := self._probes[name]) is None or probe.done():
                self._probes[name] = probe = self._probe(self._tables[name])
                probe.done()
        except ConnectionError:
            self._drop(name)

    def _drop(self, name: bytes) -> None:
        self._forget(name)
        self._agent.drop(name)

    def _forget(self, name: bytes) -> None:
        self._tables.pop(name, None)
        if probe := self._probes.pop(name, None):
            probe.abandon()
