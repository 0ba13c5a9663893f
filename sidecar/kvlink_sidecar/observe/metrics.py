"""/metrics, /targets, /healthz and /readyz."""

import asyncio
import itertools
import json
import socket
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvlink_proto import transports
from kvlink_proto.address import Address
from kvlink_proto.metrics import BUCKETS, ENGINE_METRICS
from kvlink_proto.v1.record_pb2 import ROLE_KV_CONSUMER, ROLE_REPLICA
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.errors import cannot_listen
from kvlink_sidecar.observe import listings
from kvlink_sidecar.observe.absence import offered
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.observe.targets import targets
from kvlink_sidecar.observe.tcp_server import BoundedTCPServer
from kvlink_sidecar.tls.credentials import Credentials

LOOP_TIMEOUT = 2.0
_JSON, _TEXT = "application/json", "text/plain; version=0.0.4; charset=utf-8"
_GAUGE_HELP = {
    "nodes": "Members of the cluster.",
    "engines": "Engines in the cluster.",
    "agents": "NIXL agents on this node.",
    "links": "Pairs of engines with a reader on this node.",
    "leases": "Leases of this node's prefillers.",
}


class NodeCollector(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        for listing, counts in listings.census(self._node).items():
            gauge = GaugeMetricFamily(f"kvlink_{listing}", _GAUGE_HELP[listing], labels=["state"])
            for state, count in counts.items():
                gauge.add_metric([state], count)
            yield gauge
        yield from self._of_transports()
        yield from (self._offered_engines(), self._held_kv())
        sums = self._node.totals.sums()
        for metric in ENGINE_METRICS:
            series = {labels: v for (name, labels), v in sums.items() if name == metric.name}
            if metric.histogram:
                histogram = HistogramMetricFamily(metric.name, metric.help, labels=[*metric.labels])
                for labels, (*counts_by_bucket, total) in series.items():
                    bounds = [*map(str, BUCKETS), "+Inf"]
                    buckets = zip(bounds, itertools.accumulate(counts_by_bucket), strict=True)
                    histogram.add_metric(labels, list(buckets), total)
                yield histogram
            else:
                counter = CounterMetricFamily(metric.name, metric.help, labels=[*metric.labels])
                for labels, (value,) in series.items():
                    counter.add_metric(labels, value)
                yield counter

    def _offered_engines(self) -> Metric:
        """A role that no feed here needs has no series, so that 0 always means a fault."""
        gauge = GaugeMetricFamily(
            "kvlink_offered_engines", "Engines that this node's feeds offer.", labels=["role"]
        )
        counts = Counter(offered(self._node).values())
        missing = map(self._node.missing_roles, self._node.feeds.reports())
        for role in sorted(set(counts).union(*missing)):
            gauge.add_metric([role], counts[role])
        return gauge

    def _held_kv(self) -> Metric:
        gauge = GaugeMetricFamily(
            "kvlink_held_kv_ratio",
            "The share of a prefiller's KV cache that is held for decoders; this node's mean.",
            labels=["pool", "model"],
        )
        shares, now = defaultdict(list), time.monotonic()
        for session, entry in self._node.agents.schedulers.items():
            activity = self._node.pulses.activity(session, now)
            prefills = entry.profile.role not in (ROLE_KV_CONSUMER, ROLE_REPLICA)
            if prefills and activity and activity.HasField("held_kv_share"):
                shares[entry.profile.pool, entry.served_model].append(activity.held_kv_share)
        for labels, of_each in shares.items():
            gauge.add_metric(labels, statistics.fmean(of_each))
        return gauge

    def _of_transports(self) -> Iterator[Metric]:
        links = listings.ready(listings.links(self._node))
        counts = GaugeMetricFamily(
            "kvlink_ready_links", "Ready links, by transport.", labels=["transport", "chosen"]
        )
        rates = GaugeMetricFamily(
            "kvlink_link_bandwidth_bytes_per_second",
            "Of this node's links, or 0 while none is known.",
            labels=["transport", "link"],
        )
        typical = listings.typical_rates(links)
        for transport in transports.ALL:
            its = [link for link in links if link.transport == transport]
            for chosen in True, False:
                count = sum(link.transport_chosen == chosen for link in its)
                counts.add_metric([transport, str(chosen).lower()], count)
            firm = [link.bytes_per_second for link in its if link.bandwidth_is_firm]
            rates.add_metric([transport, "median"], typical.get(transport, 0))
            rates.add_metric([transport, "slowest"], min(firm, default=0))
        yield from (counts, rates)


class SecurityCollector(Collector):
    def __init__(self, refusals: Refusals, credentials: Credentials | None) -> None:
        self._refusals = refusals
        self._credentials = credentials

    def collect(self) -> Iterator[Metric]:
        refusals = CounterMetricFamily(
            "kvlink_refusals_total", "Refusals by this sidecar, or of it.", labels=["cause"]
        )
        for cause, count in self._refusals.counts.items():
            refusals.add_metric([cause], count)
        yield refusals
        if self._credentials:
            expiry = GaugeMetricFamily(
                "kvlink_certificate_expiry_timestamp_seconds",
                "When the certificate in use, and its CA's, expire.",
                labels=["certificate"],
            )
            for certificate, end in self._credentials.expiry.items():
                expiry.add_metric([certificate], end.timestamp())
            yield expiry


class MetricsServer(BoundedTCPServer):
    """Answers on threads, and asks the event loop for each answer, so a hung loop shows."""

    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, address: Address) -> None:
        if address.wildcard and not socket.has_dualstack_ipv6():
            address = replace(address, host="0.0.0.0")  # So that [::] suits every machine.
        self.address_family = address.family
        try:
            super().__init__((address.host, address.port), _Handler)
        except OSError as error:
            raise cannot_listen("--metrics-listen", address, error) from None
        self.address = replace(address, port=self.socket.getsockname()[1])
        self._loop = asyncio.get_running_loop()
        self._registry = CollectorRegistry()
        self._node: Node | None = None

    def serve(self, node: Node, *more: Collector) -> None:
        self._node = node
        for collector in NodeCollector(node), *more:
            self._registry.register(collector)
        ProcessCollector(registry=self._registry)
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()

    def close(self) -> None:
        if self._node is not None:
            self.shutdown()
        self.server_close()

    def answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        try:
            pending = asyncio.run_coroutine_threadsafe(self._answer(path), self._loop)
            return pending.result(LOOP_TIMEOUT)
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"the event loop does not answer\n"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A scraper that hangs up is no fault.
            super().handle_error(request, client_address)

    async def _answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self._registry)
        # On an error Prometheus keeps its targets, where a short list would drop them.
        if path in ("/readyz", "/targets") and not (self._node and self._node.gossip.joined):
            return HTTPStatus.SERVICE_UNAVAILABLE, b"joining\n"
        if path == "/targets" and self._node:
            return HTTPStatus.OK, json.dumps(targets(self._node)).encode()
        if path in ("/healthz", "/readyz"):
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.NOT_FOUND, b"try /metrics, /targets, /healthz or /readyz\n"


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        status, body = self.server.answer(path := self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", _JSON if path == "/targets" else _TEXT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not news."""
