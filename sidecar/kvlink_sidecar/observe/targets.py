"""What Prometheus should scrape, in the format of its `http_sd_configs`."""

from contextlib import suppress
from dataclasses import replace

from kvlink_proto import word
from kvlink_proto.address import Address
from kvlink_proto.v1.record_pb2 import Record, Role
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.observe.absence import Absence


def targets(node: Node) -> list[dict[str, object]]:
    """A sidecar that is away stays while it may be missed, or no alert could say that it is down.

    Its engines have its name, so that the alert can see whether they have gone with it.
    """
    found: dict[str, dict[str, str]] = {}
    wanted = set(Absence(node).lost())
    for engine in node.directory.engines.values():
        entry = engine.entry
        wanted.add(engine.scheduler_node)
        if entry.http_address and entry.scheme != "grpc":  # That has no /metrics.
            labels = {
                "job": "vllm",
                "__meta_kvlink_node": engine.scheduler_node,
                "__meta_kvlink_role": word(Role.DESCRIPTOR, entry.profile.role),
                "__meta_kvlink_pool": entry.profile.pool,
                "__meta_kvlink_model": entry.served_model,
            } | ({"__scheme__": entry.scheme} if entry.scheme else {})
            if engine.vouched_for or entry.http_address not in found:  # Addresses are reused.
                found[entry.http_address] = labels
    for member in sorted(node.gossip.everyone(), key=lambda member: member.live):
        if member.live or member.record.node in wanted:
            with suppress(ValueError):
                labels = {"job": "kvlink", "__meta_kvlink_node": member.record.node}
                found[_metrics_address(member.record)] = labels
    return [{"targets": [target], "labels": labels} for target, labels in sorted(found.items())]


def _metrics_address(record: Record) -> str:
    """A wildcard, or another machine's loopback, is replaced with the node's gossip host."""
    gossip = Address.parse(record.address)
    bound = Address.parse(record.metrics_address)
    vague = bound.wildcard or (bound.loopback and not gossip.loopback)
    return str(replace(bound, host=gossip.host) if vague else bound)
