"""A prefiller's rank: it keeps leases' tokens, and turns two routes of release into one report."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field

from kvlink_connector.hold.answers import SWEEP_EVERY, Answers
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.stock import Stock
from kvlink_connector.wire.fence import FenceTable, Grant
from kvlink_connector.wire.messages import (
    UNFENCED,
    Claimant,
    Done,
    Renew,
    StepOrders,
    StepReport,
    read_notification,
)
from kvlink_connector.wire.prefixes import Taken
from kvlink_connector.wire.push import Asks, Leg

DROP_NOTIFICATIONS_EVERY = 10.0
# Notifications must be polled for: this often while a leg has only just come further unasked.
SOONEST_LISTEN = 0.001
SELDOM = 0.05
NEVER_ASKED = 0.01  # Readers ask only the first of the ranks that they read from.

Renewer = Callable[[Iterable[str]], None]  # Puts off the expiry of these requests' leases.


@dataclass
class _Hold:
    grant: Grant
    # The ranks that have read, for each attempt.
    senders: dict[Claimant, set[str]] = field(default_factory=lambda: defaultdict(set))


class HoldWorker:
    """For the step, but `listen` is for another thread, so that no ask waits for a step."""

    def __init__(
        self,
        renew: Renewer,
        agent: Agent,
        slots: int,
        stock: Stock,
        report: StepReport,
        answers: Answers | None = None,
    ) -> None:
        self._answers = answers
        self._lock = threading.Lock()  # For the answers, and to keep notifications in order.
        self._inbox: deque[tuple[str, Done | Renew | bytes]] = deque()
        self.table = FenceTable(agent, slots)
        self._taken: dict[int, None] = {}
        self._renew = renew
        self._agent = agent
        self._stock = stock
        self._report = report
        self._holds: dict[str, _Hold] = {}  # By request id.
        self._request_ids: dict[str, str] = {}  # By lease id.
        self._released: set[str] = set()
        self._notifications_due = self._listen_due = 0.0

    def follow(self, orders: StepOrders) -> None:
        for request_id in orders.revoked:  # First, since a new grant may reuse the slot.
            self._drop(request_id)
        for request_id, grant in orders.granted.items():
            self.table.write(grant.slot, grant.token)
            self._holds[request_id] = _Hold(grant)
            self._request_ids[grant.lease_id] = request_id
        self._released.update(id_ for id_ in orders.released if id_ in self._holds)
        if orders.renewed:
            self._renew(orders.renewed)

    def void_all(self) -> None:
        """The KV is about to be lost. The holds stay, to end in the usual ways."""
        for hold in self._holds.values():
            self.table.clear(hold.grant.slot)

    def on_legs(self, legs: Mapping[str, Leg], now: float) -> bool:
        """Returns whether `listen` is due again soon."""
        assert self._answers is not None
        with self._lock:
            self._take_notifications(now)
            for request_id, leg in legs.items():
                self._answers.on_leg(request_id, leg, now)
            self._answers.advance(now)
        return self._answers.last_news == now or self._answers.is_behind

    def listen(self, now: float) -> float | None:
        """Answers asks, and keeps other notifications for the step. Returns when to call again."""
        with self._lock:
            self._take_notifications(now)
            if self._answers is None:
                return None
            self._answers.advance(now)
            soonest = SOONEST_LISTEN if self._answers.has_readers else NEVER_ASKED
            return now + min(max(soonest, (now - self._answers.last_news) / 8), SWEEP_EVERY)

    def listen_seldom(self, now: float) -> float:
        """For a rank that nobody asks. An idle one would never take its peers' notifications."""
        if now >= self._listen_due:
            self._listen_due = now + SELDOM
            self.listen(now)
        return self._listen_due

    def take_taken(self) -> list[int]:
        if not self._taken:
            return []
        with self._lock:
            taken, self._taken = self._taken, {}
        return [*taken]

    def take_released(self, awaited: Container[str], now: float) -> set[str]:
        """A release that vLLM does not await yet stays here: reporting it would kill the engine."""
        # NIXL's call blocks while a link is loading, so a rank with no lease makes it seldom.
        if self._holds or now >= self._notifications_due:
            self._notifications_due = now + DROP_NOTIFICATIONS_EVERY
            self.listen(now)
        while self._inbox:
            self._on_notification(*self._inbox.popleft())
        if (answers := self._answers) and (answers.claimed or answers.given_up):
            with self._lock:
                self._report.claimed |= answers.claimed
                self._report.given_up |= answers.given_up
                answers.claimed, answers.given_up = set(), set()
        released = {request_id for request_id in self._released if request_id in awaited}
        for request_id in released:
            self._drop(request_id)
        return released

    def on_freed(self, request_ids: Iterable[str]) -> None:
        """vLLM is about to report these. Those that were released are dropped already."""
        self._report.expired.update(id_ for id_ in request_ids if self._drop(id_))

    def _take_notifications(self, now: float) -> None:
        for sender, messages in self._agent.get_new_notifs().items():
            for raw in messages:
                if isinstance(message := read_notification(raw), Taken):
                    self._taken |= {b: None for b in message.blocks if 0 < b < self.table.slots}
                elif not isinstance(message, Asks):
                    self._inbox.append((sender, message or raw))
                elif self._answers:
                    self._answers.on_asks(sender, message, now)

    def _on_notification(self, sender: str, message: Done | Renew | bytes) -> None:
        stock = self._stock.read_notification
        # The ledger's release may have ended the lease before this notification came.
        match stock(message, self._lease_of) if isinstance(message, bytes) else message:
            case Done() as done if (request_id := self._request_ids.get(done.lease_id)) is not None:
                senders = self._holds[request_id].senders[done.decoder, done.attempt]
                senders.add(sender)
                if len(senders) >= done.senders:
                    self._released.add(request_id)
                    if done.decoder == UNFENCED:
                        self._report.read_unfenced.add(request_id)
            case Renew(lease_ids=lease_ids, claimants=claimants):
                known = self._request_ids
                self._renew(known[id_] for id_ in lease_ids if id_ in known)
                self._report.claimed.update(zip(lease_ids, claimants, strict=False))

    def _lease_of(self, request_id: str) -> str:
        return hold.grant.lease_id if (hold := self._holds.get(request_id)) else ""

    def _drop(self, request_id: str) -> bool:
        """Clears the token, which must happen before the blocks are reported free."""
        self._released.discard(request_id)
        if (hold := self._holds.pop(request_id, None)) is None:
            return False
        self.table.clear(hold.grant.slot)
        del self._request_ids[hold.grant.lease_id]
        return True
