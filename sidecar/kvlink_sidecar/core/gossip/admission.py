"""Which hellos and records a node accepts. Each check raises RefusalError.

A reason is logged on both sides, so it names the nodes and never says "this" or "it".
"""

from kvlink_proto import versions
from kvlink_proto.v1.peer_pb2 import Gossip
from kvlink_proto.v1.record_pb2 import Record
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.core.limits import MAX_NAME_BYTES, MAX_RECORD_BYTES
from kvlink_sidecar.errors import RefusalError

# A node must be able to outbid any record under its name, within 64 bits.
MAX_GENERATION = 1 << 63
MAX_ADDRESS_LENGTH = 260


def check_hello(message: Gossip, own: Record, cluster: str) -> None:
    hello = message.hello
    if not message.HasField("hello"):
        raise RefusalError(RefusalCause.REFUSAL_CAUSE_JUNK, "the stream began with no hello")
    if mismatch := versions.mismatch(hello.oldest_protocol_version, hello.protocol_version):
        raise RefusalError(RefusalCause.REFUSAL_CAUSE_PROTOCOL, f"node {own.node!r} {mismatch}")
    if hello.cluster != cluster:
        raise wrong_cluster(own.node, cluster, hello.cluster)
    check_record(hello.record)
    if hello.expected not in ("", own.node):
        # The dialler knows only that a member was once here. This may be another fleet's node.
        raise RefusalError(
            RefusalCause.REFUSAL_CAUSE_REUSED_ADDRESS,
            f"node {own.node!r} now has the address of node {hello.expected!r}",
        )
    if hello.record.node == own.node and hello.record.address != own.address:
        raise RefusalError(
            RefusalCause.REFUSAL_CAUSE_NODE_NAME,
            f"the nodes at {own.address} and {hello.record.address} are both named {own.node!r}: "
            "give each its own --node-name",
        )


def wrong_cluster(node: str, cluster: str, other: str) -> RefusalError:
    return RefusalError(
        RefusalCause.REFUSAL_CAUSE_CLUSTER,
        f"node {node!r} is in cluster {cluster!r}, not {other!r}: check --cluster",
    )


def check_record(record: Record) -> None:
    if not (
        0 < len(record.node.encode()) <= MAX_NAME_BYTES
        and 0 < len(record.address) <= MAX_ADDRESS_LENGTH
        and 0 < record.generation < MAX_GENERATION
    ):
        raise RefusalError(
            RefusalCause.REFUSAL_CAUSE_JUNK, "a record has no usable name, address or generation"
        )
    if (size := record.ByteSize()) > MAX_RECORD_BYTES:
        raise RefusalError(
            RefusalCause.REFUSAL_CAUSE_RECORD_SIZE,
            f"the record of node {record.node!r} has {size} bytes, "
            f"and the limit is {MAX_RECORD_BYTES}",
        )
