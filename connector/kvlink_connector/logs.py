"""The connector's log, which is part of vLLM's."""

import logging
import time

log = logging.getLogger("vllm.kvlink")

QUIET_FOR = 10.0


class RateLimitedWarnings:
    """For faults that every request may hit: one line for each kind, now and then."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def warn(self, kind: str, message: str, *arguments: object) -> None:
        now = time.monotonic()
        if now >= self._quiet_until.get(kind, now):
            self._quiet_until[kind] = now + QUIET_FOR
            log.warning(message, *arguments)
