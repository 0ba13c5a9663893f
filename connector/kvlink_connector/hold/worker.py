"""A prefiller's rank: it keeps leases' tokens, and turns two routes of release into one report."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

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

DROP_NOTIFICATIONS_EVERY = 10.0

Renewer = Callable[[Iterable[str]], None]  # Puts off the expiry of these requests' leases.


@dataclass
class _Hold:
    grant: Grant
    # The ranks that have read, for each attempt.
    senders: dict[Claimant, set[str]] = field(default_factory=lambda: defaultdict(set))


class HoldWorker:
    def __init__(
        self, renew: Renewer, agent: Agent, slots: int, stock: Stock, report: StepReport
    ) -> None:
        self.table = FenceTable(agent, slots)
        self._renew = renew
        self._agent = agent
        self._stock = stock
        self._report = report
        self._holds: dict[str, _Hold] = {}  # By request id.
        self._request_ids: dict[str, str] = {}  # By lease id.
        self._released: set[str] = set()
        self._notifications_due = 0.0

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

    def take_released(self, awaited: Container[str]) -> set[str]:
        """A release that vLLM does not await yet stays here: reporting it would kill the engine."""
        # NIXL's call blocks while a link is loading, so a rank with no lease makes it seldom.
        if self._holds or time.monotonic() >= self._notifications_due:
            self._notifications_due = time.monotonic() + DROP_NOTIFICATIONS_EVERY
            for sender, messages in self._agent.get_new_notifs().items():
                for raw in messages:
                    self._on_notification(sender, raw)
        released = {request_id for request_id in self._released if request_id in awaited}
        for request_id in released:
            self._drop(request_id)
        return released

    def on_freed(self, request_ids: Iterable[str]) -> None:
        """vLLM is about to report these. Those that were released are dropped already."""
        self._report.expired.update(id_ for id_ in request_ids if self._drop(id_))

    def _on_notification(self, sender: str, raw: bytes) -> None:
        # The ledger's release may have ended the lease before this notification came.
        match read_notification(raw) or self._stock.read_notification(raw, self._lease_of):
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
