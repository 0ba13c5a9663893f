"""Reads a prefiller's KV memory into scratch, to try the way that KV takes, and to time it."""

import ctypes
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec.structs import replace

from kvlink_connector.nixl.agent import Agent
from kvlink_connector.nixl.evidence import Fabric, Witness
from kvlink_connector.nixl.sockets import Connection
from kvlink_connector.wire.fence import RemoteTable, Transfer
from kvlink_connector.wire.region import GRACE, MARK_BYTES, Region, RemoteCache

SCRATCH_BYTES = 1 << 20
# The pieces of each READ, and their size, in turn until the transport is known. No two READs are
# alike in pieces or in bytes, and none is near a power of two.
SAMPLES = (11, 12_000), (5, 13_400), (29, 4_000), (17, 4_900)
FIRST_MEASURED_BYTES = 1 << 14
# After this long a READ is thought stuck, and holds up neither other samples nor an unload.
STUCK_AFTER = 1.0
MEASURE_FOR = 1.0
READ_SECONDS = 0.04  # A request waits behind at most one READ of a measurement.
GIVE_UP_AFTER = 10.0
MAX_PIECES = 1000  # In one READ of a measurement, each as large as the scratch memory.
POLL = 0.0005
PAGE_BYTES = 4096
LOOKS = 3

_Result = TypeVar("_Result")


class Steps(Generic[_Result]):
    """Several READs in turn, watched as one."""

    result: _Result

    def __init__(self, steps: Generator[None, None, _Result]) -> None:
        self._steps = steps

    def done(self) -> bool:
        try:
            next(self._steps)
        except StopIteration as end:
            self.result = end.value
            return True
        return False

    def abandon(self) -> None:
        self._steps.close()


@dataclass(frozen=True)
class _Flight:
    key: str
    read: Transfer
    since: float


class Sampler:
    """It has one READ of KV in flight at a time, so that the counters tell of that one."""

    def __init__(self, agent: Agent, scratch: Region) -> None:
        self._agent = agent
        self._scratch = scratch
        self._fabric = Fabric.of_this_process()
        self._cells: list[int] = []
        self._add_cells()
        self._flight: _Flight | None = None
        self.last_posted = 0.0

    def identify(self, key: str, caches: Sequence[RemoteCache]) -> Steps[list[set[str]]]:
        """For each rank, the transports that it may be on. The agent learns its TCP connections."""
        return Steps(self._identify(key, caches))

    def measure(self, key: str, cache: RemoteCache, wanted: Callable[[], bool]) -> Steps[float]:
        """Bytes a second."""
        return Steps(self._measure(key, cache, wanted))

    def busy(self, key: str | None = None) -> bool:
        """Over TCP, to unload an agent that is answering a READ can abort its process."""
        if (flight := self._flight) is None or key not in (None, flight.key):
            return False
        try:
            return time.monotonic() < flight.since + STUCK_AFTER and not flight.read.done()
        except ConnectionError:
            return False

    def settle(self) -> None:
        while self.busy():
            time.sleep(POLL)

    def _identify(
        self, key: str, caches: Sequence[RemoteCache]
    ) -> Generator[None, None, list[set[str]]]:
        verdicts = []
        for cache in caches:
            on_gpu = cache.region.memory == self._scratch.memory == "VRAM"
            witness = Witness(self._fabric.ways(on_gpu, cache.same_machine))
            for pieces, wanted in SAMPLES:
                piece = min(wanted, cache.region.size)
                yield from self._take_turn(cache)
                with witness.watching(pieces * piece, pieces):
                    yield from self._read(key, cache, pieces * piece, piece)
                if witness.satisfied:
                    break
            if not self._agent.on_libfabric:  # Only UCX's may be cut.
                self._note_connection(cache.agent, witness)
            verdicts.append(witness.ways)
        return verdicts

    def _note_connection(self, agent: str, witness: Witness) -> None:
        if witness.connection:
            self._agent.connections[agent] = witness.connection
            return
        suspects, dialled = witness.suspects, self._agent.dialled.get(agent, ())
        certain = [Connection(each, each) for each in suspects if each in dialled]
        self._agent.suspects[agent] = certain or [
            Connection(replies, requests)
            for replies in suspects
            for requests in dialled or [replies]
        ]

    def _measure(
        self, key: str, cache: RemoteCache, wanted: Callable[[], bool]
    ) -> Generator[None, None, float]:
        size, most = FIRST_MEASURED_BYTES, MAX_PIECES * min(SCRATCH_BYTES, cache.region.size)
        moved, spent, growing = 0, 0.0, True
        while spent < MEASURE_FOR:
            if not wanted():
                raise ConnectionError("the link is no longer ready")
            started = time.monotonic()
            yield from self._take_turn(cache, started + GIVE_UP_AFTER)
            yield from self._read(key, cache, size, SCRATCH_BYTES, started + GIVE_UP_AFTER)
            seconds = time.monotonic() - started
            growing = growing and seconds < READ_SECONDS * 0.7 and size < most
            if growing:
                size = min(int(size * min(4, READ_SECONDS / seconds)), most)
            else:
                moved, spent = moved + size, spent + seconds
        return moved / spent

    def _take_turn(
        self, cache: RemoteCache, deadline: float = float("inf")
    ) -> Generator[None, None, None]:
        """Ends when no other sample is in flight, and the cache has only just been seen there."""
        looked, looks_left = -GRACE, LOOKS
        while True:
            while self._taken():
                yield
            if time.monotonic() < looked + GRACE / 2:  # Or the mark may have been cleared since.
                return
            looked, looks_left = time.monotonic(), looks_left - 1
            if cache.mark:
                cell = RemoteTable(cache.agent, cache.mark.address, slots=0)
                if (yield from self._fetch_mark(cell, deadline)) != cache.mark.value:
                    raise ConnectionError("the prefiller has given up that KV cache")
            if looks_left <= 0 and not self._taken():  # On a slow link every reading is old.
                return

    def _taken(self) -> bool:
        return self._flight is not None and time.monotonic() < self._flight.since + STUCK_AFTER

    def _fetch_mark(self, cell: RemoteTable, deadline: float) -> Generator[None, None, int]:
        if not self._cells:
            self._add_cells()
        own = self._cells.pop()  # Not reused if the READ is abandoned, as it may still land.
        self.last_posted = time.monotonic()
        yield from _watch(self._agent.read_host(cell, 0, own, MARK_BYTES), deadline)
        self._cells.append(own)
        return ctypes.c_uint64.from_address(own).value

    def _add_cells(self) -> None:
        page = self._agent.register_host(ctypes.create_string_buffer(PAGE_BYTES))
        self._cells += range(page, page + PAGE_BYTES, MARK_BYTES)

    def _read(
        self, key: str, cache: RemoteCache, size: int, piece: int, deadline: float = float("inf")
    ) -> Generator[None, None, None]:
        target = replace(self._scratch, size=piece)
        read = self._agent.read_region(cache.agent, cache.region, target, size)
        self.last_posted = time.monotonic()
        self._flight = flight = _Flight(key, read, self.last_posted)
        try:
            yield from _watch(read, deadline)
        finally:
            if self._flight is flight:
                self._flight = None


def _watch(read: Transfer, deadline: float) -> Generator[None, None, None]:
    try:
        while not read.done():
            if time.monotonic() > deadline:
                raise ConnectionError(f"the prefiller has not answered for {GIVE_UP_AFTER:g} s")
            yield
    finally:
        read.abandon()
