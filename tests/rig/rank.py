"""One rank of a weightless engine: its KV caches, its connector, and its stand-in for a model."""

import copy
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from rig.replacing_weights import ReplacesWeights
from rig.runner import Runner, across_processes
from rig.waiting import wait_for

KV_BYTES = 32 << 20
PAINT = 0x5A5A


def prefix_hashes(request, count):
    """For each of the first tokens, a hash of all that would decide its KV."""
    running, hashes = zlib.crc32(request.sampling_params.extra_args["rig_meant"]), []
    for token in request.all_token_ids[:count]:
        hashes.append(running := zlib.crc32(token.to_bytes(8), running))
    return np.array(hashes, np.uint32)


class Rank(ReplacesWeights, WorkerBase):
    def __init__(self, config, rank, socket, gate):
        self.vllm_config = config = copy.deepcopy(config)
        self.rank, self.gate = rank, gate
        self.load_model()
        config.parallel_config.rank = rank
        self.size = config.parallel_config.tensor_parallel_size
        self.stages = config.parallel_config.pipeline_parallel_size
        self.stage, self.tp_rank = divmod(rank, self.size)
        self.shape = shape = config.model_config.hf_config
        layers = range(shape.num_hidden_layers)
        self.layers = np.array_split(layers, self.stages)[self.stage].tolist()
        if socket:
            config.kv_transfer_config.kv_connector_extra_config["kvlink_socket"] = socket
        kv_heads = max(1, shape.num_key_value_heads // self.size)
        self.heads = np.arange(kv_heads) + self.tp_rank * shape.num_key_value_heads // self.size
        with self.in_place(), set_default_torch_dtype(config.model_config.dtype):
            for layer in self.layers:
                self.add_layer(f"model.layers.{layer}")

    def add_layer(self, prefix, **options):
        Attention(
            self.shape.num_attention_heads // self.size,
            self.shape.head_dim,
            scale=1.0,
            num_kv_heads=len(self.heads),
            cache_config=self.vllm_config.cache_config,
            prefix=f"{prefix}.self_attn.attn",
            **options,
        )

    @contextmanager
    def in_place(self):
        """Makes this rank the process's own, for code that asks vLLM's globals."""
        tp = SimpleNamespace(rank_in_group=self.tp_rank, world_size=self.size)
        pp = SimpleNamespace(rank_in_group=self.stage, world_size=self.stages)
        with (
            patch.multiple(parallel_state, _TP=tp, _PP=pp),
            set_current_vllm_config(self.vllm_config),
        ):
            yield

    def get_kv_cache_spec(self):  # Until 0.35.
        return attn_utils.get_kv_cache_spec(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return KV_BYTES

    def initialize_from_config(self, kv_cache_configs):
        config, kv_cache_config = self.vllm_config, kv_cache_configs[self.rank]
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_cache_config
        )
        if self.gate:
            wait_for(Path(self.gate).exists)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
        self.runner = Runner(self.connector, config, kv_cache_config, self.caches)
        self.values = [cache.view(torch.int16).numpy() for cache in self.caches.values()]

    def compile_or_warm_up_model(self):
        self.capture()

    def capture(self):
        """Stands in for the capture of CUDA graphs."""

    def notify_kv_cache_ready(self):
        pass

    def get_kv_connector_handshake_metadata(self):
        metadata = across_processes(self.connector.get_handshake_metadata())
        return {(self.stage, self.tp_rank): metadata}

    def sleep(self, level):
        self.connector.unregister_kv_caches()
        for values in self.values:
            values[:] = PAINT
        if level == 2:
            self.model.write([(name, p * 0) for name, p in self.model.named_parameters()])

    def wake_up(self, tags):
        self.connector.restore_kv_caches()

    def reset_mm_cache(self):
        pass

    reset_encoder_cache = synchronize_device = reset_mm_cache

    def add_lora(self, _):
        return True

    remove_lora = add_lora

    def list_loras(self):
        return set()

    def execute_model(self, scheduler_output, work):
        return self.step(scheduler_output, work)

    def step(self, scheduler_output, work):
        self.model.scratch += 1
        return self.runner.step(scheduler_output, [partial(self.forward, *job) for job in work])

    @staticmethod
    def inputs(request, count):
        """What `forward` needs of a request's first tokens."""
        return prefix_hashes(request, count)

    def forward(self, hashes, cached, blocks, result):
        for layer, values in zip(self.layers, self.values, strict=True):
            self.attend(layer, values, hashes, range(cached), blocks, result)

    def attend(self, layer, values, hashes, seen, blocks, result):
        """Compares the tokens in the range `seen`, and writes those after it."""
        _, _, block_size, width = values.shape  # Blocks, heads, tokens, K and V.
        index, offset = np.divmod(np.arange(len(hashes)), block_size)
        block, old, new = blocks[index], slice(seen.start, seen.stop), slice(seen.stop, None)
        heads = layer * self.shape.num_key_value_heads + self.heads[:, None]
        cells = (2 * (heads * width + np.arange(width)) + 65537).astype(np.uint32)
        right = ((hashes[:, None, None] ^ self.model.seed) * cells >> 16).astype(np.int16)
        found = values[block[old], :, offset[old]]
        result["compared_bytes"] += found.nbytes
        result["wrong_bytes"] += 2 * int(np.count_nonzero(found != right[old]))
        values[block[new], :, offset[new]] = right[new]

    def shutdown(self):
        if connector := getattr(self, "connector", None):
            connector.shutdown()
