"""Takes the socket and the ports, without harm to whoever has them already."""

import asyncio
import fcntl
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc

from kvlink_proto.address import Address
from kvlink_proto.channels import socket_target
from kvlink_sidecar.errors import StartupError, cannot_listen

log = logging.getLogger(__name__)

LOOK_INTERVAL = 1.0
_FOREVER = 1e9  # gRPC takes no infinite grace.


class LocalSocket:
    """Serves the Unix socket, and creates it again if its file is deleted."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = ExitStack()
        self._lock.enter_context(_socket_lock(path))
        self._servers: list[grpc.aio.Server] = []  # The last one listens.

    async def serve(self, new_server: Callable[[], Awaitable[grpc.aio.Server]]) -> None:
        self._new_server = new_server
        server = await new_server()
        _bind_socket(server, self._path)
        self._file = self._file_now()
        self._servers.append(server)
        await server.start()

    async def watch(self) -> None:
        """Raises StartupError if the socket cannot be had again: then no engine could attach."""
        retiring: set[asyncio.Task[None]] = set()
        while True:
            await asyncio.sleep(LOOK_INTERVAL)
            if self._file and self._file_now() == self._file:
                continue
            log.warning("the socket %s was deleted or replaced: creating it again", self._path)
            self._lock.close()  # Its file may be gone too.
            self._lock.enter_context(_socket_lock(self._path))
            retiring.add(task := asyncio.create_task(self._retire(self._servers[-1])))
            task.add_done_callback(retiring.discard)
            # gRPC deletes the path as it stops listening, which must come before the new bind.
            await asyncio.wait([task], timeout=LOOK_INTERVAL / 10)
            await self.serve(self._new_server)

    async def close(self) -> None:
        await asyncio.gather(*(server.stop(None) for server in self._servers))
        self._lock.close()

    async def _retire(self, server: grpc.aio.Server) -> None:
        """Its streams go on, since the end of a stream would retire a running engine."""
        await server.stop(_FOREVER)
        self._servers.remove(server)

    def _file_now(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = os.stat(self._path)
            return status.st_dev, status.st_ino
        return None


@contextmanager
def _socket_lock(path: str) -> Iterator[None]:
    """gRPC would replace a live socket in silence, and delete the newcomer's on exit."""
    try:
        Path(path).parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise StartupError(f"cannot create the socket {path}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another sidecar is serving the socket {path}") from None
        if os.path.lexists(path):
            _check_is_leftover(path)
        yield
    finally:
        os.close(lock)


def _check_is_leftover(path: str) -> None:
    if not Path(path).is_socket():
        raise StartupError(f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(path) == 0:
            raise StartupError(f"another program is serving the socket {path}")


def _bind_socket(server: grpc.aio.Server, path: str) -> None:
    umask = os.umask(0o117)  # gRPC gives no peer credentials, so the file's mode is the guard.
    try:
        server.add_insecure_port(socket_target(path))
    except RuntimeError:
        raise StartupError(f"cannot create the socket {path}") from None
    finally:
        os.umask(umask)


def bind_port(
    server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None
) -> int:
    try:
        # gRPC hides the reason for a failed bind, and settles for some of a name's addresses.
        socket.create_server((address.host, address.port), family=address.family).close()
        if credentials is None:
            return server.add_insecure_port(str(address))
        return server.add_secure_port(str(address), credentials)
    except (OSError, RuntimeError) as error:
        raise cannot_listen("--listen", address, error) from None
