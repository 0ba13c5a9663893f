"""What each rank tells its scheduler, in the classes that vLLM carries between them."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorWorkerMetadata,
)

from kvlink_connector.wire.messages import News


@dataclass
class Published(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What a rank tells its scheduler at start-up, after a sleep and after a change of weights."""

    payload_hash: bytes
    profile: bytes
    stock_payload: bytes
    ranks: tuple[int, int] = (0, 0)  # vLLM's key for it: the PP rank and the TP rank.


@dataclass
class WorkerNews(KVConnectorWorkerMetadata):  # type: ignore[misc]
    news: News

    def aggregate(self, other: "WorkerNews") -> "WorkerNews":
        return WorkerNews(self.news | other.news)
