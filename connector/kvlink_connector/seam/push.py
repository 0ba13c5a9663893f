"""Push mode in vLLM's scheduler: what it shows of a prefill's progress, and of the cache's room."""

from typing import Any

from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import RequestStatus

from kvlink_connector.hold.leases import Leases
from kvlink_connector.hold.postings import Postings, Running
from kvlink_connector.load.push import PushDecoder


def _final_block_sizes(connector: Any, cache: Any) -> tuple[int, ...]:
    """Other kinds of attention, and states, free or rewrite blocks while the prefill goes on."""
    parallel = connector.vllm_config.parallel_config
    sharded = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
    sizes = [
        manager.block_size if type(manager) is FullAttentionManager and not sharded else 0
        for manager in cache.coordinator.single_type_managers
    ]
    return tuple(connector.kv_cache_config.select_transfer_block_ids(sizes))


def push_decoder(connector: Any, cache: Any) -> PushDecoder:
    config = connector.vllm_config
    capacity, _ = get_kv_cache_capacity(config, connector.kv_cache_config)
    # With room left for the longest request, a finished prefill can always be read and freed.
    room = min(capacity // 2, capacity - config.model_config.max_model_len)
    return PushDecoder(_final_block_sizes(connector, cache), room)


class PushPrefiller(Postings):
    def __init__(self, connector: Any, scheduler: Any, cache: Any, leases: Leases) -> None:
        sizes, config = _final_block_sizes(connector, cache), connector.vllm_config
        # A host buffer gets a block when it is allocated, which may be before it is full.
        early = (0,) * len(sizes) if connector.use_host_buffer else sizes
        drafts = config.num_speculative_tokens if config.speculative_config else 0
        super().__init__(early, unsettled=drafts and drafts + 1)
        self._requests, self._cache, self._leases = scheduler.requests, cache, leases
        self._select = connector.kv_cache_config.select_transfer_block_ids

    def in_step(self, scheduled: dict[str, int]) -> dict[bytes, bytes]:
        def running(request_id: str) -> Running | None:
            if (request := self._requests[request_id]).status != RequestStatus.RUNNING:
                return None
            computed = request.num_computed_tokens
            last_chunk = computed + scheduled.get(request_id, 0) >= request.num_prompt_tokens
            lease = grant.lease_id if (grant := self._leases.grant_of(request_id)) else ""
            in_flight, preemptions = request.num_in_flight_tokens, request.num_preemptions
            return Running(computed, in_flight, last_chunk, preemptions, lease)

        return self.take_news(running, lambda id_: self._select(self._cache.get_block_ids(id_)))
