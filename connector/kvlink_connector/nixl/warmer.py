"""Has each of NIXL's pool threads use a new link before a request makes it.

A READ of 1,024 pieces or more goes to those threads. Each has its own endpoint to the prefiller,
which a probe leaves cold. The threads take turns, so as many such READs in a row reach them all.
The link serves meanwhile, and no engine's start waits for this.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable

from kvlink_connector.wire.fence import RemoteTable, Transfer

START_AFTER = 0.2  # From the latest link, so that a start which waits for links goes first.
GIVE_UP_AFTER = 1.0  # A thread spins while it waits.
POLL = 0.0005


class Warmer:
    def __init__(self, start_read: Callable[[RemoteTable], Transfer]) -> None:
        self._start_read = start_read
        self._queue: deque[tuple[str, RemoteTable]] = deque()
        self._read: Transfer | None = None
        self._reading = ""
        self._start_at = self._deadline = 0.0

    def add(self, incarnation: str, reads: Iterable[RemoteTable]) -> None:
        self._queue += ((incarnation, table) for table in reads)
        self._start_at = time.monotonic() + START_AFTER

    def drop(self, incarnation: str) -> bool:
        """Starts no more READs on a link. Returns whether none is in flight, so it may unload."""
        self._queue = deque(item for item in self._queue if item[0] != incarnation)
        return self._read is None or self._reading != incarnation

    def advance(self) -> float | None:
        """Returns how soon to call again, if at all."""
        if self._read is None and not self._queue:
            return None
        if self._read is None and (wait := self._start_at - time.monotonic()) > 0:
            return wait
        with contextlib.suppress(ConnectionError):  # It is for probes to judge a link.
            if self._read is None:
                self._reading, table = self._queue.popleft()
                self._deadline = time.monotonic() + GIVE_UP_AFTER
                self._read = self._start_read(table)
            if self._read.done():
                self._read = None
                return 0
            if time.monotonic() < self._deadline:
                return POLL
            self._read.abandon()
        self._read = None
        self.drop(self._reading)
        return POLL

    def finish(self) -> None:
        """Starts nothing more, and waits for what is in flight."""
        self._queue.clear()
        while (pause := self.advance()) is not None:
            time.sleep(pause)
