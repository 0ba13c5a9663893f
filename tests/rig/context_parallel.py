"""Weightless engines with prefill and decode context parallelism. For hosts only."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import vllm
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import MLAAttention

from rig import weightless
from rig.runner import across_processes


class Rank(weightless.Rank):
    """Has latent attention, the only kind that vLLM's NIXL connector shards by token."""

    def __init__(self, config, rank, socket, gate):
        parallel = config.parallel_config
        self.pcp_size = parallel.prefill_context_parallel_size
        self.dcp_size = parallel.decode_context_parallel_size
        self.pcp_rank, tp_rank = divmod(rank, parallel.tensor_parallel_size)
        self.dcp_rank = rank % self.dcp_size
        super().__init__(config, tp_rank, socket, gate)
        self.rank = self.vllm_config.parallel_config.rank = rank
        self.heads = np.arange(1)  # All heads share the latent.

    def add_layer(self, prefix):
        shape = self.shape
        MLAAttention(
            shape.num_attention_heads // self.size,
            scale=1.0,
            qk_nope_head_dim=shape.qk_nope_head_dim,
            qk_rope_head_dim=shape.qk_rope_head_dim,
            v_head_dim=shape.v_head_dim,
            q_lora_rank=shape.q_lora_rank,
            kv_lora_rank=shape.kv_lora_rank,
            kv_b_proj=torch.nn.Identity(),
            cache_config=self.vllm_config.cache_config,
            prefix=f"{prefix}.self_attn.attn",
        )

    @contextmanager
    def in_place(self):
        pcp = SimpleNamespace(rank_in_group=self.pcp_rank, world_size=self.pcp_size)
        dcp = SimpleNamespace(rank_in_group=self.dcp_rank, world_size=self.dcp_size)
        with patch.multiple(parallel_state, _PCP=pcp, _DCP=dcp), super().in_place():
            yield

    def initialize_from_config(self, kv_cache_configs):
        if vllm.__version__ < "0.33":  # Later the engine core does this.
            self.vllm_config.adjust_dcp_kv_cache_interleave_size(kv_cache_configs[self.rank])
        super().initialize_from_config(kv_cache_configs)

    def get_kv_connector_handshake_metadata(self):
        """As vLLM's GPU worker: a replica has none, and a shard goes by its place in the engine."""
        if (metadata := self.connector.get_handshake_metadata()) is None:
            return None
        place = self.rank if self.dcp_size > 1 else self.tp_rank
        return {(self.stage, place): across_processes(metadata)}

    def forward(self, hashes, cached, blocks, result):
        """Runs of tokens are dealt to the ranks in turn, and each packs its own into its blocks."""
        run = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
        own = np.arange(len(hashes)) // run % self.dcp_size == self.dcp_rank
        super().forward(hashes[own], np.count_nonzero(own[:cached]), blocks, result)


class Engine(weightless.Engine):
    Rank = Rank

    def __init__(self, *arguments, pcp=1, dcp=1, **options):
        super().__init__(
            *arguments,
            attention_backend="CPU_MLA",  # The same on a CPU with AMX.
            block_size=16,
            decode_context_parallel_size=dcp,
            prefill_context_parallel_size=pcp,
            **options,
        )
