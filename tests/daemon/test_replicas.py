"""Replicas with real sidecars, feeds and routers. The engines are stand-ins."""

import json
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvlink_proto.v1.engine_pb2 import LINK_STATE_STALLED
from kvlink_proto.v1.record_pb2 import HALT_PAUSED, HALT_UNSPECIFIED
from rig.apis import health_endpoint
from rig.pretend_vllm import PretendEngine
from rig.processes import http
from rig.records import CONSUMER, PRODUCER, REPLICA
from rig.routers import PlainSmg, PlainVllmRouter, Smg, VllmRouter, start_feed
from rig.waiting import wait_equal, wait_for

ROUND_ROBIN = "--policy", "round_robin"


@pytest.fixture
def site(fleet):
    """A node, and a way to start an engine and its API there."""

    def start(name, role=REPLICA, at=None, **options):
        api = stack.enter_context(health_endpoint())
        engine = PretendEngine((at or node).socket, name, role, api.address, **options)
        api.engine = stack.enter_context(engine)
        return api

    with ExitStack() as stack:
        node = fleet.sidecar("node")
        yield SimpleNamespace(node=node, start=start)


def answerers(router):
    return {router.post("completions", prompt="a")["choices"][0]["text"] for _ in range(8)}


def routes_to(router, *apis):
    wait_equal(router.engines, {api.address: "regular" for api in apis})
    assert answerers(router) == {api.address for api in apis}


def reasons(node):
    return {row["engine_id"]: row["reason"] for row in node.tool("engines")}


@pytest.mark.parametrize("kind", [PlainVllmRouter, PlainSmg])
def test_a_plain_router_follows_the_replicas(fleet, site, kind):
    router, node = kind(fleet, flags=ROUND_ROBIN), site.node
    one = site.start("A")
    feed = router.feed(node)
    routes_to(router, one)
    assert node.run_tool("doctor").stdout == "no fault\n"
    assert node.run_tool("ready").stdout == "ready\n"
    node.run_tool("wait")

    other = site.start("B")
    routes_to(router, one, other)
    wait_equal(lambda: node.metric("kvlink_offered_engines", role="replica"), 2)
    page = http.open(f"http://{node.metrics_address}/metrics").read().decode()
    assert page.count("kvlink_offered_engines{") == 1

    other.engine.halt(HALT_PAUSED)
    routes_to(router, one)
    other.engine.halt(HALT_UNSPECIFIED)
    routes_to(router, one, other)

    assert node.run_tool("drain", "A").stderr == ""
    assert answerers(router) == {other.address}
    node.run_tool("drain", "--undo", "A")
    other.engine.close()
    routes_to(router, one)
    assert "WARNING" not in feed.log

    router.process.kill()
    wait_for(lambda: "nothing listens there" in feed.log)
    router.start()
    routes_to(router, one)
    one.status = 503
    wait_equal(router.workers, [])
    wait_for(lambda: "offers no replica" in node.faults().get("serving", ""))


def test_llm_d_gets_a_replica_with_no_role(fleet, site):
    api = site.start("A")
    start_feed(fleet, site.node, "llm-d", path := fleet.folder / "file")
    (entry,) = wait_for(lambda: path.exists() and json.loads(path.read_text())["endpoints"])
    assert (entry["port"], entry["labels"]) == (str(api.server_port), {})


def test_each_router_uses_its_own_kind_of_a_mixed_fleet(fleet, site):
    replica, _, decoder = map(site.start, "RPD", (REPLICA, PRODUCER, CONSUMER))
    for kinds, api in ((PlainVllmRouter, PlainSmg), replica), ((VllmRouter, Smg), decoder):
        for router in [kind(fleet, flags=ROUND_ROBIN) for kind in kinds]:
            router.feed(site.node)
            count = {PlainVllmRouter: 1, VllmRouter: 2}.get(type(router), 3)
            wait_equal(lambda r=router: len(r.engines()), count)
            assert answerers(router) == {api.address}
    assert site.node.faults() == {}


def test_a_feed_says_when_its_router_is_in_the_other_mode(fleet, site):
    site.start("A")
    smg, router = Smg(fleet), VllmRouter(fleet)
    feeds = {
        "start it without --pd-disaggregation": smg.feed(site.node),
        "a discovery port takes no replicas": router.feed(site.node),
        "it must be in plain mode": start_feed(fleet, site.node, router.name, router.url),
    }
    for remedy, feed in feeds.items():
        wait_for(lambda r=remedy, f=feed: r in f.log)


def test_vllm_router_keeps_foreign_workers_and_soon_gets_back_one_that_it_misjudged(fleet, site):
    checks = "--health-check-interval-secs", 1, "--health-failure-threshold", 1
    never = "--health-success-threshold", 1000
    router, ours = PlainVllmRouter(fleet, flags=(*ROUND_ROBIN, *checks, *never)), site.start("A")
    with health_endpoint() as foreign:
        for api in ours, foreign:
            body = json.dumps({"url": f"http://{api.address}"}).encode()
            headers = {"Content-Type": "application/json"}
            http.open(urllib.request.Request(f"{router.url}/workers", body, headers))
        ours.status = foreign.status = 503
        wait_equal(router.engines, {})
        ours.status = 200
        router.feed(site.node)
        routes_to(router, ours)
        assert len(router.workers()) == 2


def test_replicas_with_a_broken_link_stay_ready_and_offered(fleet, site):
    other = fleet.sidecar("other", join=site.node)
    site.start("A", links=dict.fromkeys("BC", LINK_STATE_STALLED))
    site.start("B", at=other, links={"A": LINK_STATE_STALLED})
    site.start("C", at=other, links={"A": LINK_STATE_STALLED})
    start_feed(fleet, site.node, "llm-d", fleet.folder / "file")

    def states():
        rows = site.node.tool("links", "--all")
        return {r["decoder"] + r["prefiller"]: r["state"] for r in rows if r["for_prefixes"]}

    broken = dict.fromkeys(("AB", "AC", "BA", "CA"), "stalled")
    wait_equal(states, broken | {"BC": "ready", "CB": "ready"})
    wait_equal(lambda: reasons(site.node), dict.fromkeys("ABC", ""))
    assert site.node.run_tool("ready").stdout == "ready\n"
    site.node.run_tool("wait")
    assert site.node.run_tool("doctor", "B", "C").stdout == "no fault\n"
