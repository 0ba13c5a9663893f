"""A weightless engine with vLLM's `enable_kv_checksum`. For hosts only.

What to checksum, and the verdict, are vLLM's own. Its Triton kernel and CUDA streams need a GPU,
so a plain sum stands in for the kernel.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_checksum import checksum, worker
from vllm.v1.worker.gpu import kv_connector

from rig import weightless


def accumulate(layers, block_ids, first_tokens, valid_tokens, out):
    for view, (*_, column) in zip(layers.views, layers.layers.tolist(), strict=True):
        for row, (block, tokens) in enumerate(zip(block_ids, valid_tokens, strict=True)):
            out[row, column] += view.pieces[block, 0, :, :tokens].sum()


def copy_to_host(pending, *streams):
    with (
        patch("torch.accelerator.current_stream"),
        patch.object(torch.Tensor, "record_stream", create=True),
    ):
        record = pending.enqueue_async_cpu_copy()
    return SimpleNamespace(record=record, copy_event=SimpleNamespace(synchronize=lambda: None))


checksum.kv_checksum_platform_supported = lambda: True
worker._FusedLayers.accumulate = accumulate
kv_connector.KVChecksumCopy, kv_connector.current_stream = copy_to_host, lambda: None


class Rank(weightless.Rank):
    @contextmanager
    def in_place(self):
        alone = SimpleNamespace(rank_in_group=0, world_size=1)
        with patch.multiple(parallel_state, _PCP=alone, _DCP=alone), super().in_place():
            yield

    def initialize_from_config(self, kv_cache_configs):
        super().initialize_from_config(kv_cache_configs)
        sums = self.runner.driver.kv_checksum_worker
        queue = sums.post_forward
        # On a GPU the sums are queued behind the forward pass.
        sums.post_forward = lambda *given: self.runner.synchronize() or queue(*given)


class Engine(weightless.Engine):
    Rank = Rank

    def __init__(self, model_dir, transfer, **options):
        super().__init__(model_dir, transfer | {"enable_kv_checksum": True}, **options)
