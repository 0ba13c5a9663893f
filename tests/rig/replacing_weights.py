"""Gives a weightless rank a few tensors, and the methods by which vLLM's worker replaces them.

Files are found and read by vLLM's own loader. The rest stands in for code that needs a GPU, and
makes the same calls to the model and the connector.
"""

import zlib
from pathlib import Path

import numpy as np
import torch
from vllm.model_executor.model_loader import get_model_loader


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.checksums = {}

    @property
    def seed(self):
        """Follows from every byte of the weights, and goes into every byte of KV."""
        return np.uint32(zlib.crc32(repr(sorted(self.checksums.items())).encode()))

    def load_weights(self, weights):
        self.write(weights)

    def write(self, weights):
        for name, tensor in weights:
            self.checksums[name] = zlib.crc32(tensor.contiguous().numpy().tobytes())


def tensors(arrays):
    return [(name, torch.from_numpy(array)) for name, array in arrays.items()]


class ReplacesWeights:
    lends_kv_cache = False  # As the extensible KV cache does, when memory is short.

    def load_model(self):
        self.model = Model()
        source = self.vllm_config.model_config.model
        has_files = not Path(source).exists() or any(Path(source).glob("*model*"))
        if has_files and self.vllm_config.load_config.load_format == "auto":
            self._load_files()

    def get_model(self):
        return self.model

    def reload_weights(self, weights_iterator=None, weights_path=None, is_checkpoint_format=True):
        self._lend()
        try:
            if weights_iterator is None:
                model_config = self.vllm_config.model_config
                model_config.model = weights_path or model_config.model
                self._load_files()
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

    def extension_that_loads(self, arrays):
        """As the worker extensions of RL frameworks do."""
        self.model.load_weights(weights=iter(tensors(arrays)))

    def extension_that_writes(self, arrays):
        self.model.write(tensors(arrays))

    def _load_files(self):
        loader = get_model_loader(self.vllm_config.load_config)
        self.model.load_weights(loader.get_all_weights(self.vllm_config.model_config, self.model))

    def _lend(self):
        if self.lends_kv_cache:
            self.connector.unregister_kv_caches()

    def _take_back(self):
        if self.lends_kv_cache:
            self.connector.restore_kv_caches()
