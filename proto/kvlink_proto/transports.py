"""The ways that KV can take, and what keeps it from the fast ones."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kvlink_proto.v1.engine_pb2 import IpcObstacle

RDMA, EFA, NVLINK, SHM, TCP = "rdma", "efa", "nvlink", "shm", "tcp"
UNKNOWN = "unknown"
NAMED = RDMA, EFA, NVLINK, SHM, TCP
ALL = (*NAMED, UNKNOWN)
RDMA_DEVICES = Path("/sys/class/infiniband")
# The cause and the remedy.
NO_CUDA_IPC = {
    IpcObstacle.IPC_OBSTACLE_NONE_KNOWN: (
        "UCX has not chosen it",
        "set UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on on the decoder; UCX_LOG_LEVEL=debug shows why not",
    ),
    IpcObstacle.IPC_OBSTACLE_NO_PEER_ACCESS: (
        "the decoder's GPU cannot map the prefiller's memory",
        "give both containers both GPUs' devices, and check `nvidia-smi topo -p2p r`",
    ),
    IpcObstacle.IPC_OBSTACLE_NOT_EXPORTABLE: (
        "the prefiller's KV cache is memory that CUDA cannot share",
        "start it without --enable-extensible-kv-cache and PyTorch's expandable_segments",
    ),
    IpcObstacle.IPC_OBSTACLE_PID_NAMESPACE: (
        "the engines are in different PID namespaces, as two pods are",
        "give both the host's PID namespace and both GPUs, as the example's cuda-ipc.yaml does",
    ),
    IpcObstacle.IPC_OBSTACLE_UCX_SETTINGS: (
        "UCX_TLS or UCX_CUDA_IPC_ENABLE_GET_ZCOPY turns it off",
        "unset those, or add cuda_ipc to UCX_TLS, on both engines",
    ),
    IpcObstacle.IPC_OBSTACLE_SLEEP_MODE: (
        "vLLM turns it off in sleep mode",
        "start both engines without --enable-sleep-mode, or give them RDMA",
    ),
}


def worst(transports: Collection[str]) -> str:
    """For a link whose ranks differ: the one that an operator most needs to hear of."""
    return next((each for each in (TCP, UNKNOWN, *NAMED) if each in transports), UNKNOWN)


def active_rdma_ports() -> list[Path]:
    """Each is DEVICE/ports/NUMBER. A container sees them even if it may not open their devices."""
    ports = []
    for state in sorted(RDMA_DEVICES.glob("*/ports/*/state")):
        with suppress(OSError):
            if "ACTIVE" in state.read_text():
                ports.append(state.parent)
    return ports
