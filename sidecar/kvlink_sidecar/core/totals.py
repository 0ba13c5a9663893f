"""Adds up the running totals that workers and schedulers report."""

import itertools
from collections import Counter, OrderedDict, deque

from kvlink_proto.metrics import ENGINE_METRICS, LEASE_RELEASES, PREFIX_TOKENS, READS
from kvlink_proto.v1.engine_pb2 import Totals

# The totals of a process that has gone stay apart for a while, in case it attaches again.
MAX_DEPARTED = 256
WINDOW = 600.0  # How far back `lately` looks.
SLICE = 10.0

SeriesKey = tuple[str, tuple[str, ...]]
Values = dict[SeriesKey, list[float]]

_WIDTHS: dict[SeriesKey, int] = {
    (metric.name, labels): metric.width
    for metric in ENGINE_METRICS
    for labels in itertools.product(*metric.labels.values())
}
_KEYS = {metric.name: [k for k in _WIDTHS if k[0] == metric.name] for metric in ENGINE_METRICS}
_WATCHED = _KEYS[READS.name] + _KEYS[LEASE_RELEASES.name] + _KEYS[PREFIX_TOKENS.name]
_CAUSES = *READS.labels["result"], "unfetched"


class TotalsBook:
    def __init__(self) -> None:
        self._attached: dict[str, Values] = {}
        self._departed: OrderedDict[str, Values] = OrderedDict()
        self._folded: Values = {key: [0.0] * width for key, width in _WIDTHS.items()}
        self._slices: deque[tuple[float, Counter[SeriesKey]]] = deque(maxlen=int(WINDOW / SLICE))
        self.causes: dict[str, str] = {}  # By a read's result, the latest.

    def on_totals(self, session: str, totals: Totals, now: float) -> None:
        reported = {(s.metric, tuple(s.labels)): list(s.values) for s in totals.series}
        self._departed.pop(session, None)
        values = {k: v for k, v in reported.items() if _WIDTHS.get(k) == len(v)}
        before, self._attached[session] = self._attached.get(session, values), values
        if not self._slices or now - self._slices[-1][0] >= SLICE:
            self._slices.append((now, Counter()))
        for key in _WATCHED:
            self._slices[-1][1][key] += round(values.get(key, [0])[0] - before.get(key, [0])[0])
        self.causes |= {r: totals.causes[r] for r in _CAUSES if r in totals.causes}

    def lately(self, name: str, now: float) -> Counter[str]:
        """What a watched counter has grown by within the window, by its one label."""
        grown: Counter[SeriesKey] = sum(
            (counts for at, counts in self._slices if now - at < WINDOW), Counter()
        )
        return Counter({labels[0]: count for (of, labels), count in grown.items() if of == name})

    def of_session(self, session: str, name: str, *labels: str) -> int:
        """The series with these labels, or the sum of all. Each scrape asks, for each engine."""
        if not (values := self._attached.get(session)):
            return 0
        keys = [(name, labels)] if labels else _KEYS[name]
        return round(sum([values[key][0] for key in keys if key in values]))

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
