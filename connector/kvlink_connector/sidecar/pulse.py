"""What a scheduler says of its work, by which a sidecar sees it hang and a drain sees it rest."""

import time
from collections.abc import Iterable

from kvlink_proto.v1.engine_pb2 import Activity


class Pulse:
    def __init__(self) -> None:
        self._stepped = self._stirred = time.monotonic()
        self._arrivals: dict[str, float] = {}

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
        return Activity(
            requests=requests,
            still_seconds=now - self._stepped,
            quiet_seconds=now - self._stirred,
            oldest_prefill_seconds=max(0, now - oldest),
        )
