"""Weightless engines over verbs, with TCP off in UCX. The times printed are an emulator's."""

import signal
import time
from types import SimpleNamespace

import pytest

from rig import calls, soft_roce
from rig.engines import BYTES_A_TOKEN, assert_computed, assert_loaded, load
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

PATIENT = {"kvlink_startup_timeout": 300, "kvlink_lookup_timeout": 60, "policy": "recompute"}
READS, LARGEST_PACKET = "kvlink_reads_total", 4096


@pytest.fixture
def pair(weightless):
    """Decoders have one device and prefillers the other, so all that they say takes the wire."""
    node_p = weightless.sidecar("node-p")
    node_d = weightless.sidecar("node-d", join=node_p)

    def start_prefiller():
        return weightless.prefiller(node_p, extra=PATIENT, enable_prefix_caching=False)

    def start_decoder(name="D"):
        (host := weightless.host()).call(calls.set_environment, UCX_NET_DEVICES="rxe1:1")
        decoder = weightless.decoder(node_d, name, host=host, extra=PATIENT)
        wait_for(lambda: (name, "P", "ready") in node_d.links())
        return decoder

    prefiller = start_prefiller()
    return SimpleNamespace(**locals(), decoder=start_decoder())


def seconds_until(condition, since):
    wait_for(condition)
    return f"{time.monotonic() - since:.1f} s"


def test_a_links_life(pair):
    node_p, node_d, prefiller, decoder = pair.node_p, pair.node_d, pair.prefiller, pair.decoder
    assert [row["transport"] for row in node_d.rows("links")] == ["rdma"]
    before = soft_roce.packets("rxe1")
    params = load(prefiller, decoder, 1)
    assert soft_roce.packets("rxe1") - before >= 300 * BYTES_A_TOKEN / LARGEST_PACKET
    wait_equal(lambda: node_d.metric(READS, result="ok"), 1)
    wait_for(lambda: node_d.metric("kvlink_read_bytes_total", transport="rdma"))
    assert node_d.metric("kvlink_read_bytes_total") >= 300 * BYTES_A_TOKEN
    assert node_d.metric("kvlink_handshakes_total", trigger="request") == 0
    assert node_d.tool("measure")[0]["bytes_per_second"] > 0
    wait_equal(prefiller.used_blocks, 0)

    # Replayed on the same decoder, and late on another, which only the fence can tell.
    assert decoder.run(prompt(1), params)["wrong_bytes"] == 0
    wait_equal(lambda: node_d.metric(READS, result="stale"), 1)
    other = pair.start_decoder("other")
    assert_computed(other.run(prompt(1), params), prompt(1))
    wait_equal(lambda: node_d.metric(READS, result="stale"), 2)
    other.stop()

    for node in node_p, node_d:
        node.process.kill()
    load(prefiller, decoder, 2)
    wait_equal(prefiller.used_blocks, 0)  # Its leases outlast the test, so NIXL brought the word.
    for node in node_p, node_d:
        node.start()

    wait_equal(node_d.links, [("D", "P", "ready")])
    prefiller.host.kill()
    wait_equal(lambda: (node_d.links(), decoder.remote_agents()), ([], 0))
    load(pair.start_prefiller(), decoder, 3)


def test_a_decoder_that_is_killed_in_mid_read_leaves_its_prefiller_alive(pair):
    for seed in range(3):
        victim, tokens = pair.start_decoder(f"victim-{seed}"), prompt(seed, 2000)
        params = pair.prefiller.prefill(tokens)
        with soft_roce.wire("rate 2mbit"):
            before = soft_roce.packets("rxe1")
            victim.send(tokens, params)
            wait_for(lambda before=before: soft_roce.packets("rxe1") > before + 50)
            assert victim.reads_in_flight()
            victim.host.kill()
        wait_equal(pair.prefiller.used_blocks, 0)
        load(pair.prefiller, pair.decoder, 100 + seed)


def test_a_frozen_prefiller_is_still_read(pair):
    load(pair.prefiller, pair.decoder, 0)
    params = pair.prefiller.prefill(prompt(1))
    pair.prefiller.host.signal(signal.SIGSTOP)
    assert_loaded(pair.decoder.run(prompt(1), params), prompt(1))
    assert pair.node_d.tool("measure")[0]["state"] == "ready"
    wait_for(lambda: "hung" in pair.node_p.faults())
    pair.prefiller.host.signal(signal.SIGCONT)
    wait_equal(pair.prefiller.used_blocks, 0)


def test_a_cut_link_fails_its_read_and_comes_back(pair):
    node_d, decoder = pair.node_d, pair.decoder
    load(pair.prefiller, decoder, 0)
    params = pair.prefiller.prefill(prompt(1))
    with soft_roce.wire("loss 100%"):
        cut, request = time.monotonic(), decoder.send(prompt(1), params)
        print("not ready after", seconds_until(lambda: node_d.links()[0][2] != "ready", cut))
        print("the read ends after", seconds_until(lambda: decoder.result(request), cut))
        assert_computed(decoder.result(request), prompt(1))
    mended = time.monotonic()
    print("ready after", seconds_until(lambda: node_d.links() == [("D", "P", "ready")], mended))
    load(pair.prefiller, decoder, 2)
    wait_equal(pair.prefiller.used_blocks, 0)


def test_what_links_hold_and_that_two_hundred_more_leave_nothing(pair):
    node_d, decoder = pair.node_d, pair.decoder

    def at_rest(prefiller):
        wait_equal(node_d.links, [("D", "P", "ready")])
        return [soft_roce.held_by(engine.host.pid) for engine in (decoder, prefiller)]

    load(pair.prefiller, decoder, 0)
    linked = at_rest(pair.prefiller)
    print("decoder and prefiller, with one link:", linked)
    for _ in range(200):
        wait_for(lambda: decoder.host.call(calls.close_links))
    load(pair.prefiller, decoder, 1)
    wait_for(lambda: node_d.metric("kvlink_handshakes_total", result="ok") > 200)
    assert at_rest(pair.prefiller) == linked

    pair.prefiller.host.kill()
    wait_equal(node_d.links, [])
    load(successor := pair.start_prefiller(), decoder, 2)
    wait_equal(lambda: at_rest(successor)[0]["qp"], linked[0]["qp"])
    assert at_rest(successor)[0]["pinned kB"] == linked[0]["pinned kB"]
