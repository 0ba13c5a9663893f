"""Runs a decoder's reads on a thread of their own, so that no step waits for NIXL.

To post a long scattered READ takes NIXL tens of milliseconds or more, with the GIL free.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvlink_connector.load.worker import LoadWorker, Verdict
from kvlink_connector.wire.messages import Heard

# An engine that has nothing else to do sleeps 1 ms between steps. For this long after a read
# has begun or posted, it waits for a verdict instead, and so leaves the GIL to this thread.
IDLE_WAIT = 0.006

Call = Callable[[LoadWorker, float], None]  # It gets the time.


class ReadThread:
    """Its methods are for the engine's step. Only the thread, or a `paused` block, has `worker`."""

    def __init__(
        self,
        worker: LoadWorker,
        prepare: Callable[[], None],
        listen: Callable[[float], float | None] | None = None,
    ) -> None:
        """The thread calls `prepare` once, and `listen` by the time that this last returned."""
        self._worker = worker
        self._prepare, self._listen = prepare, listen
        self._must_begin = listen is not None  # With the first step, and with no call.
        self._calls: deque[Call] = deque()
        self._turn = threading.RLock()
        self._work = threading.Event()
        self._decided = threading.Event()
        self._open: set[str] = set()  # The requests that are owed a verdict.
        self._last_start = 0.0
        self._error: Exception | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kvlink-reads", daemon=True)
        self._thread.start()

    @property
    def has_reads(self) -> bool:
        return bool(self._open)

    def hand_over(self, call: Call) -> None:
        """The thread makes the calls in order, at the latest after `wake`."""
        self._calls.append(call)

    def call(self, call: Call) -> None:
        """For any thread."""
        self.hand_over(call)
        self.wake()

    def wake(self, in_any_case: bool = False) -> None:
        if self._calls or in_any_case:
            self._work.set()

    def start(self, request_id: str, loads: bool) -> None:
        if loads:
            self._open.add(request_id)
            self._last_start = time.monotonic()
        self.hand_over(lambda worker, now: worker.start(request_id, loads, now))

    def abort(self, request_ids: set[str]) -> None:
        if aborted := self._open & request_ids:
            self.call(lambda worker, now: worker.on_aborted(aborted, now))

    def take_verdicts(self, idle: bool) -> list[Verdict]:
        if self._error:
            raise RuntimeError("KVLink's thread for reads has failed") from self._error
        if not self._open:
            return []
        verdicts = self._worker.verdicts
        self._decided.clear()
        if idle and not verdicts:
            latest = max(self._last_start, self._worker.last_posted)
            self._decided.wait(latest + IDLE_WAIT - time.monotonic())
        taken = [verdicts.popleft() for _ in range(len(verdicts))]
        self._open.difference_update(verdict.request_id for verdict in taken)
        return taken

    def take_heard(self) -> list[tuple[str, Heard]]:
        heard = self._worker.heard
        return [heard.popleft() for _ in range(len(heard))]

    def take_drained(self) -> list[str]:
        drained = self._worker.fetching.drained
        return [drained.popleft() for _ in range(len(drained))]

    def after_step(self, engine_paused: bool) -> None:
        self._worker.engine_paused = engine_paused
        self.wake(in_any_case=self._must_begin)
        self._must_begin = False

    @contextmanager
    def paused(self) -> Iterator[LoadWorker]:
        with self._turn:
            yield self._worker

    def stop(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join()
        self._worker.abandon()

    def _run(self) -> None:
        self._work.wait()
        try:
            if not self._stopping:
                self._prepare()
            while not self._stopping:
                self._work.wait(self._advance())
                self._work.clear()
        except Exception as error:  # Its requests would otherwise wait for ever.
            self._error = error

    def _advance(self) -> float | None:
        """Returns how long to wait."""
        with self._turn:
            while self._calls:
                self._calls.popleft()(self._worker, time.monotonic())
            now = time.monotonic()
            times = [*filter(None, (self._worker.advance(now), self._listen and self._listen(now)))]
        if self._worker.verdicts:
            self._decided.set()
        return min(times) - now if times else None
