"""Changes four bytes of UCX's code in this process's memory, so that it outlives its readers.

Over TCP the process that is read sends the replies itself, and UCX 1.23 crashes it if the reader
has gone. No setting of UCX's helps. A Python callback would deadlock, since UCX's thread would wait
for the GIL with a lock that callers of NIXL wait for. A preloaded library would need a compiler,
and would also take over any other UCX in the process.

Only the exact files below are patched. `objdump -d` shows each place in them. To add a build, find
the places anew, and run `make bench-reader_death` and `make bench-chaos` on it.
"""

import ctypes
import hashlib
import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

# The SHA-256 of each library must be one of these. They are from the x86-64 wheels nixl-cu12 and
# nixl-cu13, and the same in NIXL 1.5.1 and 1.5.2.
TESTED = {
    "700d0314af370fb51dc342538613233ce707dc13d79a276e0cbb427257381da3": "libucs",
    "ae3b9ee27a5072295f324c7547b3d57f3118b8d4bcf286fc193625833f8c5a17": "libuct",
    "b9d0055bc937ae8bd2e5b77b39b8768016e7f42403ae516f8a7283f30b1762b6": "libucp",
    "d658e420dcf0fba606d175bdf815dd0ad9d5c888656e5633f3d57f37517fa4e0": "plugin, CUDA 12",
    "e99123378368993349c186a0537ebba325a644b9f8bcc81b6efdef4d53d9604b": "plugin, CUDA 13",
}


class _Patch(NamedTuple):
    function: str
    offset: int
    old: int
    new: int


_PATCHES = (
    # UCX aborts when it fails to send a reply. `je` becomes `jmp`, so that every error of send(2)
    # counts as EAGAIN. UCX then finds the broken socket when it reads, where it handles that well.
    _Patch("ucs_socket_send_nb", 0x6F, 0x74, 0xEB),
    # It then discards the queued replies by their datatype, which it never set, and crashes if that
    # happens to read as IOV (2). NIXL sends no IOV, so the comparison gets a value that none has.
    _Patch("ucp_request_memory_dereg", 0x13, 0x02, 0x08),
    # Nor would it free those replies. Their flags now begin as UCP_REQUEST_FLAG_RELEASED, not as 0.
    _Patch("ucp_get_req_handler", 0x6E, 0x00, 0x02),
    # UCX never frees the queue pair of an endpoint that is closed in good order. The jump for one
    # that still works now leads to NIXL's code for one that has failed, which closes it by force.
    _Patch("_ZN9nixlUcxEp9closeImplEv", 0x13, 0x64, 0x05),
)


class NotPatched(Exception):
    pass


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def loaded_plugins() -> set[str]:
    """NIXL loads its plugin for UCX as this process makes its first agent."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    return set(re.findall(r" (/.*/libplugin_UCX\.so)$", maps, re.MULTILINE))


def apply() -> None:
    """For after NIXL has loaded its UCX plugin. A second call changes nothing."""
    try:
        if not (plugins := loaded_plugins()):
            raise NotPatched("NIXL's plugin for UCX is not where KVLink looks for it")
        for plugin in plugins:
            addresses = _checked_addresses(ctypes.CDLL(plugin, os.RTLD_NOLOAD))
            for patch in _PATCHES:
                _write(addresses[patch.function] + patch.offset, patch)
    except OSError as error:
        raise NotPatched(f"UCX's code cannot be changed here: {error}") from None


def _checked_addresses(plugin: ctypes.CDLL) -> dict[str, int]:
    process, addresses = ctypes.CDLL(None), {}
    for function in "uct_iface_open", *(patch.function for patch in _PATCHES):
        address, info = _address(plugin, function), _SymbolInfo()
        if not process.dladdr(ctypes.c_void_p(address), ctypes.byref(info)) or (
            hashlib.sha256(Path(os.fsdecode(info.file)).read_bytes()).hexdigest() not in TESTED
        ):
            raise NotPatched("its UCX is not that of the x86-64 wheels of NIXL 1.5.1 and 1.5.2")
        if _address(process, function) not in (0, address):
            raise NotPatched("another UCX in its process takes the place of NIXL's")
        addresses[function] = address
    return addresses


def _address(library: ctypes.CDLL, function: str) -> int:
    """In that library or those that it needs, or 0."""
    return ctypes.cast(getattr(library, function, None) or 0, ctypes.c_void_p).value or 0


def _write(address: int, patch: _Patch) -> None:
    """One byte changes at once, so other threads may be running that code."""
    byte = ctypes.c_uint8.from_address(address)
    if byte.value == patch.new:
        return
    if byte.value != patch.old:
        raise NotPatched(f"something else has changed {patch.function}")
    _protect(address, mmap.PROT_READ | mmap.PROT_EXEC | mmap.PROT_WRITE)
    byte.value = patch.new
    _protect(address, mmap.PROT_READ | mmap.PROT_EXEC)


def _protect(address: int, access: int) -> None:
    page, size = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
    if ctypes.CDLL(None, use_errno=True).mprotect(page, size, access):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
