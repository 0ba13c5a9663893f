"""Gets the sockets of unloaded agents closed.

Each of NIXL's pool threads has an endpoint to each remote agent, and NIXL 1.5 finishes closing one
only while that thread has a transfer to run. A sweep gives each one a READ of the agent's own
memory. These are as small as warm-ups, since UCX keeps for good what its longest queue has needed.
"""

import time
from collections.abc import Callable

# After the last unload. There are several, since a socket lasts until its far end has exited.
SWEEP_AFTER = (1.0, 4.0, 16.0)


class Sweeper:
    def __init__(self, sweep: Callable[[], None]) -> None:
        self._sweep = sweep
        self._due: list[float] = []

    def on_unload(self) -> None:
        # The nearest sweep stands, or steady churn would put it off for ever.
        self._due = sorted([*self._due[:1], *(time.monotonic() + wait for wait in SWEEP_AFTER)])

    def advance(self) -> float | None:
        """Returns how soon to call again, if at all."""
        if self._due and time.monotonic() >= self._due[0]:
            del self._due[0]
            self._sweep()
        return max(0.0, self._due[0] - time.monotonic()) if self._due else None
