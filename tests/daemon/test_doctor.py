"""Faults of a node, each staged for real. Those of engines are in weightless/test_doctor.py."""

import signal

from rig.certificates import DAY, Authority
from rig.namespace import lan
from rig.processes import free_port, http
from rig.prometheus import Prometheus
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


def test_the_first_seed_of_a_new_fleet_has_no_fault(fleet):
    own, later = (f"127.0.0.1:{free_port()}" for _ in range(2))
    assert fleet.sidecar("first", "--join", f"{own},{later}", listen=own).faults() == {}


def test_a_node_whose_port_is_blocked_from_its_start(fleet):
    with lan(2) as (here, there):
        here.stop_hearing([there])
        there.stop_hearing([here])
        flags = "--insecure", "--join", f"{here.host},{there.host}"
        well = fleet.sidecar("well", *flags, place=here)
        fleet.sidecar("friend", "--insecure", join=well, place=here, listen=f"{here.host}:7420")
        blocked = fleet.sidecar("blocked", *flags, place=there)
        for node, seen in (well, there), (blocked, here):
            assert_only(node, "seeds", f"the seed {seen.host}:7410 cannot be reached")
        with here.entered():
            prometheus = Prometheus(fleet, listed=[well])
            wait_equal(lambda: prometheus.firing(well), {"KVLinkNodeCannotJoin"})
        with there.entered():
            assert blocked.metric("kvlink_faults", check="seeds") == 1

        here.mend()
        there.mend()
        wait_equal(lambda: len(blocked.rows("nodes")), 3)
        assert blocked.faults("--all") == {}
        there.stop_hearing([here])
        wait_equal(lambda: well.states("nodes", "name")["blocked"], "dead")
        assert "cut off: blocked" in well.faults()["nodes"]
        with here.entered():
            wait_for(lambda: "KVLinkNodesLost" in prometheus.firing(well))


def test_ignored_settings_are_in_the_log_and_the_doctors_advice_from_any_node(fleet):
    seed = fleet.sidecar("seed", "--metrics-listen", f"[::]:{(port := free_port())}")
    assert http.open(f"http://127.0.0.1:{port}/healthz").status == 200
    node = fleet.sidecar("node", join=seed, env={"KVLINK_SEEDS": "a"})
    warning = "the variable 'KVLINK_SEEDS' is ignored: did you mean 'KVLINK_JOIN'?"
    wait_for(lambda: warning in node.process.log and len(seed.rows("nodes")) == 2)
    assert seed.tool("doctor") == []
    assert f"advice  on node: {warning}" in seed.run_tool("doctor", "--all").stdout


def test_an_advertised_address_that_peers_cannot_reach(fleet):
    seed, wrong = fleet.sidecar("seed"), f"127.0.0.1:{free_port()}"
    node = fleet.sidecar("node", "--advertise", wrong, join=seed)
    wait_for(lambda: node.metric("kvlink_nodes") == 2)
    assert f"node 'seed' cannot reach this one at {wrong}" in node.faults()["advertise"]
    wait_for(lambda: f"cannot be reached at {wrong}" in seed.faults().get("unreachable", ""))


def test_a_wrong_cluster_a_wrong_ca_and_an_expiring_certificate(fleet):
    ca, other_ca = Authority(fleet.folder / "ca"), Authority(fleet.folder / "other-ca")
    good = "--tls-dir", ca.issue("good", 20 * DAY)
    seed = fleet.sidecar("seed", *good)
    expiring = fleet.sidecar("expiring", "--tls-dir", ca.issue("expiring", 2 * DAY), join=seed)
    assert_only(expiring, "certificate", "this node's certificate expires at")
    assert expiring.faults("--expiry-days", "1") == seed.faults() == {}
    cluster = fleet.sidecar("cluster", *good, "--cluster", "other", join=seed)
    foreign = fleet.sidecar("foreign", "--tls-dir", other_ca.issue("foreign", 20 * DAY), join=seed)
    prometheus = Prometheus(fleet, listed=[seed, foreign])

    assert_only(cluster, "cluster", "node 'seed' is in cluster 'default', not 'other'")
    assert_only(foreign, "tls", "do both nodes have the same ca.crt?")
    # They never join, and a node that is well says so all the same.
    wait_for(lambda: "127.0.0.1 keeps failing the TLS" in seed.faults().get("shut_out", ""))
    assert "not 'other'" in seed.faults()["cluster"]
    assert list(expiring.faults("--expiry-days", "1")) == ["shut_out"]
    assert set(expiring.faults("--all")) == {"certificate", "cluster", "shut_out"}
    for node in seed, foreign:
        wait_for(lambda node=node: "KVLinkNodeCannotJoin" in prometheus.firing(node))


def test_two_nodes_that_share_a_name(fleet):
    seed = fleet.sidecar("seed")
    twin = fleet.sidecar("twin", "--node-name", "seed", join=seed)
    wait_for(lambda: twin.metric("kvlink_refusals_total"))
    assert_only(twin, "node_name", "both named 'seed'")


def assert_only(node, check, text):
    assert list(faults := node.faults()) == [check]
    assert text in faults[check]
