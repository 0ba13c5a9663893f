"""Ends the reads from a prefiller that has gone silent over TCP, by cutting their connection.

NIXL cannot cancel a READ. The kernel of a frozen prefiller keeps the connection for ever, and Linux
gives up one that is cut off only after 15 minutes. RDMA gives up by itself.
"""

from collections.abc import Callable, Iterable, Mapping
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
    seconds: float = 0.0
    probe: Transfer | None = None


class Watchdog:
    """It judges each of the prefiller's ranks apart, by the bytes that come, and not by READs."""

    def __init__(
        self, connections: Mapping[str, Connection], probe: Callable[[RemoteTable], Transfer]
    ) -> None:
        self._connections = connections
        self._probe = probe
        self._silences: dict[Connection, _Silence] = {}

    def look(self, links: Iterable[Link], now: float) -> dict[Link, str]:
        """Takes the links whose reads may be stuck. Returns those that it has cut, and why."""
        before, self._silences, cut = self._silences, {}, {}
        for link in links:
            for table in link.remote.tables if link.remote else ():
                connection = self._connections.get(table.agent)
                if connection is None or (received := connection.received()) is None:
                    continue
                silence = _Silence(received, now)
                if connection in before and before[connection].received == received:
                    silence = before.pop(connection)
                if self._has_run_out(silence, table, now):
                    connection.cut()
                    cut[link] = f"the prefiller has sent nothing for {SILENCE_LIMIT:g} s"
                    before[connection] = silence
                else:
                    self._silences[connection] = silence
        for silence in before.values():
            if silence.probe:
                silence.probe.abandon()
        return cut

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
