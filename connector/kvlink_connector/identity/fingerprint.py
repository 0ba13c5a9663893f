"""A checkpoint's fingerprint: each tensor's name, type and shape, with samples of its bytes.

A tensor gives the same digest in any file and in memory, so the fingerprint does not depend on the
path, the sharding or the way in which the tensors reached the engine. Engines of different releases
compare fingerprints, so the samples and the hash must stay as they are.
"""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

SAMPLES = 4
SAMPLE_BYTES = 1024
# A mixture of experts has tens of thousands of these, so each gets one sample.
_EXPERT = re.compile(r"\bexperts\.\d+\.")
# On a network file system each read is a round trip.
THREADS = 16
MAX_HEADER_BYTES = 100_000_000  # As in safetensors itself.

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


class _Stored(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def fingerprint(digests: Mapping[str, bytes]) -> str:
    hashed = hashlib.sha256(msgspec.msgpack.encode(sorted(digests.items())))
    return f"sampled:{hashed.hexdigest()[:24]}"


def short_text(text: str, limit: int) -> str:
    """For what all nodes gossip. A long text ends in its hash, so it still equals only itself."""
    if len(text) <= limit:
        return text
    return f"{text[: limit - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def sample_files(paths: Iterable[Path]) -> Digests:
    digests: Digests = {}
    with ThreadPoolExecutor(THREADS, "kvlink-sample") as pool:
        for path in sorted(paths):
            is_safe = path.suffix == ".safetensors"
            digests |= _sample_safetensors(path, pool) if is_safe else _sample_pickle(path)
    return digests


def sample_tensor(name: str, tensor: Any) -> bytes:
    import torch

    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    samples = torch.cat([data[start : start + size] for start, size in _windows(name, len(data))])
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _digest(_STORED_TYPES.get(dtype, dtype), tensor.shape, samples.cpu().numpy().tobytes())


def _sample_safetensors(path: Path, pool: ThreadPoolExecutor) -> Digests:
    """By offset, since the library maps the file, and the kernel would then read far ahead."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        header_size = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        if header_size > MAX_HEADER_BYTES:
            raise ValueError(f"{str(path)!r} is not a safetensors file")
        header = msgspec.json.decode(os.pread(descriptor, header_size, 8), type=dict[str, Any])
        header.pop("__metadata__", None)
        tensors = list(msgspec.convert(header, dict[str, _Stored]).items())

        def sample(name: str, stored: _Stored) -> bytes:
            begin, end = (8 + header_size + offset for offset in stored.data_offsets)
            reads = (
                os.pread(descriptor, size, begin + at) for at, size in _windows(name, end - begin)
            )
            return _digest(stored.dtype, stored.shape, b"".join(reads))

        # A task for each tensor would cost a mixture of experts more than its reads do.
        size = math.ceil(len(tensors) / THREADS) or 1
        shares = [tensors[start : start + size] for start in range(0, len(tensors), size)]
        sampled = pool.map(lambda share: [(name, sample(name, at)) for name, at in share], shares)
        return dict(pair for share in sampled for pair in share)


def _sample_pickle(path: Path) -> Digests:
    import torch

    state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    return {name: sample_tensor(name, tensor) for name, tensor in state.items()}


def _windows(name: str, size: int) -> list[tuple[int, int]]:
    """Offsets and lengths, spread evenly from the first byte to the last."""
    if size <= SAMPLES * SAMPLE_BYTES:
        return [(0, size)]
    if _EXPERT.search(name):
        return [((size - SAMPLE_BYTES) // 2, SAMPLE_BYTES)]
    return [((size - SAMPLE_BYTES) * n // (SAMPLES - 1), SAMPLE_BYTES) for n in range(SAMPLES)]


def _digest(dtype: str, shape: Sequence[int], samples: bytes) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode((dtype, list(shape), samples))).digest()
