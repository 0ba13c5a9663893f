"""Checksums of a model's parameters, taken where they are. They show writes that nobody reports."""

import functools
import hashlib
import secrets
from collections.abc import Container, Iterator
from typing import Any

import torch

from kvlink_connector.identity.fingerprint import Digests, bytes_of, digest, digest_tensor
from kvlink_connector.identity.weights import BUFFER, HIDDEN

ROW = 1 << 16  # In words of 4 bytes.
ROWS_AT_ONCE = 128  # Their products take 64 MiB of the device's memory.


def plain_name(name: str) -> str:
    """A parameter's name, with or without the layers that LoRA puts around it."""
    return name.replace(".base_layer", "")


def checksums(model: Any, only: Container[str] | None = None) -> Digests:
    found: Digests = {}
    for full_name, parameter in model.named_parameters():
        name = plain_name(full_name)
        if parameter.is_meta or (only is not None and name not in only):
            continue
        if tensors := [tensor for tensor in _inner(parameter) if tensor.numel()]:
            found[name] = b"".join(map(_checksum, tensors))
        elif name.endswith("weight"):
            # A kernel has packed it out of sight, as on CPUs. Packing anew makes a new parameter.
            found[HIDDEN + name] = vars(parameter).setdefault("kvlink_mark", secrets.token_bytes())
    return found


class WrittenBuffers:
    """A model's buffers, such as its KV scales, change its KV too.

    Steps may use them as scratch space, so only those that have changed within a call count.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._written: set[str] = set()
        self._before: Digests | None = None  # None between calls.

    @property
    def in_call(self) -> bool:
        return self._before is not None

    def begin_call(self) -> None:
        self._before = self._take()

    def end_call(self) -> None:
        before, self._before = self._before, None
        if before is not None:
            self._written.update(name for name, _ in self._take().items() - before.items())

    def checksums(self, expected: bool) -> Digests:
        """An `expected` change is part of a load that has been accounted for."""
        if self.in_call:
            if not expected:
                self.end_call()
            self.begin_call()
        now = self._take() if self._written else {}
        return {BUFFER + name: now[name] for name in self._written & now.keys()}

    def _take(self) -> Digests:
        return {
            plain_name(name): _checksum(buffer)
            for name, buffer in self._model.named_buffers()
            if not buffer.is_meta and buffer.untyped_storage().nbytes()
        }


def fold(data: Any) -> bytes:
    """A multilinear hash of each row of these bytes, so that only 8 bytes a row leave the device.

    Words have 32 bits and keys 64, so a changed row keeps its sum with a chance of 2**-32 at most.
    """
    keys, sums = _keys(data.device), []
    for rows in data.split(4 * ROW * ROWS_AT_ONCE):
        if len(rows) % 4 or rows.storage_offset() % 4:
            rows = torch.cat([rows, rows.new_zeros(-len(rows) % 4)])
        words = rows.view(torch.int32)
        whole = len(words) // ROW * ROW
        sums.append((words[:whole].view(-1, ROW) * keys).sum(1))
        if whole < len(words):
            sums.append((words[whole:] * keys[: len(words) - whole]).sum(0, keepdim=True))
    return bytes(torch.cat(sums).cpu().numpy().tobytes())


def _checksum(tensor: Any) -> bytes:
    # In the order of its memory, so that a transposed weight is not copied.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if not tensor.untyped_storage().nbytes():
        raise ValueError("a parameter's memory has been freed")
    tensor = tensor.detach().permute(order)
    if tensor.is_cpu:
        return digest_tensor(tensor)
    return digest(str(tensor.dtype), tensor.shape, fold(bytes_of(tensor)))


def _inner(tensor: Any) -> Iterator[Any]:
    """Some quantised parameters keep their bytes in other tensors."""
    if hasattr(tensor, "partitions"):
        for partition in tensor.partitions.values():
            yield from _inner(partition)
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _inner(getattr(tensor, name))
    else:
        yield tensor


@functools.cache
def _keys(device: Any) -> Any:
    random = bytearray(hashlib.shake_128(b"kvlink").digest(8 * ROW))
    return torch.frombuffer(random, dtype=torch.int64).to(device)
