"""A decoder's push requests, as its scheduler sees them until their prefills have ended."""

from kvlink_connector.wire.messages import StepOrders
from kvlink_connector.wire.source import Attempt


class PushDecoder:
    """Requests whose prefills have not ended get blocks for at most `room` tokens together.

    They could otherwise fill the cache, while the prefiller's is full of leases that wait for room.
    """

    def __init__(self, block_sizes: tuple[int, ...], room: int) -> None:
        self.block_sizes = block_sizes
        self._room = room
        self._new: dict[str, Attempt] = {}  # By request id, as are the rest.
        self._unwanted: list[str] = []
        self._without_blocks: set[str] = set()
        self._prefilling: dict[str, int] = {}  # Their tokens.
        self._early: dict[str, int] = {}  # The same, for those that may allocate.

    def seek(self, request_id: str, attempt: Attempt) -> None:
        self._new[request_id], self._prefilling[request_id] = attempt, attempt.source.tokens or 0
        self._without_blocks.add(request_id)

    def may_allocate(self, request_id: str) -> bool:
        if request_id in self._prefilling and self._prefilling[request_id] <= self._room:
            self._early[request_id] = tokens = self._prefilling.pop(request_id)
            self._room -= tokens
        return request_id not in self._prefilling

    def on_searched(self, request_id: str) -> None:
        self._prefilling.pop(request_id, None)
        self._room += self._early.pop(request_id, 0)

    def on_finished(self, request_id: str) -> None:
        self.on_searched(request_id)
        if request_id in self._without_blocks:
            self._without_blocks.remove(request_id)
            self._unwanted.append(request_id)

    def fill(self, orders: StepOrders) -> None:
        """After the step's reads are in `orders`."""
        self._without_blocks.difference_update(orders.attempts)
        orders.sought, self._new = self._new, {}
        orders.unwanted, self._unwanted = self._unwanted, []
