"""What every deployment of real engines has to show."""

import secrets

from rig.model import prompt
from rig.waiting import wait_equal

READS, FREED = "kvlink_reads_total", "kvlink_lease_releases_total"
WRONG_SEAL = "0" * 64
# Sharding changes the rounding, and in bfloat16 that is enough to change the tiny model's text.
EXACT = ("--dtype", "float32")


def same_tokens(decoder, tokens, params):
    assert decoder.tokens(tokens, params) == own(decoder, tokens)["token_ids"]


def own(engine, tokens, **options):
    """What an engine says alone. A new salt keeps it from all KV that is cached."""
    return engine.complete(tokens, cache_salt=secrets.token_hex(8), **options)["choices"][0]


def check_pair(
    prefiller, node_p, decoder, node_d, compare=same_tokens, seed=None, **prefill_options
):
    """KV moves on a link made ahead, is fenced, and is freed once. `node_p` has the scheduler."""

    def counts():
        return decoder.loaded_tokens(), node_d.metric(READS), node_p.metric(FREED)

    loaded, reads, freed = counts()
    ok, read = node_d.metric(READS, result="ok"), node_p.metric(FREED, cause="read")
    seed = seed or f"{prefiller.port} {prefill_options} {decoder.port}"
    prompts = [prompt(f"{seed} {n}", n) for n in (40, 500)]
    for tokens in prompts:
        compare(decoder, tokens, prefiller.prefill(tokens, **prefill_options))

    wait_equal(counts, (loaded + 540, reads + 2, freed + 2))
    assert node_d.metric(READS, result="ok") == ok + 2
    assert node_p.metric(FREED, cause="read") == read + 2
    wait_equal(lambda: prefiller.metric("vllm:kv_cache_usage_perc"), 0)

    # Only the fence can tell that a seal is wrong, and its verdict gives the lease up.
    tokens, stale = prompt(prompts[0][0], 40), node_d.metric(READS, result="stale")
    params = prefiller.prefill(tokens, **prefill_options)
    params["kvlink"]["seal"] = WRONG_SEAL
    compare(decoder, tokens, params)
    wait_equal(lambda: node_d.metric(READS, result="stale"), stale + 1)
    wait_equal(lambda: node_p.metric(FREED), freed + 3)
    wait_equal(lambda: prefiller.metric("vllm:kv_cache_usage_perc"), 0)
