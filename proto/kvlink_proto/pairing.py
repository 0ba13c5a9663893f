"""Which engines may pair. Sidecars plan links by this, and workers check it before each load."""

import hashlib
from collections.abc import Iterator, Sequence

from kvlink_proto.v1.record_pb2 import Profile

# Weights that nothing vouches for. They equal no others, not even other unknown ones.
UNKNOWN_WEIGHTS = "unknown"
IN_MEMORY = "memory:"  # Before the checksum of weights that have no other name.
RANKS_DIFFER = "its ranks have different weights"
DEFAULT = "the default"

_Field = tuple[str, str, str]  # How it differs, in words; the reader's value; the source's.


def meant_to_pair(reader: Profile, source: Profile) -> bool:
    return (
        reader.reads
        and source.serves
        and reader.pool == source.pool
        and (reader.model == source.model or same_weights(reader, source))
    )


def shares_prefixes(reader: Profile, source: Profile) -> bool:
    return reader.fetches and origin(reader) == origin(source) != ""


def origin(profile: Profile) -> str:
    """Equal for engines whose cached blocks can stand in for each other. Empty if it shares none.

    No request has asked for such a load, so neither leniency nor another quantisation is allowed.
    """
    if not profile.prefix_scheme or profile.weights in ("", UNKNOWN_WEIGHTS):
        return ""
    names = profile.pool, profile.weights, profile.quantization, profile.layout_hash
    fields = sorted(profile.settings.items()), sorted(profile.config.items())
    return hashlib.sha256(ascii((names, fields, profile.prefix_scheme)).encode()).hexdigest()[:32]


def same_weights(one: Profile, other: Profile) -> bool:
    """Where one side has only a checksum of its weights, that is compared with the other's."""
    if {one.weights, other.weights} & {"", UNKNOWN_WEIGHTS}:
        return False
    return one.weights in (other.weights, other.weights_name) or other.weights == one.weights_name


def as_one_engine(ranks: Sequence[Profile]) -> Sequence[Profile]:
    """Takes the profiles of an engine's ranks in order, and gives each the weights of the whole."""
    checksums = [rank.weights_name for rank in ranks]
    checksum = checksums[0] if all(checksums) else ""
    if checksum and len(ranks) > 1:
        checksum = IN_MEMORY + hashlib.sha256(" ".join(checksums).encode()).hexdigest()[:32]
    stated = {checksum if rank.weights == rank.weights_name else rank.weights for rank in ranks}
    error = next((rank.weights_error for rank in ranks if rank.weights_error), "")
    if checksum and checksum in stated:  # A write may have reached only some of the ranks.
        weights = checksum
    elif len(stated) == 1:
        (weights,) = stated
    else:
        weights, checksum, error = UNKNOWN_WEIGHTS, "", error or RANKS_DIFFER
    for rank in ranks:
        rank.weights, rank.weights_name, rank.weights_error = weights, checksum, error
    return ranks


def obstacle(reader: Profile, source: Profile) -> str | None:
    """Why the reader must not load the source's KV, naming the first field that differs."""
    for difference, ours, theirs in _differences(reader, source):
        return f"{difference}: the decoder has {ours!r} and the prefiller {theirs!r}"
    return None


def _differences(reader: Profile, source: Profile) -> Iterator[_Field]:
    yield from _compare("pool", reader.pool, source.pool)
    yield from _compare("KVLink's wire version", str(reader.wire_version), str(source.wire_version))
    if not reader.lenient:
        yield from _by_weights(reader, source)


def _by_weights(reader: Profile, source: Profile) -> Iterator[_Field]:
    if not same_weights(reader, source):
        yield _how_weights_differ(reader, source), reader.weights, source.weights
    if reader.layout_hash != source.layout_hash:
        yield from _traits(reader, source)
    if reader.config and source.config:
        for name in sorted({*reader.config, *source.config}):
            ours, theirs = (side.config.get(name, DEFAULT) for side in (reader, source))
            yield from _compare(name, ours, theirs)
    for name in sorted(set(reader.settings) & set(source.settings)):
        yield from _compare(name, reader.settings[name], source.settings[name])
    yield from _compare("compatibility_hash", reader.layout_hash, source.layout_hash)


def _how_weights_differ(reader: Profile, source: Profile) -> str:
    if UNKNOWN_WEIGHTS in (reader.weights, source.weights):
        return "weights cannot be compared"
    if reader.model != source.model:
        return "model differs, and so do the weights"
    if any(side.weights.startswith(IN_MEMORY) for side in (reader, source)):
        return "weights differ, or the layouts in which they were compared"
    return "weights differ"


def _traits(reader: Profile, source: Profile) -> Iterator[_Field]:
    for name, ours in sorted(reader.traits.items()):
        yield from _compare(name, ours, source.traits.get(name, ""))


def _compare(name: str, ours: str, theirs: str) -> Iterator[_Field]:
    if ours != theirs:
        yield f"{name} differs", ours, theirs
