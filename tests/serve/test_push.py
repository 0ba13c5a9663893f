"""Push mode behind unpatched vllm-router, with stock's configuration but for the module."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.error import HTTPError

import pytest

from rig.connector_config import transfer_config
from rig.model import prompt
from rig.pairs import EXACT, FREED, READS, own
from rig.waiting import wait_equal, wait_for

SMALL = ("--max-model-len", 2048, "--block-size", 32, "--num-gpu-blocks-override", 97)
CHUNKED = ("--max-num-batched-tokens", 128, "--max-num-seqs", 16)


def test_both_legs_at_once_also_after_the_prefiller_has_restarted(fleet, tiny_model):
    def start(name, role, *flags, **options):
        transfer = transfer_config(name, role, node.socket, connector="NixlPushConnector")
        return fleet.serve(name, tiny_model, transfer, flags=(*EXACT, *SMALL, *flags), **options)

    def check(seeds, length=500, **options):
        """The policy is `fail`, and every prompt token must come over NIXL."""
        prompts, loaded = [prompt(seed, length) for seed in seeds], decoder.loaded_tokens()
        body = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        choices = router.post("completions", prompt=prompts, **body, **options)["choices"]
        wait_equal(decoder.loaded_tokens, loaded + length * len(prompts))
        if not options:
            alone = [own(decoder, tokens, max_tokens=8)["token_ids"] for tokens in prompts]
            assert [choice["token_ids"] for choice in choices] == alone
        wait_equal(lambda: prefiller.metric("vllm:kv_cache_usage_perc"), 0)

    node = fleet.sidecar("node")
    prefiller, decoder = start("P", "kv_producer", *CHUNKED), start("D", "kv_consumer")
    router = fleet.router([prefiller.wait_healthy()], [decoder.wait_healthy()])
    check([1])  # The router sends this one's legs in sequence.
    check([2], 900)
    # Only a part that is read before the prefill has ended makes more than one transfer of it.
    assert decoder.metric("vllm:nixl_xfer_time_seconds_count") > 2
    check([3, 4, 5])
    check([6], n=3, temperature=1)

    # Each cache holds one long prompt and a half, and the short ones come while those are queued.
    loaded, lengths = decoder.loaded_tokens(), [2000] * 2 + [100] * 12
    with ThreadPoolExecutor(len(lengths)) as clients:
        prompts = [prompt(f"queued {number}", length) for number, length in enumerate(lengths)]
        send = partial(clients.submit, router.post, "completions", max_tokens=1, timeout=60)
        sent = [send(prompt=tokens) for tokens in prompts[:2]]
        wait_for(lambda: decoder.metric("vllm:num_requests_waiting") or sent[1].done())
        sent += [send(prompt=tokens) for tokens in prompts[2:]]
    assert all(each.result()["choices"] for each in sent)
    wait_equal(decoder.loaded_tokens, loaded + sum(lengths))

    with pytest.raises(HTTPError):
        router.post("completions", prompt=prompt(9), max_tokens=100_000)  # Only the decoder minds.
    wait_equal(lambda: node.metric(FREED, cause="aborted"), 1, timeout=10)

    prefiller.process.kill()
    prefiller = start("successor", "kv_producer", *CHUNKED, port=prefiller.port).wait_healthy()
    check([7])  # The router names "P" once more.
    check([8])
    wait_equal(lambda: (node.metric(READS), node.metric(READS, result="ok")), (22, 22))
    assert (node.metric(FREED, cause="expired"), node.metric(FREED, cause="aborted")) == (0, 1)
