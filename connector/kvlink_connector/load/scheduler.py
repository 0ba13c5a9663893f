"""A decoder's scheduler: it checks a request's params, claims their lease, and orders the read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.identity.request import Form, Request
from kvlink_connector.load.claims import Claims
from kvlink_connector.load.room import Room
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.stock import Stock
from kvlink_connector.tally import Tally
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.messages import Heard, StepOrders
from kvlink_connector.wire.params import Refused
from kvlink_connector.wire.push import UNKNOWN_OFFER, Asked, keys_of
from kvlink_connector.wire.source import MAX_NAME, Offer, Peer, Source
from kvlink_proto.metrics import READS, WITHOUT_PARAMS
from kvlink_proto.v1.lease_pb2 import Outcome

# Two engines' caches can be full of leases that each holds for the other's queue. One that has been
# stuck for this long computes its queued prompts instead, and last those whose media it lacks.
STUCK_AFTER, HOPELESS_AFTER = 5.0, 60.0
STUCK = "this engine's cache was full of its own leases, so it gave this one up to compute instead"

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
    caches_loads: bool = True  # A sibling finds a loaded prompt in the prefix cache.
    room: Room | None = None  # Only in push mode, as is the next.
    block_sizes: tuple[int, ...] = ()  # As in `Asked`.
    _computed: bool = False
    _told_of_pause: bool = False
    _stuck: tuple[int, float] = (0, 0.0)  # With how many leases, and since when.
    _stuck_check_due: float = 0.0
    _answered: list[str] = field(default_factory=list)
    # What gives each sibling its params for vLLM, should it come to load.
    _standing_by: dict[str, Callable[[Source], dict[str, Any]]] = field(default_factory=dict)
    _warnings: RateLimitedWarnings = field(default_factory=RateLimitedWarnings)

    def admit(self, request: Request, stock_count: StockCount) -> Admission:
        local, place = kv_params.without_load(request.params), request.place
        if not kv_params.wants_load(request.params):
            # Params can be lost on the way: vLLM's beam search, for one, passes none on.
            return self._without_params(request)
        if self.room and not (
            request.params.get("remote_block_ids") or kv_params.KEY in request.params
        ):
            return self._admit_pushed(request, stock_count)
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
            source, offer, may_lack = self._check(request, source, stock_count)
        except Refused as refusal:
            if borrowed:
                return self._without_params(request)
            if source and refusal.kind == "digest" and self._is_next_turn(request):
                self._claims.decline(source, Outcome.OUTCOME_REJECTED)
            else:
                self._refuse(request, source, refusal)
            salt = self._absent.note(request, stated_end=(source and source.media_end) or 0)
            return Admission(local, salt, refusal=refusal)
        salt = ""
        if may_lack:
            end = source.media_end or 0
            salt = self._absent.note(request, source.lease, end, source.media_digest)
        follows = (borrowed or bool(place.sample)) and not salt
        # The first sequence loads the lease, and that frees it, also for other engines.
        only_follows = follows and (place.scattered or self._claims.has_spent(source))
        shared = bool(salt) or self._siblings_load(request)
        params = self._claim(request, source, offer, shared and not only_follows, only_follows)
        return Admission(params, salt, may_lack)

    def take_params_to_load(self, request_id: str) -> dict[str, Any] | None:
        """For a sibling that has come to have a claim of its own."""
        if request_id in self._standing_by and (attempt := self._claims.attempt_of(request_id)):
            return self._standing_by.pop(request_id)(attempt.source)
        return None

    def on_heard(self, request_id: str, heard: Heard) -> None:
        """Takes the word of whichever rank hears first."""
        assert self.room is not None
        if not self._claims.waits_for_answer(request_id):
            return
        if heard.found:
            self._claims.on_found(request_id, heard.found)
        elif heard.refusal:
            self._claims.on_refusal(request_id, heard.refusal)
        elif self._claims.to_load(request_id):
            self.room.want(request_id)
        if not self._claims.waits_for_answer(request_id):
            self.room.leave(request_id)
            self._answered.append(request_id)

    def take_resumed(self) -> tuple[list[str], list[str]]:
        """Of the requests that were kept out of a step: siblings, and those with an answer."""
        siblings, self._claims.released_siblings = self._claims.released_siblings, []
        answered, self._answered = self._answered, []
        return siblings, answered + (self.room.admit() if self.room else [])

    def on_loaded(self, request_id: str, failed: bool) -> None:
        self._claims.on_loaded(request_id, failed)
        if self.room:
            self.room.leave(request_id)

    def on_finished(self, request_id: str, aborted: bool) -> None:
        if not aborted:  # To run and be preempted again and again is no progress.
            self._stuck = 0, 0.0
        self._standing_by.pop(request_id, None)
        self._claims.on_finished(request_id, aborted)
        if self.room:
            self.room.leave(request_id)

    def waits(self, request_id: str) -> bool:
        """Whether it is to stay out of the steps, until `take_resumed` has it."""
        return self._claims.waits_for_sibling(request_id) or (
            self._claims.waits_for_answer(request_id) and request_id not in (self.room or ())
        )

    def tokens_to_load(
        self, request_id: str, cached: int, stock_count: Callable[[], int]
    ) -> int | None:
        if self.waits(request_id):
            return None
        if (source := self._claims.to_load(request_id)) is None:
            return 0
        return stock_count() if source.tokens is None else max(0, source.tokens - cached)

    def needs_step(self, paused: bool) -> bool:
        """Whether the ranks lack orders. In a pause they also stand in for the scheduler."""
        pushes = self.room and self._claims and (self._claims.has_new or not self._told_of_pause)
        return self._claims.needs_steps or bool(paused and pushes)

    def take_orders(
        self,
        reads: Mapping[str, bool],
        computing: bool,
        paused: bool,
        now: float,
        fetching: bool = False,
    ) -> StepOrders:
        """`reads` are those that vLLM has queued, each with whether it has anything to load."""
        for request_id, loads in reads.items():
            self._claims.dispatch(request_id, loads)
            if self.room and not loads:
                self.room.leave(request_id)
        orders = self._claims.take_orders(now)
        orders.paused = self._told_of_pause = paused and bool(self.room)
        # With async scheduling the step before may still be running. Data-parallel engines step
        # together, so one that waits would hold up the rest.
        busy = computing or self._computed or self.data_parallel
        orders.only_loading, self._computed = bool(self._claims or fetching) and not busy, computing
        return orders

    def on_stall(self, leases: int, now: float) -> None:
        """For a step that has no room to run anything. Takes how many leases the engine holds."""
        if leases != self._stuck[0]:
            self._stuck, self._stuck_check_due = (leases, now), now + STUCK_AFTER
        if not leases or now < self._stuck_check_due:
            return
        self._stuck_check_due = now + STUCK_AFTER
        for request_id in [] if self._claims.is_reading else [*self._claims.queued_with_leases()]:
            if not self._absent.end_of(request_id) or now >= self._stuck[1] + HOPELESS_AFTER:
                self._claims.renounce(request_id, STUCK)

    def _is_next_turn(self, request: Request) -> bool:
        """Clients often edit a history, as when they drop the reasoning, and that is no fault."""
        return self.bidirectional and bool(request.params.get("do_remote_decode"))

    def _siblings_load(self, request: Request) -> bool:
        return bool(request.place.parent) and not self.caches_loads

    def _claim(
        self, request: Request, source: Source, offer: Offer, shared: bool, only_follows: bool
    ) -> dict[str, Any]:
        """Returns its params for vLLM."""
        if not only_follows or self._claims.is_loading(source):
            self._standing_by[request.id] = partial(kv_params.for_vllm, request.params, offer)
            self._claims.claim(request.id, source, shared)
        return self.take_params_to_load(request.id) or kv_params.without_load(request.params)

    def _admit_pushed(self, request: Request, stock_count: StockCount) -> Admission:
        """The ranks ask for the prefill, by keys that only the same prompt gives."""
        place, tokens = request.place, stock_count({"do_remote_prefill": True})
        content = request.content(tokens, self._adapters.identity(request.adapter))
        given_id, named = request.alias_of or request.id, request.params.get("remote_engine_id")
        keys = keys_of(given_id, request.params, None if request.turned_down else content)
        asked = Asked(
            peer=Peer(str(named)[:MAX_NAME].encode(errors="replace").decode(), key=""),
            lease=f"{keys.own.hex()}/{place.parent or request.id}",
            tokens=tokens,
            keys=keys,
            block_sizes=self.block_sizes,
        )
        if request.turned_down:
            self._claims.decline(asked, Outcome.OUTCOME_REJECTED)
            return Admission(kv_params.without_load(request.params))
        salt = self._absent.note(request, asked.lease)
        shared = bool(salt and place.parent) or self._siblings_load(request)
        only_follows = bool(place.sample) and not self._claims.lingers(asked)
        return Admission(self._claim(request, asked, UNKNOWN_OFFER, shared, only_follows), salt)

    def _without_params(self, request: Request) -> Admission:
        if self.only_decodes:
            self._tally.count(WITHOUT_PARAMS)
        salt = "" if request.media else self._absent.note(request)
        return Admission(kv_params.without_load(request.params), salt)

    def _check(
        self, request: Request, source: Source, stock_count: StockCount
    ) -> tuple[Source, Offer, bool]:
        """Returns the checked source, its offer, and whether media may lack."""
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
        if source.proof and not prefills and held <= request.prompt_length - self.keeps_state:
            # vLLM would stop short by its own count of speculative tokens. The digest has shown
            # that the KV is right for all that is held, so only drafts can suffer from loading it.
            return replace(source, tokens=held), offer, may_lack
        # vLLM pairs blocks from the end of each list, so any other count would shift them.
        if (loaded := stock_count(kv_params.for_vllm(given, offer, source))) not in (0, held):
            raise Refused("length", f"they hold {held} tokens, and vLLM would load {loaded}")
        return source, offer, may_lack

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
