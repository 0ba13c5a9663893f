"""What a node knows, in the shape that feeds, drains and Prometheus's discovery want."""

from contextlib import suppress
from dataclasses import replace

from kvlink_proto import word
from kvlink_proto.address import Address
from kvlink_proto.v1.admin_pb2 import EngineInfo, EngineState
from kvlink_proto.v1.engine_pb2 import Activity
from kvlink_proto.v1.record_pb2 import Record, Role
from kvlink_proto.v1.serving_pb2 import Fleet
from kvlink_sidecar.core.traffic import Feeds
from kvlink_sidecar.node import Node


def fleet(node: Node) -> Fleet:
    troubles = [trouble for member in node.gossip.everyone() for trouble in member.record.troubles]
    view = Fleet(retired=node.directory.retired, troubles=troubles)
    for engine in node.directory.engines.values():
        if engine.whole:
            listed = view.engines.add(entry=engine.entry, vouched_for=engine.vouched_for)
            listed.entry.draining |= engine.state == EngineState.ENGINE_STATE_DRAINING
    return view


def activity(node: Node, now: float) -> dict[str, Activity]:
    return {
        engine.incarnation: found
        for session, engine in node.agents.schedulers.items()
        if (found := node.pulses.activity(session, now)) is not None
    }


def why_not_offered(row: EngineInfo, feeds: Feeds) -> str:
    if row.state == EngineState.ENGINE_STATE_STARTING:
        return "it is starting, or asleep"
    if not row.http_address:
        return "it has no kvlink_http_address"
    if standings := feeds.standings(row.http_address):
        return min(standing.reason for _, standing in standings)
    if feeds.silent:
        return f"no word from the feed on node {', '.join(feeds.silent)}"
    return "no feed serves its model and pool" if feeds.reports else "no feed is running"


def targets(node: Node) -> list[dict[str, object]]:
    """Dead nodes stay, or no alert could say that they are down."""
    found: dict[str, dict[str, str]] = {}
    for record in (member.record for member in node.gossip.everyone() if not member.record.left):
        with suppress(ValueError):
            found[_metrics_address(record)] = {"job": "kvlink", "__meta_kvlink_node": record.node}
    for entry in (engine.entry for engine in node.directory.engines.values()):
        if entry.http_address:
            found[entry.http_address] = {
                "job": "vllm",
                "__meta_kvlink_role": word(Role.DESCRIPTOR, entry.profile.role),
                "__meta_kvlink_pool": entry.profile.pool,
                "__meta_kvlink_model": entry.served_model,
            }
    return [{"targets": [target], "labels": labels} for target, labels in sorted(found.items())]


def _metrics_address(record: Record) -> str:
    """Another machine's loopback would be the scraper's own, so that target is down instead."""
    gossip = Address.parse(record.address)
    bound = Address.parse(record.metrics_address)
    vague = bound.wildcard or (bound.loopback and not gossip.loopback)
    return str(replace(bound, host=gossip.host) if vague else bound)
