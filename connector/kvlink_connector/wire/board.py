"""The board: host memory in which a prefiller says how far each prompt of push mode has come.

Decoders read it as they read the fence, so a prefiller needs no link to them and no thread. It is a
hash table of entries, followed by the messages that they point to. Nothing locks it against a
READ, so each entry has a checksum, and a reader that caught a write half done looks again.
"""

import ctypes
import struct
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
from xxhash import xxh3_64_intdigest

from kvlink_connector.wire.fence import RemoteTable, Transfer

KEY_BYTES = 16
_ENTRY = struct.Struct(f"<{KEY_BYTES}sIIQ")
BUCKETS, BUCKET_ENTRIES = 4096, 8
_BUCKET_BYTES = BUCKET_ENTRIES * _ENTRY.size
_MESSAGES = BUCKETS * _BUCKET_BYTES  # Where they begin.
BOARD_BYTES = 16 << 20  # A block takes up to 5 bytes of it.


class Posting(msgspec.Struct, frozen=True, array_like=True):
    """A prefill's progress."""

    run: int  # It changes when the blocks that were named before have been lost.
    lease: str = ""  # Its id, from the first step on.
    last_chunk: bool = False
    tokens: int = 0  # The KV of these is final,
    block_sizes: tuple[int, ...] = ()  # in the cache groups that have a size here,
    blocks: Sequence[list[int]] = ()  # and in these blocks.
    params: dict[str, Any] | None = None  # With a ticket, once the prefill has ended.


class _Entry(NamedTuple):
    key: bytes
    offset: int
    length: int
    checksum: int


class Seen(NamedTuple):
    entry: _Entry
    posting: Posting | None  # None once it has been withdrawn.


class BoardMemory(Protocol):
    def register_host(self, buffer: Any) -> int: ...

    def gather(self, agent: str, pieces: Sequence[tuple[int, int]], target: int) -> Transfer:
        """Reads pieces of a peer's host memory, each an address and a length, one after another."""


def _bucket(key: bytes) -> int:
    return int.from_bytes(key) % BUCKETS * _BUCKET_BYTES


def _checksum(key: bytes, message: bytes) -> int:
    return xxh3_64_intdigest(key + message)


class Board:
    """A prefiller's rank writes it."""

    def __init__(self, memory: BoardMemory, size: int = BOARD_BYTES) -> None:
        buffer = ctypes.create_string_buffer(size)
        self.address = memory.register_host(buffer)
        self._bytes = memoryview(buffer).cast("B")
        self._end = _MESSAGES
        self._live: dict[bytes, bytes] = {}
        # By bucket, where each key's entry lies. The one that was written longest ago is first.
        self._places: dict[int, dict[bytes, int]] = defaultdict(dict)

    def post(self, key: bytes, message: bytes) -> bool:
        """An empty message withdraws the key. Returns False if there is no room."""
        self._live.pop(key, None)
        if self._end + len(message) > len(self._bytes):
            self._end = _MESSAGES
            for kept in list(self._live.items()):
                self._write(*kept)
        if self._end + len(message) > len(self._bytes):
            self._write(key, b"")
            return False
        return self._write(key, message)

    def _write(self, key: bytes, message: bytes) -> bool:
        places = self._places[bucket := _bucket(key)]
        place = places.pop(key, bucket + len(places) * _ENTRY.size)
        if place == bucket + _BUCKET_BYTES:
            if (ended := next((each for each in places if each not in self._live), None)) is None:
                return False
            place = places.pop(ended)
        places[key], start, self._end = place, self._end, self._end + len(message)
        self._bytes[start : self._end] = message
        _ENTRY.pack_into(self._bytes, place, key, start, len(message), _checksum(key, message))
        if message:
            self._live[key] = message
        return True


class Scratch:
    """Registered buffers for READs of boards. Late bytes in one fail a checksum, at worst."""

    def __init__(self, memory: BoardMemory) -> None:
        self.memory = memory
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, length: int) -> tuple[int, int]:
        size = max(1 << length.bit_length(), 1 << 14)
        if free := self._free[size]:
            return free.pop(), size
        return self.memory.register_host(ctypes.create_string_buffer(size)), size

    def give_back(self, address: int, size: int) -> None:
        self._free[size].append(address)


class Look:
    """Reads some keys' entries, and then the messages that have changed since `before`.

    It raises ConnectionError if a READ fails, and must then be abandoned.
    """

    def __init__(
        self,
        scratch: Scratch,
        table: RemoteTable,
        keys: Collection[bytes],
        before: Mapping[bytes, Seen],
    ) -> None:
        self.seen: dict[bytes, Seen] = {}
        self._scratch, self._table, self._keys, self._before = scratch, table, keys, before
        self._changed: list[_Entry] = []
        self._buffer, self._length = (0, 0), 0
        self._transfer: Transfer | None = None

    def done(self) -> bool:
        if self._transfer is None:
            self._read([(_bucket(key), _BUCKET_BYTES) for key in self._keys])
        while self._transfer and self._transfer.done():
            raw, self._transfer = ctypes.string_at(self._buffer[0], self._length), None
            self._scratch.give_back(*self._buffer)
            self._buffer = 0, 0
            if self._changed:
                self._take_messages(raw)
            else:
                self._take_entries(raw)
        return self._transfer is None

    def abandon(self) -> None:
        if self._transfer:
            self._transfer.abandon()
        if any(self._buffer):
            self._scratch.give_back(*self._buffer)

    def _read(self, pieces: Sequence[tuple[int, int]]) -> None:
        self._length = sum(length for _, length in pieces)
        self._buffer = self._scratch.take(self._length)
        remote = [(self._table.board + offset, length) for offset, length in pieces]
        self._transfer = self._scratch.memory.gather(self._table.agent, remote, self._buffer[0])

    def _take_entries(self, raw: bytes) -> None:
        found = {fields[0]: fields for fields in _ENTRY.iter_unpack(raw)}
        for entry in (_Entry(*found[key]) for key in self._keys if key in found):
            if before := self._before.get(entry.key):
                self.seen[entry.key] = before  # Unless something newer is read whole.
            if before and entry.checksum == before.entry.checksum:
                continue
            if entry.checksum == _checksum(entry.key, b""):
                self.seen[entry.key] = Seen(entry, None)
            # Over TCP, a READ past the board's end would crash the prefiller.
            elif 0 < entry.length <= BOARD_BYTES - entry.offset:
                self._changed.append(entry)
        if self._changed:
            self._read([(entry.offset, entry.length) for entry in self._changed])

    def _take_messages(self, raw: bytes) -> None:
        end = 0
        for entry in self._changed:
            message, end = raw[end : end + entry.length], end + entry.length
            if entry.checksum == _checksum(entry.key, message):
                self.seen[entry.key] = Seen(entry, msgspec.msgpack.decode(message, type=Posting))
