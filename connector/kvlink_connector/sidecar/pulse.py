"""What a scheduler says of its work, by which a sidecar sees it hang and a drain sees it rest."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean

from kvlink_proto.v1.engine_pb2 import Activity

STEPS_KEPT, FEWEST_STEPS, MOST_KINDS, KEPT_FOR = 12, 6, 16, 300.0


def kind_of_step(requests: Sequence[tuple[int, int]]) -> str:
    """Takes each one's new and earlier tokens. Work of one kind differs by less than twofold."""
    tokens, context = (sum(counts) for counts in zip(*requests, strict=True))
    attention = sum(new * (earlier + new // 2) for new, earlier in requests)
    return "/".join(
        str(n.bit_length()) for n in (len(requests), tokens, tokens + context, attention)
    )


class Pulse:
    def __init__(self) -> None:
        self._stepped = self._stirred = time.monotonic()
        self._arrivals: dict[str, float] = {}
        self._returned = 0.0
        self._times: dict[str, tuple[float, deque[float]]] = {}  # By kind, the latest last.

    def on_returned(self, kind: str, scheduled: float, now: float) -> float:
        """Returns how long the step took, without its wait for the one before it."""
        seconds, self._returned = now - max(scheduled, self._returned), now
        if kind:
            _, times = self._times.pop(kind, (now, deque(maxlen=STEPS_KEPT)))
            times.append(seconds)
            self._times[kind] = now, times
            if len(self._times) > 8 * MOST_KINDS:
                del self._times[next(iter(self._times))]
        return seconds

    def on_step(self) -> None:
        self._stepped = time.monotonic()

    def on_arrival(self, request_id: str, reached_api: float) -> None:
        """`reached_api` is on the wall clock, which may be set back while the request runs."""
        self._stepped = self._stirred = now = time.monotonic()
        self._arrivals[request_id] = now - max(0, time.time() - reached_api)

    def on_end(self, request_id: str) -> None:
        self._stepped = self._stirred = time.monotonic()
        self._arrivals.pop(request_id, None)

    def on_drain(self) -> None:
        self._stirred = time.monotonic()

    def take(self, requests: int, due_a_step: bool, prefills: Iterable[str]) -> Activity:
        now = time.monotonic()
        if not due_a_step:  # Or the end of a long pause would look like a hang.
            self._stepped = now
        oldest = min((self._arrivals.get(request_id, now) for request_id in prefills), default=now)
        recent = (
            (k, [*times]) for k, (at, times) in self._times.copy().items() if now < at + KEPT_FOR
        )
        known = [(kind, times) for kind, times in recent if len(times) >= FEWEST_STEPS]
        return Activity(
            # The two slowest may have compiled a kernel, or met a pause.
            step_seconds={kind: fmean(sorted(times)[:-2]) for kind, times in known[-MOST_KINDS:]},
            requests=requests,
            still_seconds=now - self._stepped,
            quiet_seconds=now - self._stirred,
            oldest_prefill_seconds=max(0, now - oldest),
        )
