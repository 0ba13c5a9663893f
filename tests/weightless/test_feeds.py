"""Feeds and drains, with weightless engines. Each has a stand-in for its API's /health."""

import json
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvlink_sidecar.core.pulses import LONGEST_STEP
from rig.apis import health_endpoint
from rig.connector_config import PREFILL
from rig.engines import assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for

pytestmark = newest_only


@pytest.fixture
def site(weightless, nodes):
    """P and D, and on a third node a feed that keeps llm-d's file."""
    with ExitStack() as stack:
        apis = {name: stack.enter_context(health_endpoint()) for name in "PD"}
        path, node = (
            weightless.folder / "endpoints.json",
            weightless.sidecar("router", join=nodes[0]),
        )

        def extra(name):
            return {"kvlink_http_address": f"http://{apis[name].address}/"}

        def offered():
            endpoints = json.loads(path.read_text())["endpoints"] if path.exists() else ()
            ports = {endpoint["port"] for endpoint in endpoints}
            return {name for name, api in apis.items() if str(api.server_port) in ports}

        prefiller = weightless.prefiller(nodes[0], extra=extra("P"))
        decoder = weightless.decoder(nodes[1], extra=extra("D"))
        assert reasons(node) == dict.fromkeys("DP", "no feed is running")
        feed = start_feed(weightless, node, "llm-d", path)
        wait_equal(offered, {"P", "D"})
        yield SimpleNamespace(**locals())


def reasons(node):
    rows = node.tool("engines")
    assert all(row["offered"] != bool(row["reason"]) for row in rows)
    return {row["engine_id"]: row["reason"] for row in rows}


def test_the_file_and_the_listing_follow_the_fleet(site, weightless, nodes):
    port = str(site.apis["P"].server_port)
    entry = {"name": f"127.0.0.1-{port}", "address": "127.0.0.1", "port": port}
    assert (
        entry | {"labels": {"llm-d.ai/role": "prefill"}}
        in json.loads(site.path.read_text())["endpoints"]
    )

    weightless.prefiller(nodes[0], "bare\x1b")
    wait_for(lambda: "engine bare\\x1b has no kvlink_http_address" in site.feed.log)
    site.apis["P"].status = 503
    wait_equal(site.offered, {"D"})
    expected = {"P": "its /ping gives 503", "D": ""}
    wait_equal(lambda: reasons(nodes[1]), expected | {"bare\x1b": "it has no kvlink_http_address"})
    assert f"P at {site.apis['P'].address} is not offered: its /ping gives 503" in site.feed.log
    site.apis["P"].status, site.apis["D"].status = 200, 503
    wait_equal(site.offered, set())
    wait_equal(lambda: reasons(nodes[1])["P"], "no decoder is up")


def test_an_engine_is_left_out_while_it_is_paused_or_shuts_down(site):
    for mode in "wait", "keep":
        site.prefiller.set_paused(mode)
        wait_equal(site.offered, {"D"})
        assert reasons(site.node)["P"] == "it is paused"
        site.prefiller.set_paused(None)
        wait_equal(site.offered, {"P", "D"})
    site.prefiller.request_shutdown()
    wait_equal(lambda: reasons(site.node)["P"], "it is shutting down")


def test_an_engine_that_has_requests_and_does_not_step_is_left_out(site, weightless, nodes):
    with health_endpoint() as api:
        stuck = weightless.decoder(nodes[1], "stuck", extra={"kvlink_http_address": api.address})
        wait_equal(lambda: reasons(site.node)["stuck"], "")
        stuck.pause()
        stuck.send(prompt(1), None)
        stuck.lengthen_step(LONGEST_STEP)
        wait_for(lambda: "has not stepped" in reasons(site.node)["stuck"])
        stuck.pause(False)
        wait_equal(lambda: reasons(site.node)["stuck"], "")


def test_a_decoder_can_take_a_prefillers_place_for_itself_and_for_another(weightless, nodes):
    """The policy is `fail`, so a load that came to nothing would be an error."""
    one, other = (weightless.decoder(node, f"D{n}") for n, node in enumerate(nodes[:2]))
    assert_loaded(other.run(prompt(1), one.prefill(prompt(1))), prompt(1))
    result = one.run(prompt(2), one.prefill(prompt(2)))
    assert (result["finish"], result["wrong_bytes"]) == ("length", 0)
    wait_equal(one.used_blocks, 0)


def test_a_decoders_drain_waits_for_its_requests_and_for_prefills_meant_for_it(
    site, weightless, nodes
):
    site.prefiller.hold_back("slow prefill")
    site.prefiller.send(prompt(1), PREFILL, "slow prefill")
    site.decoder.hold_back("long")
    site.decoder.send(prompt(2), None, "long")

    drain = weightless.tool(nodes[1], "drain")
    wait_for(lambda: "waits for 1 request to end" in drain.log)
    assert "D" not in site.offered()
    site.decoder.abort("long")
    wait_for(lambda: "waits for prefills on P" in drain.log)
    drain.check_running()
    site.prefiller.hold_back(None)
    params = site.prefiller.wait("slow prefill")["params"]
    assert_loaded(site.decoder.run(prompt(1), params), prompt(1))
    assert drain.popen.wait(60) == 0
    assert "stops no traffic" not in drain.log

    nodes[1].run_tool("drain", "--undo")
    wait_equal(site.offered, {"P", "D"})


def test_an_engine_of_both_roles_is_not_offered_and_its_drain_says_so(site, weightless, nodes):
    with health_endpoint() as api:
        weightless.engine("B", "kv_both", nodes[0], extra={"kvlink_http_address": api.address})
        wait_for(lambda: reasons(site.node)["B"].startswith("kv_both does not say"))
        assert "this stops no traffic" in nodes[0].run_tool("drain", "B").stderr


def test_a_drain_waits_for_a_feed_that_it_cannot_reach_and_says_if_there_is_none(
    site, weightless, nodes
):
    site.node.process.signal(signal.SIGSTOP)
    drain = weightless.tool(nodes[0], "drain")
    wait_for(lambda: "waits for word from the feed on node router" in drain.log)
    assert site.offered() == {"P", "D"}
    site.node.process.signal(signal.SIGCONT)
    assert drain.popen.wait(60) == 0
    assert "P" not in site.offered()

    assert site.feed.stop() == 0
    wait_for(lambda: "this stops no traffic" in nodes[1].run_tool("drain").stderr)
