"""vLLM's own connector, with agents that sleep as KVLink's do. Name it as the module path."""

import sys

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector, NixlPushConnector
from vllm.distributed.nixl_utils import NixlWrapper

from kvlink_sidecar.daemon.config import Settings

__all__ = ["NixlConnector", "NixlPushConnector"]

_bindings = sys.modules[NixlWrapper.__module__].nixlBind


def _build_quiet(name, config, build=_bindings.nixlAgent):
    config.pthrDelay = round(Settings.agent_progress_delay * 1e6)
    return build(name, config)


_bindings.nixlAgent = _build_quiet
