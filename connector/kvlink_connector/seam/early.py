"""Ends `vllm serve` before it loads weights, if it could not attach to a sidecar afterwards."""

import socket
import sys
import time
from typing import Any

from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from kvlink_connector.seam import hooks
from kvlink_connector.seam.contract import UnsupportedVllm
from kvlink_connector.settings import read_settings
from kvlink_connector.sidecar.client import REATTACH_DELAY, no_answer
from kvlink_proto import command


def require_sidecar(vllm_config: Any) -> None:
    try:
        hooks.on_stack(EngineArgs)  # vLLM also copies its config while it runs.
        if not command.read(sys.argv).program:
            return
    except (UnsupportedVllm, command.BadCommand):
        return
    parallel = vllm_config.parallel_config
    if not parallel.data_parallel_size_local or parallel.data_parallel_backend == "ray":
        return  # Its engines may all be on other nodes.
    settings = read_settings(hooks.on_stack(KVTransferConfig).kv_connector_extra_config)
    deadline = time.monotonic() + settings.startup_timeout
    while not _listens(settings.socket):
        if time.monotonic() > deadline:
            sys.exit(f"KVLink: {no_answer(settings.socket, settings.startup_timeout)}")
        time.sleep(REATTACH_DELAY)


def _listens(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return not probe.connect_ex(path)
