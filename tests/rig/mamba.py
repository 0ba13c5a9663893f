"""A tiny seeded Granite hybrid: a Mamba 2 layer with a long memory, then an attention layer."""

import json
import shutil

from rig.model import HIDDEN

HEADS, HEAD_SIZE, STATE, KERNEL = 4, 64, 16, 4
WIDTH = HEADS * HEAD_SIZE
CONVOLVED = WIDTH + 2 * STATE


def write_mamba_hybrid(folder, llama):
    shutil.copytree(llama, folder)
    _replace_layers(folder / "model.safetensors")
    granite = {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "attention_multiplier": HEAD_SIZE**-0.5,
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_conv_bias": False,
        "mamba_d_conv": KERNEL,
        "mamba_d_head": HEAD_SIZE,
        "mamba_d_state": STATE,
        "mamba_expand": WIDTH // HIDDEN,
        "mamba_n_heads": HEADS,
        "num_attention_heads": HIDDEN // HEAD_SIZE,
        "num_key_value_heads": HIDDEN // HEAD_SIZE,
        "num_local_experts": 0,
        "shared_intermediate_size": 0,
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | granite))
    return folder


def _replace_layers(path):
    import torch
    from safetensors.torch import load_file, save_file

    generator = torch.Generator().manual_seed(3)

    def matrix(rows, columns, gain=1.0):
        return torch.randn(rows, columns, generator=generator) * gain / columns**0.5

    layers = {
        # The state fades over hundreds of tokens, and there is no way round it (D).
        "0.mamba.A_log": torch.full((HEADS,), -6.0),
        "0.mamba.D": torch.zeros(HEADS),
        "0.mamba.conv1d.weight": matrix(CONVOLVED, KERNEL).unsqueeze(1),
        "0.mamba.dt_bias": torch.zeros(HEADS),
        "0.mamba.in_proj.weight": matrix(WIDTH + CONVOLVED + HEADS, HIDDEN),
        "0.mamba.norm.weight": torch.ones(WIDTH),
        "0.mamba.out_proj.weight": matrix(HIDDEN, WIDTH),
        "1.self_attn.q_proj.weight": matrix(HIDDEN, HIDDEN, gain=2),
        "1.self_attn.k_proj.weight": matrix(HIDDEN, HIDDEN),
        "1.self_attn.v_proj.weight": matrix(HIDDEN, HIDDEN),
        "1.self_attn.o_proj.weight": matrix(HIDDEN, HIDDEN, gain=3),
    }
    weights = {
        name: weight.clone()
        for name, weight in load_file(path).items()
        if "self_attn" not in name and "mlp" not in name
    }
    weights |= {f"model.layers.{name}": weight.bfloat16() for name, weight in layers.items()}
    save_file(weights, path)
