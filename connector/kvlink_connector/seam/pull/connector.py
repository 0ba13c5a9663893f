"""The class that vLLM builds, once in the scheduler and once in each worker."""

from typing import Any

from kvlink_connector import seam  # First, so that an unknown vLLM is named as such

# isort: split
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import (
    NixlBaseConnector,
    NixlPullConnector,
)

from kvlink_connector.seam.pull.messages import Published, WorkerNews
from kvlink_connector.seam.pull.scheduler import Scheduler
from kvlink_connector.seam.pull.worker import Worker
from kvlink_connector.settings import read_settings


class NixlConnector(NixlPullConnector):  # type: ignore[misc]
    """Named as the stock class is, because vLLM, Dynamo and Ray key behaviour on that string."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        # Past the stock pull connector, whose constructor would build the stock halves.
        NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
        seam.check_parallelism(vllm_config.parallel_config)
        settings = read_settings(self.kv_transfer_config.kv_connector_extra_config)
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = Scheduler(
                vllm_config, self.engine_id, kv_cache_config, settings
            )
        else:
            self.connector_worker = Worker(vllm_config, self.engine_id, kv_cache_config, settings)

    def get_handshake_metadata(self) -> Published | None:
        if super().get_handshake_metadata() is None:  # A rank that serves no KV.
            return None
        return self.connector_worker.hand_over()

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.connector_scheduler.cache = kv_cache_manager

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        self.connector_worker.on_finished(finished_req_ids)
        # Not the stock method. It drops the reports of replicated PCP ranks, which vLLM waits for.
        return self.connector_worker.get_transfer_results()

    def build_connector_worker_meta(self) -> WorkerNews | None:
        return self.connector_worker.take_news()
