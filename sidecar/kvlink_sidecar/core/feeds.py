"""What a sidecar knows of feeds: its own feeds' reports, and the nodes with others. Sans-IO."""

from collections.abc import Mapping

from kvlink_proto.v1.serving_pb2 import FeedReport
from kvlink_sidecar.core.gossip.members import Member

# By then vllm-router has forgotten what a feed that died had told it.
FEED_TIMEOUT = 6.0
# A sidecar that has restarted or been frozen says that it has no feed, until its feed calls.
HOST_LINGER = 3.0


def missing_roles(report: FeedReport) -> list[str]:
    """What a feed would have to offer for its router to serve: a replica, or both of a pair."""
    offered = {standing.role for standing in report.engines.values() if not standing.reason}
    if not report.decided or "replica" in offered:
        return []
    if {standing.role for standing in report.engines.values()} - {""} == {"replica"}:
        return ["replica"]
    return [role for role in ("prefill", "decode") if role not in offered]


class FeedBook:
    def __init__(self) -> None:
        # A host that is dead stays, since its feed may well be running.
        self.hosts: dict[str, float | None] = {}  # With the time at which each stops counting.
        self.none_since: float | None = None  # Set while the cluster has lost its last feed.
        self._reports: dict[str, tuple[FeedReport, float]] = {}

    def reports(self) -> list[FeedReport]:
        return [report for report, _ in self._reports.values()]

    def heard_since(self, then: float) -> bool:
        return any(at > then for _, at in self._reports.values())

    def on_report(self, report: FeedReport, now: float) -> None:
        self._reports[report.id] = report, now

    def on_members(self, changes: Mapping[str, Member | None], now: float) -> None:
        for name, member in changes.items():
            if member and member.record.has_feed:
                self.hosts[name] = None
            elif name in self.hosts and self.hosts[name] is None:
                self.hosts[name] = now + HOST_LINGER

    def tick(self, now: float) -> None:
        self._reports = {id_: r for id_, r in self._reports.items() if now < r[1] + FEED_TIMEOUT}
        hosts = {name: end for name, end in self.hosts.items() if end is None or now < end}
        if self.hosts:
            self.hosts, self.none_since = hosts, None if hosts else now
