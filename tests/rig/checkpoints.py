"""Small seeded checkpoints and adapters, as files."""

import contextlib
import json
import os
import tempfile
import zlib

import numpy as np
from safetensors.numpy import save_file

from rig import model


def arrays(seed):
    random = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    shapes = {"embed": (300, 64), "layers.0.k": (64, 64), "layers.1.k": (64, 64), "norm": (64,)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def write_checkpoint(folder, seed, shards=1, **config):
    """For a weightless engine. It replaces the checkpoint that the folder has."""
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(folder, arrays(seed), shards, save_file)
    written = json.loads((model.write_config(folder) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(written | config))
    return folder


def overwrite(folder):
    write_checkpoint(folder, "B")


def rename_another_into_place(folder):
    """The folder `next` beside it, whose files keep their times."""
    folder.rename(folder.with_name("former"))
    folder.with_name("next").rename(folder)


def cut_short(folder):
    os.truncate(path := folder / "model.safetensors", path.stat().st_size - 1)


def ensure_weights(folder):
    """Gives a folder that has only a config the usual weights. Hosts may do so side by side."""
    if folder.is_dir() and not any(folder.glob("*model*.[sb]*")):
        with tempfile.TemporaryDirectory(dir=folder) as aside:
            save_file(arrays("usual"), whole := f"{aside}/whole")
            with contextlib.suppress(FileExistsError):
                os.link(whole, folder / "model.safetensors")


def write_shards(folder, tensors, shards, save):
    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    if shards == 1:
        save(tensors, folder / "model.safetensors")
        return
    homes = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(tensors)}
    for file in set(homes.values()):
        save({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def write_adapter(folder, seed, alpha=16):
    """A LoRA for the tiny Llama's keys and values, strong enough to change its text."""
    folder.mkdir(parents=True, exist_ok=True)
    random, rank, tensors = np.random.default_rng(zlib.crc32(repr(seed).encode())), 8, {}
    for layer in range(model.LAYERS):
        for module in ("k_proj", "v_proj"):
            prefix = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            shapes = {"A": (rank, model.HIDDEN), "B": (model.KV_HEADS * model.HEAD_SIZE, rank)}
            for part, shape in shapes.items():
                matrix = random.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
                tensors[f"{prefix}.lora_{part}.weight"] = matrix
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": alpha, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
