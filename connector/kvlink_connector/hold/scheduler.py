"""A prefiller's scheduler: which of a finished request's KV it offers, and the params for it."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from kvlink_connector.hold.leases import Leases
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.identity.request import Request
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.fence import TOKEN_BYTES
from kvlink_connector.wire.push import Keys, keys_of


@dataclass(frozen=True)
class Progress:
    """A finished request's counts of tokens."""

    prompt: int
    known: int  # With those generated.
    computed: int  # vLLM's count, which includes drafts and steps in flight.
    in_flight: int = 0


@dataclass
class HoldScheduler:
    _leases: Leases
    _adapters: Adapters
    _absent: AbsentMedia
    keeps_state: bool = False  # Its cache is right for one count of tokens, and for no fewer.
    drops_old_blocks: bool = False  # As a sliding window does.
    drafts: bool = False
    _warnings: RateLimitedWarnings = field(default_factory=RateLimitedWarnings)

    def tokens_to_offer(self, request_id: str, progress: Progress, prompt_only: bool) -> int:
        """A prefill's decoder has only the prompt, however many tokens the prefill has made."""
        if self._leases.grant_of(request_id) is None:
            return 0  # No fence could cover its blocks.
        if progress.computed <= progress.prompt:
            return progress.computed
        final = progress.prompt if prompt_only else min(progress.computed, progress.known - 1)
        if self.keeps_state:  # The state may hold drafts, or a step may still be writing it.
            usable = final == progress.computed and not self.drafts
        else:
            window_has_moved_on = progress.computed - progress.in_flight > final
            usable = not (self.drops_old_blocks and window_has_moved_on)
        if not usable:
            self._warnings.warn(
                "unsettled",
                "KVLink: offering no KV of request %r: drafts or async scheduling have taken "
                "its state or its window past its last token",
                request_id,
            )
        return final if usable else 0

    def push_keys(self, request: Request, tokens: int) -> Keys:
        content = request.content(tokens, self._adapters.identity(request.adapter))
        return keys_of(request.alias_of or request.id, request.params, content)

    def offer(
        self,
        request: Request,
        params: dict[str, Any],
        incarnation: str,
        node: str,
        origin: str = "",
    ) -> dict[str, Any]:
        """Holds the blocks that vLLM's `params` name as a lease, and adds the ticket."""
        grant = self._leases.grant_of(request.id)
        assert grant is not None
        if self._leases.is_void(request.id):
            # Its load must fail. With no params, a decoder might compute placeholders as text.
            grant = replace(grant, token=secrets.token_bytes(TOKEN_BYTES))
        self._leases.hold(request.id, grant, params["remote_block_ids"])
        adapter = self._adapters.identity(request.adapter)
        content = request.content(params["remote_num_tokens"], adapter)
        content = self._absent.restore(request.id, content)
        return kv_params.issue(params, content, grant, incarnation, node, origin)
