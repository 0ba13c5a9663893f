"""Fails one request, and lets the engine go on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.logs import RateLimitedWarnings, log


class Failures:
    def __init__(self, scheduler: Any, absent: AbsentMedia) -> None:
        self.broken: set[str] = set()  # The requests for which KVLink's own code has raised.
        self._scheduler, self._absent = scheduler, absent
        self._warnings = RateLimitedWarnings()

    @contextmanager
    def confined_to(self, request_id: str) -> Iterator[None]:
        """For one request's bookkeeping, where no block depends on it."""
        try:
            yield
        except Exception:
            log.exception("KVLink: giving up request %r after an error of its own", request_id)
            request = self._scheduler.requests.get(request_id)
            if request is None or not request.is_finished():
                self.broken.add(request_id)
                self._fail(request_id)

    def may_compute(self, request: Any, found: int) -> bool:
        """Fails a request that would compute the placeholders of media that it lacks."""
        if request.request_id in self.broken:
            return False
        if not (end := self._absent.end_of(request.request_id)):
            return True
        # Under bounded replay, vLLM computes the last tokens of a hit again.
        hit = max(0, found - self._scheduler.prefix_replay_tokens)
        if request.num_computed_tokens + hit >= end:
            return True
        message = "KVLink: failing request %r, which lacks the media to compute what it cannot load"
        self._warnings.warn("absent media", message, request.request_id)
        self._fail(request.request_id)
        return False

    def _fail(self, request_id: str) -> None:
        """vLLM's own way to fail a request whose media it cannot encode. It acts after a step."""
        self._scheduler.encoder_cache_mismatch_reqs.add(request_id)
