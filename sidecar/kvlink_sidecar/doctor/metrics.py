"""`kvlink_faults`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvlink_proto.v1.admin_pb2 import Finding, Severity

_WATCHED_CHECKS = (
    *("seeds", "cluster", "tls", "shut_out", "unreachable"),
    *("ranks", "weights", "hung", "unpaired", "bypassed", "feed", "transport"),
)


class FaultCollector(Collector):
    def __init__(self, find: Callable[[], Iterable[Finding]]) -> None:
        self._find = find

    def collect(self) -> Iterator[Metric]:
        found = Counter(f.check for f in self._find() if f.severity == Severity.SEVERITY_FAULT)
        gauge = GaugeMetricFamily(
            "kvlink_faults", "Faults of kvlink doctor that no other metric shows.", labels=["check"]
        )
        for check in _WATCHED_CHECKS:
            gauge.add_metric([check], found[check])
        yield gauge
