"""The sidecars and engines that Prometheus should scrape."""

from contextlib import suppress
from dataclasses import replace

from kvlink_proto import word
from kvlink_proto.address import Address
from kvlink_proto.v1.record_pb2 import Record, Role
from kvlink_sidecar.core.node import Node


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
    """A wildcard, or another machine's loopback, is replaced with the node's gossip host."""
    gossip = Address.parse(record.address)
    bound = Address.parse(record.metrics_address)
    vague = bound.wildcard or (bound.loopback and not gossip.loopback)
    return str(replace(bound, host=gossip.host) if vague else bound)
