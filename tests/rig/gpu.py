"""`vllm serve` engines that share one GPU, with vLLM's defaults for it."""

import os
import shutil
import subprocess
from importlib.metadata import version

from rig.connector_config import transfer_config
from rig.processes import free_port

GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
# These undo the rig's choices for a CPU. Fewer sequences make fewer graphs, and so a quicker start.
ENV = {"CUDA_VISIBLE_DEVICES": GPU, "VLLM_TARGET_DEVICE": "cuda", "TORCHDYNAMO_DISABLE": "0"}
FLAGS = "--no-enforce-eager", "--gpu-memory-utilization", 0.05, "--max-num-seqs", 64


def available():
    if not shutil.which("nvidia-smi") or "cpu" in version("vllm"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def bytes_in_use():
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={GPU}"]
    return int(subprocess.check_output(["nvidia-smi", *query])) << 20


def serve(fleet, name, role, node, model_dir, kv_bytes, flags=(), env=(), on_gpu=True, **keys):
    """With no `node` it is a stock engine. Without `on_gpu` it only tries the calling code."""
    buffer = keys.pop("buffer", "cuda" if on_gpu else "cpu")
    keys.setdefault("module", "kvlink_connector" if node else None)
    transfer = transfer_config(name, role, node and node.socket, **keys)
    env = (ENV if on_gpu else {}) | dict(env)
    return fleet.serve(
        *(name, model_dir, transfer | {"kv_buffer_device": buffer}),
        flags=("--kv-cache-memory-bytes", kv_bytes, *FLAGS * on_gpu, *flags),
        env=env | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())},
        plain=on_gpu,
    )
