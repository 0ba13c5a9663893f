"""Decides what a request may load: it checks the params, and claims their lease."""

from dataclasses import dataclass, field, replace
from typing import Any

from kvlink_connector.decode.claims import Claims
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.seam.describe import content_of
from kvlink_connector.seam.scheduler import SeamScheduler, skips_loads
from kvlink_connector.sidecar.tally import Tally
from kvlink_connector.stock.params import is_stock, read_stock
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.params import Refused, Ticket
from kvlink_proto.metrics import READS
from kvlink_proto.v1.lease_pb2 import Outcome


@dataclass
class Admission:
    _vllm: SeamScheduler
    _claims: Claims
    _adapters: Adapters
    _absent: AbsentMedia
    _tally: Tally
    _stock_peers: bool
    _warnings: RateLimitedWarnings = field(default_factory=RateLimitedWarnings)

    def admit(self, request: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The params that vLLM may see. Without the keys for a load, it computes the prompt."""
        request.kv_transfer_params = local = kv_params.without_load(given)
        if not kv_params.wants_load(given):
            # Params can be lost on the way: vLLM's beam search, for one, passes none on.
            role = self._vllm.vllm_config.kv_transfer_config.kv_role
            if role == "kv_consumer" and not request.mm_features:
                self._absent.note(request)
            return local
        ticket = None
        try:
            if self._stock_peers and kv_params.KEY not in given:
                ticket, lease_terms = read_stock(given, kv_params.read_offer(given))
            else:
                ticket, lease_terms = kv_params.read_ticket(given), {}
            if request.abort_immediately:  # The API turned it down, and only wants the lease gone.
                self._claims.decline(ticket, Outcome.OUTCOME_REJECTED)
                return local
            engine_id, ticket, checked = self._check(request, given, ticket)
        except Refused as refusal:
            self._tally.count(READS, "refused")
            self._warnings.warn(
                refusal.kind,
                "KVLink: loading nothing for request %r, having refused its kv_transfer_params: %s",
                request.request_id,
                refusal,
            )
            if ticket is not None:
                self._claims.decline(ticket, Outcome.OUTCOME_FAILED)
            self._absent.note(request, stated_end=int(ticket.media_end) if ticket else 0)
            _drop_position_delta(request)
            return local
        if not ticket.fenced or (int(ticket.media_end) and not request.mm_features):
            self._absent.note(request, ticket.lease, int(ticket.media_end), ticket.media_digest)
        else:
            _drop_position_delta(request)
        loads = self._claims.claim(
            request.request_id,
            ticket,
            engine_id,
            has_adapter=request.lora_request is not None,
            shared=bool(self._absent.end_of(request.request_id)),
        )
        return checked | lease_terms if loads else local

    def tokens_to_load(self, request: Any, cached: int) -> int | None:
        """None keeps the request out of this step."""
        if self._claims.waits_for_sibling(request.request_id):
            return None
        will_load = self._claims.will_load(request.request_id)
        count = self._loadable(request, cached) if will_load else 0
        if self._would_compute_absent_media(request, cached, count):
            self._warnings.warn(
                "absent media",
                "KVLink: failing request %r, which lacks the media to compute what it cannot load",
                request.request_id,
            )
            self._vllm.end_with_error(request.request_id)
            return None
        return count

    def _check(
        self, request: Any, given: dict[str, Any], ticket: Ticket
    ) -> tuple[str, Ticket, dict[str, Any]]:
        offer = kv_params.read_offer(given)
        held = offer.remote_num_tokens
        if ticket.fenced:
            content = content_of(request, held, self._adapters.identity(request.lora_request))
            content = replace(content, position_delta=kv_params.read_position_delta(given))
            ticket = kv_params.check_digest(offer, ticket, content)
        if ticket.incarnation == self._claims.decoder:
            raise Refused("own", "this engine made them itself")
        if not given.get("do_remote_prefill") and not (
            given.get("do_remote_decode") and self._vllm.is_bidirectional_kv_xfer_enabled
        ):
            raise Refused("direction", "they name blocks without do_remote_prefill")
        if given.get("do_remote_decode"):  # Now, or the count below would be of the longer prompt.
            self._vllm.truncate_for_prefill(request)
        checked = request.kv_transfer_params | kv_params.for_vllm(given, offer, ticket)
        request.kv_transfer_params = checked
        # vLLM pairs blocks from the end of each list, so any other count would shift them.
        if (loaded := self._loadable(request, 0)) not in (0, held):
            raise Refused("length", f"they hold {held} tokens, and vLLM would load {loaded}")
        return offer.remote_engine_id, ticket, checked

    def _loadable(self, request: Any, computed: int) -> int:
        """All that is held, where vLLM would stop short by its own count of speculative tokens.

        The digest has shown that the KV is right for those tokens, and only drafts can suffer.
        """
        params = request.kv_transfer_params
        held: int = params["remote_num_tokens"]
        room = len(request.prompt_token_ids or ()) - self._vllm.keeps_state
        if (
            params["do_remote_prefill"]
            and not is_stock(params["remote_engine_id"])
            and held <= room
        ):
            return max(0, held - computed)
        return self._vllm.stock_count(request, computed)

    def _would_compute_absent_media(self, request: Any, cached: int, loaded: int) -> bool:
        if not (end := self._absent.end_of(request.request_id)):
            return False
        if skips_loads(request) or not loaded:
            # With no load, vLLM may go back to an earlier state than the hit that it has named.
            cached, loaded = 0 if self._vllm.keeps_state else cached, 0
        return bool(min(cached + loaded, request.num_tokens - 1) < end)


def _drop_position_delta(request: Any) -> None:
    """vLLM's workers take it from the params as they came, and only a digest makes it safe."""
    extra = request.sampling_params and request.sampling_params.extra_args
    if extra and kv_params.POSITION_DELTA in (given := extra.get("kv_transfer_params") or {}):
        rest = {key: value for key, value in given.items() if key != kv_params.POSITION_DELTA}
        request.sampling_params.extra_args = extra | {"kv_transfer_params": rest}
