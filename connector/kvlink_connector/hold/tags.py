"""A rank's tags of its cached blocks, which `wire/prefixes.py` explains."""

import ctypes

from kvlink_connector.wire.fence import HostMemory
from kvlink_connector.wire.prefixes import KEY_BYTES, TAG_BYTES, TagChanges

_CLEARED = bytes(TAG_BYTES)
_FILLINGS = 1 << 8 * (TAG_BYTES - KEY_BYTES)


class TagTable:
    def __init__(self, memory: HostMemory, blocks: int) -> None:
        self._buffer = ctypes.create_string_buffer(blocks * TAG_BYTES)
        self._bytes = memoryview(self._buffer).cast("B")
        self.address = memory.register_host(self._buffer)
        self._filling = 0

    def change(self, changes: TagChanges) -> None:
        self._filling = (self._filling + 1) % _FILLINGS
        filling = self._filling.to_bytes(TAG_BYTES - KEY_BYTES)
        for block, key in changes.items():
            at = block * TAG_BYTES
            self._bytes[at : at + TAG_BYTES] = key + filling if key else _CLEARED

    def clear(self) -> None:
        ctypes.memset(self._buffer, 0, len(self._buffer))
