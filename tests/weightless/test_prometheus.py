"""A real Prometheus, with the shipped config, rules and dashboard, on a fleet under traffic."""

import re
import subprocess

from rig.apis import health_endpoint
from rig.certificates import Authority
from rig.clone import run
from rig.engines import assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.processes import http
from rig.programs import need
from rig.prometheus import FOLDER, Prometheus, selectors, shipped_queries
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for


def unexpected(alert):
    """The test's certificates last only days."""
    return alert["labels"]["alertname"] != "KVLinkCertificateExpiring"


def test_the_rules_pass_their_unit_tests_and_the_sample_config_is_valid():
    need("promtool")
    assert "SUCCESS" in run("promtool", "test", "rules", FOLDER / "alerts_test.yml")
    assert "21 rules found" in run("promtool", "check", "config", FOLDER / "prometheus.yml")


@newest_only
def test_every_shipped_query_is_valid_and_finds_its_series(weightless):
    need("prometheus", "promtool")
    tls = "--tls-dir", Authority(weightless.folder / "ca").issue("tls")
    node_p = weightless.sidecar("node-p", *tls)
    node_d = weightless.sidecar("node-d", *tls, join=node_p)
    prometheus = Prometheus(weightless, node_p, patient=True)
    api, values = prometheus.api, prometheus.values
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    seeds = iter(range(10**6))

    def read():
        assert_loaded(decoder.run(tokens := prompt(next(seeds)), prefiller.prefill(tokens)), tokens)

    wait_for(lambda: read() or values('sum(rate(kvlink_reads_total{result="ok"}[1m])) > 0'))
    count = [next(seeds)]
    wait_equal(lambda: values("sum(kvlink_reads_total)"), count)
    wait_equal(lambda: values('sum(kvlink_lease_releases_total{cause="read"})'), count)
    assert values('up{job="kvlink"}') == [1, 1]
    with health_endpoint() as one, health_endpoint() as other:
        for role, endpoint in ("prefiller", one), ("decoder", other):
            extra = {"kvlink_http_address": endpoint.address}
            getattr(weightless, role)(node_d, role, extra=extra)
        start_feed(weightless, node_d, "llm-d", weightless.folder / "endpoints")
        labelled = 'up{job="vllm", node="node-d", pool="default", model!=""}'
        wait_equal(lambda: prometheus.by("role", labelled), {"prefill": 1, "decode": 1})

        # These engines have no metrics of vLLM's, so serve/test_set_up.py looks for those.
        for query in shipped_queries():
            values(query)  # An invalid one is an HTTP error.
            assert selectors(query), query
            for selector in selectors(query):
                if not re.match(r"\w+:|smg_|vllm_router_", selector):
                    wait_for(lambda s=selector: values(s), f"a series that matches {selector}")
        assert [*filter(unexpected, api("alerts")["alerts"])] == []
    for node in node_p, node_d:
        page = http.open(f"http://{node.metrics_address}/metrics").read()
        lint = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
        assert (lint.returncode, lint.stderr) == (0, b"")
