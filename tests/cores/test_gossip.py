"""The gossip core in the simulator. All times are simulated."""

import subprocess
import sys

import pytest

from kvlink_proto.v1.record_pb2 import WorkerEntry
from kvlink_sidecar.core.gossip import members, protocol
from rig.processes import TESTS, clean_environment
from rig.records import gpu_node
from rig.search import search
from rig.simulator import Simulator, cluster_of


@pytest.mark.slow
def test_a_change_reaches_a_hundred_nodes_by_push_alone():
    simulator, _ = cluster_of(100)
    simulator.publish("n7", *gpu_node("n7"))
    assert simulator.run_until(simulator.converged, step=0.001) < 0.02


@pytest.mark.slow
def test_idle_traffic_of_a_node_does_not_grow_with_the_cluster():
    def bytes_a_node(size):
        simulator, _ = cluster_of(size)
        simulator.sent_bytes = 0
        simulator.run(10)
        return simulator.sent_bytes / size

    assert 0 < bytes_a_node(100) <= 1.1 * bytes_a_node(10)


@pytest.mark.parametrize(("fate", "seconds"), [("kill", 4.5), ("vanish", 12)])
@pytest.mark.slow
def test_the_loss_of_a_tenth_is_known_everywhere_and_costs_no_other(fate, seconds):
    simulator, names = cluster_of(100)
    for name in names[::10]:
        getattr(simulator, fate)(name)
    simulator.run_until(simulator.converged, seconds)
    assert {name for *_, name in simulator.verdicts} == set(names[::10])


def test_digests_repair_a_push_that_was_lost():
    simulator, _ = cluster_of(5)
    simulator.drops = lambda source, target, message: message.HasField("update")
    simulator.publish("n1", [WorkerEntry(agent_name="new")])
    simulator.run(0.1)
    assert not simulator.converged()
    simulator.drops = lambda *_: False
    simulator.run_until(simulator.converged, 5)


def test_confirmations_shorten_a_suspicion():
    def time_to_verdict(confirmed):
        simulator, _ = cluster_of(8)
        first = []

        def is_a_later_accuser(source, target, message):
            first.extend(accusation.accuser for accusation in message.update.accusations)
            return any(a.accuser not in ("", first[0]) for a in message.update.accusations)

        if not confirmed:
            simulator.drops = is_a_later_accuser
        simulator.kill("n3")
        return simulator.run_until(simulator.converged)

    assert time_to_verdict(confirmed=True) < 2.5 < 4 <= time_to_verdict(confirmed=False)


def test_a_node_that_leaves_is_never_suspected():
    simulator, _ = cluster_of(6)
    states = set()
    simulator.on_change = lambda host, name, m: host.name != name and states.add((name, m.state))
    simulator.leave("n2")
    simulator.run(10)
    assert states == {("n2", members.LEFT)}
    assert simulator.converged()


@pytest.mark.parametrize("fate", ["kill", "leave"])
def test_a_node_with_no_seeds_is_found_again_after_a_restart(fate):
    simulator, _ = cluster_of(5, seeds=["n0"])
    getattr(simulator, fate)("n3")
    simulator.run(10)
    simulator.start("n3")
    simulator.run_until(simulator.converged, 2)


def test_a_node_is_joined_once_it_knows_the_cluster_or_has_tried_its_seeds():
    simulator, _ = cluster_of(3)
    lonely = simulator.start("lonely", seeds=["not-yet"]).core
    joiner = simulator.start("joiner", seeds=["n1"]).core
    assert (lonely.joined, joiner.joined) == (False, False)
    simulator.run_until(lambda: joiner.joined, step=0.001)
    assert set(simulator.view("joiner")) == {"n0", "n1", "n2", "joiner"}
    assert lonely.joined


@pytest.mark.slow
def test_loss_and_delay_get_no_node_declared_dead():
    simulator, _ = cluster_of(20, jitter=0.05, loss=0.05)
    simulator.run(120)
    assert simulator.verdicts == []


def test_a_full_cluster_refuses_a_newcomer_until_a_member_has_gone(monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBERS", 4)
    simulator, _ = cluster_of(4)
    simulator.start("late", seeds=["n0"])
    simulator.run(3)
    assert "late" not in simulator.view("n0")
    assert {complaint[:2] for complaint in simulator.complaints} == {
        ("n0", "members"),
        ("late", "members"),
    }
    simulator.kill("n3")
    simulator.run_until(simulator.converged)


@pytest.mark.parametrize(("oldest", "joins"), [(1, True), (2, False)])
def test_a_newer_node_joins_only_if_it_still_speaks_our_version(monkeypatch, oldest, joins):
    simulator, _ = cluster_of(2)
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "PROTOCOL_VERSION", 3)
        patch.setattr(protocol, "OLDEST_PROTOCOL_VERSION", oldest)
        simulator.start("newer", seeds=["n0"])
    simulator.run(0.1)
    assert simulator.converged() == joins
    refusal = ("newer", "protocol", "by n0: node 'n0' speaks protocol 1, not 2 to 3")
    assert (refusal in simulator.complaints) != joins


@pytest.mark.slow
def test_random_faults_always_end_in_convergence():
    search(range(60))


@pytest.mark.slow
def test_the_search_finds_a_protocol_that_does_not_repair(monkeypatch):
    monkeypatch.setattr(protocol.Protocol, "_on_ping", lambda *_: None)
    with pytest.raises(AssertionError, match=r"seed \d+ fails; replay it with"):
        search(range(1000))


@pytest.mark.slow
def test_a_seed_repeats_its_run_exactly_in_another_process():
    code = "from rig.search import Trial; s = Trial(5).play(); print(s.sent_bytes, s.verdicts)"

    def run(hash_seed):
        path = ":".join([str(TESTS), *sys.path])
        env = clean_environment(PYTHONHASHSEED=hash_seed, PYTHONPATH=path)
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)

    assert "'n" in (first := run("1"))
    assert run("2") == first


@pytest.mark.slow
def test_a_cold_start_through_one_name_for_all_nodes_converges():
    simulator, names = Simulator(), [f"n{number}" for number in range(50)]
    for name in names:
        simulator.start(name, seeds=names)
    simulator.run_until(simulator.converged, 10)
    assert simulator.verdicts == simulator.complaints == []
