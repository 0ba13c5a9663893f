"""A weightless engine for very long prompts and queues. For hosts only.

It writes and compares one value in each block, and makes its requests itself.
"""

import numpy as np
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from rig import model, weightless

BLOCK = 16
SHAPE = {"max_position_embeddings": 1 << 17, "num_hidden_layers": 1, "num_key_value_heads": 1}
CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [BLOCK])


class Rank(weightless.Rank):
    def determine_available_memory(self):
        return 64 << 20

    @staticmethod
    def inputs(request, count):
        return np.array(request.all_token_ids[:count:BLOCK]).astype(np.int16)

    def forward(self, tokens, cached, blocks, result):
        marks, whole = self.values[-1][:, 0, 0, 0], -(-cached // BLOCK)
        result["compared_bytes"] += 2 * whole
        result["wrong_bytes"] += int(np.count_nonzero(marks[blocks[:whole]] != tokens[:whole]))
        marks[blocks[whole : len(tokens)]] = tokens[whole:]


class Engine(weightless.Engine):
    Rank = Rank

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, block_size=BLOCK, hf_overrides=SHAPE, **options)
        self.lookups = 0
        coordinator = self.core.scheduler.kv_cache_manager.coordinator
        find = coordinator.find_longest_cache_hit

        def counting(*arguments, **options):
            self.lookups += 1
            return find(*arguments, **options)

        coordinator.find_longest_cache_hit = counting

    def submit_many(self, count, params, shared_tokens=0, own_tokens=BLOCK):
        prefix = model.prompt("shared", shared_tokens)
        if prefix:
            self._hash_once(prefix)
        for number in range(count):
            leg = params | {"transfer_id": f"many-{number}"}
            self.submit(f"many-{number}", prefix + model.prompt(number, own_tokens), leg)

    def _hash_once(self, prefix):
        hash_more, hashes = self.core.request_block_hasher, []

        def hasher(request):
            if hashes and not request.block_hashes:
                request.block_hashes += hashes
            new = hash_more(request)
            hashes[:] = hashes or new[: len(prefix) // BLOCK]
            return new

        self.core.request_block_hasher = hasher

    def unfinished(self):
        return sum(self.core.scheduler.get_request_counts())

    def outcomes(self):
        """Of those that `submit_many` made: how each has ended, and how many tokens it computed."""
        ended = (result for id_, result in self.results.items() if id_.startswith("many-"))
        return [
            (r["finish"], r["computed_tokens"], r["wrong_bytes"]) for r in ended if "finish" in r
        ]

    def lookups_in_steps(self, steps):
        before = self.lookups
        for _ in range(steps):
            self.step()
        return self.lookups - before
