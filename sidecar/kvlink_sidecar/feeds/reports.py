"""What the feeds' reports say of an engine: whether it is offered, or has drained. Sans-IO."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvlink_proto.v1.admin_pb2 import EngineInfo, EngineState
from kvlink_proto.v1.engine_pb2 import Activity
from kvlink_proto.v1.serving_pb2 import FeedReport, Standing
from kvlink_sidecar.core.pulses import HUNG_AFTER, IN_TRANSIT

# A feed whose sidecar is away goes on offering the engine, unless it was killed too. On a machine
# that is still up, only the engine's traffic tells which.
SILENT_FEED_PATIENCE = 30.0


@dataclass(frozen=True)
class FeedReports:
    reports: Sequence[FeedReport]
    silent: Sequence[str]  # The nodes that have a feed, and gave no report.

    def standings(self, address: str) -> list[tuple[str, Standing]]:
        """Each with its router, from the feeds that answer for this API."""
        return [(r.router, r.engines[address]) for r in self.reports if address in r.engines]

    def answer_for(self, address: str) -> bool:
        return bool(address and (self.silent or self.standings(address)))

    def used_lately(self, address: str) -> bool:
        return any(s.unrouted_seconds < SILENT_FEED_PATIENCE for _, s in self.standings(address))

    def own_traffic(self, address: str, ranks: Sequence[Activity | None]) -> str:
        """What there is to wait for, of the engines behind one API. None is one that is silent."""
        for router, standing in self.standings(address):
            if not (standing.draining and standing.unrouted_seconds):
                return f"{router} to forget it"
        heard = [activity for activity in ranks if activity is not None]
        if len(heard) < len(ranks):
            return "word from its scheduler"
        if any(map(hangs, heard)):
            return "its scheduler, which hangs"
        quiet = min(activity.quiet_seconds for activity in heard)
        if self.silent and quiet < SILENT_FEED_PATIENCE:
            nodes, patience = ", ".join(self.silent), f"{SILENT_FEED_PATIENCE:g} s"
            return f"word from the feed on node {nodes}, or for {patience} with no request"
        if count := sum(activity.requests for activity in heard):
            return f"{count} request{'s' * (count > 1)} to end"
        if min(quiet, self._unrouted(address, quiet)) < IN_TRANSIT:
            return "requests that may be on their way"
        return ""

    def coming_traffic(
        self,
        address: str,
        ranks: Sequence[Activity | None],
        prefillers: Mapping[str, Activity | None],
    ) -> str:
        """A router picks the decoder before the prefill, and calls it only after."""
        quiet = min(rank.quiet_seconds if rank else 0 for rank in ranks)
        unrouted = self._unrouted(address, quiet)
        for engine_id, activity in sorted(prefillers.items()):
            if activity is None:
                if unrouted < SILENT_FEED_PATIENCE:
                    return f"word from {engine_id}, or for {SILENT_FEED_PATIENCE:g} s to pass"
            elif not hangs(activity) and activity.oldest_prefill_seconds + IN_TRANSIT > unrouted:
                return f"prefills on {engine_id} that may be meant for it"
        return ""

    def _unrouted(self, address: str, quiet: float) -> float:
        """With no feed's word, the engine is taken to be out of the router since it fell quiet."""
        return min((s.unrouted_seconds for _, s in self.standings(address)), default=quiet)


def hangs(activity: Activity) -> bool:
    return activity.still_seconds > HUNG_AFTER


def why_not_offered(row: EngineInfo, feeds: FeedReports) -> str:
    if row.state == EngineState.ENGINE_STATE_STARTING:
        return "it is starting, or asleep"
    if not row.http_address:
        return "it has no kvlink_http_address"
    if standings := feeds.standings(row.http_address):
        return min(standing.reason for _, standing in standings)
    if feeds.silent:
        return f"no word from the feed on node {', '.join(feeds.silent)}"
    return "no feed serves its model and pool" if feeds.reports else "no feed is running"
