"""This process's TCP sockets, which UCX opens and closes on its own threads."""

import ctypes
import os
import re
import socket
import struct
import threading
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

LINGER_POLL = 0.05
QUIET_POLLS = 40
_TCP_INFO = struct.Struct("B127xQ64xQ")  # An old kernel leaves the last field out, and so at 0.
_ESTABLISHED, _LISTENING = 1, 10
# This call keeps the GIL. Taking the GIL back after each of a thousand sockets would take seconds.
_getsockopt = ctypes.PyDLL(None).getsockopt
_SO_PEERNAME, _SO_COOKIE = 28, 57


class Info(NamedTuple):
    state: int = 0
    received: int = 0  # In bytes, as is the next.
    sent: int = 0


class Socket(NamedTuple):
    descriptor: int
    cookie: int  # Unlike its descriptor, no later socket has the same.

    def info(self) -> Info | None:
        """None once its owner has closed it."""
        info = _info(self.descriptor)
        return info if _cookie(self.descriptor) == self.cookie else None

    def ports(self) -> tuple[int, int]:
        """Its own and its peer's. Each is 0 if there is none."""
        own = peer = 0
        if held := self._copy():
            with held, suppress(OSError):
                own = held.getsockname()[1]
                # Unlike getpeername, this answers while it is still connecting.
                size = 28 if held.family == socket.AF_INET6 else 16
                peer = int.from_bytes(held.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, size)[2:4])
        return own, peer

    def shut(self, how: int) -> socket.socket | None:
        """Returns a copy for the caller to close, unless its owner has closed it."""
        if held := self._copy():
            with suppress(OSError):
                held.shutdown(how)
        return held

    @contextmanager
    def corked(self) -> Iterator[None]:
        """Meanwhile the kernel sends only full segments."""
        if not (held := self._copy()):
            yield
            return
        with held:
            _set_cork(held, True)
            try:
                yield
            finally:
                _set_cork(held, False)

    def _copy(self) -> socket.socket | None:
        try:
            copy = os.dup(self.descriptor)  # From here on, its number cannot pass to another file.
        except OSError:
            return None
        if _cookie(copy) != self.cookie:
            os.close(copy)
            return None
        held = socket.socket(fileno=copy)
        held.setblocking(False)  # As UCX has it, whatever Python's default timeout.
        return held


class Connection(NamedTuple):
    """The way of READs from one agent. It is two sockets if a try to connect has failed."""

    replies: Socket
    requests: Socket

    def received(self) -> int | None:
        """None once UCX has given the connection up."""
        return (self.replies.info() or Info()).received if self.requests.info() else None

    def close(self) -> None:
        """UCX would keep it for what the peer may send."""
        for held in filter(None, (each.shut(socket.SHUT_RDWR) for each in set(self))):
            held.close()

    def cut(self) -> None:
        """UCX finds it ended, and reads nothing more. The peer is told only later."""
        copies = [*filter(None, (each.shut(socket.SHUT_RD) for each in set(self)))]
        threading.Thread(
            target=self._linger, args=[copies], name="kvlink-linger", daemon=True
        ).start()

    def _linger(self, copies: list[socket.socket]) -> None:
        """Discards the replies that the peer still owes: a refusal crashes an unpatched UCX.

        The sockets close when the peer has come back and finished, or when the kernel gives up.
        """
        while any(each.info() for each in self):  # Two readers would tear UCX's messages.
            time.sleep(LINGER_POLL)
        heard, quiet = False, 0
        with suppress(OSError):
            while copies and quiet < QUIET_POLLS and all(map(_is_established, copies)):
                if sum(len(held.recv(1 << 20)) for held in copies):  # Once shut, it never waits.
                    heard, quiet = True, 0
                else:
                    quiet += heard
                    time.sleep(LINGER_POLL)
        for held in copies:
            held.close()


def all_sockets() -> dict[Socket, Info]:
    (slots,) = re.findall(r"FDSize:\s*(\d+)", Path("/proc/self/status").read_text())
    infos = ((descriptor, _info(descriptor)) for descriptor in range(int(slots)))
    return {Socket(each, _cookie(each)): info for each, info in infos if info}


def dialled_since(before: Container[Socket], addresses: bytes) -> list[Socket]:
    """The new sockets by which this process has dialled a port that is among those bytes."""
    sockets = all_sockets()
    listening = {0, *(each.ports()[0] for each, it in sockets.items() if it.state == _LISTENING)}
    new = ((each, *each.ports()) for each in sockets if each not in before)
    return [
        each for each, own, to in new if own not in listening and to and to.to_bytes(2) in addresses
    ]


def _set_cork(held: socket.socket, on: bool) -> None:
    with suppress(OSError):  # A sandbox's kernel may lack it, which costs only time.
        held.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)


def _is_established(held: socket.socket) -> bool:
    return (_info(held.fileno()) or Info()).state == _ESTABLISHED


def _info(descriptor: int) -> Info | None:
    raw = _option(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return Info(*_TCP_INFO.unpack(raw)) if raw else None


def _cookie(descriptor: int) -> int:
    """A sandbox's kernel may have no cookies, and then the inode serves."""
    if raw := _option(descriptor, socket.SOL_SOCKET, _SO_COOKIE, 8):
        return int.from_bytes(raw)
    with suppress(OSError):
        return os.fstat(descriptor).st_ino
    return 0


def _option(descriptor: int, level: int, name: int, size: int) -> bytes:
    value, length = ctypes.create_string_buffer(size), ctypes.c_uint32(size)
    return b"" if _getsockopt(descriptor, level, name, value, ctypes.byref(length)) else value.raw
