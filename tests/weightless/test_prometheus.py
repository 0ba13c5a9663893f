"""A real Prometheus, with the shipped config, rules and dashboard, on a fleet under traffic."""

import json
import re
import subprocess

import yaml

from rig.apis import health_endpoint
from rig.certificates import Authority
from rig.clone import run
from rig.engines import assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.processes import ROOT, http
from rig.programs import need
from rig.prometheus import FOLDER, Prometheus
from rig.waiting import wait_equal, wait_for


def shipped_queries():
    (group,) = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    yield from (rule["expr"] for rule in group["rules"])
    for panel in json.loads((ROOT / "deploy/grafana/kvlink.json").read_text())["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")


def selectors(query):
    """Every name that is no function and no operator, with its label matchers."""
    bare = re.sub(r"\b(by|on|ignoring|without|group_left) \([^)]*\)|\[\w+\]", " ", query)
    found = re.findall(r"(?<![\w.])([A-Za-z_]\w*\b(?:\{[^}]*\})?)(\s*\()?", bare)
    return [name for name, call in found if not call and name not in ("and", "or", "unless")]


def test_the_rules_pass_their_unit_tests_and_the_sample_config_is_valid():
    need("promtool")
    assert "SUCCESS" in run("promtool", "test", "rules", FOLDER / "alerts_test.yml")
    assert "15 rules found" in run("promtool", "check", "config", FOLDER / "prometheus.yml")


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
    with health_endpoint() as endpoint:
        weightless.prefiller(node_d, "listed", extra={"kvlink_http_address": endpoint.address})
        wait_equal(lambda: values(f'up{{job="vllm",instance="{endpoint.address}"}}'), [1])

    for query in shipped_queries():
        values(query)  # An invalid one is an HTTP error.
        assert selectors(query), query
        for selector in selectors(query):
            assert values(selector), f"no series matches {selector}"
    (group,) = api("rules")["groups"]
    assert {rule["state"] for rule in group["rules"] if "Certificate" not in rule["name"]} == {
        "inactive"
    }
    for node in node_p, node_d:
        page = http.open(f"http://{node.metrics_address}/metrics").read()
        lint = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
        assert (lint.returncode, lint.stderr) == (0, b"")
