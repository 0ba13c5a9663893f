"""How engines name the blocks of a cached prefix, so that one can read another's with no lease.

Each rank keeps a *tag* for each KV block in host memory. It has the block's key, which names its
content, and the number of this filling. It is set after the step that has computed the block, and
cleared before anything can write there again. So KV that is read between two equal tags is right.

An *anchor* is a shorter name for a place in a prefix. Summaries list those, and may be out of date.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

KEY_BYTES, TAG_BYTES = 12, 16
ANCHOR_EVERY = 256  # Tokens. A prompt's end and an answer's have an anchor too.
_ANCHOR_MASK = (1 << 64) - 1

TagChanges = Mapping[int, bytes]  # Keys, by block. An empty one clears the tag.


class Group(NamedTuple):
    """One of vLLM's groups of layers, which have their own blocks."""

    block_size: int
    # How many of a prefix's first tokens a window or a state does without. None for full attention.
    skipped: Callable[[int], int] | None = None


class Geometry:
    def __init__(self, groups: Sequence[Group], hash_size: int) -> None:
        self.groups, self.hash_size = groups, hash_size
        self.unit = math.lcm(*(group.block_size for group in groups))  # A prefix's end is on one.
        self.stride = math.ceil(ANCHOR_EVERY / self.unit) * self.unit
        self.full = [number for number, group in enumerate(groups) if not group.skipped]
        self.divisible = len(self.full) == len(groups)  # A prefix's start is of use by itself.


@dataclass(frozen=True)
class Prefix:
    """One request's tokens. Places in it are counts of tokens."""

    geometry: Geometry
    hashes: Sequence[bytes]  # vLLM's, which cover the tokens, the media and the cache salt.
    origin: str  # All else that decides its KV: the weights, the settings and the adapter.

    @property
    def length(self) -> int:
        return len(self.hashes) * self.geometry.hash_size

    def hash(self, end: int) -> bytes:
        return self.hashes[end // self.geometry.hash_size - 1]

    def keys(self, group: int, indices: Sequence[int]) -> list[bytes]:
        size, hashes = self.geometry.groups[group].block_size, self.hashes
        salt, each = _salt(self.origin, group, size), size // self.geometry.hash_size
        return [
            (int.from_bytes(hashes[(index + 1) * each - 1][:KEY_BYTES]) ^ salt).to_bytes(KEY_BYTES)
            for index in indices
        ]

    def anchor(self, end: int, usable: bool = True) -> int:
        """Unless it is `usable`, it speaks only of full attention, and not of windows or states."""
        salt = _salt(self.origin, usable or self.geometry.divisible)
        return (int.from_bytes(self.hash(end)[:8]) ^ salt) & _ANCHOR_MASK


@functools.lru_cache(maxsize=4096)
def _salt(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:KEY_BYTES])


@dataclass(frozen=True)
class Fetch:
    """An order to each rank: load these tokens from a peer's cache."""

    holder: str  # Its incarnation.
    start: int
    end: int
    keys: Sequence[bytes]  # For each group, those of its blocks to load, joined.
    block_sizes: Sequence[int]
    unit: int  # A multiple of this many tokens will do as well. With 0, only all of them will.
    earlier: bytes = b""  # The keys of the blocks before those, which this engine has already.


@dataclass(frozen=True)
class Fetched:
    """What has come of a fetch on one rank."""

    fetch_id: str
    end: int  # Its blocks are right up to here.
    holder_id: str = ""
    seconds: float = 0.0  # For which the link has carried it.
    error: str = ""
    evicted: bool = False  # The holder is well, and no longer has all of it.
    in_flight: bool = False  # It was given up, but a READ may still write to its blocks.


class Taken(msgspec.Struct, frozen=True, tag="taken", array_like=True):
    """A NIXL notification: the sender has a copy of these blocks, so they can be evicted first."""

    blocks: list[int]
