"""KVLink's connector, in a worker that has already made a NIXL agent, as EPLB does."""

from vllm.distributed import nixl_utils

import kvlink_connector


class NixlConnector(kvlink_connector.NixlConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        if role.name == "WORKER":
            config = nixl_utils.nixl_agent_config(backends=["UCX"])
            self.earlier = nixl_utils.NixlWrapper("earlier", config)
        super().__init__(vllm_config, role, kv_cache_config)
