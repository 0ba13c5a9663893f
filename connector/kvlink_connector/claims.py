"""A decoder's claims on leases, as its scheduler sees them."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from kvlink_connector.client import Deferred
from kvlink_connector.messages import Attempt
from kvlink_connector.params import Ticket
from kvlink_connector.stock_params import StockPeer
from kvlink_connector.tally import Tally
from kvlink_proto.metrics import READS, UNFENCED_READS
from kvlink_proto.v1.engine_pb2 import Event
from kvlink_proto.v1.lease_pb2 import Outcome

MAX_SPENT = 8192


@dataclass
class _Claim:
    attempt: Attempt
    dispatched: bool = False
    stale: bool = False
    aborted: bool = False


class Claims:
    """`open_claims` and what is deferred run on the client's threads; the rest on the engine's."""

    def __init__(self, defer: Callable[[Deferred], None], tally: Tally) -> None:
        self.decoder = ""
        self._defer = defer
        self._tally = tally
        self._numbers = itertools.count()
        self._claims: dict[str, _Claim] = {}  # By request id.
        self._claimed: set[str] = set()  # Lease ids, as are the next two's values and keys.
        self._siblings: dict[str, str] = {}
        self._spent: OrderedDict[str, None] = OrderedDict()
        self._rejected: list[Attempt] = []

    def __bool__(self) -> bool:
        return bool(self._claims)

    def claim(
        self, request_id: str, ticket: Ticket, engine_id: str, has_adapter: bool = False
    ) -> bool:
        """Returns whether this request is the one to load the lease.

        Siblings (`n` > 1) share one set of params. The first loads, and the others then find the
        prompt in the local prefix cache.
        """
        if ticket.lease in self._claimed:
            self._siblings[request_id] = ticket.lease
            return False
        if ticket.lease in self._spent:
            self._tally.count(READS, "stale")
            return False
        attempt = self._attempt(ticket, engine_id, has_adapter and not ticket.text_digest)
        self._claims[request_id] = _Claim(attempt)
        self._claimed.add(ticket.lease)
        # A report needs no claim before it, so a read that is over by then saves this one.
        self._defer(lambda: Event(notice=attempt.claim()) if request_id in self._claims else None)
        return True

    def decline(self, ticket: Ticket, outcome: Outcome.ValueType) -> None:
        """Gives up a lease that was never claimed. Another request's claim on it stands."""
        if ticket.fenced:
            self._report(self._attempt(ticket, ""), outcome)
        elif outcome == Outcome.OUTCOME_REJECTED and ticket.lease not in self._claimed:
            # In any other case a retry may come, and nothing would catch its read of freed blocks.
            self._rejected.append(self._attempt(ticket, StockPeer.of(ticket.incarnation).engine_id))

    def take_rejected(self) -> list[Attempt]:
        rejected, self._rejected = self._rejected, []
        return rejected

    def will_load(self, request_id: str) -> bool:
        return request_id in self._claims and not self._claims[request_id].dispatched

    def waits_for_sibling(self, request_id: str) -> bool:
        return self._siblings.get(request_id) in self._claimed

    def dispatch(self, request_id: str, loads: bool) -> Attempt:
        """From here on the workers report. With nothing to load, they do so at once."""
        claim = self._claims[request_id]
        claim.dispatched = True
        if not loads:
            self._end(request_id, spent=True)
        return claim.attempt

    def on_stale(self, request_id: str) -> None:
        if claim := self._claims.get(request_id):
            claim.stale = True

    def on_loaded(self, request_id: str, failed: bool) -> None:
        if claim := self._claims.get(request_id):
            if not claim.aborted:
                self._tally.count(READS, "stale" if claim.stale else "failed" if failed else "ok")
                if not failed and not claim.attempt.ticket.fenced:
                    self._tally.count(UNFENCED_READS, "decoder")
            self._end(request_id, spent=not failed and not claim.aborted)

    def on_finished(self, request_id: str, aborted: bool) -> None:
        self._siblings.pop(request_id, None)
        if self.will_load(request_id):
            self._report(self._end(request_id, spent=False), Outcome.OUTCOME_ABORTED)
        elif aborted and (claim := self._claims.get(request_id)):
            claim.aborted = True  # The workers report it, and their reads end in `on_loaded`.

    def waiting_prefillers(self) -> dict[str, str]:
        waiting = (claim.attempt for claim in self._claims.values() if not claim.dispatched)
        return {attempt.ticket.incarnation: attempt.engine_id for attempt in waiting}

    def open_claims(self) -> list[Event]:
        return [Event(notice=claim.attempt.claim()) for claim in self._claims.copy().values()]

    def _attempt(self, ticket: Ticket, engine_id: str, adapter_by_name: bool = False) -> Attempt:
        return Attempt(ticket, engine_id, self.decoder, next(self._numbers), adapter_by_name)

    def _report(self, attempt: Attempt, outcome: Outcome.ValueType) -> None:
        self._defer(lambda: Event(notice=attempt.report(outcome)))

    def _end(self, request_id: str, spent: bool) -> Attempt:
        attempt = self._claims.pop(request_id).attempt
        self._claimed.remove(attempt.ticket.lease)
        if spent:
            self._spent[attempt.ticket.lease] = None
            if len(self._spent) > MAX_SPENT:
                self._spent.popitem(last=False)
        return attempt
