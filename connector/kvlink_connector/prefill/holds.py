"""A prefiller's leases, as one rank sees them: two routes in, and one completion out."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from kvlink_connector.wire.fence import FenceTable
from kvlink_connector.wire.messages import Done, StepOrders, StockDone
from kvlink_connector.wire.params import Grant


@dataclass
class _Hold:
    grant: Grant
    senders: dict[tuple[str, int], set[str]] = field(default_factory=lambda: defaultdict(set))


class Holds:
    def __init__(self, table: FenceTable) -> None:
        self._table = table
        self._holds: dict[str, _Hold] = {}  # By request id.
        self._request_ids: dict[str, str] = {}  # By lease id.
        self._released: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._holds)

    def follow(self, orders: StepOrders) -> None:
        for request_id in orders.revoked:  # First, since a new grant may reuse the slot.
            self.drop(request_id)
        for request_id, grant in orders.granted.items():
            self._table.write(grant.slot, grant.token)
            self._holds[request_id] = _Hold(grant)
            self._request_ids[grant.lease_id] = request_id
        self._released.update(id_ for id_ in orders.released if id_ in self._holds)

    def on_done(self, sender: str, done: Done) -> None:
        if (request_id := self._request_ids.get(done.lease_id)) is None:
            return  # The ledger's release came first.
        self._count(request_id, (done.decoder, done.attempt), sender, done.senders)

    def on_stock_done(self, sender: str, done: StockDone) -> bool:
        """Returns whether that was the last reader."""
        return done.request_id in self._holds and self._count(
            done.request_id, ("stock", done.senders), sender, done.senders
        )

    def void_all(self) -> None:
        """The KV is about to be lost. The holds stay, to end in the usual ways."""
        for hold in self._holds.values():
            self._table.clear(hold.grant.slot)

    def request_ids(self, lease_ids: Iterable[str]) -> list[str]:
        return [self._request_ids[id_] for id_ in lease_ids if id_ in self._request_ids]

    def take_released(self, awaited: Container[str]) -> set[str]:
        """A release that vLLM does not await yet stays here: reporting it would kill the engine."""
        released = {request_id for request_id in self._released if request_id in awaited}
        for request_id in released:
            self.drop(request_id)
        return released

    def drop(self, request_id: str) -> bool:
        """Clears the token, which must happen before the blocks are reported free."""
        self._released.discard(request_id)
        if (hold := self._holds.pop(request_id, None)) is None:
            return False
        self._table.clear(hold.grant.slot)
        del self._request_ids[hold.grant.lease_id]
        return True

    def _count(self, request_id: str, attempt: tuple[str, int], sender: str, needed: int) -> bool:
        senders = self._holds[request_id].senders[attempt]
        senders.add(sender)
        if complete := len(senders) >= needed:
            self._released.add(request_id)
        return complete
