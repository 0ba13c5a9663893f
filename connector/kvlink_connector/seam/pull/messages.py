"""What each rank tells its scheduler, in the classes that vLLM carries between them."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorWorkerMetadata,
)

from kvlink_connector.wire.messages import Published, StepReport


class Handshake(Published, KVConnectorHandshakeMetadata):  # type: ignore[misc]
    pass


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):  # type: ignore[misc]
    report: StepReport

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(self.report | other.report)
