"""The settings that decide KV and that vLLM's compatibility hash leaves out, as short texts."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvlink_connector.identity.fingerprint import fingerprint, short_text
from kvlink_connector.seam import checkpoint
from kvlink_connector.seam import model as model_seam

MAX_TEXT = 80
# Every other field of a model's config counts: nobody can list what a new model will invent.
_NO_EFFECT_ON_KV = frozenset(
    {
        "auto_map",
        "bos_token_id",
        "dtype",  # vLLM's hash has the one in use.
        "eos_token_id",
        "final_logit_softcapping",
        "head_dtype",
        "id2label",
        "initializer_range",
        "label2id",
        "name_or_path",
        "pad_token_id",
        "quantization_config",
        "torch_dtype",
        "transformers_version",
        "use_cache",
    }
)
# The kinds of RoPE whose angles do not depend on the longest position.
_LENGTH_FREE_ROPE = ("default", "linear", "llama3", "yarn", "deepseek_yarn")
_SET_BY_VLLM = ("is_causal", "sliding_window", "tie_word_embeddings")
_MEDIA = ("media_io_kwargs", "mm_processor_kwargs", "video_pruning_method", "video_pruning_rate")


def of_engine(vllm_config: Any) -> dict[str, str]:
    """A setting is left out where it cannot matter to this engine, and is then not compared."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    attention, parallel = vllm_config.attention_config, vllm_config.parallel_config
    settings = {
        "backend_per_kind": attention.backend_per_kind,
        "indexer_kv_dtype": attention.indexer_kv_dtype,
        "kv_cache_dtype_skip_layers": sorted(cache.kv_cache_dtype_skip_layers),
        "model_class_overrides": model.model_class_overrides,
        "model_impl": "transformers" if model.using_transformers_backend() else "vllm",
        "sliding_window": model.get_sliding_window(),  # After --disable-sliding-window.
        "use_non_causal": attention.use_non_causal,
    }
    if model.is_hybrid or model.is_attention_free:
        dtype = _unless_auto(cache.mamba_cache_dtype, str(model.dtype).removeprefix("torch."))
        settings["mamba_cache_dtype"] = dtype
        settings["mamba_ssm_cache_dtype"] = _unless_auto(cache.mamba_ssm_cache_dtype, dtype)
    # vLLM moves whole blocks, so shards of less than a block fit only the very same shards.
    shards, size = parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
    whole = shards == 1 or size == cache.block_size
    settings["cp_kv_cache_interleave_size"] = "block" if whole else f"{size}, over {shards} ranks"
    if (media := model.multimodal_config) and not media.language_model_only:
        settings |= {name: getattr(media, name) or None for name in _MEDIA}
    settings |= _decided_by_length(model)
    speculative = vllm_config.speculative_config
    if speculative and (draft := speculative.draft_model_config) and draft.model != model.model:
        loading = speculative.draft_load_config or vllm_config.load_config
        start = replace(checkpoint.start_of(vllm_config), survey=None)
        # A draft changes no text, so one that has no files need not be compared.
        if digests := checkpoint.digests_of(draft, loading, start):
            settings["draft_weights"] = fingerprint(digests)
    return {name: _text(value) for name, value in settings.items()}


def of_model(model: Any) -> dict[str, str]:
    """Defaults are left out, so that a field added by a newer transformers does no harm."""
    config = model_seam.config_as_given(model)
    fields = dict(_flatten(config.to_dict()))
    plain = dict(_flatten(_defaults(type(config))))
    kinds = [text for name, text in fields.items() if name.endswith("rope_type")]
    length_matters = any(kind not in _LENGTH_FREE_ROPE for kind in kinds)
    return {
        name: text
        for name, text in fields.items()
        if name == "model_type" or text != plain.get(name, _text(None))
        if length_matters or not name.endswith("max_position_embeddings")
    }


def config_is_stale(model: Any) -> bool:
    """Whether the files give another config than vLLM has read. Only before a model is built."""
    held = dict(_flatten(model.hf_config.to_dict()))
    return any(
        held.get(name) != text and not name.endswith(_SET_BY_VLLM)
        for name, text in _flatten(model_seam.config_as_given(model).to_dict())
    )


def _defaults(config_class: Any) -> Mapping[str, Any]:
    try:
        config = config_class()
    except Exception:  # Some classes need arguments. All of their fields are then compared.
        return {}
    return dict(config.to_dict())


def _decided_by_length(model: Any) -> dict[str, object]:
    """--max-model-len may differ between two engines, unless the model changes its KV by it."""
    settings: dict[str, object] = {}
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        longest = rope["original_max_position_embeddings"]
        settings["max_model_len"] = (
            f"{'over' if model.max_model_len > longest else 'up to'} {longest}"
        )
    if hasattr(model.hf_text_config, "attn_temperature_tuning"):  # Llama 4 sets it by the length.
        settings["attn_temperature_tuning"] = bool(model.hf_text_config.attn_temperature_tuning)
    return settings


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if name in _NO_EFFECT_ON_KV or name.startswith("_") or "dropout" in name:
            continue
        if value and isinstance(value, dict) and all(str(key).isidentifier() for key in value):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _text(value)


def _unless_auto(value: str, automatic: str) -> str:
    return automatic if value == "auto" else value


def _text(value: object) -> str:
    """The same for 10000 and 10000.0."""
    plain = json.loads(json.dumps(value, default=str), parse_float=_number)
    return short_text(
        value if isinstance(value, str) else json.dumps(plain, sort_keys=True), MAX_TEXT
    )


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
