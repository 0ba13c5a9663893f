"""Which push requests get their blocks while their prefills still run.

They wait for the prefiller, whose cache may be full of leases that wait for room here. So they
leave enough for the longest request, and one of vLLM's loads in flight: a finished prefill can then
always be loaded. A cached prefix takes room too, as it cannot be evicted meanwhile, but only once.
"""

from collections import Counter
from collections.abc import Callable, Iterable


class Room:
    def __init__(self, blocks: int, loads: float, need: Callable[[str], int]) -> None:
        """`need` gives the number of blocks that a request has yet to get."""
        self._blocks, self._loads, self._need = blocks, loads, need
        self._queue: dict[str, int] = {}  # By request id, in the order in which prefills began.
        self._promised: dict[str, int] = {}
        self._taken: dict[str, set[int]] = {}
        self._users: Counter[int] = Counter()  # By block.

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._promised

    def want(self, request_id: str) -> None:
        if request_id not in self and (need := self._need(request_id)) <= self._blocks:
            self._queue[request_id] = need

    def on_allocated(self, request_id: str, blocks: Callable[[], Iterable[int]]) -> None:
        if request_id in self:
            self._promised[request_id] = self._need(request_id)
            self._taken[request_id] = taken = set(blocks())
            self._users.update(taken)

    def leave(self, request_id: str) -> None:
        self._queue.pop(request_id, None)
        self._promised.pop(request_id, None)
        for block in self._taken.pop(request_id, ()):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]

    def admit(self) -> list[str]:
        admitted = []
        while self._queue and len(self._promised) < self._loads:
            request_id, need = next(iter(self._queue.items()))
            if len(self._users) + sum(self._promised.values()) + need > self._blocks:
                break
            self._promised[request_id] = self._queue.pop(request_id)
            admitted.append(request_id)
        return admitted
