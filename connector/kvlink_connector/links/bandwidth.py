"""A link's bandwidth, from the reads that it carries anyway. It has no clock.

A read shares the link with others, and its end is seen only when the engine next looks. So each
gives too low a figure, and the best recent one is the nearest to the truth.
"""

from typing import NamedTuple

WINDOW = 60.0
# Smaller or quicker reads measure latency, and a link's first few measure TCP's slow start.
FIRM_BYTES, FIRM_SECONDS, FIRM_READS = 1 << 20, 0.005, 3


class Moved(NamedTuple):
    bytes: int
    seconds: float  # Until it was seen to have landed.
    at_least: float  # Until it was last seen in flight.


class Rate(NamedTuple):
    bytes_per_second: float = 0.0
    firm: bool = False  # The read was long enough for its timing to be trusted.


class Bandwidth:
    def __init__(self) -> None:
        self.rate = self._best = self._best_before = Rate()
        self._reads = 0
        self._window_ends = 0.0

    def on_read(self, moved: Moved, now: float) -> bool:
        """Returns whether the rate has changed. Only reads age it: an idle link keeps its own."""
        if not (moved.bytes and moved.seconds):
            return False
        if now >= self._window_ends:
            self._best_before, self._best, self._window_ends = self._best, Rate(), now + WINDOW
        self._reads += 1
        timed = moved.bytes >= FIRM_BYTES and moved.at_least >= max(FIRM_SECONDS, moved.seconds / 2)
        self._best = max(self._best, Rate(moved.bytes / moved.seconds, timed))
        best, before = max(self._best, self._best_before), self.rate
        self.rate = best if self._reads >= FIRM_READS else Rate(best.bytes_per_second)
        return self.rate != before

    def on_measured(self, bytes_per_second: float, now: float) -> None:
        self.rate = self._best = Rate(bytes_per_second, firm=True)
        self._best_before, self._window_ends, self._reads = Rate(), now + WINDOW, FIRM_READS
