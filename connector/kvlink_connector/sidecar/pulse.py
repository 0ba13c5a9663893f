"""What a scheduler says of its work, by which a sidecar sees it hang and a drain sees it rest."""

import time

from kvlink_proto.v1.engine_pb2 import Activity


class Pulse:
    def __init__(self) -> None:
        self._stepped = self._stirred = time.monotonic()

    def on_step(self) -> None:
        self._stepped = time.monotonic()

    def on_request(self) -> None:
        """A request has arrived or ended."""
        self._stepped = self._stirred = time.monotonic()

    def on_drain(self) -> None:
        self._stirred = time.monotonic()

    def take(self, requests: int, due_a_step: bool, oldest_prefill: float | None) -> Activity:
        """`oldest_prefill` is when it arrived, on the wall clock."""
        now = time.monotonic()
        return Activity(
            requests=requests,
            still_seconds=now - self._stepped if due_a_step else 0,
            quiet_seconds=now - self._stirred,
            oldest_prefill_seconds=max(0, time.time() - oldest_prefill) if oldest_prefill else 0,
        )
