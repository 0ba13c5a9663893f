"""Who comes after whom: members are hashed onto a few rings, as in Rapid."""

import bisect
import hashlib
from collections.abc import Iterator
from functools import lru_cache

RINGS = 3

_Place = tuple[int, str]


def hash64(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@lru_cache(maxsize=4096)
def _places(name: str) -> tuple[_Place, ...]:
    return tuple((hash64(f"{ring}/{name}"), name) for ring in range(RINGS))


class Rings:
    def __init__(self) -> None:
        self._rings: list[list[_Place]] = [[] for _ in range(RINGS)]

    def add(self, name: str) -> None:
        for ring, place in zip(self._rings, _places(name), strict=True):
            bisect.insort(ring, place)

    def remove(self, name: str) -> None:
        for ring, place in zip(self._rings, _places(name), strict=True):
            del ring[bisect.bisect_left(ring, place)]

    def after(self, name: str, number: int) -> Iterator[str]:
        """Once around one ring, from where this name would be."""
        ring = self._rings[number]
        start = bisect.bisect(ring, _places(name)[number])
        return (ring[(start + step) % len(ring)][1] for step in range(len(ring)))
