"""What a scheduler says of its work, by which a sidecar sees it hang and a drain sees it rest."""

import time
from collections.abc import Sequence
from typing import Any

from kvlink_proto.v1.engine_pb2 import Activity


class Pulse:
    def __init__(self) -> None:
        self._stepped = self._stirred = time.monotonic()

    def on_step(self) -> None:
        self._stepped = time.monotonic()

    def on_request(self) -> None:
        """One has come or gone."""
        self._stepped = self._stirred = time.monotonic()

    def on_drain(self) -> None:
        self._stirred = time.monotonic()

    def take(self, requests: Sequence[Any], due_a_step: bool) -> Activity:
        now = time.monotonic()
        prefills = (r for r in requests if (r.kv_transfer_params or {}).get("do_remote_decode"))
        oldest = next(prefills, None)
        return Activity(
            requests=len(requests),
            still_seconds=now - self._stepped if due_a_step else 0,
            quiet_seconds=now - self._stirred,
            oldest_prefill_seconds=max(0, time.time() - oldest.arrival_time) if oldest else 0,
        )
