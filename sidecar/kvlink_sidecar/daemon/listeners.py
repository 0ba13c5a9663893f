"""Takes the socket and the ports, without harm to whoever has them already."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from kvlink_proto.address import Address
from kvlink_proto.channels import socket_target
from kvlink_sidecar.errors import StartupError, cannot_listen


@contextmanager
def socket_lock(path: str) -> Iterator[None]:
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


def bind_socket(server: grpc.aio.Server, path: str) -> None:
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
