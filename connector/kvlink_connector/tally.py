"""A process's running totals, which its sidecar exports."""

import threading
from bisect import bisect_left

from kvlink_proto.metrics import BUCKETS, Metric
from kvlink_proto.v1.engine_pb2 import Series, Totals

MAX_CAUSE_LENGTH = 300


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._series: dict[tuple[str, tuple[str, ...]], list[float]] = {}
        self._causes: dict[str, str] = {}
        self.changed = False

    def count(self, metric: Metric, *labels: str, amount: int = 1) -> None:
        with self._lock:
            self._values(metric, labels)[0] += amount

    def observe(self, metric: Metric, seconds: float, *labels: str) -> None:
        with self._lock:
            values = self._values(metric, labels)
            values[bisect_left(BUCKETS, seconds)] += 1
            values[-1] += seconds

    def blame(self, result: str, cause: object) -> None:
        """Notes why a load came to nothing. The cause may quote a request."""
        text = str(cause)[:MAX_CAUSE_LENGTH].encode(errors="backslashreplace").decode()
        with self._lock:
            self._causes[result], self.changed = text, True

    def take(self) -> Totals:
        with self._lock:
            causes, self._causes, self.changed = self._causes, {}, False
            return Totals(
                causes=causes,
                series=[
                    Series(metric=name, labels=labels, values=values)
                    for (name, labels), values in self._series.items()
                ],
            )

    def _values(self, metric: Metric, labels: tuple[str, ...]) -> list[float]:
        self.changed = True
        return self._series.setdefault((metric.name, labels), [0.0] * metric.width)
