"""Tells a feed whose sidecar has died from one whose whole pod or machine is gone.

The first goes on offering engines, so a drain must wait for it. A machine that is up refuses a
connection to its dead sidecar, or accepts one to a frozen sidecar. One that does neither is gone or
cut off, and then its router cannot reach this node's engines either.
"""

import asyncio
import errno
import socket
import time
from collections.abc import Iterable, Mapping

from kvlink_proto.address import Address
from kvlink_sidecar.core.gossip.members import DEAD, Member

TIMEOUT = 2.5  # Linux repeats a lost SYN after 1 s.
FRESH_FOR = 10.0
_NO_ROUTE = errno.EHOSTUNREACH, errno.ENETUNREACH


class Vanished:
    """It dials in the background, so that a drain's answers are not delayed."""

    def __init__(self) -> None:
        self._dials: dict[str, asyncio.Task[None]] = {}  # By address, as is the next.
        self._unanswered_at: dict[str, float] = {}

    def among(self, nodes: Iterable[str], members: Mapping[str, Member]) -> set[str]:
        """Not one that has left: it has said that its feed goes on, as when its pod is replaced."""
        known = {name: members[name] for name in nodes if name in members}
        dead = {name: m.record.address for name, m in known.items() if m.state == DEAD}
        if not dead:
            return set()
        for address in set(dead.values()) - self._dials.keys():
            self._dials[address] = asyncio.create_task(self._dial(address))
        stale = time.monotonic() - FRESH_FOR
        self._unanswered_at = {a: at for a, at in self._unanswered_at.items() if at > stale}
        # A feed that is still there reports through the sidecar that now has the address.
        taken = {member.record.address for member in members.values() if member.live}
        return {n for n, a in dead.items() if a in taken or a in self._unanswered_at}

    async def _dial(self, address: str) -> None:
        try:
            if await _nothing_is_at(Address.parse(address)):
                self._unanswered_at[address] = time.monotonic()
            else:
                self._unanswered_at.pop(address, None)
        finally:
            del self._dials[address]


async def _nothing_is_at(address: Address) -> bool:
    """False also where that cannot be told, as for a name that does not resolve."""
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError:
        return False
    for family, kind, _, _, target in found:
        try:
            with socket.socket(family, kind) as probe:
                probe.setblocking(False)
                await asyncio.wait_for(loop.sock_connect(probe, target), TIMEOUT)
        except OSError as error:
            if isinstance(error, TimeoutError) or error.errno in _NO_ROUTE:
                continue
        return False
    return True
