"""Follows vLLM's prefix cache, so that peers can read it. `hold/prefixes.py` decides."""

from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from typing import Any

from kvlink_connector.hold.prefixes import Hashed, HeldPrefixes
from kvlink_connector.seam import hooks
from kvlink_connector.sidecar.summary import SummaryWriter
from kvlink_connector.wire.prefixes import Prefix

ROOMY = 1024  # With more empty blocks than this, the order of eviction does not matter yet.


class Offering(HeldPrefixes):
    def __init__(
        self, pool: Any, summary: SummaryWriter, prefix_of: Callable[[Any], Prefix]
    ) -> None:
        super().__init__(summary, self._cached_block)
        self._pool, self._prefix_of = pool, prefix_of
        hooks.wrap(pool, "cache_full_blocks", self._hashing)
        hooks.wrap(pool, "cache_partial_block", self._hashing_one)
        hooks.wrap(pool, "_remove_cached_block_hashes", self._evicting)
        hooks.wrap(pool, "reset_prefix_cache", self._resetting)

    def on_finished(self, request: Any) -> None:
        """The next turn of a chat goes on from the end of this answer."""
        end = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens)
        if end > request.num_prompt_tokens:
            prefix = self._prefix_of(request)
            self.on_hashed(Hashed(request.request_id, prefix, {}, end, end, True, computed=True))
        self.forget(request.request_id)

    def evict_first(self, block_ids: Iterable[int]) -> None:
        """A peer has a copy. Two copies of each prefix would halve the fleet's cache."""
        pool, queue = self._pool, self._pool.free_block_queue
        cached = (pool.blocks[block_id] for block_id in dict.fromkeys(block_ids))
        blocks = [block for block in cached if block.block_hash and not block.ref_cnt]
        if hasattr(pool, "deprioritize_blocks"):
            pool.deprioritize_blocks(blocks)
            return
        free = islice(queue.iter_blocks_after(None), ROOMY)
        if len(empty := [*takewhile(lambda block: not block.block_hash, free)]) < ROOMY:
            for block in *empty, *blocks:
                queue.remove(block)
            queue.prepend_n([*empty, *blocks])

    def _cached_block(self, block_hash: bytes, group: int) -> int | None:
        found = self._pool.get_cached_block(block_hash, [group])
        return int(found[0].block_id) if found else None

    def _hashing(
        self,
        cache: hooks.Method,
        request: Any,
        blocks: list[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        *more: Any,
        **options: Any,
    ) -> None:
        group, new = kv_cache_group_id, range(num_cached_blocks, num_full_blocks)
        cache(request, blocks, new.start, new.stop, block_size, group, *more, **options)
        self._note(request, group, block_size, {at: blocks[at] for at in new})

    def _hashing_one(
        self,
        cache: hooks.Method,
        request: Any,
        block: Any,
        num_tokens: int,
        kv_cache_group_id: int,
        block_size: int,
        **options: Any,
    ) -> Any:
        """From 0.36 a state's checkpoint comes this way, also where its block is whole."""
        result = cache(request, block, num_tokens, kv_cache_group_id, block_size, **options)
        if not (num_tokens % block_size or self.knows(block.block_id)):
            self._note(
                request, kv_cache_group_id, block_size, {num_tokens // block_size - 1: block}
            )
        return result

    def _note(self, request: Any, group: int, size: int, by_index: dict[int, Any]) -> None:
        # vLLM leaves out the blocks of a window or a state that no hit could use.
        hashed = {
            at: block.block_id
            for at, block in by_index.items()
            if block.block_hash_num_tokens == (at + 1) * size
        }
        if not hashed:
            return
        prefix, start, end = self._prefix_of(request), min(hashed) * size, (max(hashed) + 1) * size
        keys = dict(zip(hashed.values(), prefix.keys(group, [*hashed]), strict=True))
        is_an_end = start < request.num_prompt_tokens
        computed = end <= request.num_computed_tokens - request.num_in_flight_tokens
        self.on_hashed(Hashed(request.request_id, prefix, keys, start, end, is_an_end, computed))

    def _evicting(self, remove: hooks.Method, block: Any) -> Any:
        self.on_evicted(block.block_id)
        return remove(block)

    def _resetting(self, reset: hooks.Method) -> Any:
        if done := reset():
            self.on_reset()
        return done
