"""Which transport a READ took. NIXL does not say, so the kernel's counters are watched during one.

Each fact only rules transports out. What is left may be more than one, and is then not named.
"""

import ctypes
import os
import re
import socket
import struct
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvlink_proto.transports import EFA, NVLINK, RDMA, SHM, TCP

DEVICES = Path("/sys/class/infiniband")
_PACKET_COUNTERS = "counters/port_rcv_packets", "hw_counters/rcvd_pkts", "hw_counters/rx_pkts"
_COUNTERS_CACHED_FOR = 0.015
_SMALLEST_PACKET, _LARGEST_PACKET = 256, 9000
_BYTES_RECEIVED = struct.Struct("128xQ")  # In struct tcp_info.
# This call keeps the GIL. Taking the GIL back after each of a thousand sockets would take seconds.
_getsockopt = ctypes.PyDLL(None).getsockopt


def machine() -> str:
    """The same in all containers of one machine."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


@dataclass(frozen=True)
class Fabric:
    """What this process could use, other than TCP."""

    verbs: str  # RDMA, EFA, or empty if it has no such device open.
    nvlink_between_machines: bool

    @classmethod
    def of_this_process(cls) -> "Fabric":
        opened = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
        drivers = {
            Path("/sys/class/infiniband_verbs", name, "device/driver").resolve().name
            for name in opened
            if re.fullmatch(r"uverbs\d+", name)
        }
        verbs = EFA if drivers == {"efa"} else RDMA if drivers else ""
        return cls(verbs, any(Path("/dev/nvidia-caps-imex-channels").glob("*")))

    def ways(self, on_gpu: bool, same_machine: bool | None) -> set[str]:
        ways = {TCP, self.verbs} - {""}
        if same_machine is not False or (on_gpu and self.nvlink_between_machines):
            ways.add(NVLINK if on_gpu else SHM)
        return ways


class Witness:
    """Make it just before the READ, and ask it just after."""

    def __init__(self, ways: Collection[str], size: int) -> None:
        self._ways, self._size = set(ways), size
        self._verbs = self._ways & {RDMA, EFA}
        self._packets = _packets() if self._verbs and self._ways & {SHM, NVLINK} else None
        self._received = _received(range(_descriptor_slots()))

    def verdict(self) -> set[str]:
        after = _received(self._received)
        gains = [gain for fd, count in after.items() if (gain := count - self._received[fd]) > 0]
        ways = narrowed(self._ways, {TCP}, gains, self._size, self._size * 21 // 20 + 4096)
        if self._packets is not None and len(ways) > 1:
            time.sleep(_COUNTERS_CACHED_FOR)
            least, most = self._size // _LARGEST_PACKET, 2 * self._size // _SMALLEST_PACKET
            ways = narrowed(ways, self._verbs, [(_packets() or 0) - self._packets], least, most)
        return ways


def narrowed(ways: set[str], these: set[str], gains: list[int], least: int, most: int) -> set[str]:
    """By how much the counters of `these` have grown. More than `most` is other traffic."""
    if any(least <= gain <= most for gain in (*gains, sum(gains))):
        return these
    return ways - these if sum(gains) < least else ways


def _descriptor_slots() -> int:
    (slots,) = re.findall(r"FDSize:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(slots)


def _received(descriptors: Iterable[int]) -> dict[int, int]:
    """Bytes, for those that are TCP sockets."""
    info, found = ctypes.create_string_buffer(_BYTES_RECEIVED.size), {}
    size = ctypes.c_uint32()
    for fd in descriptors:
        size.value = len(info)
        failed = _getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
        if not failed and size.value == len(info):
            (found[fd],) = _BYTES_RECEIVED.unpack(info)
    return found


def _packets() -> int | None:
    """Received by all RDMA ports. None if one does not count them."""
    counts = []
    for port in DEVICES.glob("*/ports/*"):
        paths = (port / name for name in _PACKET_COUNTERS)
        try:
            counts.append(int(next(path for path in paths if os.path.exists(path)).read_text()))
        except (OSError, StopIteration, ValueError):
            return None
    return sum(counts) if counts else None
