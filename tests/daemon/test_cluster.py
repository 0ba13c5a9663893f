"""Real sidecars on loopback."""

import grpc
import pytest

from kvlink_proto.channels import CHANNEL_OPTIONS
from kvlink_proto.v1 import admin_pb2, admin_pb2_grpc, engine_pb2, engine_pb2_grpc
from rig.waiting import wait_equal, wait_for

REFUSALS = "kvlink_refusals_total"


def members(sidecar):
    return lambda: sidecar.states("nodes", "name")


def test_nodes_join_die_leave_and_come_back(fleet):
    a = fleet.sidecar("a")
    b = fleet.sidecar("b", "--join", a.address.replace("127.0.0.1", "localhost"))
    c = fleet.sidecar("c", join=b)
    all_alive = dict.fromkeys("abc", "alive")
    for sidecar in (a, b, c):
        wait_equal(members(sidecar), all_alive)

    a.process.kill()
    assert b.process.stop() == 0
    wait_equal(members(c), {"a": "dead", "b": "left", "c": "alive"})

    a.start()  # It has no seed, so it is back only because the dead are dialled again.
    wait_equal(lambda: members(a)().get("c"), "alive")
    b.start()
    wait_equal(members(c), all_alive)


def test_sidecars_that_stop_together_log_only_their_own_lines(fleet):
    first = fleet.sidecar("n0")
    sidecars = [first, *(fleet.sidecar(f"n{number}", join=first) for number in (1, 2, 3))]
    for sidecar in sidecars:
        wait_equal(lambda s=sidecar: s.metric("kvlink_nodes", state="alive"), 4)
    for sidecar in sidecars:
        sidecar.process.popen.terminate()
    for sidecar in sidecars:
        assert sidecar.process.popen.wait(60) == 0
        assert {line.split()[2] for line in sidecar.process.log.splitlines()} <= {"INFO", "WARNING"}


def test_the_seed_may_die(fleet):
    seed = fleet.sidecar("seed")
    a, b = fleet.sidecar("a", join=seed), fleet.sidecar("b", join=seed)
    wait_equal(members(a), dict.fromkeys(["seed", "a", "b"], "alive"))
    seed.process.kill()
    c = fleet.sidecar("c", "--join", a.address, join=seed)
    wait_equal(members(b), dict.fromkeys("abc", "alive") | {"seed": "dead"})
    assert a.process.stop() == 0
    wait_equal(lambda: members(c)().get("a"), "left")


def test_two_clusters_do_not_merge(fleet):
    ours = fleet.sidecar("ours")
    theirs = fleet.sidecar("theirs", "--cluster", "other", join=ours)
    for sidecar in (ours, theirs):
        wait_for(lambda s=sidecar: s.metric(REFUSALS, cause="cluster"))
        assert "node 'ours' is in cluster 'default', not 'other'" in sidecar.process.log
    assert (members(ours)(), members(theirs)()) == ({"ours": "alive"}, {"theirs": "alive"})


def test_a_reused_address_does_not_merge_two_clusters_of_one_name(fleet):
    ours = fleet.sidecar("ours")
    gone = fleet.sidecar("gone", join=ours)
    wait_equal(members(ours), {"ours": "alive", "gone": "alive"})
    gone.process.kill()
    theirs = fleet.sidecar("theirs", listen=gone.address)
    wait_for(lambda: theirs.metric(REFUSALS, cause="reused_address"))
    wait_equal(members(ours), {"ours": "alive", "gone": "dead"})
    assert members(theirs)() == {"theirs": "alive"}


def test_the_services_of_engines_and_the_tool_are_not_on_the_network(fleet):
    sidecar = fleet.sidecar("node")
    with grpc.insecure_channel(sidecar.address, CHANNEL_OPTIONS) as channel:
        admin = admin_pb2_grpc.AdminServiceStub(channel)
        engines = engine_pb2_grpc.EngineServiceStub(channel)
        for call in (
            lambda: admin.GetStatus(admin_pb2.GetStatusRequest(), timeout=60),
            lambda: next(engines.Attach(iter([engine_pb2.AttachRequest()]), timeout=60)),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                call()
            assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
