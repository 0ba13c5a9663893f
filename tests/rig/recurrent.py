"""A weightless Mamba hybrid. A state's bytes follow from exactly the tokens that it has consumed.

For hosts only.
"""

import os
from typing import NamedTuple

import numpy as np
import torch
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.platforms import current_platform

from rig import scripted, weightless

NULL_BLOCK = 0


class Blocks(NamedTuple):
    by_group: tuple[list[int], ...]
    drafts: int  # In this step.
    accepted: int  # In the step before.
    checkpoint: tuple[int, int] | None  # From 0.36: after how many new tokens, and its block.


class Rank(weightless.Rank):
    def __init__(self, *arguments):
        self.mixers = {}
        super().__init__(*arguments)
        with self.in_place():
            current_platform.update_block_size_for_backend(self.vllm_config)

    def add_layer(self, prefix):
        super().add_layer(prefix)
        shape, name = self.shape, f"{prefix}.mamba"
        self.mixers[name] = MambaMixer2(
            hidden_size=shape.hidden_size,
            ssm_state_size=shape.mamba_d_state,
            conv_kernel_size=shape.mamba_d_conv,
            intermediate_size=shape.mamba_d_ssm,
            use_conv_bias=True,
            use_bias=False,
            n_groups=shape.mamba_n_groups,
            num_heads=shape.mamba_n_heads,
            head_dim=shape.mamba_d_head,
            model_config=self.vllm_config.model_config,
            cache_config=self.vllm_config.cache_config,
            prefix=name,
        )

    def initialize_from_config(self, kv_cache_configs):
        super().initialize_from_config(kv_cache_configs)
        groups = kv_cache_configs[self.rank].kv_cache_groups
        (self.state_group,) = (
            n for n, g in enumerate(groups) if self.mixers.keys() & g.layer_names
        )
        views = dict(zip(self.caches, self.values, strict=True))
        self.values = [views[name] for name in sorted(views.keys() - self.mixers.keys())]
        self.states = []  # Of each mixer, the convolution's and the SSM's.
        for name, mixer in self.mixers.items():
            mixer.bind_kv_cache(self.caches[name])
            self.states += [state.view(torch.int16).flatten(1).numpy() for state in mixer.kv_cache]

    def forward(self, hashes, cached, blocks, result):
        cache = self.vllm_config.cache_config
        slots, size = blocks.by_group[self.state_group], cache.mamba_block_size
        super().forward(hashes, cached, np.array(blocks.by_group[1 - self.state_group]), result)
        if cached:
            for number, state in enumerate(self.states):
                found = state[slots[(cached - 1) // size + blocks.accepted]]
                right = state_after(hashes[:cached], number, len(found))
                result["compared_state_bytes"] += found.nbytes
                result["wrong_bytes"] += 2 * int(np.count_nonzero(found != right))
        if blocks.drafts:  # Each leaves its state in a slot of its own, for the next step to pick.
            assert not cache.enable_prefix_caching, "vLLM would move states, and this rig does not"
            for index in range(blocks.drafts + 1):
                self.write_state(slots[index], hashes[: cached + 1 + index])
            return
        if blocks.checkpoint:
            self.write_state(blocks.checkpoint[1], hashes[: cached + blocks.checkpoint[0]])
        # The last slot has the running state, and any before it a checkpoint at its block's end.
        for index in range(cached // size, (len(hashes) - 1) // size + 1):
            if slots[index] != NULL_BLOCK:
                self.write_state(slots[index], hashes[: (index + 1) * size])

    def write_state(self, block, hashes):
        for number, state in enumerate(self.states):
            state[block] = state_after(hashes, number, state.shape[1])


def state_after(hashes, number, width):
    return np.random.default_rng([hashes[-1], number]).integers(1 << 15, size=width, dtype=np.int16)


class Executor(scripted.Executor):
    def plan(self, scheduler_output):
        by_group = getattr(scheduler_output, "mamba_prefill_checkpoints", None) or {}
        self.checkpoints = next(iter(by_group.values()), {})
        return super().plan(scheduler_output)

    def blocks_of(self, request_id, drafts):
        by_group = self.engine.core.scheduler.kv_cache_manager.get_block_ids(request_id)
        accepted = self.engine.scripts[request_id].accepted
        return Blocks(by_group, drafts, accepted, self.checkpoints.get(request_id))


class Engine(scripted.Engine):
    Rank = Rank
    Executor = Executor

    def __init__(self, *arguments, **options):
        os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"  # The only one that NIXL can read.
        super().__init__(*arguments, **options)

    def submit(self, request_id, *arguments, **options):
        super().submit(request_id, *arguments, **options)
        self.results[request_id]["compared_state_bytes"] = 0
