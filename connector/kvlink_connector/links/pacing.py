"""Spreads out the work that no request waits for, while the engine is stepping.

A load locks the agent and takes the GIL, so several in a row would all fall into one step.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

REST_FACTOR = 2.0
LONGEST_REST = 0.25
STEPPING_WITHIN = 0.25


class Pacing:
    def __init__(self) -> None:
        self._last_step = -STEPPING_WITHIN
        self._rest_until = 0.0

    def on_step(self) -> None:
        self._last_step = time.monotonic()

    def rest_left(self) -> float:
        return max(0.0, self._rest_until - time.monotonic())

    @contextmanager
    def working(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        if started - self._last_step < STEPPING_WITHIN:
            ended = time.monotonic()
            self._rest_until = ended + min(REST_FACTOR * (ended - started), LONGEST_REST)
