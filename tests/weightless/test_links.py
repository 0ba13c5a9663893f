import re
import signal

import pytest

from rig import calls
from rig.clone import run
from rig.engines import CPU_BUILD, assert_computed, assert_failed_load, assert_loaded
from rig.marks import both_ends
from rig.model import prompt
from rig.programs import need
from rig.waiting import wait_equal

HANDSHAKES = "kvlink_handshakes_total"


@pytest.mark.parametrize("first", ["prefiller", "decoder"])
@both_ends
def test_the_link_is_ready_before_any_request_and_the_first_request_uses_it(
    weightless, nodes, release, first
):
    node_p, node_d = nodes
    host = weightless.host()
    assert host.call(calls.vllm_version).startswith("0.32.0" if release == CPU_BUILD else release)
    host.call(calls.watch_loads)
    if first == "prefiller":
        prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d, host=host)
    else:
        decoder, prefiller = weightless.decoder(node_d, host=host), weightless.prefiller(node_p)

    # No waiting: whichever engine came second did not finish starting until this held.
    assert node_d.links() == [("D", "P", "ready")]
    (link,) = node_d.tool("links")
    assert link.pop("probe_seconds") > 0
    assert link == {"decoder": "D", "prefiller": "P", "state": "ready", "reason": ""} | {
        "cause": "",
        "transport": "tcp",
        "transport_chosen": False,
        "bytes_per_second": None,
        "bandwidth_is_firm": False,
        "ipc_obstacle": "",
        "for_prefixes": False,
    }
    (agent,) = node_p.rows("agents")
    assert host.call(calls.loads) == [agent["name"].encode()]

    for seed in range(3):
        assert_loaded(decoder.run(prompt(seed), prefiller.prefill(prompt(seed))), prompt(seed))

    assert len(host.call(calls.loads)) == 1
    wait_equal(lambda: node_d.metric("kvlink_request_handshake_wait_seconds_count"), 3)
    assert node_d.metric("kvlink_request_handshake_wait_seconds_sum") == 0
    assert node_d.metric(HANDSHAKES, trigger="request") == 0
    assert node_d.metric(HANDSHAKES, trigger="preconnect", result="ok") == 1
    for phase in ("lookup", "load", "probe"):
        assert node_d.metric("kvlink_handshake_duration_seconds_count", phase=phase) == 1
    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node_p.metric("kvlink_lease_releases_total", cause="read"), 3)


def test_a_link_is_one_connection_that_has_been_used_before_any_request(weightless, nodes):
    """One that has not is only half made, with the prefiller's answer unread."""
    need("ss")
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)

    def connections_in_use():
        sockets = run("ss", "-tinpOH", "state", "established").splitlines()
        theirs = {line.split()[2] for line in sockets if f"pid={prefiller.host.pid}," in line}
        ours = (line for line in sockets if f"pid={decoder.host.pid}," in line)
        return sum(
            line.split()[3] in theirs and line.split()[0] == "0" and "bytes_received" in line
            for line in ours
        )

    wait_equal(connections_in_use, 1)


def test_the_pieces_of_a_scattered_read_are_asked_for_in_few_segments(weightless, nodes):
    need("ss")
    prefiller, decoder = weightless.prefiller(nodes[0]), weightless.decoder(nodes[1], faulty=True)

    def sent():
        sockets = run("ss", "-tinpOH", "state", "established").splitlines()
        ours = "".join(line for line in sockets if f"pid={decoder.host.pid}," in line)
        return [
            sum(map(int, re.findall(rf"{n}:(\d+)", ours))) for n in ("bytes_sent", "data_segs_out")
        ]

    decoder.faults.on("long-reads")
    before = sent()
    assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
    size, segments = (now - then for now, then in zip(sent(), before, strict=True))
    assert size > 100_000  # For 4,096 pieces.
    assert segments < 40


def test_with_max_links_0_many_requests_share_one_lookup(weightless):
    node_p = weightless.sidecar("node-p")
    node_d = weightless.sidecar("node-d", "--max-links", "0", join=node_p)
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    offers = {seed: prefiller.prefill(prompt(seed)) for seed in range(8)}
    assert node_d.links() == []

    decoder.pause()  # So that all eight meet the missing link in one step.
    requests = {seed: decoder.send(prompt(seed), params) for seed, params in offers.items()}
    decoder.pause(False)

    for seed, request in requests.items():
        assert_loaded(decoder.wait(request), prompt(seed))
    wait_equal(lambda: node_d.metric("kvlink_request_handshake_wait_seconds_count"), 8)
    assert node_d.metric("kvlink_request_handshake_wait_seconds_sum") > 0
    assert node_d.metric(HANDSHAKES, trigger="request", result="ok") == 1
    assert node_d.metric(HANDSHAKES) == 1
    assert node_d.links() == [("D", "P", "ready")]


def test_a_request_that_waits_for_a_lookup_blocks_no_other(weightless, nodes):
    node_p, node_d = nodes
    near = weightless.prefiller(node_p, "near")
    far = weightless.prefiller(weightless.sidecar("island"), "far")
    decoder = weightless.decoder(node_d, extra={"kvlink_lookup_timeout": 3600})

    waiting = decoder.send(prompt(1), far.prefill(prompt(1)))
    assert_loaded(decoder.run(prompt(2), near.prefill(prompt(2))), prompt(2))
    assert decoder.result(waiting) is None


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_failed_lookup_fails_its_own_requests_and_the_next_tries_again(weightless, policy):
    node_p, node_d = weightless.sidecar("node-p"), weightless.sidecar("node-d", "--max-links", "0")
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, extra={"kvlink_lookup_timeout": 2, "policy": policy})

    unlucky = decoder.send(prompt(1), prefiller.prefill(prompt(1)))
    assert_computed(decoder.run(prompt(2), None), prompt(2))
    assert_failed_load(decoder.wait(unlucky), prompt(1), policy)
    wait_equal(lambda: node_d.metric(HANDSHAKES, trigger="request", result="error"), 1)
    wait_equal(lambda: node_d.metric("kvlink_reads_total", result="failed"), 1)

    weightless.sidecar("bridge", "--join", node_p.address, join=node_d)
    wait_equal(lambda: node_d.states("engines", "engine_id"), {"P": "ready", "D": "ready"})
    assert_loaded(decoder.run(prompt(3), prefiller.prefill(prompt(3))), prompt(3))
    wait_equal(prefiller.used_blocks, 0)


def test_a_killed_prefiller_is_unloaded_while_the_decoder_is_idle(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    assert decoder.remote_agents() == 1
    prefiller.host.kill()
    wait_equal(node_d.links, [])
    assert decoder.remote_agents() == 0


def test_a_prefiller_that_restarts_with_its_id_is_linked_again(weightless, nodes):
    node_p, node_d = nodes
    old, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    of_the_old = old.prefill(prompt(1))
    old.host.kill()
    new = weightless.prefiller(node_p)

    assert_loaded(decoder.run(prompt(2), new.prefill(prompt(2))), prompt(2))
    assert decoder.run(prompt(1), of_the_old)["finish"] == "error"
    wait_equal(node_d.links, [("D", "P", "ready")])
    assert decoder.remote_agents() == 1


def test_a_frozen_prefiller_neither_fails_nor_holds_up_a_start(weightless, nodes):
    node_p, node_d = nodes
    frozen, healthy = weightless.prefiller(node_p, "frozen"), weightless.prefiller(node_p, "well")
    params = frozen.prefill(prompt(1))
    frozen.host.signal(signal.SIGSTOP)

    decoder = weightless.decoder(node_d, extra={"kvlink_startup_timeout": 3600})
    assert node_d.links() == [("D", "frozen", "stalled"), ("D", "well", "ready")]
    assert_loaded(decoder.run(prompt(2), healthy.prefill(prompt(2))), prompt(2))

    frozen.host.signal(signal.SIGCONT)
    wait_equal(node_d.links, [("D", "frozen", "ready"), ("D", "well", "ready")])
    assert_loaded(decoder.run(prompt(1), params), prompt(1))
