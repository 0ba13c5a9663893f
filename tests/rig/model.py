"""A tiny seeded Llama whose output depends strongly on every block of its KV cache."""

import json
import random
import shutil
from typing import NamedTuple

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # Its main branch can move.
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, INNER, VOCABULARY = 2, 128, 8, 4, 64, 256, 49152


class Shape(NamedTuple):
    layers: int = LAYERS
    hidden: int = HIDDEN
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    head_size: int = HEAD_SIZE
    inner: int = INNER
    positions: int = 2048


TINY = Shape()


def write_config(folder, shape=TINY):
    """All that a weightless engine needs."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "head_dim": shape.head_size,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "max_position_embeddings": shape.positions,
        "num_attention_heads": shape.heads,
        "num_hidden_layers": shape.layers,
        "num_key_value_heads": shape.kv_heads,
        "tie_word_embeddings": False,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def copy_real_model(folder, *patterns):
    from huggingface_hub import snapshot_download

    return snapshot_download(
        REAL_MODEL, revision=REAL_REVISION, allow_patterns=list(patterns), local_dir=folder
    )


def write_model(folder, seed=0, shape=TINY):
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)

    def matrix(rows, columns, gain=1.0):
        return torch.randn(rows, columns, generator=generator) * gain / columns**0.5

    weights = {
        "model.embed_tokens.weight": torch.randn(VOCABULARY, shape.hidden, generator=generator),
        "model.norm.weight": torch.ones(shape.hidden),
        "lm_head.weight": matrix(VOCABULARY, shape.hidden),
    }
    for layer in range(shape.layers):
        # The gains make attention sharp and loud, so that wrong KV changes the text.
        parts = {
            "input_layernorm": torch.ones(shape.hidden),
            "post_attention_layernorm": torch.ones(shape.hidden),
            "self_attn.q_proj": matrix(shape.heads * shape.head_size, shape.hidden, gain=2),
            "self_attn.k_proj": matrix(shape.kv_heads * shape.head_size, shape.hidden),
            "self_attn.v_proj": matrix(shape.kv_heads * shape.head_size, shape.hidden),
            "self_attn.o_proj": matrix(shape.hidden, shape.heads * shape.head_size, gain=3),
            "mlp.gate_proj": matrix(shape.inner, shape.hidden),
            "mlp.up_proj": matrix(shape.inner, shape.hidden),
            "mlp.down_proj": matrix(shape.hidden, shape.inner, gain=0.5),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors")
    copy_real_model(folder, "tokenizer*.json")
    return write_config(folder, shape)


def write_hybrid(folder, llama):
    """The same weights, with a sliding window of 160 tokens in the first layer."""
    shutil.copytree(llama, folder)
    hybrid = {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 160,
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | hybrid))
    return folder


def write_mla(folder, llama):
    """The Llama with DeepSeek's latent attention, in the sizes that vLLM's CPU kernel takes."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(llama, folder)
    latent, rope, plain = 512, 64, 128
    generator = torch.Generator().manual_seed(1)
    weights = load_file(folder / "model.safetensors")
    weights = {name: weight for name, weight in weights.items() if "self_attn" not in name}
    for layer in range(LAYERS):
        prefix = f"model.layers.{layer}.self_attn"
        weights[f"{prefix}.kv_a_layernorm.weight"] = torch.ones(latent).bfloat16()
        for name, rows, columns, gain in (
            ("q_proj", 2 * HEADS * (plain + rope), HIDDEN, 2),
            ("kv_a_proj_with_mqa", latent + rope, HIDDEN, 1),
            ("kv_b_proj", 2 * HEADS * 2 * plain, latent, 1),
            ("o_proj", HIDDEN, 2 * HEADS * plain, 3),
        ):
            matrix = torch.randn(rows, columns, generator=generator) * gain / columns**0.5
            weights[f"{prefix}.{name}.weight"] = matrix.bfloat16()
    save_file(weights, folder / "model.safetensors")
    mla = {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "first_k_dense_replace": LAYERS,
        "kv_lora_rank": latent,
        "num_attention_heads": 2 * HEADS,
        "num_key_value_heads": 2 * HEADS,
        "q_lora_rank": None,
        "qk_nope_head_dim": plain,
        "qk_rope_head_dim": rope,
        "v_head_dim": plain,
    }
    config = json.loads((folder / "config.json").read_text())
    del config["head_dim"]
    (folder / "config.json").write_text(json.dumps(config | mla))
    return folder


def prompt(seed, length=300):
    return random.Random(seed).choices(range(1000, 40000), k=length)
