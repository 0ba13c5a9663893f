"""Gives a weightless rank a few tensors, and the methods by which vLLM's worker replaces them.

Files are found and read by vLLM's own loader. The rest stands in for code that needs a GPU, and
makes the same calls to the model and the connector.
"""

import zlib

import numpy as np
import torch
from vllm.model_executor.model_loader import get_model_loader

from rig.checkpoints import arrays


class Model(torch.nn.Module):
    """Each rank has every tensor whole, as a parameter."""

    def __init__(self):
        super().__init__()
        self.seed = np.uint32(0)  # Follows from every byte of the weights, and goes into all KV.
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("scratch", torch.zeros(1))  # No KV follows from it.

    def load_weights(self, weights):
        return self.write(weights)

    def write(self, weights):
        written = {name.replace(".", "_"): tensor for name, tensor in weights}
        for name, tensor in written.items():
            self.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
        sums = sorted((name, zlib.crc32(p.numpy())) for name, p in self.named_parameters())
        self.seed = np.uint32(zlib.crc32(repr((sums, self.scale.item())).encode()))
        return set(written)


def tensors(arrays):
    return [(name, torch.from_numpy(array)) for name, array in arrays.items()]


class Extension:
    """What RL frameworks add to vLLM's worker."""

    def extension_that_loads(self, arrays, then_writes=None):
        self.model.load_weights(weights=iter(tensors(arrays)))
        self.model.write(tensors(then_writes or {}))

    def extension_that_writes(self, arrays, only_rank=None, fails=False):
        if only_rank in (None, self.rank):
            self.model.write(tensors(arrays))
        if fails:
            raise RuntimeError("the trainer has gone")

    def extension_that_scales(self, scale):
        self.model.scale.fill_(scale)
        self.model.write([])

    def extension_that_hands_over(self, name, arrays, config):
        from vllm.lora.request import _TensorLoRARequest

        self.remove_lora(1)
        handed = {"_lora_tensors": dict(tensors(arrays)), "_peft_config": config}
        self.add_lora(_TensorLoRARequest(name, 1, "/no/weights", **handed))


class ReplacesWeights(Extension):
    lends_kv_cache = False  # As the extensible KV cache does, when memory is short.

    def load_model(self):
        self.model = Model()
        self.vllm_config.parallel_config.worker_extension_cls = f"{__name__}.Extension"
        loading = self.vllm_config.load_config
        if loading.load_format == "dummy":
            self.model.write(tensors(arrays("dummy")))
        else:  # vLLM's default loader also stands in for those whose files KVLink cannot read.
            self.model.write(self._read_files(type(loading)()))

    def get_model(self):
        return self.model

    def reload_weights(self, weights_iterator=None, weights_path=None, is_checkpoint_format=True):
        self._lend()
        try:
            if weights_iterator is None:
                model_config = self.vllm_config.model_config
                model_config.model = weights_path or model_config.model
                self.model.load_weights(self._read_files(self.vllm_config.load_config))
            elif is_checkpoint_format:
                self.model.load_weights(tensors(weights_iterator))
            else:
                self.model.write(tensors(weights_iterator))
        finally:
            self._take_back()

    def start_weight_update(self):
        self._lend()

    def update_weights(self, update_info):
        write = self.model.write if update_info.get("planned") else self.model.load_weights
        write(tensors(dict(zip(update_info["names"], update_info["arrays"], strict=True))))

    def finish_weight_update(self):
        self._take_back()

    def _read_files(self, load_config):
        loader = get_model_loader(load_config)
        return loader.get_all_weights(self.vllm_config.model_config, self.model)

    def _lend(self):
        if self.lends_kv_cache:
            self.connector.unregister_kv_caches()

    def _take_back(self):
        if self.lends_kv_cache:
            self.connector.restore_kv_caches()
