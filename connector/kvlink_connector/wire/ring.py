"""Rings: host memory in which a prefiller's rank answers each of its readers, in order.

A reader READs its ring as it does the fence, so the prefiller needs no link to it. The memory is
a directory, which names the session that each ring belongs to, and then the rings. A message
fills cells of a ring, and ends with the first that is not full. Nothing locks a ring against a
READ, so each cell has a checksum, which also covers the session and the cell's turn.
"""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from typing import Any, Protocol

from xxhash import xxh3_64_intdigest

from kvlink_connector.wire.fence import RemoteTable, Transfer

RINGS, CELLS = 1024, 128
FEWEST_READ = 8  # Cells in one READ. That many hold the ticket of a few thousand tokens.
_PAYLOAD = 246
_CELL = struct.Struct(f"<QH{_PAYLOAD}s")  # A checksum, a length and the bytes.
_SESSION = struct.Struct("<Q")
_RING_BYTES, _DIRECTORY_BYTES = CELLS * _CELL.size, RINGS * _SESSION.size
BUFFER_BYTES = _SESSION.size + max(_RING_BYTES, _DIRECTORY_BYTES)


class RingMemory(Protocol):
    def register_host(self, buffer: Any) -> int: ...

    def gather(self, agent: str, pieces: Sequence[tuple[int, int]], target: int) -> Transfer:
        """Reads pieces of a peer's host memory, each an address and a length, one after another."""


def _checksum(session: int, turn: int, payload: bytes) -> int:
    return xxh3_64_intdigest(payload, seed=session + turn)


def _offset(slot: int, turn: int) -> int:
    return _DIRECTORY_BYTES + slot * _RING_BYTES + turn % CELLS * _CELL.size


class Ring:
    """The writer's side of one ring."""

    def __init__(self, memory: memoryview, slot: int, session: int) -> None:
        self.slot, self.session = slot, session
        self.read = self._written = 0  # In cells, since the session began.
        self._memory = memory
        self._rest: memoryview | None = None

    def write(self, message: bytes) -> None:
        """Only after `flush` has returned True."""
        self._rest = memoryview(message)

    def flush(self) -> bool:
        """Returns whether the last message has been written whole."""
        while self._rest is not None and self._written < self.read + CELLS:
            payload = bytes(self._rest[:_PAYLOAD])
            self._rest = self._rest[_PAYLOAD:] if len(payload) == _PAYLOAD else None
            cell = _checksum(self.session, self._written, payload), len(payload), payload
            _CELL.pack_into(self._memory, _offset(self.slot, self._written), *cell)
            self._written += 1
        return self._rest is None


class Rings:
    def __init__(self, memory: RingMemory) -> None:
        buffer = ctypes.create_string_buffer(_DIRECTORY_BYTES + RINGS * _RING_BYTES)
        self.address = memory.register_host(buffer)
        self.free = list(range(RINGS))
        self._memory = memoryview(buffer).cast("B")

    def open(self, session: int) -> Ring:
        _SESSION.pack_into(self._memory, (slot := self.free.pop()) * _SESSION.size, session)
        return Ring(self._memory, slot, session)

    def close(self, ring: Ring) -> None:
        _SESSION.pack_into(self._memory, ring.slot * _SESSION.size, 0)
        self.free.append(ring.slot)


class RingReader:
    """Its READs raise ConnectionError if they fail. Late bytes in its buffer fail a checksum."""

    def __init__(self, memory: RingMemory, table: RemoteTable, buffer: int, session: int) -> None:
        self.session, self.read = session, 0
        self.slot: int | None = None
        self.lost = False  # The prefiller has closed the ring.
        self.behind = False  # There may be more than the last READ has brought.
        self.transfer: Transfer | None = None
        self._memory, self._table, self._buffer = memory, table, buffer
        self._cells, self._length = FEWEST_READ, 0
        self._parts: list[bytes] = []

    def poll(self) -> None:
        pieces = [(0, _DIRECTORY_BYTES)]
        if self.slot is not None:
            first = min(self._cells, CELLS - self.read % CELLS)
            runs = (self.read, first), (0, self._cells - first)
            pieces = [(self.slot * _SESSION.size, _SESSION.size)]
            pieces += [(_offset(self.slot, at), cells * _CELL.size) for at, cells in runs if cells]
        remote = [(self._table.rings + offset, length) for offset, length in pieces]
        self._length = sum(length for _, length in pieces)
        self.transfer = self._memory.gather(self._table.agent, remote, self._buffer)

    def take(self) -> list[bytes]:
        """The messages that the READ has completed, once it has landed."""
        self.transfer = None
        raw = ctypes.string_at(self._buffer, self._length)
        if self.slot is None:
            sessions = array("Q", raw)
            self.behind = self.session in sessions
            self.slot = sessions.index(self.session) if self.behind else None
            return []
        self.lost = _SESSION.unpack_from(raw) != (self.session,)
        messages, began = [], self.read
        for checksum, length, padded in _CELL.iter_unpack(raw[_SESSION.size :]):
            if checksum != _checksum(self.session, self.read, padded[:length]):
                break
            self.read += 1
            self._parts.append(padded[:length])
            if length < _PAYLOAD:
                messages.append(b"".join(self._parts))
                self._parts.clear()
        self.behind = self.read - began == self._cells
        self._cells = CELLS if self.behind else FEWEST_READ
        return messages
