"""Which way a link's KV takes, and how fast. `make test-rdma` has the same over RDMA."""

import json
import os
import re
import signal
import sys
from functools import partial

import pytest

from rig import calls
from rig.clone import run
from rig.engines import BYTES_A_TOKEN, assert_computed, assert_loaded
from rig.fleet import ONE_SIDED, TCP
from rig.marks import newest_only
from rig.model import prompt
from rig.namespace import lan
from rig.prometheus import Prometheus
from rig.waiting import wait_equal, wait_for


def host_on(fleet, transports, machine=None):
    host = fleet.host()
    host.call(
        calls.set_environment, UCX_TLS=transports, UCX_NET_DEVICES="eth0" if machine else "lo"
    )
    if machine:
        host.call(calls.enter_network, machine.name)
    return host


def column(node, key):
    return {row["prefiller"]: row[key] for row in node.rows("links")}


def test_links_show_their_transport_and_one_on_tcp_among_others_is_a_fault(weightless, nodes):
    node_p, node_d = nodes
    near = weightless.prefiller(node_p, "near", host=host_on(weightless, ONE_SIDED), tp=2)
    far = weightless.prefiller(node_p, "far", host=host_on(weightless, TCP))
    decoder = weightless.decoder(node_d, host=host_on(weightless, ONE_SIDED))
    rows = [(row["transport"], row["bytes_per_second"]) for row in node_d.tool("links")]
    assert rows == [("tcp", None), ("shm", None)]

    for prefiller, length in (far, 128), (near, 256):
        tokens = prompt(length, length)
        assert_loaded(decoder.run(tokens, prefiller.prefill(tokens)), tokens)
    wait_for(lambda: all(column(node_d, "bytes_per_second").values()))
    for transport, length in ("tcp", 128), ("shm", 256):
        counted = partial(node_d.metric, "kvlink_read_bytes_total", transport=transport)
        wait_equal(counted, length * BYTES_A_TOKEN)
        assert node_d.metric("kvlink_ready_links", transport=transport) == 1
    assert "B/s" in node_d.run_tool("links").stdout
    cause = "the pair 'D' <- 'far' is on TCP, while other links are on shm"
    assert node_d.faults() == node_p.faults("--all") == {"transport": cause}


@newest_only
def test_a_node_that_is_all_on_tcp_is_a_fault_unless_it_has_chosen_that(weightless, nodes):
    node_p, node_d = nodes
    prometheus = Prometheus(weightless, node_p)
    unshared = {"kvlink_share_prefixes": False}
    weightless.prefiller(node_p, host=host_on(weightless, ONE_SIDED), extra=unshared)
    fallen = weightless.decoder(node_d, "fallen", host=host_on(weightless, TCP))
    assert node_d.faults() == {}
    weightless.decoder(node_p, "well", host=host_on(weightless, ONE_SIDED))
    assert (list(node_d.faults()), node_p.faults()) == (["transport"], {})
    wait_equal(lambda: prometheus.firing(node_d), {"KVLinkOnTcp"})

    fallen.stop()
    chosen = {"kvlink_transports": "TCP, rdma"}
    weightless.decoder(node_d, "content", host=host_on(weightless, TCP), extra=chosen)
    assert node_d.faults("--all") == {}
    wait_equal(lambda: prometheus.firing(node_d), set())

    weightless.replica(node_p, "R", host=host_on(weightless, ONE_SIDED))
    wait_for(lambda: "'R' <- 'content' is on TCP" in node_p.faults().get("transport", ""))


@newest_only
def test_a_link_outside_kvlink_transports_is_incompatible_and_carries_nothing(weightless, nodes):
    node_p, node_d = nodes
    weightless.prefiller(node_p, "near", host=host_on(weightless, ONE_SIDED))
    far = weightless.prefiller(node_p, "far", host=host_on(weightless, TCP))
    extra = {"kvlink_transports": ["rdma", "shm"], "policy": "recompute"}
    decoder = weightless.decoder(node_d, host=host_on(weightless, ONE_SIDED), extra=extra)
    assert column(node_d, "state") == {"far": "incompatible", "near": "ready"}
    reason = "its transport is tcp, and kvlink_transports allows only rdma, shm"
    assert node_d.faults() == {"incompatible": f"the pair 'D' <- 'far': {reason}"}
    assert_computed(decoder.run(prompt(1), far.prefill(prompt(1))), prompt(1))
    wait_equal(decoder.remote_agents, 1)
    done = node_d.run_tool("measure", "--json", check=False)
    assert (done.returncode, reason in json.loads(done.stdout)[0]["reason"]) == (1, True)
    far.stop()
    wait_equal(node_d.links, [("D", "near", "ready")])


@newest_only
def test_measure_finds_the_rate_that_tc_has_set_and_a_slow_link_is_named(weightless, nodes):
    node_p, node_d = nodes
    megabits = {"fast": 400, "slow": 40}
    with lan(3) as (home, *machines):
        prefillers = {}
        for (name, rate), machine in zip(megabits.items(), machines, strict=True):
            shape = f"qdisc add dev eth0 root tbf rate {rate}mbit burst 64kb latency 500ms"
            run("tc", "-n", machine.name, *shape.split())
            prefillers[name] = weightless.prefiller(
                node_p, name, host=host_on(weightless, TCP, machine)
            )
        decoder = weightless.decoder(node_d, host=host_on(weightless, TCP, home))
        prometheus = Prometheus(weightless, node_p)

        done = node_d.run_tool("measure", "--json")
        assert "measuring D <- slow (2 of 2)" in done.stderr
        found = {
            row["prefiller"]: row["bytes_per_second"] * 8e-6 for row in json.loads(done.stdout)
        }
        print(found)
        # The slow link's figure is the shaper's, however busy this machine is.
        assert found["slow"] == pytest.approx(megabits["slow"], rel=0.15)
        assert 5 * found["slow"] < found["fast"] < megabits["fast"] * 1.15
        assert "'D' <- 'slow' reads at " in node_d.faults()["bandwidth"]
        wait_equal(lambda: prometheus.firing(node_d), {"KVLinkSlowLink"})

        # From another node, and under traffic.
        measuring, seed = weightless.tool(node_p, "measure", "D", "slow"), 0
        while measuring.popen.poll() is None:
            tokens = prompt(seed := seed + 1, 40)
            assert_loaded(decoder.run(tokens, prefillers["slow"].prefill(tokens)), tokens)
        assert (measuring.popen.returncode, "MB/s" in measuring.log) == (0, True)
        assert set(column(node_d, "state").values()) == {"ready"}


@newest_only
def test_a_measurement_ends_when_its_prefiller_sleeps_or_dies(weightless, nodes):
    node_p, node_d = nodes
    # With a link of its own, it would close their connection as it falls asleep.
    prefiller = weightless.prefiller(node_p, extra={"kvlink_share_prefixes": False})
    weightless.decoder(node_d)
    assert "no engine 'typo'" in node_d.run_tool("measure", "D", "typo", check=False).stdout
    node_p.process.signal(signal.SIGSTOP)  # So only the mark can tell the decoder.
    prefiller.sleep()
    done = node_d.run_tool("measure", check=False)
    assert (done.returncode, "has given up that KV cache" in done.stdout) == (1, True)
    prefiller.host.kill()
    assert node_d.run_tool("measure", "D", "P", check=False).returncode == 1


@newest_only
def test_a_link_whose_kv_cannot_be_read_is_not_ready(weightless, nodes):
    node_p, node_d = nodes
    (host := weightless.host()).call(calls.offer_unregistered_memory)
    weightless.prefiller(node_p, host=host)
    weightless.decoder(node_d)
    assert "the probe failed" in node_d.faults()["nixl"]


@pytest.mark.parametrize(("transports", "name"), [(TCP, "tcp"), (ONE_SIDED, "shm")])
def test_the_self_check_on_host_memory_and_without_vllm(tmp_path, monkeypatch, transports, name):
    (tmp_path / "vllm.py").write_text("raise ImportError('the check must do without vLLM')")
    for variable, value in {
        "PYTHONPATH": tmp_path,
        "UCX_TLS": transports,
        "UCX_NET_DEVICES": "lo",
    }.items():
        monkeypatch.setenv(variable, os.fspath(value))
    said = run(sys.executable, "-m", "kvlink_connector.selfcheck", "--device=cpu", "--megabytes=8")
    assert f"the transport is {name}\n" in said
    assert re.search(r"takes [\d.]+ ms by blocks, and [\d.]+ ms by layers", said)
    # If UCX learns of the prefiller's death while NIXL posts a probe, NIXL loses that request.
    said = re.sub(r".*\{cpml.* length 16 .* not returned to mpool.*\n", "", said, count=1)
    assert said.endswith("closed the link\nall checks passed\n")
