"""What the sidecar and the connector agree on: messages, metrics and channel settings."""

import hashlib

from google.protobuf.descriptor import EnumDescriptor

DEFAULT_SOCKET = "/run/kvlink/sidecar.sock"


def payload_hash(payload: bytes) -> bytes:
    return hashlib.sha256(payload).digest()


def word(enum: EnumDescriptor, value: int) -> str:
    """The word for an enum's value in metrics and listings: LINK_STATE_READY is `ready`."""
    described = enum.values_by_number
    if value == 0:
        return ""
    if value not in described:
        return "unknown"  # From a newer release.
    prefix = described[0].name.removesuffix("UNSPECIFIED")
    return str(described[value].name.removeprefix(prefix).lower())
