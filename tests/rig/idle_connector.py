"""A second child for MultiConnector: vLLM's example, less its store, which ignores salts."""

from vllm.distributed.kv_transfer.kv_connector.v1 import example_connector as example
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    SupportsHMA,
)


class IdleConnector(example.ExampleConnector, SupportsHMA):
    def build_connector_meta(self, scheduler_output):
        return example.ExampleConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None


class GreetingConnector(IdleConnector):
    """It has a handshake of its own, as other P/D connectors do."""

    def get_handshake_metadata(self):
        return KVConnectorHandshakeMetadata()

    def start_load_kv(self, forward_context, **options):
        pass  # A weightless engine has no attention metadata.


class UsualLayoutConnector(IdleConnector):
    """It insists on a layout, as vLLM's offloading connector does."""

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config):
        return "LBHNC"
