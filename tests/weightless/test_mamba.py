"""A Mamba hybrid. Unlike attention's KV, its state is right for one count of tokens only."""

import pytest

from rig.architectures import MAMBA_HYBRID, host_for
from rig.connector_config import PREFILL
from rig.engines import EVERY_RELEASE, OFFICIAL
from rig.marks import newest_only
from rig.model import prompt
from rig.turns import BOTH_WAYS, first_turn
from rig.waiting import wait_equal

READS, FREED = "kvlink_reads_total", "kvlink_lease_releases_total"
BLOCK = 32
every_release = pytest.mark.parametrize("release", EVERY_RELEASE)
with_checkpoint_backoff = pytest.mark.parametrize("release", [r for r in OFFICIAL if r >= "0.35"])


@pytest.fixture
def node(weightless):
    return weightless.sidecar("node")


@pytest.fixture
def start(weightless, node):
    """Starts a prefiller and a decoder with the same options."""
    shared = host_for(weightless, MAMBA_HYBRID, "rig.recurrent:Engine")
    return lambda **options: (
        weightless.prefiller(node, **shared, **options),
        weightless.decoder(node, **shared, **options),
    )


def assert_right(result, computed):
    assert (result["finish"], result["wrong_bytes"]) == ("length", 0)
    assert result["computed_tokens"] == computed


def assert_resumed(result, computed):
    assert_right(result, computed)
    assert result["compared_bytes"] > 0
    assert result["compared_state_bytes"] > 0


def assert_reads(node, ok, refused=0):
    wait_equal(lambda: [node.metric(READS, result=r) for r in ("ok", "refused")], [ok, refused])
    wait_equal(lambda: node.metric(FREED, cause="read"), ok)


@every_release
def test_the_state_is_loaded_with_the_kv(node, start):
    prefiller, decoder = start(enable_prefix_caching=True)
    lengths = (2, 2 * BLOCK, 2 * BLOCK + 1, 2 * BLOCK + 2, 300)
    for length in lengths:
        tokens = prompt(length, length)
        assert_resumed(decoder.run(tokens, prefiller.prefill(tokens), max_tokens=3), 3)
    wait_equal(prefiller.used_blocks, 0)
    assert_reads(node, ok=len(lengths))


@pytest.mark.parametrize(
    ("release", "async_scheduling"), [*((r, True) for r in EVERY_RELEASE), (OFFICIAL[-1], False)]
)
def test_a_later_turn_loads_the_state_unless_it_is_past_the_prefills_end(
    node, start, async_scheduling
):
    prefiller, decoder = start(
        extra=BOTH_WAYS, enable_prefix_caching=False, async_scheduling=async_scheduling
    )
    stop = not async_scheduling
    history, turn = first_turn(prefiller, decoder, 1, 100, 30, stop)
    held = turn["params"]["remote_num_tokens"]
    assert held == len(history) - 1
    tokens = history + prompt("more", 50)
    assert_resumed(prefiller.run(tokens, turn["params"]), len(tokens) - 1 - held)
    assert_reads(node, ok=2)

    # A prefiller leaves the prompt's last token to the decoder, and this state has consumed it.
    history, turn = first_turn(prefiller, decoder, 2, 100, 30, stop)
    tokens = history[: turn["params"]["remote_num_tokens"]]
    second = prefiller.run(tokens, turn["params"])
    assert_right(second, len(tokens) - 1)
    assert_resumed(decoder.run(tokens, second["params"]), 1)
    assert_reads(node, ok=4, refused=1)

    if async_scheduling:  # A step in flight consumes the stop token, and a read could overtake it.
        assert first_turn(prefiller, decoder, 3, 100, 30)[1]["params"] is None


@with_checkpoint_backoff
def test_a_later_turn_loads_the_state_unless_it_is_past_the_checkpoint(node, start):
    extra = BOTH_WAYS | {"mamba_checkpoint_backoff": True}
    prefiller, decoder = start(extra=extra, enable_prefix_caching=True)
    held = 6 * BLOCK + 10

    history, turn = first_turn(prefiller, decoder, 1, 50, held + 1 - 50, stop=False)
    assert turn["params"]["remote_num_tokens"] == held
    second = prefiller.run(history + prompt("more", 2 * BLOCK), turn["params"])
    assert_resumed(second, 8 * BLOCK - held)
    assert_reads(node, ok=2)

    # These few tokens reach no new checkpoint, so the prefill ends before the state that is held.
    history, turn = first_turn(prefiller, decoder, 2, 50, held + 1 - 50, stop=False)
    tokens = history + prompt("more", 5)
    second = prefiller.run(tokens, turn["params"])
    assert_right(second, 6 * BLOCK - BLOCK)  # Its own cache has the first turn's checkpoint.
    assert second["params"]["remote_num_tokens"] == 6 * BLOCK
    assert_reads(node, ok=3, refused=1)


@newest_only
def test_a_decoder_that_drafts_loads_a_state_and_offers_none(node, start):
    drafting = {"method": "ngram", "num_speculative_tokens": 3}
    prefiller, decoder = start(
        extra=BOTH_WAYS, enable_prefix_caching=False, speculative_config=drafting
    )
    # vLLM would offer the first slot's state, wherever the last accepted draft has left it.
    for said in range(30, 34):
        history, turn = first_turn(prefiller, decoder, said, 100, said, right_drafts=3)
        assert turn["drafts"] > 0
        tokens = history + prompt("more", 50)
        assert_right(prefiller.run(tokens, turn["params"] or PREFILL), len(tokens) - 1)
    assert_reads(node, ok=4)
    wait_equal(decoder.used_blocks, 0)


@newest_only
def test_states_of_one_size_and_two_types_do_not_pair(weightless, node):
    shared = host_for(weightless, MAMBA_HYBRID, "rig.recurrent:Engine")
    for dtype in ("float16", "bfloat16"):
        weightless.prefiller(node, dtype, mamba_ssm_cache_dtype=dtype, **shared)
    weightless.decoder(node, **shared)
    rows = (row for row in node.rows("links") if row["decoder"] == "D")
    reasons = {row["prefiller"]: row["reason"].split(":")[0] for row in rows}
    assert reasons == {"float16": "mamba_ssm_cache_dtype differs", "bfloat16": ""}
