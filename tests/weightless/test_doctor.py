"""Faults of engines and pairs, each staged for real."""

import re
import signal

import pytest

from rig import calls
from rig.checkpoints import write_checkpoint
from rig.engines import assert_computed, assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.namespace import namespace
from rig.prometheus import Prometheus
from rig.waiting import wait_equal, wait_for

pytestmark = newest_only
RECOMPUTE = {"policy": "recompute"}


def test_a_healthy_fleet_with_two_models_gets_no_complaint(weightless, nodes):
    node_p, node_d = nodes
    other = write_checkpoint(weightless.folder / "other", "B")
    for suffix, model in (("", {}), ("2", {"model_dir": other})):
        prefiller = weightless.prefiller(node_p, f"P{suffix}", **model)
        decoder = weightless.decoder(node_d, f"D{suffix}", extra=RECOMPUTE, **model)
        assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
    assert node_p.tool("doctor") == node_d.tool("doctor", "--all") == []
    assert node_p.tool("doctor", "D", "P") == []

    assert "model differs" in node_p.faults("D", "P2")["incompatible"]
    assert list(node_p.faults("P", "D")) == ["roles"]
    assert node_p.faults("D", "typo") == {"unknown": "no engine 'typo' has started"}

    weightless.prefiller(node_p, "bare", extra={"kvlink_patch_ucx": "false"})
    (advice,) = node_p.tool("doctor")
    assert (advice["severity"], advice["check"]) == ("advice", "unprotected")
    assert advice["cause"].endswith("reads over TCP: kvlink_patch_ucx is off")

    weightless.decoder(node_d, "strict", extra={"kvlink_patch_ucx": False})
    (advice,) = node_d.tool("doctor")
    assert (advice["severity"], "recompute" in advice["remedy"]) == ("advice", True)


def test_a_decoder_with_no_link_while_a_prefiller_is_up(weightless, nodes):
    node_p, node_d = nodes
    prometheus = Prometheus(weightless, node_p)
    prefiller = weightless.prefiller(node_p, extra={"KVLINK-POOL": "east"})
    assert [(f["severity"], f["check"]) for f in node_p.tool("doctor")] == [("advice", "settings")]
    assert "'KVLINK-POOL' is taken for kvlink_pool" in weightless.engine_log
    decoder = weightless.decoder(node_d, extra=RECOMPUTE)
    assert list(faults := node_d.faults()) == list(node_p.faults()) == ["unpaired"]
    assert "'P' is up: pool differs: the decoder has 'default'" in faults["unpaired"]
    wait_equal(lambda: prometheus.firing(node_d), {"KVLinkEngineUseless"})

    for seed in range(4):
        assert_computed(decoder.run(prompt(seed), prefiller.prefill(prompt(seed))), prompt(seed))
    wait_for(lambda: node_d.metric("kvlink_reads_total") == 4)
    wait_for(lambda: re.match("4 of 4 loads .*pool differs", node_p.faults("--all")["loads"]))
    wait_for(lambda: "KVLinkLoadsFailing" in prometheus.firing(node_d))


def test_an_engine_that_lacks_a_rank(weightless, nodes):
    node_p, island = nodes[0], weightless.sidecar("island")
    sockets, brief = [node_p.socket, island.socket], {"kvlink_startup_timeout": 3}
    weightless.prefiller(node_p, tp=2, rank_sockets=sockets, extra=brief)
    assert "engine 'P' lacks rank pp0-tp1" in node_p.faults()["ranks"]
    assert "no scheduler has listed" in island.tool("doctor")[0]["cause"]


def test_an_incompatible_pair_and_its_field(weightless, nodes):
    node_p, node_d = nodes
    weightless.prefiller(node_p, dtype="float16")
    weightless.decoder(node_d)
    assert "'D' <- 'P': dtype differs" in node_d.faults()["incompatible"]
    assert node_p.faults("D", "P") == node_d.faults()


@pytest.mark.parametrize("path", ["is refused", "drops packets"])
def test_sidecars_that_talk_while_nixl_cannot(weightless, nodes, path):
    node_p, node_d = nodes
    hosts = weightless.host(), weightless.host()
    with namespace() as network, namespace() as elsewhere:
        hosts[0].call(calls.enter_network, network.name)
        hosts[1].call(calls.enter_network, (elsewhere if path == "is refused" else network).name)
        weightless.prefiller(node_p, host=hosts[0])
        if path == "drops packets":
            network.cut("tcp flags & psh == psh")  # Connections open, and then carry nothing.
        weightless.decoder(node_d, host=hosts[1])
        assert "the sidecars talk but NIXL does not" in node_d.faults()["nixl"]
        assert list(node_p.faults("D", "P")) == ["nixl"]


def test_a_stalled_link(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    params = prefiller.prefill(prompt(1))
    prefiller.host.signal(signal.SIGSTOP)
    decoder.send(prompt(1), params)
    wait_equal(node_d.links, [("D", "P", "stalled")])
    assert list(node_d.faults()) == list(node_p.faults("D", "P")) == ["stalled"]


def test_leases_that_keep_expiring(weightless):
    node = weightless.sidecar("node")
    prefiller = weightless.prefiller(node, extra={"kv_lease_duration": 1})
    for seed in range(3):
        assert node.faults() == {}
        prefiller.prefill(prompt(seed))
        wait_for(lambda n=seed + 1: node.metric("kvlink_lease_releases_total") == n)
    assert node.faults() == {"leases": "3 of 3 leases expired unread in the last 10 minutes"}


def test_a_prefiller_that_is_far_slower_than_its_peer_on_another_node(weightless, nodes):
    for node, name, pace in zip(nodes, ("well", "slow"), (2e-5, 1.5e-3), strict=True):
        (prefiller := weightless.prefiller(node, name)).pace_prefill(pace)
        for seed in range(8):
            prefiller.run(prompt(f"{name} {seed}", 500), None)
    assert "engine 'slow' takes" in wait_for(lambda: nodes[0].faults("--all").get("slow"))
    assert nodes[0].faults() == {}
