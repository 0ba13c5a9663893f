"""A decoder's scheduler: it checks a request's params, claims their lease, and orders the read."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from kvlink_connector.decode.claims import Claims
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.seam.hooks import SeamScheduler, skips_loads, without_marks
from kvlink_connector.seam.profile import content_of
from kvlink_connector.seam.traces import Traces
from kvlink_connector.sidecar.tally import Tally
from kvlink_connector.stock import Stock
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.digest import Content
from kvlink_connector.wire.messages import StepOrders
from kvlink_connector.wire.params import Refused
from kvlink_connector.wire.source import Source
from kvlink_proto.metrics import READS, WITHOUT_PARAMS
from kvlink_proto.v1.lease_pb2 import Outcome


@dataclass
class DecodeScheduler:
    claims: Claims
    _vllm: SeamScheduler
    _adapters: Adapters
    _absent: AbsentMedia
    _stock: Stock
    _tally: Tally
    _traces: Traces
    _computed: bool = False
    _warnings: RateLimitedWarnings = field(default_factory=RateLimitedWarnings)

    def admit(self, request: Any) -> dict[str, Any]:
        """The params that vLLM may see. Without the keys for a load, it computes the prompt."""
        given = without_marks(request.kv_transfer_params)
        request.kv_transfer_params = local = kv_params.without_load(given)
        if not kv_params.wants_load(given):
            # Params can be lost on the way: vLLM's beam search, for one, passes none on.
            role = self._vllm.vllm_config.kv_transfer_config.kv_role
            if role == "kv_consumer":
                self._tally.count(WITHOUT_PARAMS)
                if not request.mm_features:
                    self._absent.note(request)
            return local
        source = None
        self._traces.follow(request)
        try:
            source = self._stock.read_params(given) or kv_params.read_ticket(given)
            if request.abort_immediately:  # The API turned it down, and only wants the lease gone.
                self.claims.decline(source, Outcome.OUTCOME_REJECTED)
                return local
            source = self._check(request, given, source)
        except Refused as refusal:
            self._tally.count(READS, "refused")
            self._tally.blame("refused", refusal)
            self._warnings.warn(
                refusal.kind,
                "KVLink: loading nothing for request %r, having refused its kv_transfer_params: %s",
                request.request_id,
                refusal,
            )
            self._traces.on_refusal(request.request_id, given.get("remote_engine_id"), refusal)
            if source is not None:
                self.claims.decline(source, Outcome.OUTCOME_FAILED)
            self._absent.note(request, stated_end=(source and source.media_end) or 0)
            _drop_position_delta(request)
            return local
        if source.media_end is None or (source.media_end and not request.mm_features):
            self._absent.note(request, source.lease, source.media_end or 0, source.media_digest)
        else:
            _drop_position_delta(request)
        shared = bool(self._absent.end_of(request.request_id))
        loads = self.claims.claim(request.request_id, source, shared)
        return request.kv_transfer_params if loads else local

    def tokens_to_load(self, request: Any, cached: int) -> int | None:
        """None keeps the request out of this step."""
        if self.claims.waits_for_sibling(request.request_id):
            return None
        source = self.claims.to_load(request.request_id)
        count = self._loadable(request, source, cached) if source else 0
        if self._would_compute_absent_media(request, cached, count):
            self._warnings.warn(
                "absent media",
                "KVLink: failing request %r, which lacks the media to compute what it cannot load",
                request.request_id,
            )
            self._vllm.end_with_error(request.request_id)
            return None
        return count

    def fill(self, orders: StepOrders, meta: Any, computing: bool) -> None:
        for request_id, read in meta.reqs_to_recv.items():
            orders.attempts[request_id] = self.claims.dispatch(request_id, read.awaiting_kvs)
            if request_id in self._traces.followed:
                orders.traced.append(request_id)
        self.claims.fill(orders, time.monotonic())
        if meta.heartbeat_by_engine:  # Renewals need a link too.
            orders.needed = self.claims.waiting_prefillers()
        # Data-parallel engines step together, so one that waits would hold up the rest.
        alone = self._vllm.vllm_config.parallel_config.data_parallel_size == 1
        # The step before counts too, since with async scheduling it may still be running.
        orders.only_loading = bool(self.claims) and alone and not (computing or self._computed)
        self._computed = computing

    def _check(self, request: Any, given: dict[str, Any], source: Source) -> Source:
        """Also gives the request the params for its load."""
        offer = kv_params.read_offer(given)
        held = offer.remote_num_tokens

        def describe() -> Content:
            content = content_of(request, held, self._adapters.identity(request.lora_request))
            return replace(content, position_delta=kv_params.read_position_delta(given))

        source = source.checked(offer, describe)
        if source.peer.key == self.claims.decoder:
            raise Refused("own", "this engine made them itself")
        if not given.get("do_remote_prefill") and not (
            given.get("do_remote_decode") and self._vllm.is_bidirectional_kv_xfer_enabled
        ):
            raise Refused("direction", "they name blocks without do_remote_prefill")
        if given.get("do_remote_decode"):  # Now, or the count below would be of the longer prompt.
            self._vllm.truncate_for_prefill(request)
        for_load = kv_params.for_vllm(given, offer, source)
        request.kv_transfer_params = request.kv_transfer_params | for_load
        # vLLM pairs blocks from the end of each list, so any other count would shift them.
        if (loaded := self._loadable(request, source, 0)) not in (0, held):
            raise Refused("length", f"they hold {held} tokens, and vLLM would load {loaded}")
        return source

    def _loadable(self, request: Any, source: Source, computed: int) -> int:
        """All that is held, where vLLM would stop short by its own count of speculative tokens.

        The digest has shown that the KV is right for those tokens, and only drafts can suffer.
        """
        params = request.kv_transfer_params
        held: int = params["remote_num_tokens"]
        room = len(request.prompt_token_ids or ()) - self._vllm.keeps_state
        if params["do_remote_prefill"] and source.proof and held <= room:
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
