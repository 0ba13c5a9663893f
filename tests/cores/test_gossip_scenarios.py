"""Bugs that other gossip systems have shipped, each as a scenario in the simulator."""

import pytest

from kvlink_proto.v1.peer_pb2 import Gossip
from kvlink_proto.v1.record_pb2 import Record, WorkerEntry
from kvlink_sidecar.core import limits
from kvlink_sidecar.core.gossip import members, protocol
from rig.records import gpu_node
from rig.simulator import Simulator, cluster_of


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(members, "FORGET_AFTER", 30)


def record_at(simulator, observer, name):
    return simulator.hosts[observer].core.members.by_name[name].record


def versions(simulator):
    """A node that was accused has refuted, with a new version."""
    return {host.name: host.core.record.version for host in simulator.hosts.values()}


def causes(simulator):
    return {cause for _, cause, _ in simulator.complaints}


@pytest.mark.usefixtures("short_memory")
@pytest.mark.parametrize("fate", ["kill", "leave"])
def test_nodes_that_forget_at_different_times_do_not_trade_the_gone(fate):
    simulator, _ = cluster_of(6)
    getattr(simulator, fate)("n5")
    simulator.run(6)
    simulator.step_clock("n1", 30)
    simulator.run(1)
    assert ("n5" in simulator.view("n1"), "n5" in simulator.view("n2")) == (False, True)
    # Lost pushes force digests, in which the gone could cross.
    simulator.drops = lambda source, target, message: (
        bool(message.update.records) and source == "n2"
    )
    simulator.publish("n2", [WorkerEntry(agent_name="new")])
    simulator.run(4)
    simulator.drops = lambda *_: False
    simulator.run(5)
    assert "n5" not in simulator.view("n1")
    simulator.run(60)
    assert all("n5" not in simulator.view(address) for address in simulator.hosts)


def test_an_old_generation_does_not_linger_beside_the_new_one():
    simulator, _ = cluster_of(6)
    for life in range(5):
        simulator.publish("n3", *gpu_node("n3", life))
    simulator.run(1)
    simulator.vanish("n3")
    simulator.start("n3", seeds=["n0"])
    simulator.run_until(simulator.converged, 1)
    assert list(record_at(simulator, "n5", "n3").workers) == []
    simulator.run(20)
    assert simulator.verdicts == []


def test_a_dead_node_does_not_look_alive_to_a_newcomer():
    simulator, _ = cluster_of(10)
    simulator.kill("n3")
    simulator.run_until(simulator.converged)
    learnt = set()
    simulator.on_change = lambda host, name, member: learnt.add(name)
    simulator.start("newcomer", seeds=["n0"])
    simulator.run(10)
    assert simulator.converged()
    assert "n3" not in learnt


@pytest.mark.parametrize("fate", ["kill", "leave"])
@pytest.mark.parametrize("outage", [0, 10])
def test_a_node_restarts_with_its_clock_set_back(fate, outage):
    simulator, _ = cluster_of(5)
    getattr(simulator, fate)("n2")
    simulator.run(outage)
    simulator.start("n2", seeds=["n0"], wall_clock_step=-86400)
    simulator.run_until(simulator.converged, 2)


def test_a_node_restarts_under_the_same_name_at_a_new_address():
    simulator, _ = cluster_of(5)
    simulator.vanish("n2")
    simulator.start("n2", seeds=["n0"], address="moved")
    simulator.run(20)
    assert simulator.converged()
    assert record_at(simulator, "n4", "n2").address == "moved"
    assert simulator.verdicts == []


def test_two_live_nodes_that_share_a_name_say_so_and_cause_no_storm():
    simulator, _ = cluster_of(5)
    simulator.start("n2", seeds=["n0"], address="twin")
    simulator.run(60)
    assert causes(simulator) == {"node_name"}
    assert all(simulator.hosts[a].core.record.version <= 30 for a in ("n2", "twin"))
    assert {name for *_, name in simulator.verdicts} <= {"n2"}
    simulator.kill("twin")
    simulator.run_until(simulator.converged, 15)


@pytest.mark.usefixtures("short_memory")
def test_a_partition_that_outlasts_the_memory_of_the_dead_heals_with_no_seed():
    simulator, names = cluster_of(9)
    simulator.kill("n0")
    simulator.partition(names[1:5], names[5:])
    simulator.run(100)
    assert set(simulator.view("n1")) == set(names[1:5])
    simulator.mend()
    simulator.run_until(simulator.converged, 30)


@pytest.mark.parametrize("size_of_one_side", [1, 5, 10])
@pytest.mark.slow
def test_on_healing_neither_side_kills_the_others_nodes(size_of_one_side):
    simulator, names = cluster_of(20)
    side, rest = names[:size_of_one_side], names[size_of_one_side:]
    simulator.partition(side, rest)
    simulator.run(60)
    assert simulator.view("n0") == {name: "alive" if name in side else "dead" for name in names}
    assert all((observer in side) != (name in side) for _, observer, name in simulator.verdicts)
    simulator.verdicts.clear()
    simulator.mend()
    simulator.run_until(simulator.converged, 5)
    simulator.run(20)
    assert simulator.verdicts == []


@pytest.mark.parametrize(
    ("cluster", "cause"), [("other", "cluster"), ("default", "reused_address")]
)
def test_a_reused_address_does_not_merge_two_clusters(cluster, cause):
    simulator, names = cluster_of(4)
    simulator.start("their-seed", cluster=cluster)
    simulator.kill("n3")
    simulator.start("theirs", seeds=["their-seed"], address="n3", cluster=cluster)
    simulator.run(60)
    assert simulator.view("n0") == dict.fromkeys(names, "alive") | {"n3": "dead"}
    assert simulator.view("n3") == {"theirs": "alive", "their-seed": "alive"}
    assert causes(simulator) == {cause}


@pytest.mark.parametrize("size", [3, 12])
def test_one_way_reachability_gets_no_node_declared_dead(size):
    simulator, names = cluster_of(size)
    simulator.cut(["n1"], names[2:])  # Only n0 still hears it.
    simulator.run(120)
    assert simulator.verdicts == []
    simulator.publish("n1", [WorkerEntry(agent_name="new")])
    simulator.run_until(simulator.converged, 5)


@pytest.mark.slow
def test_a_node_that_cannot_be_dialled_lives_and_is_accused_ever_more_rarely():
    simulator, _ = cluster_of(12)
    simulator.wall("walled")
    simulator.start("walled", seeds=["n0"])
    simulator.run(120)
    before = versions(simulator)["walled"]
    simulator.run(120)
    assert 0 < versions(simulator)["walled"] - before <= 12
    assert simulator.verdicts == []


@pytest.mark.parametrize("seconds", [2.5, 4, 20, 5000])
@pytest.mark.parametrize("seed", range(3))
def test_a_paused_node_wakes_and_accuses_no_one(seconds, seed):
    simulator, _ = cluster_of(6, seed)
    before = versions(simulator)
    simulator.pause("n2")
    simulator.run(min(seconds, 30))
    simulator.step_clock("n2", max(0, seconds - 30))
    simulator.resume("n2")
    simulator.run_until(simulator.converged, 3)
    simulator.run(10)
    assert {name for *_, name in simulator.verdicts} <= {"n2"}
    assert versions(simulator) | {"n2": 0} == before | {"n2": 0}


def test_an_old_record_that_arrives_after_a_newer_one_changes_nothing():
    simulator, _ = cluster_of(3)
    seen = []
    simulator.on_change = lambda host, _, member: host.name == "n2" and seen.append(member.record)
    simulator.cut(["n0", "n1"], ["n2"])
    simulator.publish("n1", [WorkerEntry(agent_name="old")])
    simulator.run(0.1)
    simulator.publish("n1", [WorkerEntry(agent_name="new")])
    simulator.run(0.1)
    simulator.mend()  # Two streams now bring both, so the second's old one follows a new one.
    simulator.run(0.1)
    assert [record.workers[0].agent_name for record in seen] == ["old", "new"]


@pytest.mark.slow
def test_churn_does_not_grow_a_digest():
    simulator, _ = cluster_of(4)
    for number in range(150):
        simulator.start(name := f"short-lived-{number}", seeds=["n0"])
        simulator.run(0.3)
        (simulator.kill if number % 2 else simulator.leave)(name)
    simulator.run_until(simulator.converged)
    digests = []
    simulator.drops = lambda source, target, message: digests.append(len(message.digest.stamps))
    simulator.start("newcomer", seeds=["n0"])
    simulator.run(1)
    assert max(digests) == 5


@pytest.mark.slow
def test_the_largest_cluster_and_records_fit_the_message_limit():
    simulator = Simulator()
    known = simulator.start("n0").core.members
    large = [WorkerEntry(agent_name="x" * (limits.MAX_RECORD_BYTES - 1000))]
    for number in range(limits.MAX_MEMBERS - 2):
        name, workers = f"{number:0{limits.MAX_NAME_BYTES}}", large if number < 20 else []
        stamp = {"generation": (1 << 63) - 1, "version": 1 << 63}
        known.merge(Record(node=name, address="nowhere", workers=workers, **stamp), 0)
    newcomer = simulator.start("newcomer", seeds=["n0"]).core
    simulator.run(0.05)
    assert len(newcomer.everyone()) == limits.MAX_MEMBERS
    assert simulator.largest_message > limits.MAX_PEER_MESSAGE_BYTES / 2


def test_records_cross_as_bytes_and_keep_fields_that_this_release_does_not_know():
    simulator, _ = cluster_of(8)
    workers, engines = gpu_node("nœud")
    future_field = b"\xc2\x3e\x06future"
    workers[0].MergeFromString(future_field)
    simulator.publish("n1", workers, engines)
    simulator.run(0.1)
    for name in set(simulator.hosts) - {"n1"}:
        assert future_field in record_at(simulator, name, "n1").workers[0].SerializeToString()
    assert simulator.converged()


def test_the_simulator_would_show_a_message_that_does_not_decode(monkeypatch):
    monkeypatch.setattr(Gossip, "SerializeToString", lambda _: b"\xff", raising=False)
    with pytest.raises(Exception, match="Error parsing message"):
        cluster_of(2)


def test_all_seeds_are_down_and_come_late():
    simulator, seeds = Simulator(), ["seed-a", "seed-b"]
    cores = [simulator.start(f"n{number}", seeds).core for number in range(5)]
    simulator.run(60)
    assert all(core.joined for core in cores)
    simulator.start("seed-b")
    simulator.run_until(simulator.converged, 2)


def test_the_whole_cluster_restarts():
    simulator, names = cluster_of(20)
    for name in names:
        simulator.vanish(name)
    for name in reversed(names):
        simulator.start(name, seeds=["n0", "n1"])
        simulator.run(0.1)
    simulator.run_until(simulator.converged, 2 * protocol.LINGER + 5)
    assert simulator.verdicts == []


def test_a_node_finds_itself_among_its_seeds_and_stops_asking():
    simulator = Simulator()
    core = simulator.start("n0", seeds=["n0"]).core
    simulator.run(1)
    simulator.sent_bytes = 0
    simulator.run(30)
    assert (core.joined, simulator.view("n0")) == (True, {"n0": "alive"})
    assert (simulator.sent_bytes, simulator.complaints) == (0, [])
