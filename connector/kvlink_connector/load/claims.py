"""A decoder's claims on leases, as its scheduler sees them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvlink_connector.load import slowness
from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.messages import Renew, StepOrders, Timing
from kvlink_connector.wire.push import Asked
from kvlink_connector.wire.source import Attempt, Source
from kvlink_proto.loads import SLOW_SECONDS
from kvlink_proto.metrics import READS, UNFENCED_READS
from kvlink_proto.v1.engine_pb2 import Event
from kvlink_proto.v1.lease_pb2 import Outcome

MAX_SPENT = 8192  # The oldest are forgotten, and the fence catches a replay of those.
# How long a shared lease waits for more siblings. Nothing says how many there will be.
LINGER = 0.25
# Well within the grace that a ledger gives a retry. A long queue is renewed less often.
RENEW_EVERY, RENEWALS_A_SECOND = 0.5, 1000
LINK_EVERY = 5.0  # Renewals need a link too.
VOIDED = "vLLM failed it after the read, or this engine's weights were replaced meanwhile"
REPLAYED = "its params were sent again, after this decoder had loaded them and freed their lease"


@dataclass(eq=False)
class _Lease:
    """This engine's requests for one lease. In push mode it is named before its id is known."""

    name: str
    source: Source
    loading: set[str] = field(default_factory=set)
    following: dict[str, tuple[Source, bool]] = field(default_factory=dict)  # As `claim` takes.


@dataclass(eq=False)
class _Claim:
    attempt: Attempt
    lease: _Lease
    asked: bool = False  # The ranks have been told to ask.
    refused: bool = False
    committed: bool = False
    reported: bool = False
    aborted: bool = False
    stale: bool = False
    timing: Timing | None = None  # Of the rank that fared worst.


class Claims:
    """`unsent_claims` and what is deferred run on the client's threads."""

    def __init__(self, sidecar: Outlet, longest_gap: float = RENEW_EVERY) -> None:
        """`longest_gap` is between two renewals of a lease."""
        self._longest_gap = longest_gap
        self.decoder = ""
        self.released_siblings: list[str] = []  # They wait no longer. The caller empties this.
        self._sidecar = sidecar
        self._tally = sidecar.tally
        self._numbers = itertools.count()
        self._claims: dict[str, _Claim] = {}  # By request id, as are the next two.
        self._new: dict[str, _Claim] = {}
        self._siblings: dict[str, _Lease] = {}
        self._leases: dict[str, _Lease] = {}  # By name, as are the next two.
        self._lingering: dict[str, tuple[Attempt, float | None]] = {}
        self._spent: OrderedDict[str, None] = OrderedDict()
        self._orders = StepOrders()
        self._renewal_due = self._links_due = 0.0

    def __bool__(self) -> bool:
        return bool(self._claims)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._claims

    def claim(self, request_id: str, source: Source, shared: bool = False) -> bool:
        """Returns whether this request is to load the lease.

        Siblings (`n` > 1) share one set of params. The first loads, and the others then find the
        prompt in the local prefix cache, but for its last block. Where they could not, the lease
        is `shared`: each loads it, and it is given back after the last.
        """
        lease = self._leases.get(source.lease) or _Lease(source.lease, source)
        if lease.loading and (not shared or isinstance(lease.source, Asked)):
            lease.following[request_id], self._siblings[request_id] = (source, shared), lease
            return False
        if self.has_spent(source):
            self._tally.count(READS, "stale")
            self._tally.blame("stale", request_id, source.peer.engine_id, REPLAYED)
            return False
        attempt = self._attempt(lease.source if isinstance(source, Asked) else source, shared)
        self._claims[request_id] = self._new[request_id] = _Claim(attempt, lease)
        self._leases[lease.name] = lease
        lease.loading.add(request_id)
        return True

    def is_loading(self, source: Source) -> bool:
        return source.lease in self._leases and bool(self._leases[source.lease].loading)

    def lingers(self, source: Source) -> bool:
        return source.lease in self._lingering

    def has_spent(self, source: Source) -> bool:
        return source.lease in self._spent

    def decline(self, source: Source, outcome: Outcome.ValueType) -> None:
        """Gives up a lease that was never claimed. Another request's claim on it stands."""
        if source.proof:
            self._report(self._attempt(source), outcome)
        elif outcome == Outcome.OUTCOME_REJECTED and not self.is_loading(source):
            # In any other case a retry may come, and nothing would catch its read of freed blocks.
            self._orders.given_back.append(self._attempt(source))

    def renounce(self, request_id: str, cause: str) -> None:
        """Frees the lease of a queued request now. The request will compute its prompt."""
        claim = self._claims[request_id]
        self._tally.count(READS, "refused")
        self._tally.blame("refused", request_id, claim.attempt.source.peer.engine_id, cause)
        self._give_up(claim, Outcome.OUTCOME_REJECTED)
        self._withdraw(request_id, claim.lease, hands_over=False)
        if not claim.attempt.source.proof:
            self._orders.given_back.append(claim.attempt)

    def take_orders(self, now: float) -> StepOrders:
        orders, self._orders = self._orders, StepOrders()
        orders.given_back += self._take_shared(now)
        new, self._new = self._new, {}
        for request_id, claim in new.items():
            if isinstance(claim.attempt.source, Asked):
                orders.asks[request_id], claim.asked = claim.attempt, True
        due = new
        if self._claims and now >= self._renewal_due:
            gap = min(len(self._claims) / RENEWALS_A_SECOND, self._longest_gap)
            due, self._renewal_due = self._claims, now + max(RENEW_EVERY, gap)
            if now >= self._links_due:
                new, self._links_due = due, now + LINK_EVERY
        peers = (claim.attempt.source.peer for claim in new.values() if not claim.committed)
        orders.needed = {peer for peer in peers if peer.key}
        for claim in due.values():
            attempt, source = claim.attempt, claim.attempt.source
            if source.proof and not claim.reported:  # vLLM's heartbeats renew stock's leases.
                if (renewal := orders.renewals.get(source.peer.key)) is None:
                    renewal = orders.renewals[source.peer.key] = Renew([], [], source.node)
                renewal.lease_ids.append(source.lease)
                renewal.claimants.append((attempt.decoder, attempt.number))
        return orders

    @property
    def needs_steps(self) -> bool:
        return bool(self._lingering or self._orders.given_back)

    @property
    def has_new(self) -> bool:
        return bool(self._new)

    def to_load(self, request_id: str) -> Source | None:
        claim = self._claims.get(request_id)
        return claim.attempt.source if claim and not (claim.committed or claim.reported) else None

    def waits_for_sibling(self, request_id: str) -> bool:
        return request_id in self._siblings

    def waits_for_answer(self, request_id: str) -> bool:
        claim = self._claims.get(request_id)
        return bool(claim and isinstance(claim.attempt.source, Asked) and not claim.refused)

    def queued_with_leases(self) -> Iterator[str]:
        return (i for i in self._claims if self.to_load(i) and not self.waits_for_answer(i))

    @property
    def is_reading(self) -> bool:
        """Whether a load is under way that needs nothing more of its prefiller's scheduler."""
        claims = self._claims.items()
        return any(claim.committed and not self.waits_for_answer(id_) for id_, claim in claims)

    def commit(self, request_id: str) -> None:
        """vLLM will send the workers this read even after an abort."""
        self._claims[request_id].committed = True

    def dispatch(self, request_id: str, loads: bool) -> None:
        claim = self._claims[request_id]
        if not (claim.asked or isinstance(claim.attempt.source, Asked)):  # Or the ranks have it.
            self._orders.attempts[request_id] = claim.attempt
        if not loads:
            self._end(request_id, Outcome.OUTCOME_DONE)

    def on_found(self, request_id: str, attempt: Attempt) -> None:
        """A push request's prefill has ended, so there is a lease to renew and to report on."""
        if (claim := self._claims.get(request_id)) and claim.attempt.number == attempt.number:
            claim.attempt, claim.lease.source = attempt, attempt.source
            if attempt.shared:
                self._release_siblings(claim.lease, to_claim=True)

    def on_refusal(self, request_id: str, cause: str) -> None:
        if self.waits_for_answer(request_id):
            self._claims[request_id].refused = True
            self._orders.refused[request_id] = cause

    def attempt_of(self, request_id: str) -> Attempt | None:
        return claim.attempt if (claim := self._claims.get(request_id)) else None

    def on_stale(self, request_id: str) -> None:
        if claim := self._claims.get(request_id):
            claim.stale = True

    def on_timing(self, timing: Timing) -> None:
        if claim := self._claims.get(timing.request_id):
            ranks = timing, claim.timing or timing
            claim.timing = max(ranks, key=lambda rank: (bool(rank.error), rank.seconds))

    def on_loaded(self, request_id: str, failed: bool) -> None:
        if claim := self._claims.get(request_id):
            if failed or claim.timing:
                self._blame(request_id, claim, failed)
            if not claim.aborted:
                self._tally.count(READS, "stale" if claim.stale else "failed" if failed else "ok")
                if not (failed or claim.attempt.source.proof or claim.asked):
                    self._tally.count(UNFENCED_READS, "decoder")
            self._end(request_id, Outcome.OUTCOME_FAILED if failed else Outcome.OUTCOME_DONE)

    def on_finished(self, request_id: str, aborted: bool) -> None:
        """The lease is given up now, with a grace for a router's retry. A READ runs to its end."""
        if lease := self._siblings.pop(request_id, None):
            del lease.following[request_id]
        if (claim := self._claims.get(request_id)) and claim.committed:
            claim.aborted = aborted
            self._give_up(claim, Outcome.OUTCOME_ABORTED if aborted else Outcome.OUTCOME_FAILED)
            self._withdraw(request_id, claim.lease, hands_over=True)
        elif claim:
            if self._new.pop(request_id, None) and isinstance(claim.attempt.source, Asked):
                self._orders.given_back.append(claim.attempt)
            elif claim.asked:
                self._orders.unwanted.append(request_id)
            self._end(request_id, Outcome.OUTCOME_ABORTED)

    def unsent_claims(self, now: float, paused: bool) -> list[Event]:
        """Workers carry claims in each step. These are for an engine that does not step.

        They renew their leases only in a pause, so that an engine which hangs loses them.
        """
        stopped = now >= self._renewal_due + RENEW_EVERY
        claims = (self._claims if stopped else self._new).copy().values()
        events = [e for claim in claims if not claim.reported and (e := claim.attempt.claim())]
        for event in events:
            event.notice.renews = paused
        return events

    def _attempt(self, source: Source, shared: bool = False) -> Attempt:
        return Attempt(source, self.decoder, next(self._numbers), shared)

    def _blame(self, request_id: str, claim: _Claim, failed: bool) -> None:
        prefiller, timing = claim.attempt.source.peer.engine_id, claim.timing
        if failed and not claim.aborted:
            cause = (timing and timing.error) or VOIDED
            self._tally.blame("stale" if claim.stale else "failed", request_id, prefiller, cause)
        elif timing and timing.seconds >= SLOW_SECONDS:
            cause = slowness.explain(timing) + "; its request was aborted" * claim.aborted
            self._tally.blame("slow", request_id, prefiller, cause)

    def _report(self, attempt: Attempt, outcome: Outcome.ValueType) -> None:
        if outcome == Outcome.OUTCOME_DONE:  # NIXL's notification has freed the blocks.
            self._sidecar.defer(lambda: attempt.report(outcome))
        elif event := attempt.report(outcome):
            self._sidecar.send(event)

    def _give_up(self, claim: _Claim, outcome: Outcome.ValueType) -> None:
        if not claim.reported:
            claim.reported = True
            self._report(claim.attempt, outcome)

    def _take_shared(self, now: float) -> list[Attempt]:
        """The shared leases that have been read, and that no sibling has come for since."""
        over = []
        for name, (attempt, until) in list(self._lingering.items()):
            if until is None:
                self._lingering[name] = attempt, now + LINGER
            elif now >= until and not self._leases[name].loading:
                del self._lingering[name], self._leases[name]
                self._spend(attempt)
                over.append(attempt)
        return over

    def _end(self, request_id: str, outcome: Outcome.ValueType) -> None:
        claim = self._claims.pop(request_id)
        if claim.reported or outcome != Outcome.OUTCOME_DONE:
            self._give_up(claim, outcome)
        elif claim.attempt.shared and not isinstance(claim.attempt.source, Asked):
            self._lingering[claim.lease.name] = claim.attempt, None
        else:
            self._spend(claim.attempt)
        claim.reported = True
        self._withdraw(request_id, claim.lease, hands_over=outcome == Outcome.OUTCOME_ABORTED)

    def _withdraw(self, request_id: str, lease: _Lease, hands_over: bool) -> None:
        """A sibling may be a router's retry that has overtaken the abort."""
        if request_id not in lease.loading:
            return
        lease.loading.remove(request_id)
        if not lease.loading:
            self._release_siblings(lease, to_claim=hands_over)
        if not (lease.loading or lease.name in self._lingering):
            del self._leases[lease.name]

    def _release_siblings(self, lease: _Lease, to_claim: bool) -> None:
        following, lease.following = lease.following, {}
        for request_id, (source, shared) in following.items():
            del self._siblings[request_id]
            if to_claim:
                self.claim(request_id, source, shared)
        self.released_siblings += (each for each in following if each not in self._siblings)

    def _spend(self, attempt: Attempt) -> None:
        self._report(attempt, Outcome.OUTCOME_DONE)
        if not isinstance(attempt.source, Asked):
            self._spent[attempt.source.lease] = None
        if len(self._spent) > MAX_SPENT:
            self._spent.popitem(last=False)
