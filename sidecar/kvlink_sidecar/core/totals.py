"""Adds up the running totals that workers and schedulers report."""

import itertools
from collections import OrderedDict, deque

from kvlink_proto.metrics import ENGINE_METRICS, LEASE_RELEASES
from kvlink_proto.v1.engine_pb2 import Totals

# The totals of a process that has gone stay apart for a while, in case it attaches again.
MAX_DEPARTED = 256
MAX_EXPIRY_NOTES = 1024
_EXPIRED = LEASE_RELEASES.name, ("expired",)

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
        self._expiries: deque[tuple[float, float]] = deque(maxlen=MAX_EXPIRY_NOTES)

    def on_totals(self, session: str, totals: Totals, now: float) -> None:
        reported = {(s.metric, tuple(s.labels)): list(s.values) for s in totals.series}
        self._departed.pop(session, None)
        values = {k: v for k, v in reported.items() if _WIDTHS.get(k) == len(v)}
        before, self._attached[session] = self._attached.get(session, values), values
        if expired := values.get(_EXPIRED, [0])[0] - before.get(_EXPIRED, [0])[0]:
            self._expiries.append((now, expired))

    def expired_since(self, time: float) -> int:
        return round(sum(count for at, count in self._expiries if at >= time))

    def by_label(self, name: str) -> dict[str, int]:
        """A counter that has one label."""
        return {labels[0]: round(v[0]) for (of, labels), v in self.sums().items() if of == name}

    def on_exit(self, session: str) -> None:
        if session in self._attached:
            self._departed[session] = self._attached.pop(session)
        if len(self._departed) > MAX_DEPARTED:
            _add(self._folded, self._departed.popitem(last=False)[1])

    def sums(self) -> Values:
        """Every known series, also those that are still zero."""
        rows = {key: [values] for key, values in self._folded.items()}
        for session in (*self._attached.values(), *self._departed.values()):
            for key, values in session.items():
                rows[key].append(values)
        return {key: [*map(sum, zip(*found, strict=True))] for key, found in rows.items()}


def _add(sums: Values, more: Values) -> None:
    for key, values in more.items():
        sums[key] = [a + b for a, b in zip(sums[key], values, strict=True)]
