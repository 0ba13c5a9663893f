"""Who may call a peer port that has no TLS: the users who may open the sidecar's Unix socket.

Such a port is on loopback, so the kernel knows the other end of each connection, and its owner.
It names only the user, so a group that only the process has (SupplementaryGroups=) does not count.
"""

import asyncio
import errno
import os
import pwd
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from kvlink_proto.address import Address
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.errors import RefusalError

# From sock_diag(7). A lookup there takes microseconds, while /proc/net/tcp lists every socket.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ERROR = 4, 20, 1, 2
_ESTABLISHED, _LISTEN = 1, 10
_HEADER = struct.Struct("=IHH8x")  # Length, type, flags.
_QUERY = struct.Struct("=BB2xI")  # Family, protocol, states.
_ENDS = struct.Struct("!HH16s16s4x8s")  # Two ports, two addresses, a cookie.
_ANSWER = struct.Struct("=xB62xI")  # State, user.
_NO_COOKIE = b"\xff" * 8


class CallerGone(Exception):
    """The caller has closed its connection, so there is nobody to admit or to refuse."""


class LocalUsers:
    def __init__(self, socket_path: str) -> None:
        self._socket = Path(socket_path)
        self._listening: list[Address] = []

    def on_bound(self, address: Address) -> None:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        hosts = {str(info[4][0]) for info in found}
        if address.ip is None:  # gRPC may take `localhost` for more than the system does.
            hosts |= {"127.0.0.1", "::1"}
        self._listening = [Address(host, address.port) for host in hosts]

    async def admit(self, peer: str) -> None:
        """Raises unless the caller may go on. `peer` is as gRPC names it: ipv4:127.0.0.1:40000."""
        try:
            users = self._users_at(Address.parse(unquote(peer).partition(":")[2]))
        except (OSError, ValueError) as error:
            reason = f"the kernel does not say which user calls ({error}): set --tls-dir"
            raise RefusalError(RefusalCause.REFUSAL_CAUSE_USER, reason) from None
        for user in users - {0, os.geteuid()}:
            # The list of groups may come from a directory server.
            if not await asyncio.to_thread(lambda u: may_open(self._socket, u, _groups(u)), user):
                raise RefusalError(
                    RefusalCause.REFUSAL_CAUSE_USER,
                    f"user {user} may not open {self._socket}, and without TLS only those who may "
                    "can call this sidecar",
                )

    def _users_at(self, caller: Address) -> set[int]:
        ours = [address for address in self._listening if address.family == caller.family]
        # Only an established socket counts: the kernel says that a closed one belongs to root.
        owners = (_owner(caller, address, _ESTABLISHED) for address in ours)
        if users := {user for user in owners if user is not None}:
            return users
        # A kernel without tcp_diag gives the same answer, but also for our own listener.
        if all(_owner(address, Address(address.host, 0), _LISTEN) is None for address in ours):
            raise OSError("it has no sock_diag for TCP")
        raise CallerGone


def may_open(path: Path, user: int, groups: Collection[int]) -> bool:
    """By the modes of a socket and of the folders above it, for a user other than root."""

    def allows(file: Path, access: int) -> bool:
        status = file.stat()
        shift = 6 if status.st_uid == user else 3 if status.st_gid in groups else 0
        return bool(status.st_mode >> shift & access)

    with suppress(OSError):
        folders = path.resolve().parents
        return allows(path, os.W_OK) and all(allows(folder, os.X_OK) for folder in folders)
    return False


def _groups(user: int) -> list[int]:
    try:
        entry = pwd.getpwuid(user)
    except KeyError:
        return []
    return os.getgrouplist(entry.pw_name, entry.pw_gid)


def _owner(local: Address, remote: Address, state: int) -> int | None:
    """Of the TCP socket that has these two ends, if there is one in that state."""
    hosts = (socket.inet_pton(end.family, end.host) for end in (local, remote))
    query = _QUERY.pack(local.family, socket.IPPROTO_TCP, 1 << state)
    query += _ENDS.pack(local.port, remote.port, *hosts, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST) + query)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # The kernel answers within the send.
    if _HEADER.unpack_from(reply)[1] == _ERROR:
        if (number := -struct.unpack_from("=i", reply, _HEADER.size)[0]) != errno.ENOENT:
            raise OSError(number, os.strerror(number))
        return None
    found, user = _ANSWER.unpack_from(reply, _HEADER.size)
    return user if found == state else None
