"""A decoder's scheduler: it checks a request's params, claims their lease, and orders the read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.identity.request import Form, Request
from kvlink_connector.load.claims import Claims
from kvlink_connector.load.push import PushDecoder
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.stock import Stock
from kvlink_connector.tally import Tally
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.messages import StepOrders
from kvlink_connector.wire.params import Refused
from kvlink_connector.wire.push import UNKNOWN_OFFER, Sought, keys_of
from kvlink_connector.wire.source import MAX_NAME, Attempt, Peer, Source
from kvlink_proto.metrics import READS, WITHOUT_PARAMS
from kvlink_proto.v1.lease_pb2 import Outcome

# How many of the request's tokens vLLM's own connector would load, given these params.
StockCount = Callable[[dict[str, Any]], int]


@dataclass(frozen=True)
class Admission:
    params: dict[str, Any]  # For vLLM. Without the keys for a load, it computes the prompt.
    cache_salt: str = ""  # In place of the client's.
    keeps_position_delta: bool = False  # The params' delta is used only if a digest covers it.
    refusal: Refused | None = None


@dataclass
class LoadScheduler:
    _claims: Claims
    _adapters: Adapters
    _absent: AbsentMedia
    _stock: Stock
    _tally: Tally
    only_decodes: bool = True  # Its role is kv_consumer.
    bidirectional: bool = False
    keeps_state: bool = False  # Its cache is right for one count of tokens, and for no fewer.
    data_parallel: bool = False
    push: PushDecoder | None = None
    _computed: bool = False
    _standing_by: dict[str, dict[str, Any]] = field(default_factory=dict)  # Siblings' params.
    _warnings: RateLimitedWarnings = field(default_factory=RateLimitedWarnings)

    def admit(self, request: Request, stock_count: StockCount) -> Admission:
        local, place = kv_params.without_load(request.params), request.place
        if not kv_params.wants_load(request.params):
            # Params can be lost on the way: vLLM's beam search, for one, passes none on.
            return self._without_params(request)
        if self.push and not (
            request.params.get("remote_block_ids") or kv_params.KEY in request.params
        ):
            return self._admit_pushed(request, self.push, stock_count)
        source, borrowed = None, False
        try:
            if own := kv_params.of_prompt(request.params, str(place.prompt)):
                request = replace(request, params=own)
            borrowed = bool(place.prompt) and not own  # They fit only if it repeats the first.
            given = request.params
            source = self._stock.read_params(given) or kv_params.read_ticket(given)
            if request.turned_down:
                for each in source, *kv_params.other_tickets(given):
                    self._claims.decline(each, Outcome.OUTCOME_REJECTED)
                return Admission(local)
            if borrowed and not source.proof:
                return self._without_params(request)
            source, for_load, may_lack = self._check(request, source, stock_count)
        except Refused as refusal:
            if borrowed:
                return self._without_params(request)
            self._refuse(request, source, refusal)
            salt = self._absent.note(request, stated_end=(source and source.media_end) or 0)
            return Admission(local, salt, refusal=refusal)
        salt = ""
        if may_lack:
            end = source.media_end or 0
            salt = self._absent.note(request, source.lease, end, source.media_digest)
        follows = (borrowed or bool(place.sample)) and not salt
        if follows and (place.scattered or self._claims.has_spent(source)):
            # The first sequence loads the lease, and that frees it, also for other engines.
            self._claims.stand_by(request.id, source)
        elif self._claims.claim(request.id, source, shared=bool(salt)):
            return Admission(for_load, salt, may_lack)
        self._standing_by[request.id] = for_load
        return Admission(local, salt, may_lack)

    def take_params_to_load(self, request_id: str) -> dict[str, Any] | None:
        """For a sibling that has taken over the claim of an aborted request."""
        if request_id not in self._standing_by or not (
            attempt := self._claims.attempt_of(request_id)
        ):
            return None
        if self.push and isinstance(attempt.source, Sought):
            self.push.seek(request_id, attempt)
        return self._standing_by.pop(request_id)

    def on_searched(self, request_id: str, found: Attempt | None) -> None:
        if self.push:
            self.push.on_searched(request_id)
        if found:
            self._claims.on_found(request_id, found)

    def on_finished(self, request_id: str, aborted: bool) -> None:
        self._standing_by.pop(request_id, None)
        if self.push:
            self.push.on_finished(request_id)
        self._claims.on_finished(request_id, aborted)

    def tokens_to_load(
        self, request_id: str, cached: int, stock_count: Callable[[], int]
    ) -> int | None:
        """None keeps the request out of this step."""
        if self._claims.waits_for_sibling(request_id):
            return None
        if (source := self._claims.to_load(request_id)) is None:
            return 0
        if self.push and not self.push.may_allocate(request_id):
            return None
        return stock_count() if source.tokens is None else max(0, source.tokens - cached)

    def fill(
        self, orders: StepOrders, reads: Mapping[str, bool], computing: bool, now: float
    ) -> None:
        """`reads` are those that vLLM has queued, each with whether it has anything to load."""
        for request_id, loads in reads.items():
            orders.attempts[request_id] = self._claims.dispatch(request_id, loads)
        self._claims.fill(orders, now)
        if self.push:
            self.push.fill(orders)
        # With async scheduling the step before may still be running. Data-parallel engines step
        # together, so one that waits would hold up the rest.
        busy = computing or self._computed or self.data_parallel
        orders.only_loading, self._computed = bool(self._claims) and not busy, computing

    def _admit_pushed(
        self, request: Request, push: PushDecoder, stock_count: StockCount
    ) -> Admission:
        """The workers find the prefill, by keys that only the same prompt gives."""
        local = kv_params.without_load(request.params)
        tokens = stock_count({"do_remote_prefill": True})
        content = request.content(tokens, self._adapters.identity(request.adapter))
        keys, named = (
            keys_of(request.alias_of or request.id, request.params, content),
            request.params.get("remote_engine_id"),
        )
        sought = Sought(
            peer=Peer(str(named)[:MAX_NAME].encode(errors="replace").decode(), key=""),
            lease=keys.own.hex(),
            tokens=tokens,
            keys=keys,
            block_sizes=push.block_sizes,
        )
        if request.turned_down:
            push.seek(request.id, self._claims.unclaimed(sought))
            return Admission(local)
        for_load = kv_params.for_vllm(request.params, UNKNOWN_OFFER, sought)
        salt = self._absent.note(request, sought.lease)
        if request.place.sample:
            self._claims.stand_by(request.id, sought)
        elif self._claims.claim(request.id, sought) and (
            attempt := self._claims.attempt_of(request.id)
        ):
            push.seek(request.id, attempt)
            return Admission(for_load, salt)
        self._standing_by[request.id] = for_load
        return Admission(local, salt)

    def _without_params(self, request: Request) -> Admission:
        if self.only_decodes:
            self._tally.count(WITHOUT_PARAMS)
        salt = "" if request.media else self._absent.note(request)
        return Admission(kv_params.without_load(request.params), salt)

    def _check(
        self, request: Request, source: Source, stock_count: StockCount
    ) -> tuple[Source, dict[str, Any], bool]:
        """Returns the checked source, vLLM's params for the load, and whether media may lack."""
        given, offer = request.params, kv_params.read_offer(request.params)
        held = offer.remote_num_tokens
        content = request.content(held, self._adapters.identity(request.adapter))
        delta = kv_params.read_position_delta(given)
        prefills, own_media = given.get("do_remote_decode"), content.media_digest
        embedded = all(item.form is Form.EMBEDDINGS for item in request.media)
        if embedded and not prefills and content.media_end == source.media_end:
            content = replace(content, media_digest="", media_end=0)  # They may be stand-ins.
        source = source.checked(offer, replace(content, position_delta=delta))
        may_lack = (
            source.media_end is None
            or source.media_digest != own_media
            or bool(source.media_end and not request.media)
        )
        if source.peer.key == self._claims.decoder:
            raise Refused("own", "this engine made them itself")
        if not (given.get("do_remote_prefill") or (prefills and self.bidirectional)):
            raise Refused("direction", "they name blocks without do_remote_prefill")
        for_load = kv_params.for_vllm(given, offer, source)
        if source.proof and not prefills and held <= request.prompt_length - self.keeps_state:
            # vLLM would stop short by its own count of speculative tokens. The digest has shown
            # that the KV is right for all that is held, so only drafts can suffer from loading it.
            return replace(source, tokens=held), for_load, may_lack
        # vLLM pairs blocks from the end of each list, so any other count would shift them.
        if (loaded := stock_count(for_load)) not in (0, held):
            raise Refused("length", f"they hold {held} tokens, and vLLM would load {loaded}")
        return source, for_load, may_lack

    def _refuse(self, request: Request, source: Source | None, refusal: Refused) -> None:
        self._tally.count(READS, "refused")
        prefiller = request.params.get("remote_engine_id", "")
        self._tally.blame("refused", request.id, prefiller, refusal)
        self._warnings.warn(
            refusal.kind,
            "KVLink: loading nothing for request %r, having refused its kv_transfer_params: %s",
            request.id,
            refusal,
        )
        if source is not None:
            self._claims.decline(source, Outcome.OUTCOME_FAILED)
