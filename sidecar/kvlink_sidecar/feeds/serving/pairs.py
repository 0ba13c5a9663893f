"""Which prefillers and decoders a router may pair at will. Sans-IO.

Every choice here follows from the input alone, so that two feeds for one router choose alike.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator

import networkx

from kvlink_proto.pairing import obstacle
from kvlink_proto.v1.record_pb2 import Profile

Pair = tuple[str, str]  # A decoder and a prefiller.


@functools.lru_cache(maxsize=4096)
def kind_obstacle(decoder: bytes, prefiller: bytes) -> str | None:
    return obstacle(Profile.FromString(decoder), Profile.FromString(prefiller))


def groups(decoders: set[bytes], prefillers: set[bytes]) -> Iterator[tuple[str, set[bytes]]]:
    """The sets of kinds that pair, each with a name that outlasts its members."""
    graph = networkx.Graph((d, p) for d in decoders for p in prefillers if not kind_obstacle(d, p))
    for kinds in networkx.connected_components(graph):
        yield min(map(_name, kinds & prefillers)), kinds


@functools.lru_cache(maxsize=16)
def fewest_to_leave_out(
    broken: frozenset[Pair], decoders: frozenset[str], prefillers: frozenset[str]
) -> frozenset[str] | None:
    """So that no broken pair is left, and both roles are. None if no pair works."""
    cover = _cover(broken)
    if decoders - cover and prefillers - cover:
        return cover
    # Then some pair that works must stay, and all that either side cannot pair with must go.
    foes_of_decoders = {d: frozenset(p for x, p in broken if x == d) for d in decoders}
    foes_of_prefillers = {p: frozenset(d for d, x in broken if x == p) for p in prefillers}
    forced = {
        ours | foes_of_prefillers[p]
        for ours in set(foes_of_decoders.values())
        for p in prefillers - ours
    }
    options = (out | _cover(pair for pair in broken if out.isdisjoint(pair)) for out in forced)
    return min(options, key=lambda o: (len(o), len(o & decoders), sorted(o)), default=None)


def _cover(broken: Iterable[Pair]) -> frozenset[str]:
    """Of the smallest, the one with most prefillers: a decoder's requests last far longer."""
    pairs = list(broken)
    graph, prefillers = networkx.Graph(pairs), {prefiller for _, prefiller in pairs}
    matching = networkx.bipartite.maximum_matching(graph, prefillers)
    return frozenset(networkx.bipartite.to_vertex_cover(graph, matching, prefillers))


def _name(kind: bytes) -> str:
    """Feeds of two releases can serve one router, so the name must not change between releases.

    The layout hash tells wire versions apart.
    """
    profile = Profile.FromString(kind)
    deciding = Profile(
        weights=profile.weights,
        layout_hash=profile.layout_hash,
        settings=profile.settings,
        config=profile.config,
    )
    return hashlib.sha256(deciding.SerializeToString(deterministic=True)).hexdigest()[:16]
