"""Who watches whom: members are hashed onto a few rings, as in Rapid."""

import hashlib
from collections.abc import Collection
from functools import lru_cache

RINGS = 3
_CIRCUMFERENCE = 1 << 64


def hash64(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@lru_cache(maxsize=16384)
def _positions(name: str) -> tuple[int, ...]:
    return tuple(hash64(f"{ring}/{name}") for ring in range(RINGS))


def neighbours(me: str, others: Collection[str]) -> list[str]:
    """On each ring, the next member that is not chosen yet.

    Ring 0 alone is one cycle through all members, so the graph is always connected.
    """
    chosen: list[str] = []
    for ring, origin in enumerate(_positions(me)):
        ahead = [
            ((_positions(name)[ring] - origin) % _CIRCUMFERENCE, name)
            for name in others
            if name not in chosen
        ]
        if ahead:
            chosen.append(min(ahead)[1])
    return chosen
