"""Which prefillers and decoders a router may pair at will. Sans-IO.

Every choice here follows from the input alone, so that two feeds for one router choose alike.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvlink_proto.pairing import obstacle
from kvlink_proto.v1.record_pb2 import Profile

Kinds = frozenset[bytes]  # Of the engines behind one API.
ByKinds = Mapping[Kinds, list[str]]  # Addresses.
Links = Mapping[str, Mapping[str, str]]  # Reasons, by the address of either end and of the other.


class Group(NamedTuple):
    """Each of its decoders can pair with each of its prefillers."""

    name: str  # It outlasts the members.
    prefillers: list[str]
    decoders: list[str]

    @property
    def size(self) -> int:
        return len(self.prefillers) + len(self.decoders)


@functools.lru_cache(maxsize=1 << 16)
def obstacle_between(decoder: Kinds, prefiller: Kinds) -> str | None:
    pairs = ((_profile(d), _profile(p)) for d in sorted(decoder) for p in sorted(prefiller))
    return next(filter(None, (obstacle(*pair) for pair in pairs)), None)


def groups(prefillers: ByKinds, decoders: ByKinds) -> Iterator[Group]:
    """The largest first. A lenient decoder could be in several, and is in the first."""
    reads = {d: frozenset(p for p in prefillers if not obstacle_between(d, p)) for d in decoders}
    while options := set(reads.values()) - {frozenset()}:
        found = {
            sources: Group(
                min(map(name_of, sources)),
                [address for p in sources for address in prefillers[p]],
                [address for d in reads if sources <= reads[d] for address in decoders[d]],
            )
            for sources in options
        }
        taken, group = max(found.items(), key=lambda item: _rank(item[1]))
        yield group
        # A router tells groups apart by their names alone.
        gone = taken | {p for p in prefillers if name_of(p) == group.name}
        reads = {d: sources - gone for d, sources in reads.items() if not taken <= sources}


def keep_apart(group: Group, barred: Links) -> dict[str, str]:
    """Those to leave out so that no barred pair stays, with the reasons. It empties no role."""
    sides = set(group.prefillers), set(group.decoders)
    foes = [{a: barred[a].keys() & sides[1 - n] for a in sides[n] & barred.keys()} for n in (0, 1)]
    left_out = {}
    while shares := [
        (len(its) / len(sides[1 - side]), -side, address)
        for side in (0, 1)
        for address, its in foes[side].items()
        if its and len(sides[side]) > 1
    ]:
        _, negated, address = max(shares)
        sides[side := -negated].remove(address)
        left_out[address] = barred[address][min(foes[side][address])]
        for other in foes[side].pop(address):
            foes[1 - side][other].remove(address)
    return {} if any(foes[0].values()) else left_out


def _rank(group: Group) -> tuple[int, int, str, list[str]]:
    return group.size, len(group.decoders), group.name, sorted(group.prefillers)


@functools.lru_cache(maxsize=4096)
def name_of(kinds: Kinds) -> str:
    """Feeds of two releases can serve one router, so the name must not change between releases.

    The layout hash tells wire versions apart.
    """
    deciding = (
        Profile(weights=p.weights, layout_hash=p.layout_hash, settings=p.settings, config=p.config)
        for p in map(_profile, kinds)
    )
    digests = (hashlib.sha256(p.SerializeToString(deterministic=True)) for p in deciding)
    return min(digest.hexdigest()[:16] for digest in digests)


def _profile(kind: bytes) -> Profile:
    return Profile.FromString(kind)
