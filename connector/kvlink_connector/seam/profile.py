"""Reads vLLM's config: a worker's place, its agent's settings and its engine's profile."""

import copy
from typing import Any

import vllm
from vllm.distributed import parallel_state

from kvlink_connector.identity.fingerprint import short_text
from kvlink_connector.identity.weights import MAX_ERROR_LENGTH
from kvlink_connector.logs import log
from kvlink_connector.seam import kv_settings
from kvlink_connector.seam import model as model_seam
from kvlink_connector.seam.contract import UnsupportedVllm
from kvlink_connector.settings import Settings
from kvlink_connector.wire import WIRE_VERSION
from kvlink_proto.v1.engine_pb2 import AgentSettings
from kvlink_proto.v1.record_pb2 import Profile, Role


def place_of(parallel: Any) -> tuple[int, int]:
    """A worker's PP rank, and its TP rank, which counts on through prefill context parallelism."""
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    if parallel.prefill_context_parallel_size > 1:
        tp_rank += parallel_state.get_pcp_group().rank_in_group * parallel.tensor_parallel_size
    return parallel_state.get_pp_group().rank_in_group, tp_rank


def shard_of(vllm_config: Any) -> str | None:
    """Says which part of the model this rank holds. None if its parameters do not show that."""
    parallel = vllm_config.parallel_config
    # The experts of other data-parallel engines compute part of this one's KV.
    spans_engines = vllm_config.model_config.is_moe and parallel.data_parallel_size > 1
    if spans_engines or steps_move_weights(vllm_config):
        return None
    sizes = parallel.pipeline_parallel_size, parallel.tensor_parallel_size
    experts = parallel.enable_expert_parallel, parallel.expert_placement_strategy
    return repr((place_of(parallel), sizes, parallel.prefill_context_parallel_size, experts))


def steps_move_weights(vllm_config: Any) -> bool:
    """EPLB moves experts between ranks, and prefetching passes layers through shared buffers."""
    prefetches = vllm_config.offload_config.prefetch.offload_group_size > 0
    return bool(vllm_config.parallel_config.enable_eplb or prefetches)


def with_defaults(vllm_config: Any, assigned: AgentSettings) -> Any:
    """A copy of the config with the sidecar's settings where the engine has none of its own."""
    defaults: dict[str, Any] = {}
    if assigned.backends:
        defaults["backends"] = list(assigned.backends)
    vllm_config = copy.copy(vllm_config)
    transfer = vllm_config.kv_transfer_config = copy.copy(vllm_config.kv_transfer_config)
    transfer.kv_connector_extra_config = defaults | transfer.kv_connector_extra_config
    return vllm_config


def backends_of(vllm_config: Any) -> list[str]:
    return list(vllm_config.kv_transfer_config.get_from_extra_config("backends", ["UCX"]))


def profile_of(vllm_config: Any, settings: Settings, backend: str) -> Profile:
    """All of it but the weights, which can change. `weights_error` says what could not be read."""
    transfer, model = vllm_config.kv_transfer_config, vllm_config.model_config
    both_ways = bool(transfer.get_from_extra_config("bidirectional_kv_xfer", False))
    traits = {
        "attention_backend": backend,
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_cache_dtype": str(vllm_config.cache_config.cache_dtype),
        "vllm_version": vllm.__version__,
    }
    # Feeds name a group of engines by this hash, so it must tell wire versions apart.
    layout_hash = f"{model_seam.layout_hash(vllm_config, backend)}/wire {WIRE_VERSION}"
    if backend == "CPU_ATTN":
        # vLLM would pair two block sizes here, and the text would be wrong.
        traits["block_size"] = str(vllm_config.cache_config.block_size)
        layout_hash += f"/{traits['block_size']}"
    profile = Profile(
        pool=settings.pool,
        role=Role.Value(f"ROLE_{transfer.kv_role.upper()}"),
        reads=transfer.is_kv_consumer or both_ways,
        serves=transfer.is_kv_producer or both_ways,
        model=model.model,
        traits=traits,
        lenient=not transfer.get_from_extra_config("enforce_handshake_compat", True),
        load_failure_policy=transfer.kv_load_failure_policy,
        layout_hash=layout_hash,
        wire_version=WIRE_VERSION,
        quantization=model.quantization or "",
    )
    if settings.replica:
        profile.role, profile.reads, profile.serves = Role.ROLE_REPLICA, False, False
    try:
        profile.settings.update(kv_settings.of_engine(vllm_config))
        profile.config.update(kv_settings.of_model(model))
    except UnsupportedVllm:
        raise
    except Exception as error:  # A model's own code may run here.
        log.exception("KVLink: reading the model's config or its draft failed")
        cause = f"reading the model's config or its draft failed: {error!r}"
        profile.weights_error = short_text(cause, MAX_ERROR_LENGTH)
    return profile
