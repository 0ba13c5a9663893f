"""Whether an engine's cache can be shared with its peers, and with which."""

import hashlib
import os
from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as managers

from kvlink_connector.seam import contract, layout
from kvlink_connector.wire.prefixes import Geometry, Group
from kvlink_proto.v1.record_pb2 import Profile

# By exact class, as vLLM's subclasses of these rewrite blocks or keep them elsewhere.
_KNOWN = managers.FullAttentionManager, managers.SlidingWindowManager, managers.MambaManager


def geometry_of(cache: Any) -> Geometry:
    groups = [
        Group(each.block_size, None if type(each) is _KNOWN[0] else each.get_num_skipped_tokens)
        for each in cache.coordinator.single_type_managers
    ]
    return Geometry(groups, cache.block_pool.hash_block_size)


def traits_of(connector: Any, cache: Any) -> Profile:
    """The fields of the engine's profile that are about prefixes."""
    if cause := _obstacle(connector, cache):
        return Profile(unshared=cause)
    config, pool = connector.vllm_config, cache.block_pool
    kinds = [(type(m).__name__, m.block_size) for m in cache.coordinator.single_type_managers]
    # vLLM converts KV between other layouts on the device, later than a tag could wait for.
    order = str(config.cache_config.kv_cache_layout).replace(layout.PACKED, layout.USUAL)
    algorithm, seed = config.cache_config.prefix_caching_hash_algo, os.environ.get("PYTHONHASHSEED")
    hashing = algorithm, seed, pool.hash_block_size, _lookahead_of(cache)
    scheme = hashlib.sha256(ascii((kinds, order, hashing)).encode()).hexdigest()[:16]
    only_decodes = config.kv_transfer_config.kv_role == "kv_consumer"
    # vLLM's connector cannot load into a pipeline.
    fetches = not only_decodes and config.parallel_config.pipeline_parallel_size == 1
    return Profile(prefix_scheme=scheme, fetches=fetches)


def has_unhashed_drafts(vllm_config: Any) -> bool:
    """A draft's KV for a block depends on the token after it, which older hashes leave out."""
    drafts = vllm_config.speculative_config
    return bool(drafts and not contract.is_from("0.33") and drafts.use_eagle())


def _lookahead_of(cache: Any) -> int:
    """From 0.33, how many tokens after a block its hash covers, for the sake of a draft's KV."""
    return getattr(cache.block_pool, "num_hash_lookahead_tokens", 0)


def _obstacle(connector: Any, cache: Any) -> str:
    config, groups = connector.vllm_config, cache.coordinator.single_type_managers
    parallel, hashing = config.parallel_config, config.cache_config.prefix_caching_hash_algo
    shards = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    odd = [type(each).__name__ for each in groups if type(each) not in _KNOWN]
    moved = connector.kv_cache_config.transfer_group_ids
    causes = {
        "prefix caching is off": not config.cache_config.enable_prefix_caching or not groups,
        f"its hashes, {hashing}, are too weak": not hashing.startswith("sha256"),
        "its KV crosses through a host buffer": connector.use_host_buffer,
        "its blocks are split by context parallelism": shards > 1,
        f"KVLink does not know how {' and '.join(odd)} uses blocks": odd,
        "not all of its KV can cross": connector._bounded_replay or len(moved) != len(groups),
        "vLLM moves its states after a step with drafts": (
            connector._has_mamba and config.speculative_config
        ),
        "enable_kv_checksum is on": getattr(config.kv_transfer_config, "enable_kv_checksum", False),
    }
    return next((cause for cause, applies in causes.items() if applies), "")
