"""The metrics that engines count and sidecars export."""

from dataclasses import dataclass, field

from kvlink_proto import transports

# Changing these bounds changes the meaning of `Series.values`, so it needs a new metric.
BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


@dataclass(frozen=True)
class Metric:
    name: str
    help: str
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    histogram: bool = False

    @property
    def width(self) -> int:
        """How many values one series has."""
        return len(BUCKETS) + 2 if self.histogram else 1


HANDSHAKES = Metric(
    "kvlink_handshakes_total",
    "Links that workers tried to make.",
    {"trigger": ("preconnect", "request"), "result": ("ok", "error")},
)
HANDSHAKE_DURATION = Metric(
    "kvlink_handshake_duration_seconds",
    "Time in each phase of making a link.",
    {"phase": ("lookup", "load", "probe")},
    histogram=True,
)
REQUEST_WAIT = Metric(
    "kvlink_request_handshake_wait_seconds",
    "Time that each worker's reads waited for a link; zero where it was ready.",
    histogram=True,
)
READS = Metric(
    "kvlink_reads_total",
    "Requests that came to load remote KV.",
    {"result": ("ok", "stale", "failed", "refused")},
)
LEASE_RELEASES = Metric(
    "kvlink_lease_releases_total",
    "Leases whose blocks the prefiller freed.",
    {"cause": ("read", "read_failed", "aborted", "decoder_gone", "expired", "unused")},
)
UNFENCED_READS = Metric(
    "kvlink_unfenced_reads_total",
    "Reads from or by a stock engine, which no fence covers.",
    {"side": ("decoder", "prefiller")},
)
WITHOUT_PARAMS = Metric(
    "kvlink_requests_without_params_total",
    "Requests that came to a kv_consumer with no KV to load.",
)
READ_BYTES = Metric(
    "kvlink_read_bytes_total", "KV that workers have loaded.", {"transport": transports.ALL}
)
PREFIX_TOKENS = Metric(
    "kvlink_prefix_tokens_total",
    "Prompt tokens that a peer had cached. They are skipped where computing is quicker.",
    {"result": ("loaded", "failed", "skipped")},
)
PROMPT_TOKENS = Metric(
    "kvlink_prompt_tokens_total",
    "Prompt tokens of the engines that fetch prefixes, by where their KV came from.",
    {"source": ("cache", "peer", "computed")},
)
ENGINE_METRICS = (
    HANDSHAKES,
    HANDSHAKE_DURATION,
    REQUEST_WAIT,
    READS,
    LEASE_RELEASES,
    UNFENCED_READS,
    WITHOUT_PARAMS,
    READ_BYTES,
    PREFIX_TOKENS,
    PROMPT_TOKENS,
)
