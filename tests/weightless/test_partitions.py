"""Faults between sidecars, each in a network namespace of its own, under a working link.

The engines run outside and reach their sidecars by Unix socket, so NIXL's path stays whole.
"""

import re
import signal
import time
from types import SimpleNamespace

import pytest

from rig import calls
from rig.certificates import DAY, Authority
from rig.engines import RELEASES, assert_loaded
from rig.fleet import Fleet
from rig.model import prompt
from rig.namespace import lan
from rig.traffic import lasting
from rig.waiting import wait_equal, wait_for

NAMES = "abcde"
ALL_ALIVE = dict.fromkeys(NAMES, "alive")


@pytest.fixture
def cluster(fork_servers):
    """Five nodes with TLS. The prefiller is on the first, and the decoder on the last."""
    with lan(len(NAMES)) as machines, Fleet(fork_servers(RELEASES[-1])) as fleet:
        ca, nodes = Authority(fleet.folder / "ca"), []
        for name, machine in zip(NAMES, machines, strict=True):
            seed = nodes[0] if nodes else None
            nodes.append(fleet.sidecar(name, "--tls-dir", ca.issue(name), join=seed, place=machine))
        wait_whole(nodes)
        prefiller, decoder = fleet.prefiller(nodes[0]), fleet.decoder(nodes[-1], faulty=True)
        decoder.host.call(calls.watch_loads)
        seeds = iter(range(10**6))

        def read():
            tokens = prompt(next(seeds))
            assert_loaded(decoder.run(tokens, prefiller.prefill(tokens)), tokens)

        yield SimpleNamespace(
            ca=ca, machines=machines, nodes=nodes, prefiller=prefiller, decoder=decoder, read=read
        )
        # Whatever happened, the link that the decoder began with still works.
        read()
        wait_equal(prefiller.used_blocks, 0)
        wait_equal(nodes[-1].links, [("D", "P", "ready")])
        assert decoder.host.call(calls.loads) == []


def wait_whole(nodes):
    for node in nodes:
        wait_equal(lambda n=node: n.states("nodes", "name"), ALL_ALIVE)


def ever(node, state):
    """The nodes that this one has at any time held to be in this state."""
    return set(re.findall(rf"INFO node (\w+): {state}$", node.process.log, re.MULTILINE))


def read_for(cluster, seconds):
    for _ in lasting(seconds):
        cluster.read()
        time.sleep(0.1)  # A light load, which leaves the cores to the sidecars.


def test_a_partition_heals_by_itself(cluster):
    sides = (slice(0, 2), slice(2, None))
    for own, other in (sides, sides[::-1]):
        for machine in cluster.machines[own]:
            machine.stop_hearing(cluster.machines[other])
    for own, other in (sides, sides[::-1]):
        for node in cluster.nodes[own]:
            view = ALL_ALIVE | dict.fromkeys(NAMES[other], "dead")
            wait_equal(lambda n=node: n.states("nodes", "name"), view)
    assert cluster.nodes[-1].states("engines", "engine_id")["P"] == "unreachable"
    read_for(cluster, 2)

    for machine in cluster.machines:
        machine.mend()
    wait_whole(cluster.nodes)
    for own, other in (sides, sides[::-1]):
        assert all(ever(node, "dead") == set(NAMES[other]) for node in cluster.nodes[own])


@pytest.mark.parametrize("fault", ["hears only one", "cannot be dialled"])
def test_a_one_way_partition_gets_no_node_declared_dead(cluster, fault):
    deaf = cluster.machines[0]
    if fault == "hears only one":
        deaf.stop_hearing(cluster.machines[2:])
    else:
        deaf.cut("tcp dport 7410")
    wait_for(lambda: any(ever(node, "suspect") for node in cluster.nodes))
    read_for(cluster, 12)  # Three times as long as any suspicion lasts.
    assert deaf.has_dropped()
    assert [ever(node, "dead") for node in cluster.nodes] == [set()] * len(NAMES)
    deaf.mend()
    wait_whole(cluster.nodes)


def test_a_node_that_is_paused_for_20_s_accuses_no_other_and_is_taken_back(cluster):
    paused, *others = cluster.nodes
    paused.process.signal(signal.SIGSTOP)
    read_for(cluster, 20)
    wait_for(lambda: all(ever(node, "dead") for node in others))
    paused.process.signal(signal.SIGCONT)
    wait_whole(cluster.nodes)
    read_for(cluster, 5)
    assert ever(paused, "suspect") == ever(paused, "dead") == set()
    assert all(ever(node, "suspect") | ever(node, "dead") == {"a"} for node in others)


def test_a_new_ca_costs_no_link_and_the_sidecars_still_carry_completions(cluster):
    old, new = cluster.ca, Authority(cluster.ca.folder.parent / "new-ca")
    cluster.decoder.faults.on("drop-notifications")
    for step, (issuer, trusted) in enumerate([(old, [old, new]), (new, [old, new]), (new, [new])]):
        issuer.trust(*trusted)
        for name in NAMES:
            issuer.issue(name, 2 * DAY)
        while any(n.process.log.count("took up a new") <= step for n in cluster.nodes):
            cluster.read()
        wait_equal(cluster.prefiller.used_blocks, 0)
    assert not any(ever(node, "suspect") for node in cluster.nodes)

    # Notices now need a new connection, which only the new certificates can open.
    assert cluster.nodes[0].process.stop() == 0
    cluster.nodes[0].start()
    wait_equal(lambda: cluster.nodes[-1].states("engines", "engine_id").get("P"), "ready")
