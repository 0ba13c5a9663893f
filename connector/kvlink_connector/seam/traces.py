"""Adds a load's spans to its request's trace, through vLLM's own tracer.

The scheduler makes them, as workers have no trace context, and under Ray no tracer.
"""

import time
from typing import Any

from vllm import tracing

from kvlink_connector.wire.messages import Timing

MAX_TEXT_LENGTH = 1024


class Traces:
    def __init__(self, vllm_config: Any) -> None:
        self._on = bool(vllm_config.observability_config.otlp_traces_endpoint)
        self.followed: dict[str, Any] = {}  # Each request's trace context, by its id.

    def follow(self, request: Any) -> None:
        if self._on and request.trace_headers:
            self.followed[request.request_id] = tracing.extract_trace_context(request.trace_headers)

    def forget(self, request_id: str) -> None:
        self.followed.pop(request_id, None)

    def on_refusal(self, request_id: str, prefiller: object, cause: Exception) -> None:
        """Both may quote a client's params, which can hold anything."""
        if request_id in self.followed:
            facts = {"prefiller": _text(prefiller), "error": _text(cause)}
            self._add(request_id, "refusal", now := time.time_ns(), now, facts)

    def on_timing(self, timing: Timing) -> None:
        """A load that failed ends in the phase that has the cause."""
        for name, start, end in (spans := timing.spans()):
            facts: dict[str, str | int] = {"prefiller": timing.prefiller}
            if name == "read":
                facts["bytes"] = timing.bytes
            if timing.error and name == spans[-1][0]:
                facts["error"] = timing.error
            self._add(timing.request_id, name, start, end, facts)

    def _add(self, request_id: str, name: str, start: int, end: int, facts: dict[str, Any]) -> None:
        if (context := self.followed.get(request_id)) is not None:
            attributes = {f"kvlink.{key}": value for key, value in facts.items()}
            tracing.instrument_manual(f"kvlink.{name}", start, end, attributes, context)


def _text(value: object) -> str:
    return str(value)[:MAX_TEXT_LENGTH].encode(errors="replace").decode()
