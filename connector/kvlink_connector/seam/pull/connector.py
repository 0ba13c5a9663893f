"""The class that vLLM builds, once in the scheduler and once in each worker."""

from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import (
    NixlBaseConnector,
    NixlPullConnector,
)

from kvlink_connector.seam import contract, layout
from kvlink_connector.seam.pull.messages import Handshake, WorkerMetadata
from kvlink_connector.seam.pull.scheduler import Scheduler
from kvlink_connector.seam.pull.worker import Worker
from kvlink_connector.settings import read_settings


class NixlConnector(NixlPullConnector):  # type: ignore[misc]
    """Named as the stock class is, because vLLM, Dynamo and Ray key behaviour on that string."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        # Past the stock pull connector, whose constructor would build the stock halves.
        NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
        _refuse_unsupported(vllm_config)
        config = self.kv_transfer_config
        push_class = config.kv_connector == "NixlPushConnector"
        self._settings = settings = read_settings(config.kv_connector_extra_config, push_class)
        arguments = vllm_config, self.engine_id, kv_cache_config, settings
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = Scheduler(*arguments)
        else:
            self.connector_worker = Worker(*arguments)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> Any:
        if layout.should_pack(vllm_config):
            return layout.PACKED
        return super().get_required_kvcache_layout(vllm_config)

    @property
    def has_unordered_loads(self) -> bool:
        """From 0.36 a step then returns only when its drafter has written its KV too."""
        return self._settings.share_prefixes or bool(super().has_unordered_loads)

    @property
    def requires_kv_delivery(self) -> bool:
        return not self._settings.replica and bool(super().requires_kv_delivery)

    @classmethod
    def supports_checkpoint(cls, vllm_config: Any) -> bool:
        return False

    def get_handshake_metadata(self) -> Handshake | None:
        if super().get_handshake_metadata() is None:  # A rank that serves no KV.
            return None
        return self.connector_worker.hand_over()

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.connector_scheduler.bind_cache(kv_cache_manager)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.connector_worker.before_forward(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        self.connector_worker.on_finished(finished_req_ids)
        # Before 0.36 the stock method drops replicated PCP ranks' reports, which vLLM waits for.
        return self.connector_worker.get_transfer_results()

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self.connector_worker.take_report()


def _refuse_unsupported(vllm_config: Any) -> None:
    if contract.is_from("0.36") and vllm_config.model_config.checkpoint_prepare_on_startup:
        raise ValueError(
            "KVLink does not support process checkpoints: "
            "start without --checkpoint-prepare-on-startup, or use vLLM's own connector"
        )
    # Peers would go on reading memory that the engine has given up, with keys that look good.
    if vllm_config.model_config.enable_sleep_mode and not contract.is_from("0.33"):
        raise ValueError(
            f"vLLM {vllm.__version__} does not tell a connector when it sleeps: "
            "start without --enable-sleep-mode, or use vLLM 0.33 or later"
        )
    # Older releases start such an engine, and then no decoder can read from it.
    if vllm_config.parallel_config.pipeline_parallel_size > 1 and not contract.is_from("0.35"):
        raise ValueError(
            f"vLLM {vllm.__version__} cannot read KV from an engine with "
            "pipeline_parallel_size > 1: that needs vLLM 0.35 or later"
        )
