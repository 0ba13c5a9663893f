"""Checks of shared prefixes. What fails here costs time, and no request. Sans-IO."""

from collections.abc import Iterator

from kvlink_proto.metrics import PREFIX_TOKENS
from kvlink_proto.pairing import meant_to_pair, obstacle, origin, shares_prefixes
from kvlink_proto.v1.admin_pb2 import ENGINE_STATE_READY, Finding
from kvlink_proto.v1.engine_pb2 import LOAD_RESULT_UNFETCHED
from kvlink_proto.v1.record_pb2 import ROLE_REPLICA, EngineEntry, Profile
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.core.totals import WINDOW
from kvlink_sidecar.doctor.findings import advice, fault

CHECK = "prefixes"
FAILURES_TOLERATED = 2  # A holder may evict a prefix in mid-read, and one can have many tokens.
AGREE = "unless an update is under way, make the two agree"


def of_engines(node: Node) -> Iterator[Finding]:
    """Only advice, since the first and the last engine of a rolling update have it too."""
    ready = [e for e in node.directory.engines.values() if e.state == ENGINE_STATE_READY]
    for own in (engine.entry for engine in ready if engine.scheduler_node == node.name):
        name = f"engine {own.engine_id!r}"
        if own.profile.unshared:
            remedy = "mend that, or set kvlink_share_prefixes to false; it serves either way"
            yield advice(CHECK, f"{name} shares no prefixes: {own.profile.unshared}", remedy)
        elif own.profile.fetches and origin(own.profile):
            peers = [engine.entry for engine in ready if _could_offer(engine.entry, own)]
            if peers and not any(shares_prefixes(own.profile, peer.profile) for peer in peers):
                why = difference(own, min(peers, key=lambda peer: peer.engine_id))
                yield advice(CHECK, f"{name} can fetch prefixes from no peer: {why}", AGREE)
        elif own.profile.role == ROLE_REPLICA and origin(own.profile):
            cause = f"{name} only offers prefixes, as vLLM cannot load KV into a pipeline"
            yield advice(CHECK, cause, "for it to fetch them too, use tensor parallelism")


def of_fetches(node: Node, now: float) -> Iterator[Finding]:
    if node.loads.count(LOAD_RESULT_UNFETCHED, now - WINDOW) <= FAILURES_TOLERATED:
        return
    tokens = node.totals.lately(PREFIX_TOKENS.name, now)
    if tokens["failed"] > tokens["loaded"]:
        yield fault(
            CHECK,
            f"{tokens['failed']} of {tokens['failed'] + tokens['loaded']} tokens that peers had "
            f"cached did not come in the last {WINDOW / 60:g} minutes, and were computed. "
            f"The latest cause: {node.totals.causes.get('unfetched', 'none was given')}",
            "see `kvlink links`; `kvlink loads --all` lists each fetch with its cause",
        )


def difference(reader: EngineEntry, holder: EngineEntry) -> str:
    """Why one cannot fetch from the other."""
    for entry in reader, holder:
        if not origin(entry.profile):
            off = "its weights are unknown" if entry.profile.prefix_scheme else "that is turned off"
            return f"{entry.engine_id!r} shares none: {entry.profile.unshared or off}"
    ours, theirs = _stated(reader.profile), _stated(holder.profile)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            one, other = (side.get(name, "the default") for side in (ours, theirs))
            return f"{reader.engine_id!r} has {name} {one!r}, and {holder.engine_id!r} {other!r}"
    return f"{reader.engine_id!r} only offers its own"


def _stated(profile: Profile) -> dict[str, str]:
    """The most telling first."""
    return {
        "pool": profile.pool,
        "weights": profile.weights,
        "quantization": profile.quantization or "none",
        "KVLink's wire version": str(profile.wire_version),
        **dict(sorted({**profile.traits, **profile.config, **profile.settings}.items())),
        "the prefix scheme (block size, KV layout, hash, PYTHONHASHSEED)": profile.prefix_scheme,
        "compatibility_hash": profile.layout_hash,
    }


def _could_offer(peer: EngineEntry, own: EngineEntry) -> bool:
    """One that shares none says so itself, and a pair that cannot work has a fault of its own."""
    theirs, ours = peer.profile, own.profile
    return (
        peer is not own
        and (peer.served_model, theirs.pool) == (own.served_model, ours.pool)
        and bool(theirs.prefix_scheme)
        and not (meant_to_pair(theirs, ours) and obstacle(theirs, ours))
    )
