"""Real routers in front of real `vllm serve`, under streamed load. The tests share one fleet."""

import re

import pytest

from rig import released
from rig.processes import BUILT_VLLM
from rig.rollout import ROLES, Fed, deployment
from rig.waiting import wait_equal, wait_for

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def fed(tiny_model, tmp_path_factory):
    """Its engines begin on KVLink's previous release, and are rolled to this one under load.

    A roll stops one engine of each role by a SIGTERM to `kvlink run`, and the other by
    `kvlink drain` and a SIGKILL.
    """
    previous = released.install(tmp_path_factory.mktemp("previous"))
    with deployment(Fed, tiny_model) as fed:
        fed.kvlink, fed.under_run = "" if BUILT_VLLM else previous, ("P2", "D2")
        fed.start()
        fed.kvlink, fed.reasons = "", {}

        def after_each(name):
            fed.reasons[name] = [row["reason"] for row in fed.nodes["D2"].rows("links")]

        with fed.loaded() as fed.upgrade:
            fed.roll(after_each)
            wait_for_traffic(fed, *ROLES)
        yield fed


def assert_none_failed(loads):
    assert {name: load.failures for name, load in loads.items()} == {"vllm-router": [], "smg": []}


def served(engine):
    return engine.metric("vllm:request_success_total")


def wait_for_traffic(fed, *names):
    before = {name: served(fed.engines[name]) for name in names}
    wait_for(lambda: all(served(fed.engines[name]) > before[name] for name in names))


def changes(fed):
    """What each feed has logged of its engines."""
    logs = [feed.log for feeds in fed.feeds.values() for feed in feeds]
    return [[line for line in log.splitlines() if " offered" in line] for log in logs]


@pytest.mark.skipif(bool(BUILT_VLLM), reason="0.1.0 moves no KV with this vLLM's transformers")
def test_an_upgrade_from_the_previous_release_fails_no_request(fed):
    assert_none_failed(fed.upgrade)  # One that crossed wire versions would have failed.
    mixed = {name: "wire version differs" in str(reasons) for name, reasons in fed.reasons.items()}
    assert (mixed["D1"], mixed["D2"]) == (True, False)


def test_routers_that_began_empty_serve_with_no_handshake(fed):
    with fed.loaded() as loads:
        wait_for_traffic(fed, *ROLES)
    assert_none_failed(loads)
    requests = sum(load.requests for load in loads.values())
    earlier = sum(load.requests for load in fed.upgrade.values())
    wait_equal(lambda: fed.metric("kvlink_reads_total", result="ok"), earlier + requests)
    assert fed.engines["D1"].loaded_tokens() + fed.engines["D2"].loaded_tokens() > 64 * requests
    assert fed.metric("kvlink_handshakes_total", trigger="request") == 0
    assert fed.metric("kvlink_request_handshake_wait_seconds_sum") == 0
    assert [(row["offered"], row["reason"]) for row in fed.nodes["P1"].tool("engines")] == 4 * [
        (True, "")
    ]


def test_no_engine_leaves_for_want_of_sidecars_or_of_one_feed(fed):
    before, removals = changes(fed), fed.routers[0].process.log.count("Remove")
    with fed.loaded() as loads:
        fed.lose_sidecars()
        assert changes(fed) == before
        fed.lose_feeds()
    assert_none_failed(loads)
    assert fed.routers[0].process.log.count("Remove") == removals > 0  # Those of the upgrade.
    assert fed.routers[1].engines() == fed.listed(*ROLES)


def test_routers_that_restart_are_told_again(fed):
    fed.restart_routers()
    with fed.loaded() as loads:
        wait_for_traffic(fed, *ROLES)
    assert_none_failed(loads)


@pytest.mark.parametrize(
    ("event", "cause"),
    [("hang", "D1 .* its scheduler does not answer"), ("cut", "P1 .* no link with D1")],
)
def test_traffic_avoids_a_fault_and_returns_once(fed, event, cause):
    before = len(changes(fed)[0])
    with fed.loaded():
        getattr(fed, event)()
        wait_for_traffic(fed, *ROLES)
    first, *between, last = changes(fed)[0][before:]
    assert re.search(cause, first)
    assert all("is not offered" in line for line in between)
    assert "is offered" in last


def test_a_killed_engine_leaves_and_its_successor_joins(fed):
    with fed.loaded():
        fed.kill()
    with fed.loaded() as loads:
        wait_for_traffic(fed, *ROLES)
    assert_none_failed(loads)


def test_each_engine_is_drained_stopped_and_started_with_new_weights(fed):
    vllm_router, smg = fed.routers

    def after_each(name):
        if name == "D1":  # Each version has a prefiller and a decoder.
            wait_equal(smg.engines, fed.listed(*ROLES))
            assert len({worker["pairing_protocol"] for worker in smg.workers()}) == 2
            wait_for_traffic(fed, *ROLES)
            wait_for(
                lambda: vllm_router.engines() in (fed.listed("P1", "D1"), fed.listed("P2", "D2"))
            )

    wait_equal(lambda: fed.metric("kvlink_leases"), 0)
    expired = fed.metric("kvlink_lease_releases_total", cause="expired")
    fed.change_weights()
    with fed.loaded() as loads:
        fed.roll(after_each)
        wait_for_traffic(fed, *ROLES)
    assert_none_failed(loads)  # One that crossed versions would have failed.
    wait_equal(lambda: fed.metric("kvlink_leases"), 0)
    assert fed.metric("kvlink_lease_releases_total", cause="expired") == expired
