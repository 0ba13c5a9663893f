"""vllm-router's discovery port, for P/D mode. It takes announcements, and nothing else.

An entry cannot be withdrawn. It ends as the fifth whole second after its last announcement begins,
on the router's wall clock. The router pairs all that it has, so a group must begin just as the one
before it ends: sooner, requests would cross between them, and later, requests would find no engine.
The change can be 10 ms late, and is off by any difference between the two machines' clocks.

The router's HTTP API is no way around this. In 0.1.17, DELETE /workers does not touch discovered
entries, and POST /workers is refused in P/D mode.
"""

import asyncio
import time

import msgspec
import zmq

from kvlink_proto.address import Address
from kvlink_sidecar.feeds.router import Router, RouterError, Turn
from kvlink_sidecar.feeds.serving.terms import DECODE, PREFILL, REPLICA, Verdict

ENTRY_LIFE = 5
# A change of group that is due within this time is waited for, and not left to the next turn.
NEAR = 0.35
LAST_STRETCH = 0.01  # Longer than a sleep may overrun.
CONNECT_PATIENCE = 1.0


class VllmRouter(Router):
    forgets = True

    def __init__(self, address: Address) -> None:
        self.name = f"vllm-router at {address}"
        self.unusable_roles = {
            REPLICA: "a discovery port takes no replicas: give a feed a plain router's http:// URL"
        }
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        options = {
            zmq.IMMEDIATE: 1,  # Or a router that returns would get outdated news.
            zmq.SNDHWM: 0,
            zmq.LINGER: 0,
            zmq.IPV6: int(":" in address.host),
            zmq.HEARTBEAT_IVL: 1000,
            zmq.HEARTBEAT_TIMEOUT: 3000,
        }
        for option, value in options.items():
            self._socket.setsockopt(option, value)
        self._socket.connect(f"tcp://{address}")
        # By address and role: the entry's group, and its end.
        self._entries: dict[tuple[str, str], tuple[str, int]] = {}
        self._started = time.monotonic()

    def may_use(self, address: str) -> bool:
        entries = (self._entries.get((address, role)) for role in (PREFILL, DECODE))
        if ends := [entry[1] for entry in entries if entry]:
            return time.time() < max(ends)
        # A feed before this one may have announced it.
        return time.monotonic() < self._started + ENTRY_LIFE

    async def tell(self, turn: Turn) -> None:
        offered, now = turn.offered, time.time()
        if not self._socket.poll(0, zmq.POLLOUT):
            if time.monotonic() < self._started + CONNECT_PATIENCE:
                return
            raise RouterError("nothing answers there: is it the router's --vllm-discovery-address?")
        self._entries = {key: e for key, e in self._entries.items() if now < e[1]}
        groups = {verdict.group for verdict in offered.values()}
        ends = (end for group, end in self._entries.values() if group not in groups)
        if not offered or (free_at := max(ends, default=now)) > now + NEAR:
            return
        if free_at > now:
            await asyncio.sleep(free_at - now - LAST_STRETCH)
            while time.time() < free_at:
                pass
        end = int(time.time()) + ENTRY_LIFE
        # The router takes one message at a time, and serves nothing until it has a pair.
        for address, role in _one_of_each_role_first(offered):
            if self._entries.get((address, role)) != (offered[address].group, end):
                self._announce(offered[address].scheme, address, role)
                self._entries[address, role] = offered[address].group, end

    def _announce(self, scheme: str, address: str, role: str) -> None:
        # The last key is for another connector, and must be there.
        entry = {
            "type": "P" if role == PREFILL else "D",
            "http_address": address if scheme == "http" else f"{scheme}://{address}",
            "zmq_address": address,
        }
        try:
            self._socket.send(msgspec.msgpack.encode(entry), zmq.NOBLOCK)
        except zmq.Again:
            raise RouterError("it has hung up") from None


def _one_of_each_role_first(offered: dict[str, Verdict]) -> list[tuple[str, str]]:
    entries = [(address, role) for address, verdict in offered.items() for role in verdict.roles]
    firsts = {role: (address, role) for address, role in entries}.values()
    return list(dict.fromkeys([*firsts, *entries]))
