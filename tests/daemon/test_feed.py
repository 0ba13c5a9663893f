"""`kvlink feed` against real sidecars and routers, with stand-ins for engines."""

import json
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest

from rig import records
from rig.apis import health_endpoint
from rig.processes import free_port, http
from rig.routers import Smg, VllmRouter, start_feed
from rig.waiting import wait_equal, wait_for
from stand_ins import attach_client, states


@contextmanager
def engine(node, name, role, model="tiny", address=None, **profile):
    """Gives its address."""
    with ExitStack() as stack:
        address = address or stack.enter_context(health_endpoint()).address
        scheduler, worker = states(name, role, **profile)
        scheduler.scheduler.engine.http_address = address
        scheduler.scheduler.engine.served_model = model
        for state in worker, scheduler:
            attach_client(stack, node, state)
        yield address


@pytest.fixture
def node(fleet):
    return fleet.sidecar("node", "--max-links", 0)


@pytest.fixture
def pair(node):
    with engine(node, "P", records.PRODUCER) as one, engine(node, "D", records.CONSUMER) as other:
        yield {one: "prefill", other: "decode"}


def add_worker(smg, address, **fields):
    spec = {"url": f"http://{address}", "worker_type": "decode", "runtime_type": "vllm"} | fields
    headers = {"Content-Type": "application/json"}
    http.open(urllib.request.Request(f"{smg.url}/workers", json.dumps(spec).encode(), headers))
    wait_for(lambda: address in smg.engines())


def test_a_feed_asks_which_model_and_pool(fleet, node, pair):
    with engine(node, "other", records.PRODUCER, "large", pool="east"):
        feed = start_feed(fleet, node, "llm-d", path := fleet.folder / "file")
        assert feed.popen.wait(60) == 2
        assert "--model 'large' --pool 'east' or --model 'tiny' --pool 'default'" in feed.log

        feed = start_feed(fleet, node, "llm-d", path, "--model", "tin")
        wait_for(lambda: "no engine has that model and pool" in feed.log)
        feed.stop()
        start_feed(fleet, node, "llm-d", path, "--pool", "default")
        wait_equal(lambda: path.exists() and len(json.loads(path.read_text())["endpoints"]), 2)
        reasons = {"other": "no feed serves its model and pool", "P": "", "D": ""}
        wait_equal(lambda: {r["engine_id"]: r["reason"] for r in node.tool("engines")}, reasons)


@pytest.mark.parametrize("kind", [VllmRouter, Smg])
def test_a_router_that_is_down_costs_one_line_and_is_tried_again(fleet, node, pair, kind):
    (router := kind(fleet)).process.kill()
    feed = router.feed(node)
    wait_for(lambda: "will keep trying" in feed.log)
    wait_for(lambda: "it cannot tell the router" in node.run_tool("doctor").stdout)
    router.start()
    wait_equal(router.engines, pair)
    wait_for(lambda: "has been told" in feed.log)
    assert feed.log.count("WARNING") == 1


def test_smg_loses_only_workers_that_a_feed_added_or_that_are_ours(fleet, node, pair):
    smg = Smg(fleet)
    with health_endpoint() as foreign, health_endpoint() as orphan, health_endpoint() as unknown:
        add_worker(smg, foreign.address)
        with (
            engine(node, "E", records.CONSUMER, address=orphan.address),
            engine(node, "F", records.CONSUMER, address=unknown.address),
        ):
            add_worker(smg, unknown.address, worker_type="prefill")
            feed = smg.feed(node)
            others = dict.fromkeys([foreign.address, orphan.address, unknown.address], "decode")
            wait_equal(smg.engines, pair | others)
            feed.kill()
        foreign.status = orphan.status = 503
        node.process.kill()  # Now no sidecar knows that they were ever there.
        node.start()
        smg.feed(node)
        del others[orphan.address]
        wait_equal(smg.engines, pair | others)


def test_smg_with_a_key(fleet, node, pair):
    smg = Smg(fleet, flags=("--control-plane-api-keys", "1:feed:admin:secret"))
    refused = smg.feed(node)
    wait_for(lambda: "set KVLINK_ROUTER_API_KEY" in refused.log)
    smg.feed(node, KVLINK_ROUTER_API_KEY="secret")
    request = urllib.request.Request(
        f"{smg.url}/workers", headers={"Authorization": "Bearer secret"}
    )
    wait_equal(lambda: len(json.load(http.open(request))["workers"]), 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("vllm-router", "30001"), "expected HOST:PORT"), (("smg", "grpc://a:1"), "expected a URL")],
)
def test_a_bad_target_is_named(node, arguments, cause):
    done = node.run_tool("feed", *arguments, check=False)
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_targets_lists_every_sidecar_and_each_api_once(fleet, node, pair):
    port = free_port()
    other = fleet.sidecar("other", "--metrics-listen", f"0.0.0.0:{port}", join=node)
    with engine(other, "D_dp1", records.CONSUMER, address=[*pair][1]):
        expected = dict.fromkeys([node.metrics_address, f"127.0.0.1:{port}"], "kvlink")

        def jobs():
            groups = node.targets()
            return sorted((*group["targets"], group["labels"]["job"]) for group in groups)

        wait_equal(jobs, sorted((expected | dict.fromkeys(pair, "vllm")).items()))
