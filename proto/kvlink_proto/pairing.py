"""Which engines may pair. Sidecars plan links by this, and workers check it before each load."""

from collections.abc import Iterator

from kvlink_proto.v1.record_pb2 import Profile

# Weights that nothing vouches for. They equal no others, not even other unknown ones.
UNKNOWN_WEIGHTS = "unknown"
DEFAULT = "the default"

_Field = tuple[str, str, str]  # How it differs, in words; the reader's value; the source's.


def meant_to_pair(reader: Profile, source: Profile) -> bool:
    return (
        reader.reads
        and source.serves
        and reader.pool == source.pool
        and (reader.model == source.model or same_weights(reader, source))
    )


def same_weights(one: Profile, other: Profile) -> bool:
    """Where one side has only a name for its weights, the other's name is compared with that."""
    if {one.weights, other.weights} & {"", UNKNOWN_WEIGHTS}:
        return False
    return one.weights in (other.weights, other.weights_name) or other.weights == one.weights_name


def obstacle(reader: Profile, source: Profile) -> str | None:
    """Why the reader must not load the source's KV, naming the first field that differs."""
    for difference, ours, theirs in _differences(reader, source):
        return f"{difference}: the decoder has {ours!r} and the prefiller {theirs!r}"
    return None


def _differences(reader: Profile, source: Profile) -> Iterator[_Field]:
    yield from _compare("pool", reader.pool, source.pool)
    yield from _compare("KVLink's wire version", _wire_version(reader), _wire_version(source))
    if not (reader.weights and source.weights):
        yield "an engine states no weights", reader.weights, source.weights
    if not reader.lenient:
        yield from _by_weights(reader, source)


def _wire_version(profile: Profile) -> str:
    return str(profile.wire_version or 1)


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
    names = {reader.weights_name, source.weights_name}
    if "" not in names and len({name.partition("@")[2] for name in names}) > 1:
        return "revision differs, and so do the weights"
    return "weights differ"


def _traits(reader: Profile, source: Profile) -> Iterator[_Field]:
    for name, ours in sorted(reader.traits.items()):
        yield from _compare(name, ours, source.traits.get(name, ""))


def _compare(name: str, ours: str, theirs: str) -> Iterator[_Field]:
    if ours != theirs:
        yield f"{name} differs", ours, theirs
