"""Official vLLM on one NVIDIA GPU, which both engines share. `make test-gpu` runs it."""

import os
import shutil
import subprocess
from importlib.metadata import version

import pytest

from rig.connector_config import transfer_config
from rig.pairs import check_pair
from rig.waiting import wait_equal, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]
KV_BYTES = 2 << 30


def megabytes_in_use(gpu):
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={gpu}"]
    return int(subprocess.check_output(["nvidia-smi", *query]))


@pytest.fixture(scope="module")
def gpu():
    listed = shutil.which("nvidia-smi") and subprocess.run(
        ["nvidia-smi", "-L"], capture_output=True
    )
    if not listed or b"GPU" not in listed.stdout or "cpu" in version("vllm"):
        pytest.skip("needs an NVIDIA GPU and official vLLM: run `make test-gpu`")
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


@pytest.mark.parametrize("buffer", ["cuda", "cpu"], ids=["CUDA buffers", "host staging buffer"])
def test_link_probe_fence_and_exit(gpu, fleet, tiny_model, buffer):
    node_p = fleet.sidecar("node-p")
    node_d = fleet.sidecar("node-d", join=node_p)

    def serve(name, role, node):
        transfer = transfer_config(name, role, node.socket, policy="recompute")
        return fleet.serve(
            *(name, tiny_model, transfer | {"kv_buffer_device": buffer}),
            flags=("--kv-cache-memory-bytes", KV_BYTES, "--gpu-memory-utilization", 0.3),
            env={"CUDA_VISIBLE_DEVICES": gpu, "VLLM_TARGET_DEVICE": "cuda"},
            plain=True,
        ).wait_healthy()

    decoder = serve("D", "kv_consumer", node_d)
    alone = megabytes_in_use(gpu)
    prefiller = serve("P", "kv_producer", node_p)
    assert megabytes_in_use(gpu) > alone + (KV_BYTES >> 20)
    assert node_d.links() == [("D", "P", "ready")]
    assert node_d.rows("links")[0]["transport"] in ("nvlink", "shm", "rdma")
    wait_equal(lambda: node_d.metric("kvlink_handshake_duration_seconds_count", phase="probe"), 1)

    check_pair(prefiller, node_p, decoder, node_d)

    # Closing the link would not unmap it. That rests on UCX_CUDA_IPC_CACHE=n, our default.
    node_d.process.kill()  # So the link stays open.
    prefiller.process.kill()
    wait_for(lambda: megabytes_in_use(gpu) < alone + (KV_BYTES >> 21), "the KV cache to be freed")
