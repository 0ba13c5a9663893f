"""Speculative decoding, by a model with four MTP modules."""

import pytest

from rig.architectures import MULTI_MODULE_MTP, host_for
from rig.checkpoints import write_checkpoint
from rig.engines import BYTES_A_TOKEN, EVERY_RELEASE
from rig.marks import newest_only
from rig.model import prompt
from rig.turns import BOTH_WAYS, first_turn
from rig.waiting import wait_equal

READS, FREED = "kvlink_reads_total", "kvlink_lease_releases_total"
BLOCK = 32


@pytest.fixture
def shared(weightless):
    return host_for(weightless, MULTI_MODULE_MTP, "rig.scripted:Engine")


def drafting(count, async_scheduling=True):
    config = {"method": "mtp", "num_speculative_tokens": count}
    return {"speculative_config": config, "async_scheduling": async_scheduling}


def assert_loaded_but_for(result, tokens, most):
    assert (result["finish"], result["wrong_bytes"]) == ("length", 0)
    assert 0 < result["computed_tokens"] <= most
    assert result["compared_bytes"] >= (len(tokens) - most) * BYTES_A_TOKEN


def assert_all_read(node, count, *engines):
    wait_equal(lambda: [engine.used_blocks() for engine in engines], [0] * len(engines))
    wait_equal(lambda: (node.metric(READS), node.metric(READS, result="ok")), (count, count))
    wait_equal(lambda: node.metric(FREED, cause="read"), count)


@pytest.mark.parametrize("release", EVERY_RELEASE)
def test_the_two_sides_may_draft_different_numbers_of_tokens(weightless, shared):
    node = weightless.sidecar("node")
    prefillers = {n: weightless.prefiller(node, f"P{n}", **drafting(n), **shared) for n in (2, 4)}
    decoders = {n: weightless.decoder(node, f"D{n}", **drafting(n), **shared) for n in (2, 4)}
    # One side stops 1 token short of the prompt's end and the other 3, so at times in other blocks.
    lengths = [2, 3, 4, *range(2 * BLOCK, 2 * BLOCK + 5), 300]
    for on_prefiller, on_decoder in ((2, 4), (4, 2)):
        for length in lengths:
            tokens = prompt(length, length)
            params = prefillers[on_prefiller].prefill(tokens)
            if length > 3:
                assert params["remote_num_tokens"] == length - (on_prefiller - 1)
            assert_loaded_but_for(decoders[on_decoder].run(tokens, params), tokens, 3)
    assert_all_read(node, 2 * len(lengths), *prefillers.values())


@newest_only
def test_a_draft_inside_the_checkpoint_does_not_bring_its_path_back(weightless, shared):
    node = weightless.sidecar("node")
    here, there = (write_checkpoint(weightless.folder / n, "A", **MULTI_MODULE_MTP) for n in "12")
    prefiller = weightless.prefiller(node, **drafting(2), **shared | {"model_dir": here})
    decoder = weightless.decoder(node, **drafting(2), **shared | {"model_dir": there})
    assert node.links() == [("D", "P", "ready")]
    assert_loaded_but_for(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1), 1)


# Without async scheduling too, the oldest release counts the drafts accepted after a stop token.
@pytest.mark.parametrize(
    ("release", "async_scheduling"),
    [*((r, True) for r in EVERY_RELEASE), (EVERY_RELEASE[0], False)],
)
def test_a_turn_that_stops_among_drafts_is_loaded_for_the_next(
    weightless, shared, async_scheduling
):
    node = weightless.sidecar("node")
    options = {"extra": BOTH_WAYS, **drafting(4, async_scheduling), **shared}
    prefiller = weightless.prefiller(node, enable_prefix_caching=False, **options)
    decoder = weightless.decoder(node, **options)
    # The turn ends at each place from which drafts reach into the next block, and just past it.
    # With 1 or 4 right drafts, the stop token is also at each place among those accepted.
    turns = [(right, 4 * BLOCK + end) for right in (1, 4) for end in range(-3, 3)]
    for seed, (right, length) in enumerate(turns):
        history, turn = first_turn(prefiller, decoder, seed, 100, length - 100, right_drafts=right)
        assert turn["drafts"] > 0
        tokens = history + prompt("more", 50)
        second = prefiller.run(tokens, turn["params"])
        # It computes the stop token, and leaves the last 3 to the decoder.
        assert_loaded_but_for(second, tokens[:-3], 1 + 50 - 3)
        decoder.send([0], second["params"], abort_immediately=True)
    assert_all_read(node, 2 * len(turns), prefiller, decoder)
