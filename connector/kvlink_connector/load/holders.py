"""What a scheduler knows of its peers' caches. The sidecar client's thread keeps it up to date."""

import functools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvlink_connector.load.speed import Way
from kvlink_connector.wire.prefixes import Geometry, Prefix
from kvlink_proto.summaries import ANCHOR_BYTES
from kvlink_proto.v1.engine_pb2 import Summary


@dataclass(eq=False)
class Holder:
    incarnation: str
    anchors: set[int] = field(default_factory=set)
    seconds_per_token: float = 0.0  # Of its own prefills.
    way: Way = field(default_factory=Way)

    def ends(
        self, geometry: Geometry, anchor: Callable[[int, bool], int], start: int, limit: int
    ) -> Iterator[int]:
        """Where a fetch from `start` could end, the furthest first."""
        if geometry.full:
            place = start - start % geometry.stride + geometry.stride
            while place <= limit and anchor(place, False) in self.anchors:
                place += geometry.stride
            limit = min(limit, place - geometry.unit)
        places = range(limit, start, -geometry.unit)
        return (place for place in places if anchor(place, True) in self.anchors)


class Holders:
    def __init__(self) -> None:
        self._holders: dict[str, Holder] = {}

    def __bool__(self) -> bool:
        return bool(self._holders)

    def clear(self) -> None:
        self._holders.clear()

    def on_summary(self, summary: Summary) -> None:
        if summary.whole and not summary.added:
            self._holders.pop(summary.incarnation, None)
            return
        holder = self._holders.get(summary.incarnation) or Holder(summary.incarnation)
        holder.seconds_per_token = summary.seconds_per_token
        if summary.whole:
            holder.anchors = set(_anchors(summary.added))
        else:
            holder.anchors.update(_anchors(summary.added))
            holder.anchors.difference_update(_anchors(summary.removed))
        self._holders[summary.incarnation] = holder

    def having(self, prefix: Prefix, start: int, limit: int) -> dict[Holder, int]:
        """How far each could take this prefix beyond `start`."""
        geometry, anchor = prefix.geometry, functools.cache(prefix.anchor)
        holders = list(self._holders.values())
        if geometry.full:  # Most prompts are new to most peers, which one look at each shows.
            first = min(limit, start - start % geometry.stride + geometry.stride)
            signs = [anchor(at, True) for at in range(first, start, -geometry.unit)]
            signs.append(anchor(first, False))
            holders = [holder for holder in holders if not holder.anchors.isdisjoint(signs)]
        ends = (
            (holder, next(holder.ends(geometry, anchor, start, limit), 0)) for holder in holders
        )
        return {holder: end for holder, end in ends if end}


def _anchors(packed: bytes) -> array:  # type: ignore[type-arg]
    return array("Q", packed[: len(packed) - len(packed) % ANCHOR_BYTES])
