"""That `doctor` and a real Prometheus say what is wrong, and nothing while all is well."""

import json
import signal
from contextlib import ExitStack
from types import SimpleNamespace

from rig.apis import health_endpoint
from rig.engines import assert_computed, load
from rig.marks import newest_only
from rig.model import prompt
from rig.processes import free_port
from rig.prometheus import Prometheus
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for

pytestmark = newest_only
RECOMPUTE = {"policy": "recompute"}


def test_a_fed_fleet_that_starts_loses_a_sidecar_and_a_pod_and_is_drained(weightless):
    router = weightless.sidecar("router")
    nodes = {name: weightless.sidecar(f"node-{name}", join=router) for name in ("P", "P2")}
    down = SimpleNamespace(metrics_address=f"127.0.0.1:{free_port()}")
    prometheus = Prometheus(weightless, down, router, nodes["P2"])
    start_feed(weightless, router, "llm-d", weightless.folder / "endpoints")

    def settles(faults, alerts):
        wait_equal(lambda: set(router.faults("--all")), faults)
        wait_equal(prometheus.all_firing, alerts)

    settles({"serving"}, {"KVLinkNothingOffered"})
    assert prometheus.by("node", 'count by (node) (up{job="kvlink"})') == dict.fromkeys(
        ["router", "node-P", "node-P2"], 1
    )

    with ExitStack() as apis, ExitStack() as api_of_p2:

        def at(stack):
            return {"kvlink_http_address": stack.enter_context(health_endpoint()).address}

        prefiller = weightless.prefiller(nodes["P"], extra=at(apis))
        second = weightless.prefiller(nodes["P2"], "P2", extra=at(api_of_p2))
        decoder = weightless.decoder(router, extra=RECOMPUTE | at(apis))
        load(second, decoder, 1)
        offered = {"prefill": 2, "decode": 1}
        wait_equal(lambda: prometheus.by("role", "kvlink_offered_engines"), offered)

        nodes["P"].process.stop()
        load(prefiller, decoder, 2)
        settles({"stopped"}, {"KVLinkSidecarDown"})
        assert prometheus.values('up{job="kvlink", node="node-P"}') == [0]
        assert "left these engines running: P." in nodes["P2"].faults()["stopped"]
        nodes["P"].start()

        # The pod's prefiller falls silent, as one does whose network has gone.
        wait_for(lambda: prometheus.values('up{job="vllm", node="node-P2"}'))
        second.host.signal(signal.SIGSTOP)
        nodes["P2"].process.kill()
        api_of_p2.close()
        wait_for(lambda: prometheus.values('kvlink_links{state="stalled"} > 0'))
        wait_for(lambda: prometheus.values('kvlink_nodes{state="dead"} > 0'))
        wait_equal(lambda: prometheus.api("alerts")["alerts"], [])
        assert router.tool("doctor", "--all") == []
        assert ("D", "P2", "stalled") in router.links()

        router.run_tool("drain", "P", "--timeout", "0.1", check=False)
        wait_for(lambda: "(it is draining)" in router.faults().get("serving", ""))
        wait_for(lambda: "KVLinkNothingOffered" in prometheus.all_firing())
        assert prometheus.by("role", "kvlink_offered_engines") == {"prefill": 0, "decode": 1}


def test_a_prometheus_that_finds_no_sidecar_says_so(weightless):
    prometheus = Prometheus(weightless, SimpleNamespace(metrics_address=f"127.0.0.1:{free_port()}"))
    wait_equal(prometheus.all_firing, {"KVLinkNotMonitored"})


def test_a_decoder_that_gets_only_short_prompts_and_one_that_gets_replays(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    other = weightless.decoder(node_p, "other", extra=RECOMPUTE)
    decoder = weightless.decoder(node_d, extra=RECOMPUTE)
    for seed in range(21):
        assert_computed(decoder.run(prompt(seed, 8), None), prompt(seed, 8))
    wait_equal(lambda: node_d.metric("kvlink_faults", check="bypassed"), 1)
    assert list(node_d.faults()) == ["bypassed"]

    params = load(prefiller, other, "long")
    wait_equal(lambda: node_d.metric("kvlink_faults", check="bypassed"), 0)
    assert node_d.faults("--all") == {}

    for _ in range(3):
        other.run(prompt("long"), params)
    wait_for(lambda: node_p.metric("kvlink_reads_total", result="stale") == 3)
    (finding,) = json.loads(node_d.run_tool("doctor", "--all", "--json", check=False).stdout)
    assert "counted as stale: its params were sent again" in finding["cause"]
    assert "`kvlink loads --all`" in finding["remedy"]
    listed = node_d.tool("loads", "--all")
    assert [(row["decoder"], row["prefiller"]) for row in listed] == [("other", "P")] * 3
