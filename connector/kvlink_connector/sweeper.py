"""Gets the sockets of unloaded agents closed.

Each of NIXL's pool threads has an endpoint to each remote agent, and NIXL 1.5 finishes closing one
only while that thread has a transfer to run. A READ of the agent's own memory, in enough pieces to
reach every thread, gives them one.
"""

import contextlib
import time
from collections.abc import Callable

from kvlink_connector.fence import Transfer

# After the last unload. There are several, since a socket lasts until its far end has exited.
SWEEP_AFTER = (1.0, 4.0, 16.0)
POLL = 0.05


class Sweeper:
    def __init__(self, start_sweep: Callable[[], Transfer]) -> None:
        self._start_sweep = start_sweep
        self._due: list[float] = []
        self._sweep: Transfer | None = None

    def on_unload(self) -> None:
        # The nearest sweep stands, or steady churn would put it off for ever.
        self._due = sorted([*self._due[:1], *(time.monotonic() + wait for wait in SWEEP_AFTER)])

    def advance(self) -> float | None:
        """Returns how soon to call again, if at all."""
        sweep, self._sweep = self._sweep, None
        with contextlib.suppress(ConnectionError):  # A backend may not read its own memory.
            if sweep is None and self._due and time.monotonic() >= self._due[0]:
                del self._due[0]
                sweep = self._start_sweep()
            if sweep is not None and not sweep.done():
                self._sweep = sweep
                return POLL
        return max(0.0, self._due[0] - time.monotonic()) if self._due else None

    def stop(self) -> None:
        if self._sweep is not None:
            self._sweep.abandon()
