"""A prefiller's scheduler: which of a finished request's KV it offers, and the params for it."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.prefill.leases import Leases
from kvlink_connector.seam.hooks import SeamScheduler
from kvlink_connector.seam.profile import content_of
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.fence import TOKEN_BYTES


@dataclass
class PrefillScheduler:
    leases: Leases
    _vllm: SeamScheduler
    _adapters: Adapters
    _absent: AbsentMedia
    serves: bool = False
    _warnings: RateLimitedWarnings = field(default_factory=RateLimitedWarnings)

    def offer(
        self, request: Any, block_ids: Any, incarnation: str, node: str
    ) -> dict[str, Any] | None:
        """The params for a finished request's blocks, which are then held."""
        if not request.kv_transfer_params:
            return None
        request_id = request.request_id
        # The scheduler reports the claim's end, so vLLM need not send the workers an empty read.
        request.kv_transfer_params["do_remote_prefill"] = False
        grant, held = self.leases.grant_of(request_id), self._final_tokens(request)
        if grant and self.leases.is_void(request_id):
            # Its load must fail. With no params at all, a decoder might compute what it cannot.
            grant = replace(grant, token=secrets.token_bytes(TOKEN_BYTES))
            self._vllm.cache.evict_blocks({block for group in block_ids for block in group})
        if held < request.num_computed_tokens:
            block_ids = self._vllm.cache.get_block_ids_for_computed_tokens(request_id, held)
        # Blocks that cannot be fenced are not offered.
        holds, params = self._vllm.stock_offer(request, block_ids if grant and held else ())
        if not (grant and holds):
            self.leases.revoke(request_id)
            return None
        self.leases.hold(request_id, grant)
        params["remote_num_tokens"] = held
        content = content_of(request, held, self._adapters.identity(request.lora_request))
        content = self._absent.restore(request_id, content)
        return kv_params.issue(params, content, grant, incarnation, node)

    def drop_replaced_adapters(self) -> None:
        if names := self._adapters.take_replaced():
            self.evict_prefix_cache()
            requests = self._vllm.requests()
            users = (r for r in requests if r.lora_request and r.lora_request.name in names)
            self.leases.void(request.request_id for request in users)

    def evict_prefix_cache(self) -> None:
        """vLLM leaves that to the operator, and we would offer old KV under the new identity."""
        if self.serves:
            self._vllm.cache.evict_blocks(set(range(self._vllm.cache.block_pool.num_gpu_blocks)))

    def _final_tokens(self, request: Any) -> int:
        """How many tokens' KV can be offered. vLLM's count includes drafts and steps in flight."""
        computed: int = request.num_computed_tokens
        if computed <= request.num_prompt_tokens:
            return computed
        final: int = min(computed, request.num_tokens - 1)
        if self._vllm.keeps_state:  # It may hold drafts, or a step may still be writing it.
            usable = final == computed and not self._vllm.vllm_config.speculative_config
        else:
            window_has_moved_on = computed - request.num_in_flight_tokens > final
            usable = not (self._vllm.drops_old_blocks and window_has_moved_on)
        if not usable and self.leases.grant_of(request.request_id):
            self._warnings.warn(
                "unsettled",
                "KVLink: offering no KV of request %r: drafts or async scheduling have taken "
                "its state or its window past its last token",
                request.request_id,
            )
        return final if usable else 0
