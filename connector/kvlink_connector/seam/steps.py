"""Times vLLM's steps, from their scheduling to their return."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from kvlink_connector.load.speed import LONG_PREFILL
from kvlink_connector.seam import hooks
from kvlink_connector.sidecar.pulse import Pulse, kind_of_step


class StepTimer:
    def __init__(self, scheduler: Any, pulse: Pulse) -> None:
        self.listener: Callable[[Any, float], None] | None = None  # Gets a step and its seconds.
        self._scheduler, self._pulse = scheduler, pulse
        self._in_flight: dict[int, tuple[float, str]] = {}  # When each began, and its kind.
        hooks.wrap(scheduler, "update_from_output", self._on_returned)

    def on_scheduled(self, step: Any, now: float) -> None:
        self._pulse.on_step()
        self._in_flight[id(step)] = now, self._kind_of(step)

    def _kind_of(self, step: Any) -> str:
        """Empty for one whose time says little of the engine's speed."""
        counts, requests = step.num_scheduled_tokens, self._scheduler.requests
        prefilled = step.total_num_scheduled_tokens - len(counts)
        if prefilled < LONG_PREFILL or step.scheduled_encoder_inputs:
            return ""
        return kind_of_step([(n, requests[id_].num_computed_tokens) for id_, n in counts.items()])

    def _on_returned(self, update: hooks.Method, step: Any, *arguments: Any, **options: Any) -> Any:
        now = monotonic()
        scheduled, kind = self._in_flight.pop(id(step), (now, ""))
        seconds = self._pulse.on_returned(kind, scheduled, now)
        if self.listener:
            self.listener(step, seconds)
        return update(step, *arguments, **options)
