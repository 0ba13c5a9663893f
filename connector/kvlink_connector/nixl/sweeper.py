"""Gets the sockets of unloaded agents closed.

Each of NIXL's pool threads has an endpoint to each remote agent, and NIXL 1.5 finishes closing one
only while that thread has a transfer to run. A sweep gives each one a READ of the agent's own
memory. These are as small as warm-ups, since UCX keeps for good what its longest queue has needed.
"""

import time
from collections.abc import Callable

# After the last unload. There are several, since a socket lasts until its far end has exited.
SWEEP_AFTER = (1.0, 4.0, 16.0)
# Over RDMA a thread must run to send a keepalive, and again when that has timed out.
SWEEP_AFTER_ON_RDMA = tuple(range(5, 305, 5))


class Sweeper:
    def __init__(self, sweep: Callable[[], None]) -> None:
        self._sweep = sweep
        self._due: list[float] = []

    def on_unload(self, on_rdma: bool = False) -> None:
        waits = SWEEP_AFTER_ON_RDMA if on_rdma else SWEEP_AFTER
        due = [time.monotonic() + wait for wait in waits]
        # The nearest sweep stands, or steady churn would put it off for ever.
        self._due = sorted([*self._due[:1], *due, *(at for at in self._due[1:] if at > due[-1])])

    def advance(self) -> float | None:
        """Returns how soon to call again, if at all."""
        if self._due and time.monotonic() >= self._due[0]:
            del self._due[0]
            self._sweep()
        return max(0.0, self._due[0] - time.monotonic()) if self._due else None
