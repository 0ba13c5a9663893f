"""Faults of a node, each staged for real. Those of engines are in weightless/test_doctor.py."""

import signal

from rig.certificates import DAY, Authority
from rig.processes import free_port
from rig.waiting import wait_equal, wait_for


def test_a_sidecar_that_is_gone_or_hung(fleet):
    node = fleet.sidecar("node")
    assert node.run_tool("doctor").stdout == "no fault\n"
    node.process.signal(signal.SIGSTOP)
    assert "did not answer" in node.faults()["socket"]
    node.process.kill()
    assert node.faults() == {"socket": f"no sidecar answers at {node.socket}"}
    done = node.run_tool("doctor", check=False)
    assert "systemctl start kvlink-sidecar" in done.stdout
    assert done.stdout.endswith("\n1 fault\n")


def test_seeds_that_cannot_be_reached_are_a_fault_only_while_the_node_is_alone(fleet):
    nowhere = f"127.0.0.1:{free_port()}"
    node = fleet.sidecar("node", "--join", nowhere)
    assert f"the seed {nowhere} cannot be reached" in node.faults()["seeds"]
    fleet.sidecar("other", join=node)
    wait_equal(node.faults, {})
    assert [finding["severity"] for finding in node.tool("doctor")] == ["advice"]


def test_an_advertised_address_that_peers_cannot_reach(fleet):
    seed, wrong = fleet.sidecar("seed"), f"127.0.0.1:{free_port()}"
    node = fleet.sidecar("node", "--advertise", wrong, join=seed)
    wait_for(lambda: node.metric("kvlink_nodes") == 2)
    assert f"node 'seed' cannot reach this one at {wrong}" in node.faults()["advertise"]


def test_a_wrong_cluster_a_wrong_ca_and_an_expiring_certificate(fleet):
    ca, other_ca = Authority(fleet.folder / "ca"), Authority(fleet.folder / "other-ca")
    good = "--tls-dir", ca.issue("good", 20 * DAY)
    seed = fleet.sidecar("seed", *good)
    cluster = fleet.sidecar("cluster", *good, "--cluster", "other", join=seed)
    foreign = fleet.sidecar("foreign", "--tls-dir", other_ca.issue("foreign", 20 * DAY), join=seed)
    expiring = fleet.sidecar("expiring", "--tls-dir", ca.issue("expiring", 2 * DAY), join=seed)

    assert_only(cluster, "cluster", "node 'seed' is in cluster 'default', not 'other'")
    assert_only(foreign, "tls", "do both nodes have the same ca.crt?")
    assert_only(expiring, "certificate", "this node's certificate expires at")
    assert expiring.faults("--expiry-days", "1") == seed.faults() == {}


def test_two_nodes_that_share_a_name(fleet):
    seed = fleet.sidecar("seed")
    twin = fleet.sidecar("twin", "--node-name", "seed", join=seed)
    wait_for(lambda: twin.metric("kvlink_refusals_total"))
    assert_only(twin, "node_name", "both named 'seed'")


def assert_only(node, check, text):
    assert list(faults := node.faults()) == [check]
    assert text in faults[check]
