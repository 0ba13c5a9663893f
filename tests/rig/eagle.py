"""An EAGLE draft for the tiny Llama, whose guesses are good only while its own KV is right."""

import shutil

from rig.model import HIDDEN


def write_eagle(folder, llama):
    """The Llama's own layers, fed the token and nothing of the hidden state."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = {
        name.removeprefix("model."): weight
        for name, weight in load_file(llama / "model.safetensors").items()
        if name.startswith("model.layers.")
    }
    del weights["layers.0.input_layernorm.weight"]  # EAGLE has none.
    weights["fc.weight"] = torch.eye(HIDDEN, 2 * HIDDEN).bfloat16()
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    shutil.copy(llama / "config.json", folder)
    return folder
