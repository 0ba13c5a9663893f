"""Speculative decoding, and a Mamba hybrid."""

import json
import shutil
from types import SimpleNamespace

import pytest

from rig.connector_config import transfer_config
from rig.eagle import write_eagle
from rig.fleet import Fleet
from rig.mamba import write_mamba_hybrid
from rig.model import prompt
from rig.pairs import EXACT, FREED, READS, WRONG_SEAL, check_pair, own, same_tokens
from rig.waiting import wait_equal

pytestmark = pytest.mark.timeout(1200)
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
# Compiling the n-gram search takes longer than all its use, and torch would adopt its threads.
SMALL_NUMBA = {"NUMBA_DISABLE_JIT": "1", "NUMBA_NUM_THREADS": "1"}


def start(fleet, node, name, role, model, *flags):
    transfer = transfer_config(name, role, node.socket, policy="recompute", kv_lease_duration=3600)
    flags = (*EXACT, "--max-model-len", 640, "--max-num-seqs", 2, *flags)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | SMALL_NUMBA
    return fleet.serve(name, model, transfer, flags=flags, env=env)


@pytest.fixture(scope="module")
def job(tiny_model):
    with Fleet() as fleet:
        node_p = fleet.sidecar("node-p")
        node_d = fleet.sidecar("node-d", join=node_p)
        ngram = {"method": "ngram", "prompt_lookup_max": 1, "num_speculative_tokens": 3}
        draft = write_eagle(fleet.folder / "draft", tiny_model)
        drafts = {"P": draft, "D": shutil.copytree(draft, fleet.folder / "copy of the draft")}
        eagle = {"method": "eagle", "num_speculative_tokens": 2}
        engines = {"plain-P": start(fleet, node_p, "plain-P", "kv_producer", tiny_model)}
        for name, speculation in (("ngram", ngram), ("eagle", eagle)):
            for node, side, role in ((node_p, "P", "kv_producer"), (node_d, "D", "kv_consumer")):
                own_draft = {"model": str(drafts[side])} if speculation is eagle else {}
                flags = ("--speculative-config", json.dumps(speculation | own_draft))
                engine_id = f"{name}-{side}"
                engines[engine_id] = start(fleet, node, engine_id, role, tiny_model, *flags)
        for engine in engines.values():
            engine.wait_healthy()
        yield SimpleNamespace(engines=engines, node_p=node_p, node_d=node_d)


def drafting(decoder, tokens, params=None, **options):
    """The decoder's text, and how many of its tokens were drafts that it accepted."""
    before = decoder.metric(ACCEPTED)
    (choice,) = decoder.complete(tokens, params, **options)["choices"]
    return choice["token_ids"], decoder.metric(ACCEPTED) - before


def check_drafting(job, prefiller, decoder, options):
    """The text is that of an engine that drafts nothing, and a load costs no good draft."""
    accepted = []

    def compare(engine, tokens, params):
        text, good = drafting(engine, tokens, params, **options(tokens))
        assert text == own(job.engines["plain-P"], tokens, **options(tokens))["token_ids"]
        assert drafting(engine, tokens, cache_salt="alone", **options(tokens)) == (text, good)
        if params["kvlink"]["seal"] != WRONG_SEAL:
            accepted.append(good)

    # Fixed prompts, since some have no draft that is accepted.
    pair = job.engines[prefiller], job.node_p, job.engines[decoder], job.node_d
    check_pair(*pair, compare, seed=prefiller)
    assert job.node_d.metric("kvlink_handshakes_total", trigger="request") == 0
    assert any(accepted)


@pytest.mark.parametrize("prefiller", ["plain-P", "ngram-P"])
def test_ngram_drafts_on_loaded_kv(job, prefiller):
    def few_words(_):
        """So that the text repeats itself. No prompt has these, or lookups would stop there."""
        return {"allowed_token_ids": list(range(100, 108)), "max_tokens": 24}

    check_drafting(job, prefiller, "ngram-D", few_words)


def test_the_kv_of_an_eagle_draft_moves_too(job):
    check_drafting(job, "eagle-P", "eagle-D", lambda _: {"max_tokens": 24})


def test_eagle_on_one_side_is_incompatible(job):
    states = {(decoder, prefiller): state for decoder, prefiller, state in job.node_d.links()}
    assert states["eagle-D", "plain-P"] == states["ngram-D", "eagle-P"] == "incompatible"


def test_a_mamba_hybrid(fleet, tiny_model):
    hybrid = write_mamba_hybrid(fleet.folder / "model", tiny_model)
    node_p = fleet.sidecar("node-p")
    node_d = fleet.sidecar("node-d", join=node_p)
    # vLLM's CPU kernel cannot give the states within a prompt, which its prefix cache asks for.
    prefiller = start(fleet, node_p, "P", "kv_producer", hybrid, "--no-enable-prefix-caching")
    decoder = start(fleet, node_d, "D", "kv_consumer", hybrid, "--no-enable-prefix-caching")
    prefiller.wait_healthy()
    decoder.wait_healthy()
    wait_equal(node_d.links, [("D", "P", "ready")])

    def counts():
        reads = (node_d.metric(READS, result=result) for result in ("ok", "stale"))
        return *reads, node_p.metric(FREED), prefiller.metric("vllm:kv_cache_usage_perc")

    for length in (40, 500):
        params = prefiller.prefill(prompt(length, length))
        assert len(params["remote_block_ids"]) == 2
        same_tokens(decoder, prompt(length, length), params)
    # A state cannot be wound back, so the prefiller leaves each last token to the decoder.
    wait_equal(decoder.loaded_tokens, 39 + 499)
    wait_equal(counts, (2, 0, 2, 0))

    params = prefiller.prefill(prompt("stale"))
    params["kvlink"]["seal"] = WRONG_SEAL
    same_tokens(decoder, prompt("stale"), params)
    wait_equal(counts, (2, 1, 3, 0))
    assert node_d.metric("kvlink_handshakes_total", trigger="request") == 0
