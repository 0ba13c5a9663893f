"""The names of the ways that KV can take."""

from collections.abc import Collection

RDMA, EFA, NVLINK, SHM, TCP = "rdma", "efa", "nvlink", "shm", "tcp"
UNKNOWN = "unknown"
NAMED = RDMA, EFA, NVLINK, SHM, TCP
ALL = (*NAMED, UNKNOWN)


def worst(transports: Collection[str]) -> str:
    """For a link whose ranks differ: the one that an operator most needs to hear of."""
    return next((each for each in (TCP, UNKNOWN, *NAMED) if each in transports), UNKNOWN)
