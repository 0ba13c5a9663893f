"""Adds up the running totals that workers and schedulers report."""

import itertools
from collections import OrderedDict

from kvlink_proto.metrics import ENGINE_METRICS
from kvlink_proto.v1.engine_pb2 import Totals

# The totals of a process that has gone stay apart for a while, in case it attaches again.
MAX_DEPARTED = 256

SeriesKey = tuple[str, tuple[str, ...]]
Values = dict[SeriesKey, list[float]]

_WIDTHS: dict[SeriesKey, int] = {
    (metric.name, labels): metric.width
    for metric in ENGINE_METRICS
    for labels in itertools.product(*metric.labels.values())
}


class TotalsBook:
    def __init__(self) -> None:
        self._attached: dict[str, Values] = {}
        self._departed: OrderedDict[str, Values] = OrderedDict()
        self._folded: Values = {key: [0.0] * width for key, width in _WIDTHS.items()}

    def on_totals(self, session: str, totals: Totals) -> None:
        reported = {(s.metric, tuple(s.labels)): list(s.values) for s in totals.series}
        self._departed.pop(session, None)
        self._attached[session] = {k: v for k, v in reported.items() if _WIDTHS.get(k) == len(v)}

    def on_exit(self, session: str) -> None:
        if session in self._attached:
            self._departed[session] = self._attached.pop(session)
        if len(self._departed) > MAX_DEPARTED:
            _add(self._folded, self._departed.popitem(last=False)[1])

    def sums(self) -> Values:
        """Every known series, also those that are still zero."""
        sums = dict(self._folded)
        for values in (*self._attached.values(), *self._departed.values()):
            _add(sums, values)
        return sums


def _add(sums: Values, more: Values) -> None:
    for key, values in more.items():
        sums[key] = [a + b for a, b in zip(sums[key], values, strict=True)]
