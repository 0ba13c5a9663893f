"""Checks of what clients get, although KV moves as it should. Sans-IO."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from kvlink_proto.v1.admin_pb2 import ENGINE_STATE_READY, Finding
from kvlink_proto.v1.engine_pb2 import Activity
from kvlink_proto.v1.record_pb2 import ROLE_REPLICA, EngineEntry
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor.findings import advice, fault

CRASHES_TOLERATED, CRASHES_WITHIN = 2, 3600.0
ONE_CRASH = 10.0  # The data-parallel ranks of a server end together.
FAR_SLOWER, NOTICEABLE = 4, 0.05
# A client feels these only between engines of one role, and the others between any.
_BY_ROLE = "max-model-len", "reasoning-parser"


def of_crashes(node: Node, now: float) -> Iterator[Finding]:
    own = (e for e in node.events.grave if e.node == node.name and now - e.at < CRASHES_WITHIN)
    count, last = 0, None
    for crash in own:
        count, last = count + (last is None or crash.at - last.at > ONE_CRASH), crash
    if last and count > CRASHES_TOLERATED:
        yield fault(
            "crashes",
            f"engines on this node have crashed {count} times within an hour. "
            f"The latest was {last.subject}: {last.cause}",
            "`kvlink events` has the times: look there in the engine's log and in `dmesg`",
        )


def of_settings(node: Node) -> Iterator[Finding]:
    """Of two that differ, it names the one that has the rarer value."""
    everyone = [e.entry for e in node.directory.engines.values() if e.state == ENGINE_STATE_READY]
    tallies: dict[object, Counter[str]] = defaultdict(Counter)
    examples: dict[tuple[object, str], str] = {}
    for entry in everyone:
        for flag, value in entry.api.items():
            tallies[group := _group(entry, flag)][value] += 1
            examples[group, value] = entry.engine_id
    local = {entry.incarnation for entry in node.agents.schedulers.values()}
    for own in (entry for entry in everyone if entry.incarnation in local):
        for flag, value in sorted(own.api.items()):
            tally = tallies[group := _group(own, flag)]
            if rivals := [v for v, count in tally.items() if v != value and count >= tally[value]]:
                usual = max(rivals, key=tally.__getitem__)
                yield fault(
                    "differs",
                    f"engine {own.engine_id!r} has --{flag} {value}, and "
                    f"{examples[group, usual]!r} has {usual}, so a request may work on only one",
                    f"give both the same --{flag}, or keep them apart with --pool",
                )
        if node.feeds.hosts and own.http_address:
            yield from _misnamed(own, everyone)


def peers_to_time(node: Node, now: float) -> set[str]:
    """The nodes of the engines whose steps can be compared with those here."""
    kinds = {_kind(entry) for entry, _ in _timed(node, now)}
    engines = node.directory.engines.values() if kinds else ()
    return {e.scheduler_node for e in engines if e.vouched_for and _kind(e.entry) in kinds}


def of_speed(node: Node, now: float, activity: Mapping[str, Activity]) -> Iterator[Finding]:
    """`activity` is by incarnation. Only steps of one kind are compared, so load does not count."""
    engines = node.directory.engines
    for own, steps in _timed(node, now):
        peers = [
            its.step_seconds
            for life, its in activity.items()
            if life != own.incarnation and life in engines
            if _kind(engines[life].entry) == _kind(own)
        ]
        usual = {kind: [peer[kind] for peer in peers if kind in peer] for kind in steps}
        ours = sum(steps[kind] for kind, times in usual.items() if times)
        theirs = sum(median(times) for times in usual.values() if times)
        if ours > max(FAR_SLOWER * theirs, theirs + NOTICEABLE):
            yield fault(
                "slow",
                f"engine {own.engine_id!r} takes {ours / theirs:.0f} times as long as its peers "
                "for the same prefills",
                "look on its node for a CPU limit, a busy neighbour, or a throttled GPU "
                "(`nvidia-smi -q -d PERFORMANCE`); meanwhile `kvlink drain` it",
            )


def _misnamed(own: EngineEntry, everyone: Sequence[EngineEntry]) -> Iterator[Finding]:
    """A replica may have a name of its own on purpose, but half of a pair cannot."""
    pool, weights = own.profile.pool, own.profile.weights
    twins = (e for e in everyone if (e.profile.pool, e.profile.weights) == (pool, weights))
    names = Counter(twin.served_model for twin in twins)
    if names.pop(own.served_model) == 1 and names:
        yield (advice if own.profile.role == ROLE_REPLICA else fault)(
            "differs",
            f"only engine {own.engine_id!r} serves the name {own.served_model!r}, and others with "
            f"its weights serve {names.most_common(1)[0][0]!r}, so their feed does not offer it",
            "give it their --served-model-name, or another --pool",
        )


def _timed(node: Node, now: float) -> Iterator[tuple[EngineEntry, Mapping[str, float]]]:
    for session, entry in node.agents.schedulers.items():
        if (activity := node.pulses.activity(session, now)) and activity.step_seconds:
            yield entry, activity.step_seconds


def _group(entry: EngineEntry, flag: str) -> object:
    """Equal for engines that one router uses, and among which this flag must agree."""
    role = entry.profile.role
    side = role if flag in _BY_ROLE else role == ROLE_REPLICA
    return entry.served_model, entry.profile.pool, flag, side


def _kind(entry: EngineEntry) -> object:
    profile = entry.profile
    return profile.pool, profile.role, profile.weights, profile.quantization, len(entry.ranks)
