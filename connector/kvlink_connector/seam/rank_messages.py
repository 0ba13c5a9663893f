"""What each rank tells its scheduler, in the classes that vLLM carries between them."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Published(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What a rank tells its scheduler at start-up, after a sleep and after a change of weights."""

    payload_hash: bytes
    profile: bytes
    stock_payload: bytes
    ranks: tuple[int, int] = (0, 0)  # vLLM's key for it: the PP rank and the TP rank.


@dataclass
class WorkerNews(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Why requests ended, where vLLM's own results do not say."""

    stale: set[str] = field(default_factory=set)
    expired: set[str] = field(default_factory=set)
    read_by_stock: set[str] = field(default_factory=set)
    unlisted: bool = False  # A rank has a payload that the scheduler has not taken.

    def __bool__(self) -> bool:
        return bool(self.stale or self.expired or self.read_by_stock or self.unlisted)

    def aggregate(self, other: "WorkerNews") -> "WorkerNews":
        return WorkerNews(*(ours | vars(other)[name] for name, ours in vars(self).items()))
