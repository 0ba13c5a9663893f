"""Keeps the KV cache of a prefiller on this machine mapped while its link and its process live.

UCX would either keep a dead prefiller's memory mapped for good, or, with its cache off, map it anew
for each READ, which waits for the reader's running kernels. The driver counts the mappings of one
handle, so beside ours UCX's own cost nothing. If a call to CUDA fails, reads are only slower.
"""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import psutil

from kvlink_connector.logs import log
from kvlink_connector.nixl import cuda_driver, ucx_settings
from kvlink_connector.wire.region import GpuExport, Region
from kvlink_proto.v1.engine_pb2 import IpcObstacle

ON_GPU = "VRAM"
WATCH_INTERVAL = 0.25  # A dead prefiller's successor needs its memory.


@dataclass
class _Mapped:
    owner: psutil.Process
    addresses: list[int] = field(default_factory=list)


class CudaIpc:
    """`export` is for the engine's thread, and the rest for whoever has the links' turn."""

    def __init__(self, own_memory: str, sleep_mode: bool = False) -> None:
        """`own_memory` is the kind that this worker's KV cache is in."""
        self._on_gpu = own_memory == ON_GPU
        self._sleep_mode = sleep_mode
        self._mapped: dict[str, list[_Mapped]] = {}  # By the link's key.

    def export(self, regions: Iterable[Region]) -> GpuExport | None:
        if not self._on_gpu:
            return None
        handles, obstacle = set[bytes](), self._own_obstacle(reads=False)
        try:
            if not obstacle:
                handles = {cuda_driver.export(r.address) for r in regions if r.memory == ON_GPU}
        except OSError as error:
            log.info("KVLink: no decoder can keep this KV cache mapped: %s", error)
            obstacle = IpcObstacle.IPC_OBSTACLE_NOT_EXPORTABLE
        return GpuExport(os.getpid(), _pid_namespace(), tuple(sorted(handles)), obstacle)

    def hold(self, key: str, exports: Iterable[GpuExport]) -> IpcObstacle.ValueType:
        """Takes the exports of a link's ranks on this machine. Returns the gravest obstacle."""
        obstacles = [self._map(key, export) for export in exports if self._on_gpu]
        return IpcObstacle.ValueType(max(obstacles, default=0))

    def release(self, key: str) -> None:
        for mapped in self._mapped.pop(key, ()):
            _unmap(mapped)

    def advance(self) -> float | None:
        """Lets go of the dead, with no word from a sidecar. Returns the time to the next look."""
        held = [each for link in self._mapped.values() for each in link if each.addresses]
        for mapped in held:
            if _has_died(mapped.owner):
                _unmap(mapped)
        return WATCH_INTERVAL if held else None

    def stop(self) -> None:
        for key in list(self._mapped):
            self.release(key)

    def _own_obstacle(self, reads: bool) -> int:
        if self._sleep_mode:
            return IpcObstacle.IPC_OBSTACLE_SLEEP_MODE
        if ucx_settings.forbid_cuda_ipc(os.environ, reads):
            return IpcObstacle.IPC_OBSTACLE_UCX_SETTINGS
        return 0

    def _map(self, key: str, export: GpuExport) -> int:
        apart = export.pid_namespace != _pid_namespace()
        by_namespace = IpcObstacle.IPC_OBSTACLE_PID_NAMESPACE if apart else 0
        if obstacle := max(self._own_obstacle(reads=True), export.obstacle, by_namespace):
            return obstacle
        try:
            mapped = _Mapped(psutil.Process(export.pid))  # Never map what cannot be watched.
            self._mapped.setdefault(key, []).append(mapped)
            for handle in export.handles:
                mapped.addresses.append(cuda_driver.map_memory(handle))
        except psutil.Error as error:
            log.info("KVLink: cannot watch a prefiller's process: %s", error)
        except OSError as error:
            log.info("KVLink: cannot keep a prefiller's KV cache mapped: %s", error)
            return IpcObstacle.IPC_OBSTACLE_NO_PEER_ACCESS
        return IpcObstacle.IPC_OBSTACLE_NONE_KNOWN


def _unmap(mapped: _Mapped) -> None:
    while mapped.addresses:
        try:
            cuda_driver.unmap_memory(mapped.addresses.pop())
        except OSError as error:
            log.warning("KVLink: a prefiller's GPU memory may stay in use: %s", error)


def _has_died(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def _pid_namespace() -> int:
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0
