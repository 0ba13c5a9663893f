"""Ends the reads from a prefiller that has gone silent over TCP, by cutting their connection.

NIXL cannot cancel a READ. The kernel of a frozen prefiller keeps the connection for ever, and Linux
gives up one that is cut off only after 15 minutes. RDMA gives up by itself.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from kvlink_connector.links.table import Link
from kvlink_connector.nixl.sockets import Connection
from kvlink_connector.wire.fence import RemoteTable, Transfer

# With the time until a slow read gets its link probed, that ends it within 30 s.
SILENCE_LIMIT = 25.0
ASK_AFTER = 0.5
# Of a longer gap between two looks only this much counts, as this process may have been paused.
LONGEST_GAP = 2.0


@dataclass
class _Silence:
    received: int
    looked: float
    heard: float = 0.0  # When bytes were last seen to come.
    seconds: float = 0.0
    probe: Transfer | None = None


class Watchdog:
    """It judges each of the prefiller's ranks apart, by the bytes that come, and not by READs."""

    def __init__(
        self,
        connections: Callable[[str], Iterable[Connection]],
        probe: Callable[[RemoteTable], Transfer],
    ) -> None:
        self._connections = connections
        self._probe = probe
        self._silences: dict[tuple[str, Connection], _Silence] = {}

    def look(self, links: Iterable[Link], now: float) -> dict[Link, str]:
        """Takes the links whose reads may be stuck. Returns those that it has cut, and why."""
        before, self._silences, cut = self._silences, {}, {}
        ranks = ((link, table) for link in links if link.remote for table in link.remote.tables)
        for link, table in ranks:
            for connection in self._connections(table.agent):
                if (received := connection.received()) is None:
                    continue
                key, silence = (table.agent, connection), _Silence(received, now)
                if key in before and before[key].received == received:
                    silence = before.pop(key)
                elif key in before:
                    silence.heard = now
                if self._has_run_out(silence, table, now):
                    connection.cut()
                    cut[link] = f"the prefiller has sent nothing for {SILENCE_LIMIT:g} s"
                    before[key] = silence
                else:
                    self._silences[key] = silence
        for silence in before.values():
            if silence.probe:
                silence.probe.abandon()
        return cut

    def last_heard(self, link: Link) -> float:
        """When bytes last came from the rank that has been quiet longest, or 0 if unknown."""

        def heard(agent: str) -> float:
            silences = (self._silences.get((agent, each)) for each in self._connections(agent))
            return max((silence.heard for silence in silences if silence), default=0.0)

        return min(heard(table.agent) for table in link.remote.tables) if link.remote else 0.0

    def _has_run_out(self, silence: _Silence, table: RemoteTable, now: float) -> bool:
        """A rank that owes nothing is silent too, so it must also leave a probe unanswered."""
        silence.seconds += min(now - silence.looked, LONGEST_GAP)
        silence.looked = now
        with suppress(ConnectionError):  # Then its reads have ended as well.
            if silence.probe is None and silence.seconds >= ASK_AFTER:
                silence.probe = self._probe(table)
            elif silence.probe is not None and silence.seconds >= SILENCE_LIMIT:
                return not silence.probe.done()
        return False
