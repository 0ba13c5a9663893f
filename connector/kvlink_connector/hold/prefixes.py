"""Which of an engine's cached blocks its peers may read, and the anchors that say so.

vLLM hashes a block when it schedules the step that will compute it. So a block is first pending,
and gets its tag when that step has returned. KV of unknown origin gets no tag, and neither does
any that is computed on top of it.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from kvlink_connector.wire.prefixes import Prefix


class Anchors(Protocol):
    def add(self, anchor: int) -> None: ...
    def remove(self, anchor: int) -> None: ...


@dataclass(eq=False)
class Hashed:
    """Blocks of one group that vLLM has just hashed for a request."""

    request_id: str
    prefix: Prefix
    keys: dict[int, bytes]  # By block.
    start: int
    end: int
    is_an_end: bool  # Of a prompt, an answer or a state, where another request may well go on.
    computed: bool


class HeldPrefixes:
    def __init__(self, anchors: Anchors, find: Callable[[bytes, int], int | None]) -> None:
        """`find` gives the block that vLLM has cached under a hash, in a group."""
        self.changes: dict[int, bytes] = {}  # Of tags, for the ranks.
        self._anchors, self._find = anchors, find
        self._keys: dict[int, bytes] = {}  # By block. Empty if it is sound and has lost its tag.
        self._pending: dict[int, Hashed] = {}
        self._new: list[Hashed] = []
        self._steps: deque[tuple[object, list[Hashed]]] = deque()
        self._resting_on: dict[int, list[int]] = {}  # Anchors, by the blocks that they need.
        self._needs: dict[int, list[int]] = {}  # The reverse.
        self._foreign_hits: set[str] = set()
        self._foreign_loads: set[str] = set()
        self._has_foreign_kv = False

    @property
    def needs_step(self) -> bool:
        return bool(self.changes or self._new)

    def vouches_for(self, request_id: str) -> bool:
        return request_id not in self._foreign_loads and request_id not in self._foreign_hits

    def knows(self, block: int) -> bool:
        return block in self._keys or block in self._pending

    def on_start(self, request_id: str, hit: Iterable[int], loads: bool) -> None:
        """A load counts as foreign until `on_own_load`."""
        self.forget(request_id)
        if loads:
            self._foreign_loads.add(request_id)
        if self._has_foreign_kv and not all(map(self.knows, hit)):
            self._foreign_hits.add(request_id)

    def on_computing(self, request_id: str) -> None:
        self._has_foreign_kv |= not self.vouches_for(request_id)

    def on_own_load(self, request_id: str) -> None:
        self._foreign_loads.discard(request_id)

    def forget(self, request_id: str) -> None:
        self._foreign_loads.discard(request_id)
        self._foreign_hits.discard(request_id)

    def on_hashed(self, hashed: Hashed) -> None:
        if self.vouches_for(hashed.request_id):
            self._pending.update(dict.fromkeys(hashed.keys, hashed))
            self._new.append(hashed)
        else:
            self._has_foreign_kv = True

    def on_scheduled(self, step: object, reach: Callable[[str], int]) -> dict[int, bytes]:
        """`reach` gives a request's tokens after this step. Returns the step's changes of tags."""
        if self._new:
            new, self._new = self._new, []
            # vLLM may take a request out of a step after it has hashed its blocks.
            due = [h for h in new if not h.computed and h.end <= reach(h.request_id)]
            self._publish([hashed for hashed in new if hashed.computed])
            if due:
                self._steps.append((step, due))
        changes, self.changes = self.changes, {}
        return changes

    def on_returned(self, step: object) -> None:
        while any(each is step for each, _ in self._steps):
            each, hashed = self._steps.popleft()
            if each is step:  # An earlier one that has not returned may never have run.
                self._publish(hashed)

    def on_evicted(self, block: int) -> None:
        self._pending.pop(block, None)
        if self._keys.pop(block, None):
            self.changes[block] = b""
            while block in self._resting_on:
                self._withdraw(self._resting_on[block][0])

    def on_reset(self) -> None:
        for block in [*self._keys, *self._pending]:
            self.on_evicted(block)

    def void(self) -> None:
        """The ranks have cleared all their tags."""
        sound = dict.fromkeys(self._keys, b"")
        self.on_reset()
        self._keys = sound

    def _publish(self, batch: list[Hashed]) -> None:
        for hashed in batch:
            keys = {b: key for b, key in hashed.keys.items() if self._pending.get(b) is hashed}
            for block in keys:
                del self._pending[block]
            self._keys.update(keys)
            self.changes.update(keys)
        for hashed in batch:  # Only now, as an anchor needs the blocks of all groups.
            prefix, geometry = hashed.prefix, hashed.prefix.geometry
            end, stride = min(hashed.end, prefix.length), geometry.stride
            for place in range(hashed.start - hashed.start % stride + stride, end + 1, stride):
                self._announce(prefix, place, usable=True)
                if geometry.full and not geometry.divisible:
                    self._announce(prefix, place, usable=False)
            if hashed.is_an_end and end >= geometry.unit:
                self._announce(prefix, end - end % geometry.unit, usable=True)

    def _announce(self, prefix: Prefix, end: int, usable: bool) -> None:
        if (anchor := prefix.anchor(end, usable)) in self._needs:
            return
        needs: list[int] = []
        for number, (size, skipped) in enumerate(prefix.geometry.groups):
            if skipped and not usable:
                continue
            # Earlier anchors speak for the earlier blocks of full attention.
            places = range(end, skipped(end) if skipped else end - 1, -size)
            blocks = self._tagged(prefix, number, places)
            if not blocks:
                return
            needs += {blocks[0], blocks[-1]}  # To lose one between them costs a reader a miss.
        self._needs[anchor] = needs
        for block in needs:
            self._resting_on.setdefault(block, []).append(anchor)
        self._anchors.add(anchor)

    def _tagged(self, prefix: Prefix, group: int, ends: range) -> list[int]:
        """The blocks that end there, or none unless all have tags."""
        blocks = []
        for end in ends:
            block = self._find(prefix.hash(end), group)
            if block is None or not self._keys.get(block):
                return []
            blocks.append(block)
        return blocks

    def _withdraw(self, anchor: int) -> None:
        for block in self._needs.pop(anchor):
            self._resting_on[block].remove(anchor)
            if not self._resting_on[block]:
                del self._resting_on[block]
        self._anchors.remove(anchor)
