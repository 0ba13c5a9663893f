"""Tells the sidecar which anchors this engine has, as changes."""

import threading
import time
from array import array
from collections.abc import Callable
from itertools import islice

from kvlink_connector.sidecar.client import SidecarClient
from kvlink_proto.summaries import BEAT, MAX_ANCHORS
from kvlink_proto.v1.engine_pb2 import Event, Summary

# A whole summary follows when the changes have outgrown it, so that sidecars need keep little.
FEWEST_CHANGES, CHANGES_A_MESSAGE = 2048, 8


class SummaryWriter:
    """The step adds and removes, and the client's thread takes the news."""

    def __init__(self, client: SidecarClient, describe: Callable[[], Summary]) -> None:
        self._client, self._describe = client, describe
        self._lock = threading.Lock()
        self._anchors: dict[int, None] = {}
        self._changes: dict[int, bool] = {}
        self._since_whole = 0
        self._queued = False
        self._sent = 0.0

    def add(self, anchor: int) -> None:
        with self._lock:
            self._anchors[anchor], self._changes[anchor] = None, True

    def remove(self, anchor: int) -> None:
        with self._lock:
            del self._anchors[anchor]
            self._changes[anchor] = False

    def send_soon(self) -> None:
        """Busy engines send on a common beat, so that a sidecar wakes once for them all."""
        if self._changes and not self._queued:
            self._queued, now = True, time.monotonic()
            busy = now < self._sent + 2 * BEAT
            self._client.send_by(self._take, now + (-time.time() % BEAT if busy else 0))

    def whole(self) -> Event:
        with self._lock:
            newest = array("Q", islice(reversed(self._anchors), MAX_ANCHORS))
            self._changes, self._since_whole, self._queued = {}, 0, False
        return self._event(whole=True, added=newest.tobytes())

    def _take(self) -> Event:
        self._sent = time.monotonic()
        with self._lock:
            changes, self._changes, self._queued = self._changes, {}, False
        self._since_whole += len(changes) + CHANGES_A_MESSAGE
        if self._since_whole > min(max(FEWEST_CHANGES, len(self._anchors)), MAX_ANCHORS):
            return self.whole()
        added = array("Q", (anchor for anchor, has in changes.items() if has))
        removed = array("Q", (anchor for anchor, has in changes.items() if not has))
        return self._event(added=added.tobytes(), removed=removed.tobytes())

    def _event(self, whole: bool = False, added: bytes = b"", removed: bytes = b"") -> Event:
        summary = self._describe()
        summary.whole, summary.added, summary.removed = whole, added, removed
        return Event(summary=summary)
