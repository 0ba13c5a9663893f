from kvlink_proto.v1.record_pb2 import WorkerEntry
from kvlink_sidecar.gossip import members, rings
from rig.network import Network


def cluster_of(size):
    network, names = Network(), [f"n{number}" for number in range(size)]
    for name in names:
        network.start(name, seeds=["n0"])
        network.settle()
    network.run(6)
    return network, names


def assert_all_alive(network):
    everyone = {core.record.node: "alive" for core in network.nodes.values()}
    for address in network.nodes:
        assert network.view(address) == everyone


def workers_of(network, observer, name):
    record = network.nodes[observer].members.by_name[name].record
    return [worker.agent_name for worker in record.workers]


def test_a_change_reaches_every_node_with_no_tick():
    network, names = cluster_of(20)
    assert_all_alive(network)
    network.nodes["n7"].publish([WorkerEntry(agent_name="new")], [])
    network.settle()
    assert all(workers_of(network, name, "n7") == ["new"] for name in names if name != "n7")


def test_digests_repair_a_push_that_was_lost():
    network, _ = cluster_of(5)
    network.loses = lambda source, target, message: message.HasField("update")
    network.nodes["n1"].publish([WorkerEntry(agent_name="new")], [])
    network.settle()
    assert workers_of(network, "n4", "n1") == []
    network.loses = lambda *_: False
    network.run(4)
    assert workers_of(network, "n4", "n1") == ["new"]


def test_a_killed_node_is_dead_everywhere_and_unknown_to_a_newcomer():
    network, _ = cluster_of(10)
    network.kill("n3")
    network.run(5)
    assert {network.view(address)["n3"] for address in network.nodes} == {"dead"}
    network.start("newcomer", seeds=["n0"])
    network.run(5)
    assert "n3" not in network.view("newcomer")


def test_the_gone_are_forgotten_for_good(monkeypatch):
    monkeypatch.setattr(members, "FORGET_AFTER", 20)
    network, _ = cluster_of(5)
    network.kill("n3")
    network.nodes["n4"].leave()
    network.settle()
    assert network.view("n0")["n4"] == "left"
    network.kill("n4")
    network.run(60)
    assert_all_alive(network)


def test_a_partition_heals_without_killing_anyone_on_the_way():
    network, names = cluster_of(8)
    side = set(names[:4])
    network.loses = lambda source, target, _: (source in side) != (target in side)
    network.run(30)
    assert network.view("n1") == {name: "alive" if name in side else "dead" for name in names}
    network.loses = lambda *_: False
    for _ in range(100):
        network.run(0.2)
        assert all(network.view("n1")[name] != "dead" for name in side)
    assert_all_alive(network)


def test_a_paused_node_accuses_no_one_and_is_taken_back():
    network, names = cluster_of(6)
    network.paused.add("n2")
    network.run(20)
    assert network.view("n0")["n2"] == "dead"
    versions = {name: network.nodes[name].record.version for name in names if name != "n2"}
    network.paused.clear()
    network.run(10)
    assert_all_alive(network)
    # A node that had been accused would have refuted with a new version.
    assert versions == {name: network.nodes[name].record.version for name in versions}


def test_a_node_restarts_at_a_new_address_with_its_clock_set_back():
    network, _ = cluster_of(4)
    network.kill("n2")
    network.run(5)
    network.start("n2", seeds=["n0"], address="moved", generation=1)
    network.run(5)
    assert_all_alive(network)
    assert network.nodes["n3"].members.by_name["n2"].record.address == "moved"


def test_a_node_is_joined_once_it_knows_the_cluster_or_has_tried_its_seeds():
    network, _ = cluster_of(3)
    lonely = network.start("lonely", seeds=["lonely", "not-yet"])
    joiner = network.start("joiner", seeds=["n1"])
    assert (lonely.joined, joiner.joined) == (False, False)
    network.settle()
    assert (lonely.joined, joiner.joined) == (True, True)
    assert set(network.view("joiner")) == {"n0", "n1", "n2", "joiner"}

    network.start("not-yet", seeds=["n0"])
    network.run(5)
    assert_all_alive(network)
    assert network.complaints == []


def test_another_cluster_and_a_shared_name_are_refused_aloud():
    network, _ = cluster_of(2)
    network.start("guest", seeds=["n0"], cluster="other")
    network.start("n0", seeds=["n0"], address="twin")
    network.run(2)
    assert network.view("n1") == {"n0": "alive", "n1": "alive"}
    assert any("cluster 'other'" in text for text in network.complaints)
    assert any("--node-name" in text for text in network.complaints)


def test_idle_traffic_of_a_node_does_not_grow_with_the_cluster():
    def bytes_a_node(size):
        network, _ = cluster_of(size)
        network.sent_bytes = 0
        network.run(10)
        return network.sent_bytes / size

    assert 0 < bytes_a_node(40) <= 1.1 * bytes_a_node(10)


def test_neighbours_are_distinct():
    assert sorted(rings.neighbours("a", ["b", "c"])) == ["b", "c"]
    assert len(set(rings.neighbours("a", "bcdefgh"))) == rings.RINGS
