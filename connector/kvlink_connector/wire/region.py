"""A piece of a prefiller's KV memory, which readers use to try the way that KV takes.

Over TCP the prefiller's process copies whatever address it is asked for, and dies if that memory is
gone. So a reader first looks at a mark, which the prefiller clears some time before it lets go.
"""

import ctypes
from dataclasses import dataclass

import msgspec

from kvlink_connector.wire.fence import HostMemory

MARK_BYTES = 8
GRACE = 0.25  # Far longer than from a reader's check of the mark to the end of its READ.


class Region(msgspec.Struct, frozen=True):
    address: int
    size: int
    memory: str = "DRAM"
    device: int = 0


class GpuExport(msgspec.Struct, frozen=True):
    """How a reader on the same machine can map a worker's KV cache."""

    pid: int
    pid_namespace: int
    handles: tuple[bytes, ...] = ()  # CUDA's, one for each allocation.
    obstacle: int = 0  # An IpcObstacle, if this side has one.


class Mark(msgspec.Struct, frozen=True):
    address: int  # In host memory.
    value: int


@dataclass(frozen=True)
class RemoteCache:
    agent: str
    region: Region
    mark: Mark | None  # A stock prefiller has none.
    same_machine: bool | None


class OwnMark:
    def __init__(self, memory: HostMemory) -> None:
        self._cell = ctypes.c_uint64()
        self._address = memory.register_host(self._cell)
        self._registrations = 0

    def set(self) -> Mark:
        """It keeps its value until it is cleared."""
        if not self._cell.value:
            self._cell.value = self._registrations = self._registrations + 1
        return Mark(self._address, self._registrations)

    def clear(self) -> None:
        self._cell.value = 0
