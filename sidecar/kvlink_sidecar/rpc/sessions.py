"""The orders that wait for one worker or scheduler."""

import asyncio
from collections import OrderedDict

from kvlink_proto.v1.engine_pb2 import AttachResponse
from kvlink_sidecar.core.limits import PAGE_BYTES

# Only orders about leases can come to this many, and a lease that misses its release expires.
MAX_WAITING = 50_000


class Session:
    """A new order replaces a queued one on its subject, so a slow process gets none outdated."""

    def __init__(self) -> None:
        self._orders: OrderedDict[tuple[str, str], AttachResponse] = OrderedDict()
        self._changed = asyncio.Event()
        self._closed = False
        self._called = self.answered = 0

    def put(self, order: AttachResponse) -> None:
        if len(self._orders) < MAX_WAITING or not (order.HasField("release") or order.renew):
            self._orders[subject := _subject(order)] = order
            self._orders.move_to_end(subject)
            self._changed.set()

    def has_waiting(self, kind: str) -> bool:
        return (kind, "") in self._orders

    def call_roll(self) -> int:
        """Once `answered` has reached the result, the process has sent all its events up to now."""
        self._called += 1
        self.put(AttachResponse(roll_call=self._called))
        return self._called

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def take(self) -> AttachResponse | None:
        """A message costs far more than the orders in it, so those that wait share one."""
        while not self._orders:
            if self._closed:
                return None
            self._changed.clear()
            await self._changed.wait()
        _, first = self._orders.popitem(last=False)
        if not self._orders:
            return first
        batch, size = AttachResponse(), first.ByteSize()
        batch.MergeFrom(first)  # Not `first` itself, which other sessions may share.
        while self._orders and size < PAGE_BYTES:
            _, order = self._orders.popitem(last=False)
            batch.more.append(order)
            size += order.ByteSize()
        return batch


def _subject(order: AttachResponse) -> tuple[str, str]:
    match kind := order.WhichOneof("order"):
        case "connect" | "close":
            return "link", order.close or order.connect.incarnation
        case "refusal":
            return kind, order.refusal.incarnation
        case "release":
            return kind, order.release.lease_id
        case "renew":
            return kind, order.renew
        case "warm":
            return kind, order.warm
    return str(kind), ""
