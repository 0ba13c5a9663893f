"""Push mode behind unpatched vllm-router, with stock's configuration but for the module."""

from rig.connector_config import transfer_config
from rig.model import prompt
from rig.pairs import EXACT, FREED, READS, own
from rig.waiting import wait_equal

CHUNKED = ("--max-num-batched-tokens", 128, "--max-num-seqs", 16)


def test_both_legs_at_once_also_after_the_prefiller_has_restarted(fleet, tiny_model):
    def start(name, role, *flags, **options):
        transfer = transfer_config(name, role, node.socket, connector="NixlPushConnector")
        return fleet.serve(name, tiny_model, transfer, flags=(*EXACT, *flags), **options)

    def check(seeds, **options):
        """The policy is `fail`, and every prompt token must come over NIXL."""
        prompts, loaded = [prompt(seed, 500) for seed in seeds], decoder.loaded_tokens()
        body = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        choices = router.post("completions", prompt=prompts, **body, **options)["choices"]
        wait_equal(decoder.loaded_tokens, loaded + 500 * len(prompts))
        if not options:
            alone = [own(decoder, tokens, max_tokens=8)["token_ids"] for tokens in prompts]
            assert [choice["token_ids"] for choice in choices] == alone
        wait_equal(lambda: prefiller.metric("vllm:kv_cache_usage_perc"), 0)

    node = fleet.sidecar("node")
    prefiller, decoder = start("P", "kv_producer", *CHUNKED), start("D", "kv_consumer")
    router = fleet.router([prefiller.wait_healthy()], [decoder.wait_healthy()])
    check([1])  # The router sends this one's legs in sequence.
    check([2])
    check([3, 4, 5])
    check([6], n=3, temperature=1)

    prefiller.process.kill()
    prefiller = start("successor", "kv_producer", *CHUNKED, port=prefiller.port).wait_healthy()
    check([7])  # The router names "P" once more.
    check([8])
    wait_equal(lambda: (node.metric(READS), node.metric(READS, result="ok")), (8, 8))
    assert node.metric(FREED, cause="expired") == node.metric(FREED, cause="aborted") == 0
