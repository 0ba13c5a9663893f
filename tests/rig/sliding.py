"""A weightless hybrid whose even layers have a sliding window. For hosts only."""

import numpy as np

from rig import scripted, weightless

WINDOW = 100


class Rank(weightless.Rank):
    def add_layer(self, prefix):
        slides = int(prefix.rpartition(".")[2]) % 2 == 0
        super().add_layer(prefix, per_layer_sliding_window=WINDOW if slides else None)

    def initialize_from_config(self, kv_cache_configs):
        super().initialize_from_config(kv_cache_configs)
        groups = kv_cache_configs[self.rank].kv_cache_groups
        self.group_of = {name: n for n, group in enumerate(groups) for name in group.layer_names}

    def forward(self, hashes, cached, by_group, result):
        for name, values in zip(self.caches, self.values, strict=True):
            layer, blocks = int(name.split(".")[2]), np.array(by_group[self.group_of[name]])
            first = 0 if layer % 2 else max(0, cached - WINDOW + 1)
            self.attend(layer, values, hashes, range(first, cached), blocks, result)


class Executor(scripted.Executor):
    def blocks_of(self, request_id, drafts):
        return self.engine.core.scheduler.kv_cache_manager.get_block_ids(request_id)


class Engine(scripted.Engine):
    Rank = Rank
    Executor = Executor
