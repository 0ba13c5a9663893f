"""Prefillers that neither answer nor fail."""

import contextlib
import signal
import time

import pytest

from rig import calls
from rig.clone import run
from rig.engines import BYTES_A_TOKEN, assert_computed, assert_failed_load, assert_loaded, load
from rig.marks import newest_only
from rig.model import prompt
from rig.namespace import lan, namespace
from rig.waiting import wait_equal


@pytest.mark.parametrize("max_links", ["64", "0"])
def test_seven_silent_prefillers_do_not_hold_up_a_healthy_one(weightless, max_links):
    node_p = weightless.sidecar("node-p")
    node_d = weightless.sidecar("node-d", "--max-links", max_links, join=node_p)
    host = weightless.host()
    silent = [weightless.prefiller(node_p, f"silent-{number}", host=host) for number in range(7)]
    healthy = weightless.prefiller(node_p, "healthy")
    decoder = weightless.decoder(node_d, extra={"kvlink_lookup_timeout": 3600})
    offers = [prefiller.prefill(prompt(seed)) for seed, prefiller in enumerate(silent)]
    host.signal(signal.SIGSTOP)

    stuck = [decoder.send(prompt(seed), params) for seed, params in enumerate(offers)]
    assert_loaded(decoder.run(prompt(100), healthy.prefill(prompt(100))), prompt(100))

    assert not any(decoder.result(request) for request in stuck)
    host.signal(signal.SIGCONT)
    for seed, request in enumerate(stuck):
        assert_loaded(decoder.wait(request), prompt(seed))


@pytest.mark.parametrize(("silence", "policy"), [("frozen", "recompute"), ("partitioned", "fail")])
def test_a_peer_goes_silent_in_the_middle_of_a_read(weightless, nodes, silence, policy):
    node_p, node_d = nodes
    hosts = weightless.host(), weightless.host()
    with contextlib.ExitStack() as stack:
        if silence == "partitioned":
            network = stack.enter_context(namespace())
            for host in hosts:
                host.call(calls.enter_network, network.name)
        prefiller = weightless.prefiller(node_p, host=hosts[0])
        extra = {"policy": policy, "kvlink_lookup_timeout": 0.5}
        decoder = weightless.decoder(node_d, host=hosts[1], extra=extra)
        offers = [prefiller.prefill(prompt(seed)) for seed in range(4)]
        network.cut() if silence == "partitioned" else hosts[0].signal(signal.SIGSTOP)

        kept, aborted = (decoder.send(prompt(seed), offers[seed]) for seed in (0, 1))
        wait_equal(decoder.reads_in_flight, 2)
        targets = decoder.used_blocks()
        decoder.abort(aborted)
        wait_equal(node_d.links, [("D", "P", "stalled")])
        late = decoder.send(prompt(2), offers[2])
        if policy == "recompute":
            assert_computed(decoder.wait(late), prompt(2))
        else:  # It takes its blocks, and waits.
            wait_equal(decoder.used_blocks, targets := targets + targets // 2)
        # No new read was posted, and the blocks that the old ones aim at were not given back.
        assert (decoder.reads_in_flight(), decoder.used_blocks()) == (2, targets)

        # All other blocks are filled with a pattern, which a stray write would spoil.
        painted = decoder.paint_free_blocks()
        network.mend() if silence == "partitioned" else hosts[0].signal(signal.SIGCONT)

        assert_loaded(decoder.wait(kept), prompt(0))
        if policy == "fail":
            assert_loaded(decoder.wait(late), prompt(2))
        wait_equal(decoder.used_blocks, 0)
        assert painted
        assert decoder.still_painted(painted)
        wait_equal(node_d.links, [("D", "P", "ready")])
        assert_loaded(decoder.run(prompt(3), offers[3]), prompt(3))
        wait_equal(prefiller.used_blocks, 0)


@newest_only
def test_reads_from_a_silent_prefiller_end_by_the_policy_and_write_nothing_later(weightless, nodes):
    node_p, node_d = nodes
    prefiller, hosts = weightless.prefiller(node_p, tp=2), (weightless.host(), weightless.host())
    decoders = {}
    for policy, host in zip(("fail", "recompute"), hosts, strict=True):
        host.call(calls.limit_silence, 1)
        decoders[policy] = weightless.decoder(node_d, policy, host=host, extra={"policy": policy})
    offers = {policy: prefiller.prefill(prompt(policy)) for policy in decoders}
    prefiller.host.signal(signal.SIGSTOP)
    sent = {name: decoder.send(prompt(name), offers[name]) for name, decoder in decoders.items()}
    for policy, decoder in decoders.items():
        assert_failed_load(decoder.wait(sent[policy]), prompt(policy), policy)
        wait_equal(decoder.used_blocks, 0)
    painted = {decoder: decoder.paint_free_blocks() for decoder in decoders.values()}

    prefiller.host.signal(signal.SIGCONT)
    wait_equal(node_d.links, [("fail", "P", "ready"), ("recompute", "P", "ready")])
    for seed, (decoder, blocks) in enumerate(painted.items()):
        assert decoder.still_painted(blocks)
        load(prefiller, decoder, seed)
    wait_equal(prefiller.used_blocks, 0)


@newest_only
def test_short_requests_load_beside_a_read_that_takes_eleven_seconds(weightless, nodes):
    with lan(2) as places:
        hosts = [weightless.host() for _ in places]
        for host, place in zip(hosts, places, strict=True):
            host.call(calls.enter_network, place.name)
            host.call(calls.set_environment, UCX_NET_DEVICES="eth0")
        prefiller = weightless.prefiller(nodes[0], host=hosts[0])
        decoder = weightless.decoder(nodes[1], host=hosts[1])
        rate = 2000 * BYTES_A_TOKEN * 8 // 11
        shape = f"qdisc add dev eth0 root tbf rate {rate}bit burst 16kb latency 60s"
        run("tc", "-n", places[0].name, *shape.split())

        def send(tokens):
            return decoder.send(tokens, prefiller.prefill(tokens)), tokens

        sent = [send(prompt("long", 2000))]
        while not decoder.result(sent[0][0]):
            sent.append(send(prompt(len(sent), 8)))
            assert nodes[1].links() == [("D", "P", "ready")]
            time.sleep(1)  # The pace of the requests.
        assert len(sent) > 10
        for request, tokens in sent:
            assert_loaded(decoder.wait(request), tokens)


def test_an_idle_decoder_notices_a_frozen_prefiller(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    weightless.decoder(node_d)
    prefiller.host.signal(signal.SIGSTOP)
    wait_equal(node_d.links, [("D", "P", "stalled")])
    prefiller.host.kill()
    wait_equal(node_d.links, [])
