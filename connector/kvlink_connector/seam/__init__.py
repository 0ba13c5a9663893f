"""Every private name of vLLM's that KVLink uses, and the reading of vLLM's objects."""

from kvlink_connector.seam.pull.transfers import (
    POLL,
    SUPPORTED,
    Ranks,
    Renewal,
    SeamWorker,
    UnsupportedVllm,
    check_hooks,
    check_parallelism,
)

__all__ = [
    "POLL",
    "SUPPORTED",
    "Ranks",
    "Renewal",
    "SeamWorker",
    "UnsupportedVllm",
    "check_hooks",
    "check_parallelism",
]
