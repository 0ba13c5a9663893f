"""Checks for engines that are up, have no broken link, and still load no KV. Sans-IO."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from kvlink_proto.metrics import LEASE_RELEASES, READS, WITHOUT_PARAMS
from kvlink_proto.pairing import meant_to_pair, obstacle
from kvlink_proto.v1.admin_pb2 import EngineState, Finding
from kvlink_proto.v1.record_pb2 import EngineEntry, Profile, Role
from kvlink_proto.v1.serving_pb2 import FeedReport
from kvlink_sidecar.core.node import SILENT_WORKER, Node
from kvlink_sidecar.core.pulses import HUNG_AFTER
from kvlink_sidecar.core.totals import WINDOW
from kvlink_sidecar.doctor.findings import advice, fault, some_of
from kvlink_sidecar.feeds.serving.terms import DECODE, NO_PREFILLER, PREFILL, REPLICA

# An engine shows only once its model is loaded, so its mate may be this much later.
STARTING_FOR = 600.0
FEED_PATIENCE = 60.0
# These three are as in the alerts. A client that hangs up between the legs lets a lease expire.
FAILURES_TOLERATED, BAD_SHARE_TOLERATED, EXPIRED_SHARE_TOLERATED = 2, 0.05, 0.02
BARE_REQUESTS_TOLERATED = 20
_LATELY = f"in the last {WINDOW / 60:g} minutes"
_REMEDIES = {
    "failed": "see `kvlink links`, and check that the router pairs only engines that are linked",
    "stale": "raise kv_lease_duration, or find out why the router delays or repeats requests",
    "refused": "mend any fault `differs` that `kvlink doctor --all` finds; with none, "
    "check that the router passes the prompt and kv_transfer_params on unchanged",
}


def of_engines(node: Node, now: float, excused: Collection[str] = ()) -> Iterator[Finding]:
    """`excused` are the sessions of decoders in whose model and pool other engines move KV."""
    kinds = _kinds(node) if node.agents.schedulers else []
    schedulers = node.agents.schedulers.items()
    hung = {entry.engine_id: SILENT_WORKER for entry in node.silent_workers()}
    hung |= {e.engine_id: why for s, e in schedulers if (why := node.pulses.fault(s, HUNG_AFTER))}
    for engine_id, why in hung.items():
        yield fault("hung", f"engine {engine_id!r} hangs: {why}", "see its log, and restart it")
    for session, entry in schedulers:
        name, arrival = f"engine {entry.engine_id!r}", node.arrivals[session]
        for warning in arrival.warnings:
            yield advice("settings", f"{name}: {warning}", "correct it, and restart the engine")
        engine = node.directory.engines.get(entry.incarnation)
        if engine is None or not engine.vouched_for:
            continue
        if engine.state == EngineState.ENGINE_STATE_DRAINING:
            remedy = "stop it, or put it back with `kvlink drain --undo`"
            yield advice("draining", f"{name} is draining", remedy)
            continue
        if entry.profile.role == Role.ROLE_REPLICA:  # It needs no mate, and gets no params.
            continue
        reads = node.totals.of_session(session, READS.name)
        if not entry.stock_peers:
            overdue = bool(reads) or now - arrival.at > STARTING_FOR
            yield from _unpaired(engine.entry, kinds, node, overdue)
        has_mate = entry.stock_peers or any(_mates(entry.profile, k[0].profile) for k in kinds)
        if has_mate and session not in excused and (bare := bypassing(node, session)):
            yield fault(
                "bypassed",
                f"{name} has computed all its {bare} prompts itself: none had KV to load",
                "put the router in prefill/decode mode, and have it pass kv_transfer_params on",
            )


def bypassing(node: Node, session: str) -> int:
    """How many requests a decoder has had, if they are many and none had KV to load."""
    bare = node.totals.of_session(session, WITHOUT_PARAMS.name)
    loads = node.totals.of_session(session, READS.name)
    return bare if bare > BARE_REQUESTS_TOLERATED and not loads else 0


def moving_kv(node: Node, now: float) -> list[str]:
    """The incarnations here that have loaded KV or had it read, if that still happens here."""
    return [
        entry.incarnation
        for metric, label in ((READS, "ok"), (LEASE_RELEASES, "read"))
        if node.totals.lately(metric.name, now)[label]
        for session, entry in node.agents.schedulers.items()
        if node.totals.of_session(session, metric.name, label)
    ]


def kin(node: Node, own: EngineEntry) -> dict[str, str]:
    """By incarnation, the node of each engine that has the same model and pool."""
    return {
        incarnation: engine.scheduler_node
        for incarnation, engine in node.directory.engines.items()
        if engine.vouched_for
        and engine.entry.profile.pool == own.profile.pool
        and engine.entry.served_model == own.served_model
    }


def of_loads(node: Node, now: float) -> Iterator[Finding]:
    reads = node.totals.lately(READS.name, now)
    bad = {result: count for result, count in reads.most_common() if result != "ok" and count}
    if (count := sum(bad.values())) > max(FAILURES_TOLERATED, BAD_SHARE_TOLERATED * reads.total()):
        commonest = next(iter(bad))
        cause = node.totals.causes.get(commonest, "its connector is too old to give a cause")
        yield fault(
            "loads",
            f"{count} of {reads.total()} loads came to nothing {_LATELY}, so their prompts were "
            f"computed again or got an error. The latest that counted as {commonest}: {cause}",
            f"{_REMEDIES[commonest]}; `kvlink loads --all` lists each load with its cause",
        )
    ended = node.totals.lately(LEASE_RELEASES.name, now)
    if ended["expired"] > max(FAILURES_TOLERATED, EXPIRED_SHARE_TOLERATED * ended.total()):
        yield fault(
            "leases",
            f"{ended['expired']} of {ended.total()} leases expired unread {_LATELY}",
            "check that the router passes kv_transfer_params whole to a decoder, "
            "and within kv_lease_duration",
        )


def of_feeds(node: Node, now: float) -> Iterator[Finding]:
    for report in node.feeds.reports():
        yield from _nothing_offered(report, node.missing_roles(report))
        for reported in (snag for snag in report.snags if snag.cause != NO_PREFILLER):
            judge = fault if reported.urgent or reported.seconds >= FEED_PATIENCE else advice
            remedy = "start the router if it is down, or mend or restart the engine that this names"
            yield judge("feed", f"the feed for {report.router}: {reported.cause}", remedy)
    routed = any(entry.http_address for entry in node.agents.schedulers.values())
    if routed and node.feeds.none_since is not None and now - node.feeds.none_since < WINDOW:
        cause = "the last feed has stopped, so no router hears of this node's engines"
        yield fault("feed", cause, "start `kvlink feed` again, unless the routers now do without")


def _nothing_offered(report: FeedReport, roles: Sequence[str]) -> Iterator[Finding]:
    words = {PREFILL: "prefiller", DECODE: "decoder", REPLICA: "replica"}
    if missing := [words[role] for role in roles]:
        what = " and no ".join(missing) if report.engines else "engine"
        if any(snag.cause == NO_PREFILLER for snag in report.snags):
            what += ", so the decoders prefill too"
        left_out = [f"{at} ({s.reason})" for at, s in report.engines.items() if s.reason]
        yield fault(
            "serving",
            f"the feed for {report.router} offers no {what}"
            + f". It leaves out {some_of(left_out)}" * bool(left_out),
            "start one, or `kvlink drain --undo` one; `kvlink events --all` shows what has ended",
        )


def _unpaired(
    own: EngineEntry, kinds: Sequence[Sequence[EngineEntry]], node: Node, overdue: bool
) -> Iterator[Finding]:
    """Only advice while its peer may still be starting, unless both roles have a lone engine."""
    ours = own.profile
    others = [kind[0] if kind[0] is not own else kind[-1] for kind in kinds]
    others = [other for other in others if other is not own]
    if any(_mates(ours, other.profile) for other in others):
        return
    decodes = ours.role != Role.ROLE_KV_PRODUCER
    role, other_role = ("decoder", "prefiller") if decodes else ("prefiller", "decoder")
    cause = f"the {role} {own.engine_id!r} has no link"
    opposite = [e for e in others if (e.profile.serves if decodes else e.profile.reads)]
    if not opposite:
        if overdue and not (node.feeds.hosts and own.http_address):  # Or the feed says so.
            remedy = f"start a {other_role}, check its kv_role, and run `kvlink doctor` on its node"
            yield fault("unpaired", f"{cause}, as no {other_role} is known here", remedy)
        return
    left_over = [
        e
        for e in opposite
        if not e.stock_peers and not any(_mates(e.profile, k[0].profile) for k in kinds if k != [e])
    ]
    nearest = min(left_over or opposite, key=lambda e: (e.profile.model != ours.model, e.engine_id))
    pair = (ours, nearest.profile) if decodes else (nearest.profile, ours)
    why = obstacle(*pair) or "their models have different names"
    starting = bool(node.directory.unclaimed())
    yield (fault if overdue or (left_over and not starting) else advice)(
        "unpaired",
        f"{cause}, although the {other_role} {nearest.engine_id!r} is up: {why}",
        f"give both the same model and kvlink_pool, or start a {other_role} that has them",
    )


def _mates(one: Profile, other: Profile) -> bool:
    return meant_to_pair(one, other) or meant_to_pair(other, one)


def _kinds(node: Node) -> list[list[EngineEntry]]:
    """The engines, grouped by all that makes mates. A large fleet has few groups."""
    kinds = defaultdict(list)
    for engine in node.directory.engines.values():
        its = engine.entry.profile
        kind = its.role, its.reads, its.serves, its.pool, its.model, its.weights
        kinds[kind].append(engine.entry)
    return list(kinds.values())
