"""Stands in for an offloading connector beside ours, in a weightless engine with one rank.

It keeps each finished prompt's whole blocks in host memory, by their tokens, and cannot be reset.
"""

from rig.idle_connector import IdleConnector

BLOCK = 32


class OffloadingConnector(IdleConnector):
    layers = ()  # The rank's KV, which the scheduler's half copies itself.

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.stored = {}

    def register_kv_caches(self, kv_caches):
        OffloadingConnector.layers = list(kv_caches.values())

    def start_load_kv(self, forward_context, **options):
        pass

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        found = self.stored.get(tuple(request.prompt_token_ids))
        return (len(found[0]) * BLOCK if found and not num_computed_tokens else 0), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            stored = self.stored[tuple(request.prompt_token_ids)]
            for layer, values in zip(self.layers, stored, strict=True):
                layer[blocks.get_block_ids()[0][: len(values)]] = values

    def request_finished_all_groups(self, request, block_ids):
        whole = block_ids[0][: (request.num_prompt_tokens - 1) // BLOCK]
        copies = [layer[whole] for layer in self.layers]
        self.stored.setdefault(tuple(request.prompt_token_ids), copies)
        return False, None
