"""Keeps a block's layers together in the KV cache, so that a READ has one piece for each block.

A READ costs by its pieces, and vLLM's own connector has one for each block and layer. Its NIXL
worker takes each layer's address and stride from the cache's tensors, and joins the layers that
adjoin on both sides. Within a layer, the two layouts order a block's bytes alike. So that worker is
told the usual name, and the engine pairs with all that it would on stock.
"""

import copy
from typing import Any

from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import AttentionSpec

from kvlink_connector.logs import log
from kvlink_connector.seam import contract, hooks
from kvlink_connector.settings import read_settings

USUAL, PACKED = "LBHNC", "BLHNC"
# A backend that declares no layouts claims them all, though some then flatten the cache. vLLM's
# own tests run these on strided blocks.
_STRIDED_ON_CUDA = (
    *("FLASH_ATTN", "TRITON_ATTN"),
    *("CUTLASS_MLA", "FLASHINFER_MLA", "FLASHMLA", "FLASH_ATTN_MLA", "TRITON_MLA"),
)
_PLAIN_DTYPES = "auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"


def should_pack(vllm_config: Any) -> bool:
    """For the engine core, which asks the connector once the workers have built their layers."""
    if not _is_wanted(vllm_config):
        return False
    core = hooks.on_stack(EngineCore)
    # A MultiConnector passes a copy, and fails unless its children want the same layout.
    if core.vllm_config is not vllm_config:
        return False
    sizes = set(core.model_executor.collective_rpc(_packable_page_size))
    return len(sizes) == 1 and 0 not in sizes


def as_usual(vllm_config: Any, worker: Any) -> Any:
    """The cache's config for vLLM's NIXL worker. Only a layout of KVLink's choosing is renamed."""
    cache = vllm_config.cache_config
    if cache.kv_cache_layout == PACKED and _is_wanted(vllm_config) and _packable_page_size(worker):
        cache = copy.copy(cache)
        cache.kv_cache_layout = USUAL
    return cache


def _is_wanted(vllm_config: Any) -> bool:
    transfer = vllm_config.kv_transfer_config
    has_host_buffer = transfer.kv_buffer_device == "cpu" and current_platform.device_type != "cpu"
    return (
        contract.is_from("0.36")  # Older releases join no layers, and NIXL does not either.
        and envs.VLLM_KV_CACHE_LAYOUT is None
        and not has_host_buffer  # It has a tensor for each layer.
        # Blocks that lie in order are one piece only between equal layouts.
        and not read_settings(transfer.kv_connector_extra_config).stock_peers
        and vllm_config.cache_config.cache_dtype in _PLAIN_DTYPES
    )


def _packable_page_size(worker: Any) -> int:
    """The bytes of a block in one layer, or 0. vLLM regroups unequal layers to pack them."""
    config = worker.vllm_config
    try:
        with set_current_vllm_config(config):
            if not all(map(_takes_both, get_current_attn_backends(config))):
                return 0
            specs = {name: each.spec for name, each in worker.get_kv_cache_layer_configs().items()}
            if not all(_moves_whole(config, *layer) for layer in specs.items()):
                return 0
    except Exception:  # Any backend's own code runs here.
        log.exception("KVLink: keeping vLLM's usual KV layout, in which scattered reads are slower")
        return 0
    sizes: set[int] = {spec.page_size_bytes for spec in specs.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def _takes_both(backend: Any) -> bool:
    if (declared := backend.supported_kv_cache_layouts()) is None:
        return current_platform.is_cuda() and backend.get_name() in _STRIDED_ON_CUDA
    return {USUAL, PACKED} <= {layout.name for layout in declared}


def _moves_whole(vllm_config: Any, layer: str, spec: Any) -> bool:
    """Not a state, nor a block that vLLM would split for its kernel in a peer's usual layout."""
    from vllm.v1.worker.utils import select_common_block_size

    if not (isinstance(spec, AttentionSpec) and spec.tokens_per_state == 1):
        return False
    backends = get_current_attn_backends(vllm_config, [layer])
    size: int = select_common_block_size(spec.block_size, backends, [spec], [[layer]])
    return bool(size == spec.block_size)
