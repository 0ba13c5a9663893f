"""Which transport a READ took. NIXL does not say, so the kernel's counters are watched during some.

Other traffic can pass for one READ. So a counter proves its transport only by matching two READs of
different sizes. What is left may be more than one transport, and is then not named.
"""

import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from kvlink_connector.nixl.sockets import Connection, Info, Socket, all_sockets
from kvlink_proto.transports import EFA, NVLINK, RDMA, RDMA_DEVICES, SHM, TCP

_PACKET_COUNTERS = "counters/port_rcv_packets", "hw_counters/rcvd_pkts", "hw_counters/rx_pkts"
_COUNTERS_CACHED_FOR = 0.015
_SMALLEST_PACKET, _LARGEST_PACKET = 256, 9000
_SMALLEST_REQUEST, _LARGEST_REQUEST = 32, 48  # Bytes that ask for one piece over TCP.
_MOST_PATHS = 8  # Over which UCX may spread one READ.
MATCHES = 2

_Counter = TypeVar("_Counter")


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


@dataclass(frozen=True)
class Sample(Generic[_Counter]):
    """How much each counter grew during one READ, and by how much the READ makes its own grow."""

    gains: Mapping[_Counter, int]
    least: int
    most: int


def carriers(samples: Sequence[Sample[_Counter]]) -> set[_Counter] | None:
    """The counters that the READs went through, which may be none. None while that is in doubt."""
    if len(samples) < MATCHES:
        return None
    active = {each for each in samples[0].gains if all(s.gains.get(each) for s in samples)}

    def matches(counters: set[_Counter]) -> int:
        """Or -1 if they cannot have carried all. A gain of more than `most` is other traffic."""
        gains = [(sum(s.gains[each] for each in counters), s) for s in samples]
        if any(gain < s.least for gain, s in gains):
            return -1
        return sum(gain <= s.most for gain, s in gains)

    if alone := {each for each in active if matches({each}) >= MATCHES}:
        return alone
    together = matches(active)  # A READ may be spread over several devices.
    return set() if together < 0 else active if together >= MATCHES else None


class Witness:
    """Watches several READs from one agent."""

    def __init__(self, ways: Collection[str]) -> None:
        self._possible = set(ways)
        self._verbs = self._possible & {RDMA, EFA}
        self._counts_packets = bool(self._verbs and self._possible & {SHM, NVLINK})
        self._received: list[Sample[Socket]] = []
        self._sent: list[Sample[Socket]] = []
        self._packets: list[Sample[str]] = []
        self._active: list[Socket] | None = None  # The others were idle in some READ.

    @contextmanager
    def watching(self, size: int, pieces: int) -> Iterator[None]:
        packets = _packets() if self._counts_packets else None
        before = self._look()
        yield
        changes = [(each, before.get(each, Info()), now) for each, now in self._look().items()]
        self._active = [each for each, then, now in changes if then != now]
        received = {each: now.received - then.received for each, then, now in changes}
        self._received.append(Sample(received, size, size * 21 // 20 + 4096))
        sent = {each: now.sent - then.sent for each, then, now in changes}
        self._sent.append(Sample(sent, pieces * _SMALLEST_REQUEST, pieces * _LARGEST_REQUEST))
        if packets is not None:
            time.sleep(_COUNTERS_CACHED_FOR)
            least, most = size // _LARGEST_PACKET, 2 * size // _SMALLEST_PACKET
            self._packets.append(Sample({"ports": (_packets() or 0) - packets}, least, most))

    @property
    def ways(self) -> set[str]:
        ways = self._possible
        for these, found in ({TCP}, self._replies), (self._verbs, carriers(self._packets)):
            if found:
                return these
            if found is not None:
                ways = ways - these
        return ways

    @property
    def connection(self) -> Connection | None:
        """Only if the evidence leaves no choice."""
        if len(found := self._replies or set()) != 1:
            return None
        (replies,) = found
        if all(sample.gains[replies] >= sample.least for sample in self._sent):
            return Connection(replies, replies)
        requests = carriers(self._sent) or set()
        return Connection(replies, *requests) if len(requests) == 1 else None

    @property
    def suspects(self) -> list[Socket]:
        """Those that may have carried a share of each READ."""
        samples = self._received if TCP in self.ways else []
        return [
            each
            for each in (samples[0].gains if samples else ())
            if all(sample.gains.get(each, 0) * _MOST_PATHS >= sample.least for sample in samples)
        ]

    @property
    def satisfied(self) -> bool:
        return self.connection is not None if TCP in self.ways else len(self.ways) <= 1

    @property
    def _replies(self) -> set[Socket] | None:
        return carriers(self._received)

    def _look(self) -> dict[Socket, Info]:
        if self._active is None:
            return all_sockets()
        return {each: info for each in self._active if (info := each.info())}


def _packets() -> int | None:
    """Received by all RDMA ports. None if one does not count them."""
    counts = []
    for port in RDMA_DEVICES.glob("*/ports/*"):
        paths = (port / name for name in _PACKET_COUNTERS)
        try:
            counts.append(int(next(path for path in paths if os.path.exists(path)).read_text()))
        except (OSError, StopIteration, ValueError):
            return None
    return sum(counts) if counts else None
