"""Push mode in vLLM's scheduler: what it shows of a prefill's progress, and of the cache's room."""

import math
from typing import Any

from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import RequestStatus

from kvlink_connector.hold.postings import Postings, Running
from kvlink_connector.load.room import Room
from kvlink_connector.wire.push import Leg


def final_block_sizes(connector: Any, cache: Any) -> tuple[int, ...]:
    """Other kinds of attention, and states, free or rewrite blocks while the prefill goes on."""
    parallel = connector.vllm_config.parallel_config
    sharded = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
    sizes = [
        manager.block_size if type(manager) is FullAttentionManager and not sharded else 0
        for manager in cache.coordinator.single_type_managers
    ]
    return tuple(connector.kv_cache_config.select_transfer_block_ids(sizes))


def room_of(connector: Any, scheduler: Any, cache: Any) -> Room:
    config, layout = connector.vllm_config, connector.kv_cache_config
    _, concurrency = get_kv_cache_capacity(config, layout)
    longest = math.ceil(round(layout.num_blocks / concurrency, 6))
    for_drafts = len(layout.kv_cache_groups) * bool(config.speculative_config)
    loads = getattr(config.scheduler_config, "max_num_inflight_kv_loads", None)  # From 0.34.
    return Room(
        cache.block_pool.get_num_free_blocks() - longest - for_drafts,
        (loads or math.inf) - 1,
        lambda request_id: scheduler._request_remaining_blocks(scheduler.requests[request_id]),
    )


class PushPrefiller(Postings):
    def __init__(self, connector: Any, scheduler: Any, cache: Any) -> None:
        sizes, config = final_block_sizes(connector, cache), connector.vllm_config
        # A host buffer gets a block when it is allocated, which may be before it is full.
        early = (0,) * len(sizes) if connector.use_host_buffer else sizes
        drafts = config.num_speculative_tokens if config.speculative_config else 0
        super().__init__(early, unsettled=drafts and drafts + 1)
        self._requests, self._cache = scheduler.requests, cache
        self._select = connector.kv_cache_config.select_transfer_block_ids

    def in_step(self, scheduled: dict[str, int]) -> dict[str, Leg]:
        def running(request_id: str) -> Running | None:
            if (request := self._requests[request_id]).status != RequestStatus.RUNNING:
                return None
            computed = request.num_computed_tokens
            last_chunk = computed + scheduled.get(request_id, 0) >= request.num_prompt_tokens
            in_flight, preemptions = request.num_in_flight_tokens, request.num_preemptions
            return Running(computed, in_flight, last_chunk, preemptions)

        def blocks_of(request_id: str) -> Any:
            return self._select(self._cache.get_block_ids(request_id))

        return self.take_news(scheduled, running, blocks_of)
