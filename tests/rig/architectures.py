"""The tiny model under other architectures, for weightless engines."""

import json

from rig import model

LATENT, ROPE = 512, 64  # The only sizes that vLLM's CPU backend takes.

LATENT_ATTENTION = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "first_k_dense_replace": model.LAYERS,
    "kv_lora_rank": LATENT,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": 128,
}
MULTI_MODULE_MTP = {
    "architectures": ["MiMoForCausalLM"],
    "model_type": "qwen2",
    "num_nextn_predict_layers": 4,
}
DRAFTERS = {"MiMoForCausalLM": ["MiMoMTPModel"]}
# Each layer has both attention and a Mamba-2 mixer.
MAMBA_HYBRID = {
    "architectures": ["FalconH1ForCausalLM"],
    "model_type": "falcon_h1",
    "mamba_d_conv": 4,
    "mamba_d_head": 32,
    "mamba_d_ssm": 128,
    "mamba_d_state": 16,
    "mamba_n_groups": 2,
    "mamba_n_heads": 4,
}


def host_for(fleet, architecture, kind):
    """The options that start engines of this architecture and kind, all in one new host."""
    path = model.write_config(fleet.folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | architecture))
    host = fleet.host()
    for name in architecture["architectures"]:
        host.call(import_classes, name, *DRAFTERS.get(name, ()))
    return {"host": host, "kind": kind, "model_dir": fleet.folder}


def import_classes(host, *names):
    """Spares vLLM the new process, with a whole import of itself, in which it inspects a class."""
    from vllm import ModelRegistry

    for name in names:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
