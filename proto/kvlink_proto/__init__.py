"""What the sidecar and the connector agree on: messages, metrics and channel settings."""

import functools
import hashlib
import re

from google.protobuf.descriptor import EnumDescriptor

DEFAULT_SOCKET = "/run/kvlink/sidecar.sock"
RUN_VARIABLE = "RUN_BY_KVLINK"  # It passes that name down to the engine's processes.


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


@functools.lru_cache(4096)
def whole_id(engine_id: str) -> str:
    """Without the suffix that vLLM gives each data-parallel rank."""
    return re.sub(r"_dp[0-9]+\Z", "", engine_id)


def run_of(session: str) -> str:
    """The name of the `kvlink run` that has started this process, if one has."""
    return session.rpartition(".")[0]
