"""A stand-in for CUDA's driver that takes host memory for a GPU's, and counts its mappings."""

import os
from pathlib import Path


def install(host, broken=None, pid_namespace=None):
    from kvlink_connector.nixl import cuda_driver, cuda_ipc

    def map_memory(handle):
        host.mapped.append(owner := int(handle))
        return owner

    def fail(_):
        raise OSError(f"{broken} failed with CUDA's error 1")

    host.mapped, cuda_ipc.ON_GPU = [], "DRAM"
    cuda_driver.export = lambda address: b"%d" % os.getpid()
    cuda_driver.map_memory, cuda_driver.unmap_memory = map_memory, host.mapped.remove
    if broken:
        setattr(cuda_driver, broken, fail)
    if pid_namespace:
        cuda_ipc._pid_namespace = lambda: pid_namespace


def mapped(host):
    """For each mapping, the id of the process whose memory it is."""
    return sorted(host.mapped)


def cache_setting(_, earlier_agent):
    """What a new process with vLLM's imports chooses for UCX_CUDA_IPC_CACHE, given a GPU."""
    import subprocess
    import sys

    command = [sys.executable, "-m", __name__, *["earlier"] * earlier_agent]
    return subprocess.check_output(command, text=True).splitlines()[-1]


if __name__ == "__main__":
    import sys

    from vllm.distributed import nixl_utils

    from kvlink_connector.nixl import ucx_settings
    from kvlink_connector.seam.pull import connector  # noqa: F401

    ucx_settings.GPU_DRIVER = Path(os.devnull)
    for name in sys.argv[1:]:
        nixl_utils.NixlWrapper(name, nixl_utils.nixl_agent_config(backends=["UCX"]))
    ucx_settings.apply(environment := {})
    print(environment.get("UCX_CUDA_IPC_CACHE"), flush=True)
    os._exit(0)
