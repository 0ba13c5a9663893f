"""KVLink's defaults for UCX, which reads its settings from the environment."""

import re
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from kvlink_connector.logs import log
from kvlink_connector.nixl import ucx_patch
from kvlink_proto.transports import active_rdma_ports

SEGMENT_KB = 64
GPU_DRIVER = Path("/dev/nvidiactl")
GPUS = Path("/sys/bus/pci/drivers/nvidia")
VERBS = Path("/dev/infiniband")
# Of the GPU's PCIe rate. From about there a NIC matches PCIe, and spares the reads between sockets.
FAST_RDMA = 0.75
_READS_BY_IPC = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"
_RECEIVED = "UCX_TCP_RX_SEG_SIZE"


def apply(environment: MutableMapping[str, str]) -> None:
    # Otherwise connecting to a peer that is cut off locks the agent, and so the engine.
    environment.setdefault("UCX_TCP_CONN_NB", "y")
    # The reading thread shares a lock with NIXL's, which would spin while the holder has no core.
    environment.setdefault("UCX_USE_MT_MUTEX", "y")
    # UCX would send 8 kB a call, though by default it has room to receive this much.
    environment.setdefault("UCX_TCP_TX_SEG_SIZE", f"{SEGMENT_KB}k")
    # Peers do not agree on the size, and a larger segment would overrun the buffer.
    size = re.fullmatch(r"\s*(\d+)\s*(k?)b?\s*", environment.get(_RECEIVED, ""), re.IGNORECASE)
    if size and int(size[1]) < SEGMENT_KB * (1 if size[2] else 1024):
        log.warning("KVLink: raising %s to the %d kB that its peers send", _RECEIVED, SEGMENT_KB)
        environment[_RECEIVED] = f"{SEGMENT_KB}k"
    if GPU_DRIVER.exists():  # Elsewhere UCX would warn of unused variables.
        _apply_for_gpus(environment)


def forbid_cuda_ipc(environment: Mapping[str, str], reads: bool) -> bool:
    no_reads = environment.get(_READS_BY_IPC, "").lower() in ("off", "n", "no", "0")
    return (reads and no_reads) or not _allows(environment, "UCX_TLS", "cuda(_ipc)?")


def _apply_for_gpus(environment: MutableMapping[str, str]) -> None:
    # UCX would keep a dead prefiller's GPU memory mapped. But its first context in a process fixes
    # this, such as EPLB's, and a later one that differs gets no CUDA IPC.
    if not ucx_patch.loaded_plugins():
        environment.setdefault("UCX_CUDA_IPC_CACHE", "n")
    # Without NVLink, UCX would not READ by CUDA IPC, even where its next choice is TCP.
    if not _has_fast_rdma(environment):
        environment.setdefault(_READS_BY_IPC, "on")


def _has_fast_rdma(environment: Mapping[str, str]) -> bool:
    if not (any(VERBS.glob("uverbs*")) and _allows(environment, "UCX_TLS", r"ib|(rc|dc|srd)\w*")):
        return False
    usable = (
        port
        for port in active_rdma_ports()
        if _allows(environment, "UCX_NET_DEVICES", f"{port.parents[1].name}(:{port.name})?")
    )
    rdma = max((_number(port / "rate") for port in usable), default=0)
    gpus = GPUS.glob("*:*")
    pcie = (_number(gpu / "max_link_speed") * _number(gpu / "max_link_width") for gpu in gpus)
    return rdma > 0 and rdma >= FAST_RDMA * max(pcie, default=0)


def _allows(environment: Mapping[str, str], variable: str, names: str) -> bool:
    """UCX's lists are `all`, the names to use, or `^` and the names to leave out."""
    listed = environment.get(variable, "all").strip()
    words = (word.strip() for word in listed.removeprefix("^").split(","))
    return any(re.fullmatch(f"all|{names}", word) for word in words) != listed.startswith("^")


def _number(path: Path) -> float:
    """Such as that of `400 Gb/sec (4X NDR)`, or 0."""
    try:
        return float(path.read_text().split()[0])
    except (OSError, ValueError, IndexError):
        return 0
