"""What KVLink reads of the model: its files, its own config, its hash and its adapters."""

import copy
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
    compute_nixl_compatibility_hash,
)

from kvlink_connector.seam import contract

_ADAPTER_SETTINGS = "enable_embedding_modules", "enable_tower_connector_lora", "target_modules"


def adapter_settings(vllm_config: Any) -> dict[str, Any]:
    return {name: getattr(vllm_config.lora_config, name, None) for name in _ADAPTER_SETTINGS}


def adapter_folder(path: str) -> str:
    from vllm.lora.utils import get_adapter_absolute_path

    return str(get_adapter_absolute_path(path))


def handed_adapter(lora: Any) -> tuple[Any, Any] | None:
    """The tensors and the config in a `_TensorLoRARequest`, or in a trainer's own such class."""
    for prefix in "_", "":
        if tensors := getattr(lora, f"{prefix}lora_tensors", None):
            return tensors, getattr(lora, f"{prefix}peft_config", None)
    return None


def layout_hash(vllm_config: Any, backend: str) -> str:
    """vLLM's compatibility hash, as if neither the model nor its draft had a name."""
    config = copy.copy(vllm_config)
    config.model_config = _nameless(config.model_config)
    if (speculative := config.speculative_config) and speculative.draft_model_config:
        config.speculative_config = copy.copy(speculative)
        config.speculative_config.draft_model_config = _nameless(speculative.draft_model_config)
    return str(compute_nixl_compatibility_hash(config, backend))


def file_loader(load_config: Any) -> Any:
    """vLLM's loader of checkpoints in files. None if the engine loads in another way."""
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

    if load_config.load_format == "runai_streamer":  # It reads the same files, faster.
        load_config = type(load_config)(load_format="safetensors")
    if not isinstance(loader := get_model_loader(load_config), DefaultModelLoader):
        return None
    contract.check(contract.LOADER, loader)
    return loader


def weight_files(
    loader: Any, folder: str, subfolder: str | None, patterns: list[str] | None
) -> list[Path]:
    _, files, *_ = loader._prepare_weights(folder, subfolder, None, True, patterns)
    return [Path(file) for file in files]


def config_as_given(model: Any) -> Any:
    """The model's config with the operator's overrides, read anew.

    vLLM's copy will not do: models write to it, also what depends on the rank or the batch size.
    """
    from vllm.transformers_utils.config import get_config

    function = model.hf_overrides if callable(model.hf_overrides) else None
    overrides = {} if function else copy.deepcopy(model.hf_overrides)
    nested = {key: value for key, value in overrides.items() if isinstance(value, dict)}
    config = get_config(
        model.hf_config_path or model.model,
        model.trust_remote_code,
        model._hf_config_revision or model.revision,
        model.code_revision,
        model.config_format,
        hf_overrides_kw={key: value for key, value in overrides.items() if key not in nested},
        hf_overrides_fn=function,
        token=model.hf_token,
    )
    model._apply_dict_overrides(config, nested)
    return config


def _nameless(model: Any) -> Any:
    model = copy.copy(model)
    model.model, model.revision, model.code_revision = "", None, None
    return model
