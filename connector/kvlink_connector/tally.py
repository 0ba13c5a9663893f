"""A process's running totals, which its sidecar exports."""

import threading
import time
from bisect import bisect_left
from collections import deque

from kvlink_proto.loads import clip
from kvlink_proto.metrics import BUCKETS, Metric
from kvlink_proto.v1.engine_pb2 import LoadReport, LoadResult, Series, Totals

MAX_UNSENT_LOADS = 1000


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._series: dict[tuple[str, tuple[str, ...]], list[float]] = {}
        self._causes: dict[str, str] = {}
        self._loads: deque[tuple[float, LoadReport]] = deque(maxlen=MAX_UNSENT_LOADS)
        self.changed = False

    def count(self, metric: Metric, *labels: str, amount: int = 1) -> None:
        with self._lock:
            self._values(metric, labels)[0] += amount

    def observe(self, metric: Metric, seconds: float, *labels: str) -> None:
        with self._lock:
            values = self._values(metric, labels)
            values[bisect_left(BUCKETS, seconds)] += 1
            values[-1] += seconds

    def blame(self, result: str, request_id: str, prefiller: object, cause: object) -> None:
        """Notes a load that did not go well, for `kvlink loads`. Each text may quote a client."""
        report = LoadReport(
            request_id=clip(request_id),
            prefiller=clip(prefiller),
            result=LoadResult.Value(f"LOAD_RESULT_{result.upper()}"),
            cause=clip(cause),
        )
        with self._lock:
            self._loads.append((time.monotonic(), report))
            self._causes[result], self.changed = report.cause, True

    def take(self) -> Totals:
        with self._lock:
            causes, self._causes, self.changed = self._causes, {}, False
            loads = [self._loads.popleft() for _ in range(len(self._loads))]
            for at, report in loads:
                report.age_seconds = time.monotonic() - at
            return Totals(
                causes=causes,
                loads=[report for _, report in loads],
                series=[
                    Series(metric=name, labels=labels, values=values)
                    for (name, labels), values in self._series.items()
                ],
            )

    def _values(self, metric: Metric, labels: tuple[str, ...]) -> list[float]:
        self.changed = True
        return self._series.setdefault((metric.name, labels), [0.0] * metric.width)
