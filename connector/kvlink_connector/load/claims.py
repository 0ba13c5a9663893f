"""A decoder's claims on leases, as its scheduler sees them."""

import itertools
from collections import Counter, OrderedDict
from dataclasses import dataclass

from kvlink_connector.load import slowness
from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.messages import Renew, StepOrders, Timing
from kvlink_connector.wire.source import Attempt, Peer, Source
from kvlink_proto.loads import SLOW_SECONDS
from kvlink_proto.metrics import READS, UNFENCED_READS
from kvlink_proto.v1.engine_pb2 import Event
from kvlink_proto.v1.lease_pb2 import Outcome

MAX_SPENT = 8192  # The oldest are forgotten, and the fence catches a replay of those.
# How long a shared lease waits for more siblings. Nothing says how many there will be.
LINGER = 0.25
# Well within the grace that a ledger gives a retry.
RENEW_EVERY = 0.5
VOIDED = "vLLM failed it after the read, or this engine's weights were replaced meanwhile"
REPLAYED = "its params were sent again, after this decoder had loaded them and freed their lease"


@dataclass
class _Claim:
    attempt: Attempt
    lease: str  # As siblings know it. In push mode that is by the request, and not by its id.
    committed: bool = False
    timing: Timing | None = None  # Of the rank that fared worst.
    stale: bool = False
    aborted: bool = False
    reported: bool = False
    withdrawn: bool = False  # Its request or its read has ended.


class Claims:
    """`unsent_claims` and what is deferred run on the client's threads."""

    def __init__(self, sidecar: Outlet) -> None:
        self.decoder = ""
        self._sidecar = sidecar
        self._tally = sidecar.tally
        self._numbers = itertools.count()
        self._claims: dict[str, _Claim] = {}  # By request id.
        self._siblings: dict[str, Source] = {}  # By request id. The next three are by lease.
        self._claimed: Counter[str] = Counter()  # By requests that have not ended.
        self._lingering: dict[str, tuple[Attempt, float | None]] = {}
        self._spent: OrderedDict[str, None] = OrderedDict()
        self._rejected: list[Attempt] = []
        self._new: list[_Claim] = []
        self._renewal_due = 0.0

    def __bool__(self) -> bool:
        return bool(self._claims)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._claims

    def claim(self, request_id: str, source: Source, shared: bool = False) -> bool:
        """Returns whether this request is to load the lease.

        Siblings (`n` > 1) share one set of params. The first loads, and the others then find the
        prompt in the local prefix cache, but for its last block. Where they cannot compute that,
        the lease is `shared`: each loads it, and it is given back after the last.
        """
        if not shared and self.stand_by(request_id, source):
            return False
        if self.has_spent(source):
            self._tally.count(READS, "stale")
            self._tally.blame("stale", request_id, source.peer.engine_id, REPLAYED)
            return False
        self._claims[request_id] = _Claim(self._attempt(source, shared), source.lease)
        self._new.append(self._claims[request_id])
        self._claimed[source.lease] += 1
        return True

    def stand_by(self, request_id: str, source: Source) -> bool:
        """Has the request wait if another one claims the lease. After an abort it takes over."""
        if source.lease in self._claimed:
            self._siblings[request_id] = source
        return source.lease in self._claimed

    def has_spent(self, source: Source) -> bool:
        return source.lease in self._spent

    def unclaimed(self, source: Source) -> Attempt:
        return self._attempt(source)

    def decline(self, source: Source, outcome: Outcome.ValueType) -> None:
        """Gives up a lease that was never claimed. Another request's claim on it stands."""
        if source.proof:
            self._report(self._attempt(source), outcome)
        elif outcome == Outcome.OUTCOME_REJECTED and source.lease not in self._claimed:
            # In any other case a retry may come, and nothing would catch its read of freed blocks.
            self._rejected.append(self._attempt(source))

    def fill(self, orders: StepOrders, now: float) -> None:
        orders.rejected, self._rejected = self._rejected, []
        orders.shared = self._take_shared(now)
        due, self._new = self._new, []
        if self._claims and now >= self._renewal_due:
            due, self._renewal_due = list(self._claims.values()), now + RENEW_EVERY
        for attempt in (claim.attempt for claim in due if not claim.reported):
            source = attempt.source
            if source.proof:  # vLLM's own heartbeats renew a stock prefiller's leases.
                renewal = orders.renewals.setdefault(source.peer.key, Renew([], [], source.node))
                renewal.lease_ids.append(source.lease)
                renewal.claimants.append((attempt.decoder, attempt.number))

    @property
    def lingering(self) -> bool:
        return bool(self._lingering)

    def to_load(self, request_id: str) -> Source | None:
        claim = self._claims.get(request_id)
        return claim.attempt.source if claim and not claim.committed else None

    def waits_for_sibling(self, request_id: str) -> bool:
        return request_id in self._siblings

    def commit(self, request_id: str) -> None:
        """vLLM will send the workers this read even after an abort."""
        self._claims[request_id].committed = True

    def dispatch(self, request_id: str, loads: bool) -> Attempt:
        attempt = self._claims[request_id].attempt
        if not loads:
            self._end(request_id, Outcome.OUTCOME_DONE)
        return attempt

    def on_found(self, request_id: str, attempt: Attempt) -> None:
        """A push request's prefill has ended, so there is a lease to renew and to report on."""
        if (claim := self._claims.get(request_id)) and claim.attempt.number == attempt.number:
            claim.attempt = attempt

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
                if not failed and not claim.attempt.source.proof:
                    self._tally.count(UNFENCED_READS, "decoder")
            self._end(request_id, Outcome.OUTCOME_FAILED if failed else Outcome.OUTCOME_DONE)

    def on_finished(self, request_id: str, aborted: bool) -> None:
        """The lease is given up now, with a grace for a router's retry. A READ runs to its end."""
        self._siblings.pop(request_id, None)
        if (claim := self._claims.get(request_id)) and claim.committed:
            claim.aborted = aborted
            self._give_up(claim, Outcome.OUTCOME_ABORTED if aborted else Outcome.OUTCOME_FAILED)
            self._withdraw(claim, hands_over=True)
        elif claim:
            self._end(request_id, Outcome.OUTCOME_ABORTED)

    def waiting_prefillers(self) -> set[Peer]:
        peers = (
            claim.attempt.source.peer for claim in self._claims.values() if not claim.committed
        )
        return {peer for peer in peers if peer.key}

    def unsent_claims(self, now: float, paused: bool) -> list[Event]:
        """Workers carry claims in each step. These are for an engine that does not step.

        They renew their leases only in a pause, so that an engine which hangs loses them.
        """
        stopped = now >= self._renewal_due + RENEW_EVERY
        claims = self._claims.copy().values() if stopped else self._new.copy()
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
        for lease, (attempt, until) in list(self._lingering.items()):
            if until is None:
                self._lingering[lease] = attempt, now + LINGER
            elif now >= until and lease not in self._claimed:
                del self._lingering[lease]
                self._spend(attempt)
                over.append(attempt)
        return over

    def _end(self, request_id: str, outcome: Outcome.ValueType) -> None:
        claim = self._claims.pop(request_id)
        attempt, lease = claim.attempt, claim.lease
        self._withdraw(claim, hands_over=outcome == Outcome.OUTCOME_ABORTED)
        if claim.reported or outcome != Outcome.OUTCOME_DONE:
            self._give_up(claim, outcome)
        elif attempt.shared:
            self._lingering[lease] = attempt, None
        else:
            self._spend(attempt)
        claim.reported = True

    def _withdraw(self, claim: _Claim, hands_over: bool) -> None:
        """A sibling may be a router's retry that has overtaken the abort."""
        if claim.withdrawn:
            return
        claim.withdrawn, lease = True, claim.lease
        self._claimed[lease] -= 1
        if not self._claimed[lease]:
            del self._claimed[lease]
            for request_id in [each for each, s in self._siblings.items() if s.lease == lease]:
                source = self._siblings.pop(request_id)
                if hands_over:
                    self.claim(request_id, source)

    def _spend(self, attempt: Attempt) -> None:
        self._report(attempt, Outcome.OUTCOME_DONE)
        self._spent[attempt.source.lease] = None
        if len(self._spent) > MAX_SPENT:
            self._spent.popitem(last=False)
