"""The fence: proof, read from the prefiller's memory, that a lease's blocks were held.

A rank's table has a lease's token for as long as that rank has not reported the blocks free, and
vLLM frees them only when every rank has. So one token, read after the data, covers the whole read.
"""

import ctypes
import hmac
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

from kvlink_connector.wire.digest import Proof, seal

TOKEN_BYTES = 16
_CLEARED = bytes(TOKEN_BYTES)
_CELLS_A_PAGE = 256


class Transfer(Protocol):
    def done(self) -> bool:
        """Raises ConnectionError if the transfer has failed."""

    def abandon(self) -> None:
        """Stops watching. The bytes may still land."""


class HostMemory(Protocol):
    """What the fence needs of an agent."""

    def register_host(self, buffer: Any) -> int:
        """Keeps the buffer registered until shutdown, and returns its address."""

    def read_host(self, table: "RemoteTable", offset: int, target: int, length: int) -> Transfer:
        """Raises ConnectionError if the READ cannot be posted."""


@dataclass(frozen=True)
class RemoteTable:
    agent: str
    address: int
    slots: int
    memory: str = "DRAM"
    device: int = 0
    rings: int = 0  # Their address, if the rank answers asks.
    tags: int = 0  # Their address, if it offers its cached blocks.
    may_unmap: bool = False  # It has sleep mode, in which its KV memory can go away.


@dataclass(frozen=True)
class Grant:
    """A request's place in the fence table."""

    lease_id: str
    slot: int
    token: bytes


class FenceTable:
    """A prefiller rank's tokens, one slot for each KV block."""

    def __init__(self, memory: HostMemory, slots: int) -> None:
        self.slots = slots
        buffer = ctypes.create_string_buffer(slots * TOKEN_BYTES)
        self._bytes = memoryview(buffer).cast("B")
        self.address = memory.register_host(buffer)

    def write(self, slot: int, token: bytes) -> None:
        self._bytes[slot * TOKEN_BYTES : (slot + 1) * TOKEN_BYTES] = token

    def clear(self, slot: int) -> None:
        self.write(slot, _CLEARED)


@dataclass(frozen=True)
class Check:
    transfer: Transfer
    cell: int
    proof: Proof


class FenceReader:
    """Reads tokens into scratch cells."""

    def __init__(self, memory: HostMemory) -> None:
        self._memory = memory
        self._free_cells: list[int] = []
        self._doubtful_cells: deque[int] = deque()
        self._add_page()

    def start(self, table: RemoteTable, proof: Proof) -> Check:
        """The caller has checked that the table has the proof's slot."""
        if not self._free_cells:
            self._add_page()
        offset, cell = proof.slot * TOKEN_BYTES, self._free_cells.pop()
        ctypes.memmove(cell, _CLEARED, TOKEN_BYTES)
        try:
            return Check(self._memory.read_host(table, offset, cell, TOKEN_BYTES), cell, proof)
        except ConnectionError:
            self._doubt(cell)
            raise

    def verdict(self, check: Check) -> bool | None:
        """None while the READ is in flight. A check that gets no verdict must be abandoned."""
        if not check.transfer.done():
            return None
        token = ctypes.string_at(check.cell, TOKEN_BYTES)
        self._free_cells.append(check.cell)
        # Anyone can compute a seal under the token of a cleared slot.
        return token != _CLEARED and hmac.compare_digest(
            seal(token, check.proof.digest), check.proof.seal
        )

    def abandon(self, check: Check) -> None:
        check.transfer.abandon()
        self._doubt(check.cell)

    def _doubt(self, cell: int) -> None:
        """Its bytes may yet land, so it rests long. They could only fail another lease's check."""
        self._doubtful_cells.append(cell)
        if len(self._doubtful_cells) > _CELLS_A_PAGE:
            self._free_cells.append(self._doubtful_cells.popleft())

    def _add_page(self) -> None:
        size = _CELLS_A_PAGE * TOKEN_BYTES
        page = self._memory.register_host(ctypes.create_string_buffer(size))
        self._free_cells += range(page, page + size, TOKEN_BYTES)
