"""Hashes the tensors in a checkpoint's files.

The files are cut into parts. A cache holds each part's hashes under its file's inode, size and
times, and whoever hashes a part locks its entry. So a node's ranks share the work without knowing
of each other, and a later start reads only the headers.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128, xxh3_128_digest

from kvlink_connector.identity.fingerprint import CHUNK, THREADS, Digests, digest, digest_tensor
from kvlink_connector.logs import log

MAX_HEADER_BYTES = 100_000_000  # As in safetensors itself.
PART_BYTES = 256 << 20
READ_BYTES = 256 << 10  # It is still in the core's cache when it is hashed.
CLOCK_TICK = 0.02  # Writes within one tick of the kernel's clock leave a file the same times.
PATIENCE = 120.0  # For another process that holds a part. It may be frozen.
PROGRESS_EVERY = 5.0
KEPT_FOR = 30 * 86400

_Hashes = list[tuple[str, bytes]]  # Of chunks in their order, each with its tensor's name.
_unpickling = threading.Lock()  # A pickle is in memory whole, so only one is read at a time.


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int  # Unlike `modified`, no copying tool can set it back.


def stamp(path: Path) -> Stamp:
    with path.open("rb", buffering=0) as file:  # NFS checks its cached attributes on an open.
        return _stamp(file.fileno())


@dataclass(frozen=True)
class Cache:
    folder: Path
    run: str  # Equal among the ranks of one start, and for no other start or reload.


class _Stored(msgspec.Struct, gc=False):  # A mixture of experts has a hundred thousand.
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_read_stored = msgspec.json.Decoder(_Stored).decode


@dataclass
class _Part:
    path: Path
    stamp: Stamp
    number: int = 0
    size: int = 0
    chunks: list[tuple[str, int, int]] = field(default_factory=list)  # A pickle has none.
    hashes: _Hashes | None = None


def digest_files(paths: Iterable[Path], cache: Cache | None = None) -> Digests:
    headers: dict[Path, dict[str, _Stored]] = {}
    parts: dict[Path, list[_Part]] = {}
    for path in sorted(paths):
        headers[path], parts[path] = _cut(path)
    _hash_all([part for each in parts.values() for part in each], cache)
    digests: Digests = {}
    for path, header in headers.items():
        hashes: Digests = defaultdict(bytes)
        for part in parts[path]:
            for name, hashed in part.hashes or ():
                hashes[name] += hashed
        found = {name: digest(at.dtype, at.shape, hashes[name]) for name, at in header.items()}
        for name, own in (found or hashes).items():
            # Where two files hold one name, vLLM may have either tensor.
            digests[name] = own if digests.get(name, own) == own else digests[name] + own
    return digests


def _cut(path: Path) -> tuple[dict[str, _Stored], list[_Part]]:
    seen = stamp(path)
    if 0 <= (age := time.time() - seen.changed / 1e9) < CLOCK_TICK:
        time.sleep(CLOCK_TICK - age)
    if path.suffix != ".safetensors":
        return {}, [_Part(path, seen, size=seen.size)]
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > MAX_HEADER_BYTES:
            raise ValueError(f"{str(path)!r} is not a safetensors file")
        fields = msgspec.json.decode(file.read(header_size), type=dict[str, msgspec.Raw])
    base = 8 + header_size
    fields.pop("__metadata__", None)
    header, parts = {name: _read_stored(raw) for name, raw in fields.items()}, list[_Part]()
    for name, stored in sorted(header.items(), key=lambda item: item[1].data_offsets):
        begin, end = base + stored.data_offsets[0], base + stored.data_offsets[1]
        if not 0 <= begin <= end <= seen.size:
            raise ValueError(f"{str(path)!r} ends before its tensor {name!r} does")
        for start in range(begin, end, CHUNK):
            if not parts or parts[-1].size >= PART_BYTES:
                parts.append(_Part(path, seen, len(parts)))
            parts[-1].chunks.append((name, start, size := min(CHUNK, end - start)))
            parts[-1].size += size
    return header, parts


def _hash_all(parts: list[_Part], cache: Cache | None) -> None:
    total, logged = sum(part.size for part in parts), time.monotonic()
    if cache:
        _forget_old(cache.folder)
    # First the parts that nobody has begun, and then those that others were hashing.
    for waits in False, True:
        deadline = time.monotonic() + PATIENCE if waits else None
        with ThreadPoolExecutor(THREADS, "kvlink-hash") as pool:
            tasks = [pool.submit(_fill, p, cache, deadline) for p in parts if p.hashes is None]
            try:
                for task in tasks:
                    task.result()
                    if time.monotonic() - logged >= PROGRESS_EVERY:
                        logged = time.monotonic()
                        done = sum(part.size for part in parts if part.hashes is not None)
                        log.info("KVLink: hashed %.1f of %.1f GB", done / 1e9, total / 1e9)
            finally:
                pool.shutdown(cancel_futures=True)


def _fill(part: _Part, cache: Cache | None, deadline: float | None) -> None:
    """With no deadline, it leaves a part that another process holds."""
    with contextlib.ExitStack() as stack:
        try:
            entry = stack.enter_context(_locked(part, cache, deadline)) if cache else None
            part.hashes = None if entry is None else _recall(entry)
        except OSError as error:  # The cache only saves time.
            if isinstance(error, BlockingIOError) and deadline is None:
                return
            entry = None
        if part.hashes is None:
            part.hashes = _hash(part)
            if entry is not None:
                body = msgspec.msgpack.encode(part.hashes)
                with contextlib.suppress(OSError):
                    os.ftruncate(entry, 0)
                    os.pwrite(entry, xxh3_128_digest(body) + body, 0)


@contextlib.contextmanager
def _locked(part: _Part, cache: Cache, deadline: float | None) -> Iterator[int]:
    # Whole seconds come from a coarse clock or from none, as in an image whose times are all 0.
    run = "" if part.stamp.changed % 10**9 else cache.run
    key = repr((tuple(part.stamp), part.path.name, part.number, run, CHUNK, PART_BYTES))
    cache.folder.mkdir(parents=True, exist_ok=True)
    entry = os.open(
        cache.folder / xxh3_128(key.encode()).hexdigest(), os.O_RDWR | os.O_CREAT, 0o600
    )
    try:
        while True:
            try:
                fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if deadline is None or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        yield entry
    finally:
        os.close(entry)


def _recall(entry: int) -> _Hashes | None:
    """None for an entry that is new, or whose writer did not finish."""
    stored = os.pread(entry, os.fstat(entry).st_size, 0)
    if stored[:16] != xxh3_128_digest(stored[16:]):
        return None
    return msgspec.msgpack.decode(stored[16:], type=_Hashes)


def _hash(part: _Part) -> _Hashes:
    """It reads and does not map, since a mapped file that is cut short kills its reader."""
    with part.path.open("rb", buffering=0) as file:
        buffer, hashes = memoryview(bytearray(READ_BYTES)), []
        for name, start, left in part.chunks:
            hashed = xxh3_128()
            file.seek(start)
            while left and (count := file.readinto(buffer[:left])):
                hashed.update(buffer[:count])
                left -= count
            hashes.append((name, hashed.digest()))
        if not part.chunks:
            import torch

            with _unpickling:
                state = torch.load(file, map_location="cpu", weights_only=True)
                hashes = [(name, digest_tensor(state.pop(name))) for name in list(state)]
        # Not `changed`, which a `chown` moves too. The cache then has an entry that nobody finds.
        if _stamp(file.fileno())[:3] != part.stamp[:3]:
            raise OSError(f"{str(part.path)!r} changed while KVLink was reading it")
    return hashes


def _stamp(descriptor: int) -> Stamp:
    found = os.fstat(descriptor)
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _forget_old(folder: Path) -> None:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.stat().st_mtime < time.time() - KEPT_FOR:
                os.unlink(entry)
