"""A checkpoint's fingerprint: a hash of each tensor's name, type, shape and every byte.

A tensor gives the same digest in any file and in memory, so the fingerprint does not depend on the
path, the sharding or the way in which the tensors reached the engine. Engines compare fingerprints,
so a change to the hash or to `CHUNK` needs a new wire version.
"""

import ctypes
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from xxhash import xxh3_128, xxh3_128_digest

# A tensor's digest is that of its chunks' hashes, so that threads can share one tensor.
CHUNK = 16 << 20
THREADS = min(16, len(os.sched_getaffinity(0)))

Digests = dict[str, bytes]  # By the tensor's name.

_STORED_TYPES = {
    "bfloat16": "BF16",
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def fingerprint(digests: Mapping[str, bytes]) -> str:
    return f"hash:{xxh3_128(msgspec.msgpack.encode(sorted(digests.items()))).hexdigest()}"


def short_text(text: str, limit: int) -> str:
    """For what all nodes gossip. A long text ends in its hash, so it still equals only itself."""
    if len(text) <= limit:
        return text
    return f"{text[: limit - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def digest(dtype: str, shape: Sequence[int], chunk_hashes: bytes) -> bytes:
    return xxh3_128_digest(msgspec.msgpack.encode((dtype, tuple(shape), chunk_hashes)))


def digest_tensor(tensor: Any) -> bytes:
    """The digest that the tensor has in a file. A tensor on a device is copied to the host."""
    data = bytes_of(tensor)

    def hash_chunk(start: int) -> bytes:
        chunk = data[start : start + CHUNK].cpu()
        # Not by `numpy`, after which torch refuses to resize the parameter's storage.
        view = (ctypes.c_char * len(chunk)).from_address(chunk.data_ptr())
        return xxh3_128_digest(memoryview(view))

    if len(starts := range(0, len(data), CHUNK)) <= 1:
        hashes = list(map(hash_chunk, starts))
    else:
        data[:1].cpu()  # Waits for this thread's stream, which the other threads' copies do not.
        with ThreadPoolExecutor(THREADS, "kvlink-hash") as pool:
            hashes = list(pool.map(hash_chunk, starts))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return digest(_STORED_TYPES.get(dtype, dtype), tensor.shape, b"".join(hashes))


def bytes_of(tensor: Any) -> Any:
    import torch

    flat = tensor.detach().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One value may have any stride.
