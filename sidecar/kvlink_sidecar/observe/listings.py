"""What a node knows, in the shape that the tool and the metrics show."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from google.protobuf.descriptor import EnumDescriptor

from kvlink_proto import word
from kvlink_proto.v1.admin_pb2 import (
    AgentInfo,
    EngineInfo,
    EngineState,
    LeaseInfo,
    LeaseState,
    LinkInfo,
    NodeInfo,
    NodeState,
)
from kvlink_proto.v1.engine_pb2 import LinkState
from kvlink_proto.v1.record_pb2 import AgentState
from kvlink_sidecar.node import Node

_BEST_TO_WORST = (
    LinkState.LINK_STATE_READY,
    LinkState.LINK_STATE_CONNECTING,
    LinkState.LINK_STATE_CLOSING,
    LinkState.LINK_STATE_STALLED,
    LinkState.LINK_STATE_FAILED,
    LinkState.LINK_STATE_INCOMPATIBLE,
)


def nodes(node: Node) -> list[NodeInfo]:
    rows = [
        NodeInfo(name=member.record.node, address=member.record.address, state=member.state)
        for member in node.gossip.everyone()
    ]
    return sorted(rows, key=lambda row: row.name)


def engines(node: Node) -> list[EngineInfo]:
    rows = [
        EngineInfo(
            engine_id=engine.entry.engine_id,
            role=engine.entry.profile.role,
            state=engine.state,
            nodes=engine.nodes,
            pool=engine.entry.profile.pool,
            model=engine.entry.profile.model,
            incarnation=incarnation,
            weights=engine.entry.profile.weights,
        )
        for incarnation, engine in node.directory.engines.items()
    ]
    starting = EngineState.ENGINE_STATE_STARTING
    listed = {row.engine_id for row in rows if row.state == starting}
    rows += [
        EngineInfo(engine_id=engine_id, state=starting, nodes=sorted(homes))
        for engine_id, homes in node.directory.unclaimed().items()
        if engine_id not in listed
    ]
    return sorted(rows, key=lambda row: (row.engine_id, row.state))


def agents(node: Node) -> list[AgentInfo]:
    # An agent that has slept is also among the retired, with its former payloads.
    latest = {agent.entry.agent_name: agent for agent in reversed(node.agents.agents())}
    rows = [
        AgentInfo(
            name=agent.entry.agent_name,
            engine_id=agent.entry.engine_id,
            tp_rank=agent.entry.tp_rank,
            pp_rank=agent.entry.pp_rank,
            state=agent.entry.state,
            backends=agent.settings.backends,
            threads=agent.settings.threads,
            progress_delay_seconds=agent.settings.progress_delay_us / 1e6,
        )
        for agent in latest.values()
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
                    probe_seconds=link.probe_seconds,
                )
                by_incarnation[incarnation].append(row)
    rows = [row for workers in by_incarnation.values() for row in worst_of_each_pair(workers)]
    return sorted(rows, key=lambda row: (row.decoder, row.prefiller))


def worst_of_each_pair(rows: Iterable[LinkInfo]) -> list[LinkInfo]:
    worst: dict[tuple[str, str], LinkInfo] = {}
    for row in rows:
        key = row.decoder, row.prefiller
        worst[key] = max(worst.get(key, row), row, key=_severity)
    return [worst[key] for key in sorted(worst)]


def lease_counts(node: Node) -> dict[str, int]:
    """By incarnation, for every engine with its scheduler here."""
    held = Counter(prefiller for prefiller, *_ in node.ledger.leases())
    return {e.incarnation: held[e.incarnation] for e in node.agents.schedulers.values()}


def leases(node: Node) -> list[LeaseInfo]:
    engine_ids = {entry.incarnation: entry.engine_id for entry in node.agents.engines()}
    return [
        LeaseInfo(
            engine_id=engine_ids[prefiller],
            request_id=request_id,
            state=LeaseState.LEASE_STATE_CLAIMED if claimed else LeaseState.LEASE_STATE_HELD,
        )
        for prefiller, request_id, claimed in node.ledger.leases()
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
    """For each listing, how many rows are in each state."""
    return {
        "nodes": _count(nodes(node), NodeState.DESCRIPTOR),
        "engines": _count(engines(node), EngineState.DESCRIPTOR),
        "agents": _count(agents(node), AgentState.DESCRIPTOR),
        "links": _count(links(node), LinkState.DESCRIPTOR, _BEST_TO_WORST),
        "leases": _count(leases(node), LeaseState.DESCRIPTOR),
    }


def _count(
    rows: Iterable[NodeInfo | EngineInfo | AgentInfo | LinkInfo | LeaseInfo],
    enum: EnumDescriptor,
    states: Sequence[int] = (),
) -> dict[str, int]:
    found = [int(row.state) for row in rows]
    return {
        word(enum, state): found.count(state) for state in states or enum.values_by_number if state
    }


def _severity(row: LinkInfo) -> tuple[int, float]:
    known = row.state in _BEST_TO_WORST
    return _BEST_TO_WORST.index(row.state) if known else len(_BEST_TO_WORST), row.probe_seconds
