"""All of KVLink's own calls to CUDA. Each raises OSError, and needs the thread's context."""

import ctypes
import functools

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def export(address: int) -> bytes:
    """A handle for the allocation that has this address."""
    _call("cuIpcGetMemHandle", ctypes.byref(handle := _Handle()), ctypes.c_uint64(address))
    return bytes(handle)


def map_memory(handle: bytes) -> int:
    if len(handle) != ctypes.sizeof(_Handle):
        raise OSError(f"a CUDA IPC handle has {len(handle)} bytes")
    address, given = ctypes.c_uint64(), _Handle.from_buffer_copy(handle)
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), given, _LAZY_ENABLE_PEER_ACCESS)
    return address.value


def unmap_memory(address: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise OSError(f"{function} failed with CUDA's error {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
