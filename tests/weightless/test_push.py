"""Push mode: a router sends both legs at once, and the decoder reads while the prefill runs."""

import itertools

import pytest

from rig import calls
from rig.architectures import MAMBA_HYBRID, host_for
from rig.connector_config import push_legs
from rig.engines import assert_computed, assert_loaded
from rig.marks import both_ends, newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

READS, FREED = "kvlink_reads_total", "kvlink_lease_releases_total"
BLOCK, CHUNK = 32, 64
PUSH = {"transfer_mode": "push"}
CHUNKED = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 8}

_transfers = itertools.count()


@pytest.fixture
def node(weightless):
    return weightless.sidecar("node")


@pytest.fixture
def prefiller(weightless, node):
    return weightless.prefiller(node, extra=PUSH, **CHUNKED)


@pytest.fixture
def decoder(weightless, node, prefiller):
    return weightless.decoder(node, extra=PUSH | {"policy": "recompute"})


def send_both(prefiller, decoder, tokens, decoder_tokens=None, **named):
    to_prefiller, to_decoder = push_legs(f"transfer-{next(_transfers)}", **named)
    on_decoder = decoder.send(decoder_tokens or tokens, to_decoder)
    return prefiller.send(tokens, to_prefiller), on_decoder


def send_and_read_two_chunks(prefiller, decoder, tokens):
    """It leaves the prefiller paused in the middle of the prompt."""
    prefiller.pause()
    painted = decoder.paint_free_blocks()
    legs = send_both(prefiller, decoder, tokens)
    for _ in range(4):  # A step posts what the last finished one has computed.
        prefiller.step()
    wait_equal(lambda: decoder.overwritten(painted), 2 * CHUNK // BLOCK)
    assert (prefiller.result(legs[0]), decoder.result(legs[1])) == (None, None)
    return legs


def assert_at_rest(*engines):
    for engine in engines:
        wait_equal(engine.used_blocks, 0)


def cause(weightless, text):
    wait_for(lambda: text in weightless.engine_log, f"the cause {text!r}")


@both_ends
def test_kv_is_read_while_the_prompt_is_computed(node, prefiller, decoder):
    _, request = send_and_read_two_chunks(prefiller, decoder, tokens := prompt(1, 300))
    prefiller.pause(False)
    assert_loaded(decoder.wait(request), tokens)

    # Hits in the prefiller's cache, in the decoder's, and in both. Then prompts of one chunk.
    for seed, cached_by in enumerate(([prefiller], [decoder], [prefiller, decoder]), 2):
        for engine in cached_by:
            engine.run(prompt(seed, 400)[:150], None)
        tokens = prompt(seed, 400)
        assert_loaded(decoder.wait(send_both(prefiller, decoder, tokens)[1]), tokens)
    for tokens in prompt(5, 2), prompt(6, CHUNK):
        assert_loaded(decoder.wait(send_both(prefiller, decoder, tokens)[1]), tokens)
    assert_at_rest(prefiller, decoder)
    wait_equal(lambda: (node.metric(READS, result="ok"), node.metric(FREED, cause="read")), (6, 6))


@newest_only
def test_legs_meet_in_any_order_and_by_request_id(prefiller, decoder):
    """As behind vllm-router, whose first request is sequential and which sends no transfer_id."""
    to_prefiller, to_decoder = push_legs(None)
    answer = prefiller.run(prompt(1), to_prefiller, request_id="cmpl-a-0-0123abcd")
    assert answer["params"]["transfer_mode"] == "push"
    assert_loaded(decoder.run(prompt(1), to_decoder, request_id="cmpl-a-0-4567ef01"), prompt(1))

    # One id twice, while the first lease is held: only the prefiller's second leg gets an alias.
    for seed in 20, 21:
        prefiller.run(prompt(seed), to_prefiller, request_id="twice")
    for seed in 21, 20:
        assert_loaded(decoder.run(prompt(seed), to_decoder, request_id="twice"), prompt(seed))

    # A router that passes the answer's params on, and a list of prompts under one transfer_id.
    assert_loaded(decoder.run(prompt(2), prefiller.prefill(prompt(2))), prompt(2))
    to_prefiller, to_decoder = push_legs("list")
    requests = {seed: decoder.send(prompt(seed), to_decoder) for seed in range(3, 15)}
    for seed in requests:
        prefiller.send(prompt(seed), to_prefiller)
    for seed, request in requests.items():
        assert_loaded(decoder.wait(request), prompt(seed))
    assert_at_rest(prefiller, decoder)


@newest_only
def test_a_preempted_prefill_is_read_again_from_its_new_blocks(weightless, node):
    prefiller = weightless.prefiller(node, extra=PUSH, **CHUNKED)
    decoder = weightless.decoder(node, extra=PUSH, faulty=True)
    decoder.faults.on("hold-reads")
    prefiller.pause()
    _, request = send_both(prefiller, decoder, tokens := prompt(1, 300))
    for _ in range(4):
        prefiller.step()
    wait_for(lambda: decoder.faults.struck("hold-reads"))
    assert prefiller.host.call(calls.preempt_if_running, prefiller.name)
    prefiller.paint_free_blocks()  # The held READ now fetches these.
    decoder.faults.off("hold-reads")
    wait_equal(decoder.reads_in_flight, 0)
    prefiller.pause(False)
    assert_loaded(decoder.wait(request), tokens)
    assert_at_rest(prefiller, decoder)


@newest_only
def test_an_abort_of_either_leg_or_another_prompt_leaves_nothing(weightless, prefiller, decoder):
    on_prefiller, request = send_and_read_two_chunks(prefiller, decoder, tokens := prompt(1, 300))
    prefiller.abort(on_prefiller)
    prefiller.pause(False)
    assert_computed(decoder.wait(request), tokens)
    cause(weightless, "the prefiller has given the request up")

    _, request = send_and_read_two_chunks(prefiller, decoder, prompt(2, 300))
    decoder.abort(request)
    assert_at_rest(decoder)
    painted = decoder.paint_free_blocks()
    prefiller.pause(False)
    assert_at_rest(prefiller)
    assert decoder.still_painted(painted)

    _, request = send_both(prefiller, decoder, prompt(3), decoder_tokens=prompt(4))
    assert_computed(decoder.wait(request), prompt(4))
    assert_at_rest(prefiller, decoder)


@newest_only
def test_a_leg_that_cannot_come_ends_the_wait_with_its_cause(weightless, node, prefiller):
    weightless.prefiller(node, "pulls")
    stock = weightless.stock("stock", "kv_producer", extra={"connector": "NixlPushConnector"})
    cases = {
        "P": "the prefiller's leg did not come within 2 s",
        "pulls": "the prefiller 'pulls' is not in push mode",
        "stock": "or runs vLLM's own push connector",
    }
    extra = PUSH | {"push_registration_timeout": 2, "kvlink_lookup_timeout": 1}
    for named, why in cases.items():
        decoder = weightless.decoder(node, f"D-{named}", extra=extra)
        to_prefiller, to_decoder = push_legs(named, remote_engine_id=named)
        stock.send(prompt(1), to_prefiller)
        assert decoder.run(prompt(1), to_decoder)["finish"] == "error"
        cause(weightless, why)
        assert_at_rest(decoder)


@newest_only
def test_either_side_dies_and_its_successor_serves(weightless, node, prefiller, decoder):
    _, request = send_and_read_two_chunks(prefiller, decoder, tokens := prompt(1, 300))
    prefiller.host.kill()
    assert_computed(decoder.wait(request), tokens)

    # The router goes on naming the old engine.
    prefiller = weightless.prefiller(node, "successor", extra=PUSH, **CHUNKED)
    assert_loaded(decoder.wait(send_both(prefiller, decoder, prompt(2))[1]), prompt(2))

    # Stock would write the rest of the prompt into the blocks of the decoder's successor.
    on_prefiller, _ = send_and_read_two_chunks(prefiller, decoder, prompt(3, 300))
    decoder.host.kill()
    decoder = weightless.decoder(node, extra=PUSH)
    painted = decoder.paint_free_blocks()
    prefiller.pause(False)
    prefiller.wait(on_prefiller)
    assert_at_rest(prefiller)
    assert decoder.still_painted(painted)


@newest_only
def test_a_prefiller_that_is_not_linked_ahead_is_found_by_its_id(weightless):
    node = weightless.sidecar("node", "--max-links", "0")
    prefiller = weightless.prefiller(node, extra=PUSH)
    decoder = weightless.decoder(node, extra=PUSH)
    assert_loaded(decoder.wait(send_both(prefiller, decoder, prompt(1))[1]), prompt(1))


@newest_only
def test_waiting_requests_leave_room_for_a_finished_prefill(weightless, node):
    """Each cache holds two prompts, and the engines get the legs in opposite orders."""
    small = {"extra": PUSH, "max_model_len": 256, "num_gpu_blocks_override": 17}
    prefiller, decoder = weightless.prefiller(node, **small), weightless.decoder(node, **small)
    legs = {seed: push_legs(f"transfer {seed}") for seed in range(6)}
    requests = {seed: decoder.send(prompt(seed, 250), legs[seed][1]) for seed in legs}
    for seed in reversed(legs):
        prefiller.send(prompt(seed, 250), legs[seed][0])
    for seed, request in requests.items():
        assert_loaded(decoder.wait(request), prompt(seed, 250))


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), (2, 1)])
def test_mixed_tensor_parallelism(weightless, node, prefill_tp, decode_tp):
    prefiller = weightless.prefiller(node, extra=PUSH, tp=prefill_tp, **CHUNKED)
    decoder = weightless.decoder(node, extra=PUSH, tp=decode_tp)
    _, request = send_and_read_two_chunks(prefiller, decoder, tokens := prompt(1, 300))
    prefiller.pause(False)
    assert_loaded(decoder.wait(request), tokens)
    assert_at_rest(prefiller, decoder)


@newest_only
def test_a_state_waits_for_the_end_of_the_prefill(weightless, node):
    hybrid = host_for(weightless, MAMBA_HYBRID, "rig.recurrent:Engine") | {"extra": PUSH}
    prefiller = weightless.prefiller(node, **hybrid, **CHUNKED)
    decoder = weightless.decoder(node, **hybrid)
    prefiller.pause()
    _, request = send_both(prefiller, decoder, prompt(1, 300))
    for _ in range(3):
        prefiller.step()
    wait_for(lambda: node.metric("kvlink_read_bytes_total"))
    prefiller.pause(False)
    result = decoder.wait(request)
    assert (result["finish"], result["computed_tokens"], result["wrong_bytes"]) == ("length", 1, 0)
    assert result["compared_state_bytes"] > 0
