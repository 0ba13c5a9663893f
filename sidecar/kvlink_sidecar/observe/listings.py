"""What a node knows, in the shape that the tool and the metrics show."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from google.protobuf.descriptor import EnumDescriptor

from kvlink_proto import transports, word
from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_proto.v1.admin_pb2 import EngineState, LeaseState, LinkInfo, NodeState
from kvlink_proto.v1.engine_pb2 import Activity, LinkState
from kvlink_proto.v1.record_pb2 import AgentState
from kvlink_proto.v1.serving_pb2 import Fleet
from kvlink_sidecar.core.agents import Agent
from kvlink_sidecar.core.node import Node

_STARTING = EngineState.ENGINE_STATE_STARTING
_BEST_TO_WORST = (
    LinkState.LINK_STATE_READY,
    LinkState.LINK_STATE_CONNECTING,
    LinkState.LINK_STATE_CLOSING,
    LinkState.LINK_STATE_STALLED,
    LinkState.LINK_STATE_FAILED,
    LinkState.LINK_STATE_INCOMPATIBLE,
)


def nodes(node: Node) -> list[admin.NodeInfo]:
    rows = [
        admin.NodeInfo(name=member.record.node, address=member.record.address, state=member.state)
        for member in node.gossip.everyone()
    ]
    return sorted(rows, key=lambda row: row.name)


def engines(node: Node) -> list[admin.EngineInfo]:
    rows = [
        admin.EngineInfo(
            engine_id=engine.entry.engine_id,
            role=engine.entry.profile.role,
            state=engine.state,
            nodes=engine.nodes,
            pool=engine.entry.profile.pool,
            model=engine.entry.profile.model,
            incarnation=incarnation,
            weights=engine.entry.profile.weights,
            http_address=engine.entry.http_address,
            scheme=engine.entry.scheme,
            served_model=engine.entry.served_model,
        )
        for incarnation, engine in node.directory.engines.items()
    ]
    heads = {w.engine_id: w for w, _ in node.directory.unclaimed_workers() if w.http_address}
    for engine_id, homes in _unlisted(node).items():
        row = admin.EngineInfo(engine_id=engine_id, state=_STARTING, nodes=sorted(homes))
        if head := heads.get(engine_id):
            row.http_address, row.scheme = head.http_address, head.scheme
        rows.append(row)
    return sorted(rows, key=lambda row: (row.engine_id, row.state))


def agents(node: Node) -> list[admin.AgentInfo]:
    rows = [
        admin.AgentInfo(
            name=agent.entry.agent_name,
            engine_id=agent.entry.engine_id,
            tp_rank=agent.entry.tp_rank,
            pp_rank=agent.entry.pp_rank,
            state=agent.entry.state,
            backends=agent.settings.backends,
            progress_delay_seconds=agent.settings.progress_delay_us / 1e6,
        )
        for agent in _latest(node)
    ]
    return sorted(rows, key=lambda row: row.name)


def links(node: Node, engine_id: str = "") -> list[LinkInfo]:
    """With an engine id, only those from or to it."""
    by_incarnation: dict[str, list[LinkInfo]] = defaultdict(list)
    for reader in node.planner.readers.values():
        for incarnation, link in (reader.links | reader.incompatible).items():
            if engine_id in ("", reader.engine_id, link.engine_id):
                row = LinkInfo(
                    decoder=reader.engine_id,
                    prefiller=link.engine_id,
                    state=link.state,
                    reason=link.reason or link.failure,
                    cause=link.cause if link.reason else link.failure_cause,
                    probe_seconds=link.probe_seconds,
                    transport=link.path.transport or transports.UNKNOWN,
                    transport_chosen=link.path.chosen,
                    bytes_per_second=link.path.bytes_per_second or None,
                    bandwidth_is_firm=link.path.firm,
                    ipc_obstacle=link.path.ipc_obstacle,
                    for_prefixes=link.for_prefixes,
                )
                by_incarnation[incarnation].append(row)
    rows = [row for workers in by_incarnation.values() for row in worst_of_each_pair(workers)]
    return sorted(rows, key=lambda row: (row.decoder, row.prefiller))


def worst_of_each_pair(rows: Iterable[LinkInfo]) -> list[LinkInfo]:
    by_pair = defaultdict(list)
    for row in rows:
        by_pair[row.decoder, row.prefiller].append(row)
    return [_worst(by_pair[pair]) for pair in sorted(by_pair)]


def _worst(workers: Sequence[LinkInfo]) -> LinkInfo:
    """Returns the worst worker's row, changed to show the worst transport and bandwidth too."""
    worst = max(workers, key=_severity)
    worst.transport = transports.worst([row.transport for row in workers])
    worst.ipc_obstacle = max(row.ipc_obstacle for row in workers)
    if timed := [row for row in workers if row.bytes_per_second]:
        slowest = min(timed, key=lambda row: row.bytes_per_second)
        worst.bytes_per_second = slowest.bytes_per_second
        worst.bandwidth_is_firm = slowest.bandwidth_is_firm
    return worst


def ready(links: Iterable[LinkInfo]) -> list[LinkInfo]:
    return [link for link in links if link.state == LinkState.LINK_STATE_READY]


def typical_rates(links: Iterable[LinkInfo]) -> dict[str, float]:
    """By transport."""
    rates = defaultdict(list)
    for link in ready(links):
        if link.bytes_per_second:
            rates[link.transport].append(link.bytes_per_second)
    return {transport: statistics.median_high(found) for transport, found in rates.items()}


def fleet(node: Node) -> Fleet:
    witnesses = (member for member in node.gossip.everyone() if member.live)
    faults = [fault for member in witnesses for fault in member.record.troubles]
    view = Fleet(retired=node.directory.retired, troubles=faults)
    for engine in node.directory.engines.values():
        if engine.whole:
            listed = view.engines.add(entry=engine.entry, vouched_for=engine.vouched_for)
            listed.entry.draining |= engine.state == EngineState.ENGINE_STATE_DRAINING
    return view


def feeds(node: Node) -> list[admin.FeedInfo]:
    rows = [
        admin.FeedInfo(
            router=report.router,
            offered=Counter(s.role for s in report.engines.values() if not s.reason),
            left_out=sum(bool(standing.reason) for standing in report.engines.values()),
            faults=[snag.cause for snag in report.snags],
        )
        for report in node.feeds.reports()
    ]
    return sorted(rows, key=lambda row: row.router)


def activity(node: Node, now: float) -> dict[str, Activity]:
    return {
        engine.incarnation: found
        for session, engine in node.agents.schedulers.items()
        if (found := node.pulses.activity(session, now)) is not None
    }


def lease_counts(node: Node) -> dict[str, int]:
    """By incarnation, for every engine with its scheduler here."""
    held = Counter(prefiller for prefiller, *_ in node.ledger.leases())
    return {e.incarnation: held[e.incarnation] for e in node.agents.schedulers.values()}


def leases(node: Node) -> list[admin.LeaseInfo]:
    engine_ids = {entry.incarnation: entry.engine_id for entry in node.agents.engines()}
    return [
        admin.LeaseInfo(
            engine_id=engine_ids[prefiller],
            request_id=request_id,
            state=LeaseState.LEASE_STATE_CLAIMED if claimed else LeaseState.LEASE_STATE_HELD,
        )
        for prefiller, request_id, claimed in node.ledger.leases()
    ]


def events(node: Node, everywhere: bool, to_wall_clock: float) -> list[admin.EventInfo]:
    return [
        admin.EventInfo(
            time=datetime.fromtimestamp(e.at + to_wall_clock, UTC).isoformat(timespec="seconds"),
            node=e.node,
            subject=e.subject,
            event=e.event,
            cause=e.cause,
        )
        for e in node.events.kept()
        if everywhere or e.node == node.name or e.is_grave
    ]


def status_line(node: Node) -> str:
    """Cheap at any size, since systemd gets one every few seconds."""
    states = [link.state for r in node.planner.readers.values() for link in r.links.values()]
    return (
        f"{'joined' if node.gossip.joined else 'joining'}; "
        f"nodes: {len(node.gossip.members.live) + 1}, engines: {len(node.directory.engines)}, "
        f"workers' links ready: {states.count(LinkState.LINK_STATE_READY)} of {len(states)}"
    )


def census(node: Node) -> dict[str, dict[str, int]]:
    """How many rows of each listing are in each state. It builds few rows, as every scrape asks."""
    engine_states = Counter([engine.state for engine in node.directory.engines.values()])
    engine_states[_STARTING] += len(_unlisted(node))
    held, claimed = node.ledger.count()
    lease_states = {
        LeaseState.LEASE_STATE_HELD: held - claimed,
        LeaseState.LEASE_STATE_CLAIMED: claimed,
    }
    return {
        "nodes": _named(Counter([m.state for m in node.gossip.everyone()]), NodeState.DESCRIPTOR),
        "engines": _named(engine_states, EngineState.DESCRIPTOR),
        "agents": _named(Counter([a.entry.state for a in _latest(node)]), AgentState.DESCRIPTOR),
        "links": _named(
            Counter([link.state for link in links(node)]), LinkState.DESCRIPTOR, _BEST_TO_WORST
        ),
        "leases": _named(lease_states, LeaseState.DESCRIPTOR),
    }


def _unlisted(node: Node) -> dict[str, set[str]]:
    """The nodes of each engine of which only workers are known, by its id."""
    if unclaimed := node.directory.unclaimed():
        for engine in node.directory.engines.values():
            if engine.state == _STARTING:
                unclaimed.pop(engine.entry.engine_id, None)
    return unclaimed


def _latest(node: Node) -> Iterable[Agent]:
    """An agent that has slept is also among the retired, with its former payloads."""
    return {agent.entry.agent_name: agent for agent in reversed(node.agents.agents())}.values()


def _named(
    counts: Mapping[Any, int], enum: EnumDescriptor, states: Sequence[int] = ()
) -> dict[str, int]:
    return {word(enum, s): counts.get(s, 0) for s in states or enum.values_by_number if s}


def _severity(row: LinkInfo) -> tuple[int, float]:
    known = row.state in _BEST_TO_WORST
    return _BEST_TO_WORST.index(row.state) if known else len(_BEST_TO_WORST), row.probe_seconds
