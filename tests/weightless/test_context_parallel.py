"""Engines that split a prompt's tokens among their ranks."""

import itertools

import pytest

from rig import model
from rig.architectures import LATENT, LATENT_ATTENTION, ROPE, host_for
from rig.engines import EVERY_RELEASE
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

READS, FREED = "kvlink_reads_total", "kvlink_lease_releases_total"
BYTES_A_TOKEN = model.LAYERS * (LATENT + ROPE) * 2
every_release = pytest.mark.parametrize("release", EVERY_RELEASE)


def new_host(fleet):
    return host_for(fleet, LATENT_ATTENTION, "rig.context_parallel:Engine")


def assert_loaded_once(result, tokens):
    """Between them, the decoder's ranks had each token's latent exactly once, and right."""
    assert (result["finish"], result["computed_tokens"], result["wrong_bytes"]) == ("length", 1, 0)
    assert result["compared_bytes"] == (len(tokens) - 1) * BYTES_A_TOKEN


def engines(node):
    return sorted((row["engine_id"], row["state"]) for row in node.rows("engines"))


def releases(node, *causes):
    return [node.metric(FREED, cause=cause) for cause in causes]


@every_release
def test_a_prefiller_with_replicas_is_one_engine_and_frees_each_lease_once(weightless):
    node, shared = weightless.sidecar("node"), new_host(weightless)
    prefiller = weightless.prefiller(node, pcp=2, **shared)
    decoder, late = (weightless.decoder(node, name, **shared) for name in ("D", "late"))
    assert engines(node) == [("D", "ready"), ("P", "ready"), ("late", "ready")]

    params = prefiller.prefill(prompt(1))
    held = prefiller.used_blocks()
    # A whole release passes through the prefiller, so the replica's report has had its chance.
    decoder.send([0], prefiller.prefill(prompt(2)), abort_immediately=True)
    wait_equal(lambda: node.metric(FREED), 1)
    assert prefiller.used_blocks() == held > 0
    assert_loaded_once(decoder.run(prompt(1), params), prompt(1))
    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: releases(node, "read", "aborted", "expired"), [1, 1, 0])

    assert late.run(prompt(1), params)["finish"] == "error"
    wait_equal(lambda: [node.metric(READS, result=r) for r in ("ok", "stale")], [1, 1])
    assert engines(node) == [("D", "ready"), ("P", "ready"), ("late", "ready")]

    node.process.kill()
    assert_loaded_once(decoder.run(prompt(3), prefiller.prefill(prompt(3))), prompt(3))
    wait_equal(prefiller.used_blocks, 0)


@newest_only
def test_an_unread_lease_on_replicas_of_two_ranks_expires_and_is_fenced_off(weightless):
    node, shared = weightless.sidecar("node"), new_host(weightless)
    prefiller = weightless.prefiller(node, tp=2, pcp=2, extra={"kv_lease_duration": 1}, **shared)
    decoder = weightless.decoder(node, **shared)
    assert engines(node) == [("D", "ready"), ("P", "ready")]
    params = prefiller.prefill(prompt(1))
    wait_equal(lambda: (prefiller.used_blocks(), *releases(node, "expired", "read")), (0, 1, 0))
    assert decoder.run(prompt(1), params)["finish"] == "error"
    wait_equal(lambda: node.metric(READS, result="stale"), 1)


@every_release
def test_kv_moves_between_any_two_ways_to_shard_it(weightless):
    node, shared = weightless.sidecar("node"), new_host(weightless)
    shapes = {"P": {}, "P-dcp4": {"tp": 4, "dcp": 4}, "P-pcp2-dcp2": {"pcp": 2, "dcp": 2}}
    prefillers = [weightless.prefiller(node, name, **shapes[name], **shared) for name in shapes]
    decoders = [
        weightless.decoder(node, "D", **shared),
        weightless.decoder(node, "D-dcp2", tp=2, dcp=2, **shared),
    ]
    assert engines(node) == [(name, "ready") for name in ("D", "D-dcp2", *shapes)]
    pairs = list(itertools.product(prefillers, decoders))

    def load_through_each_pair(length):
        for seed, (prefiller, decoder) in enumerate(pairs):
            tokens = prompt(f"{seed} of {length}", length)
            assert_loaded_once(decoder.run(tokens, prefiller.prefill(tokens)), tokens)
        wait_equal(lambda: [prefiller.used_blocks() for prefiller in prefillers], [0, 0, 0])

    # In blocks of 16: only one rank has tokens, some have one block more, and all have many.
    for length in (5, 40, 300):
        load_through_each_pair(length)
    wait_equal(lambda: (node.metric(FREED), *releases(node, "read")), (3 * len(pairs),) * 2)
    assert node.metric("kvlink_handshakes_total", trigger="request") == 0

    # NIXL's route alone reaches every shard, also one from which nothing was read.
    node.process.kill()
    load_through_each_pair(6)


@newest_only
def test_shards_are_held_until_the_last_rank_of_a_sharded_decoder_has_read(weightless):
    node = weightless.sidecar("node")
    prefiller = weightless.prefiller(node, pcp=2, dcp=2, **new_host(weightless))
    decoder = weightless.decoder(node, tp=4, dcp=4, faulty=True, **new_host(weightless))
    decoder.faults.on("hold-reads", "tp3")
    request = decoder.send(prompt(1), prefiller.prefill(prompt(1)))
    wait_for(lambda: decoder.faults.struck("hold-reads") and decoder.reads_in_flight() == 1)
    decoder.send([0], prefiller.prefill(prompt(2)), abort_immediately=True)
    wait_equal(lambda: node.metric(FREED), 1)
    assert prefiller.used_blocks() > 0
    decoder.faults.off("hold-reads")
    assert_loaded_once(decoder.wait(request), prompt(1))
    wait_equal(lambda: (prefiller.used_blocks(), *releases(node, "read")), (0, 1))


@newest_only
def test_shards_of_less_than_a_block_pair_only_with_the_same_shards(weightless):
    node, shared = weightless.sidecar("node"), new_host(weightless)
    by_token = {"cp_kv_cache_interleave_size": 1, **shared}
    same = weightless.prefiller(node, "same", tp=2, dcp=2, **by_token)
    others = [
        weightless.prefiller(node, "whole", **shared),
        weightless.prefiller(node, "wider", tp=4, dcp=4, **by_token),
    ]
    decoder = weightless.decoder(node, tp=2, dcp=2, **by_token)
    for other in others:
        result = decoder.run(prompt(1), other.prefill(prompt(1)))
        assert (result["finish"], result["wrong_bytes"]) == ("error", 0)
    assert_loaded_once(decoder.run(prompt(1), same.prefill(prompt(1))), prompt(1))
    rows = [row for row in node.rows("links") if row["state"] == "incompatible"]
    fields = {row["prefiller"]: row["reason"].split()[0] for row in rows}
    assert fields == dict.fromkeys(("whole", "wider"), "cp_kv_cache_interleave_size")
