"""Finds who keeps failing the TLS handshake, of which gRPC tells a server nothing.

gRPC does ask for the certificate as each connection opens. A connection that then makes no call
has failed.
"""

import math
import time
from collections import OrderedDict, deque
from contextlib import suppress
from urllib.parse import unquote

import psutil

from kvlink_proto.address import Address

WINDOW = 20.0
# A node that is shut out tries several times a second. A health check's TCP probe is far slower.
FAILURES_TOLERATED = 10
LOOK_INTERVAL = 5.0  # A look reads the machine's whole table of sockets.
MAX_KNOWN = 10_000
PORT_REUSED_AFTER = 60.0


class Callers:
    def __init__(self) -> None:
        self.port = 0
        self.failing = False
        self._opened = self._served = 0
        self._history: deque[tuple[float, int]] = deque()
        self._known: OrderedDict[str, float] = OrderedDict()
        self._seen_opening: list[Address] = []
        self._next_look = 0.0

    @property
    def hosts(self) -> list[str]:
        """Those that were caught in a handshake that led to no call."""
        return sorted({each.host for each in self._seen_opening if str(each) not in self._known})

    def on_handshake(self) -> None:
        """On a thread of gRPC's."""
        self._opened += 1
        if self._failures() > FAILURES_TOLERATED // 2 and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_INTERVAL
            with suppress(psutil.Error, OSError):
                self._seen_opening = [
                    Address(each.raddr.ip.removeprefix("::ffff:"), each.raddr.port)
                    for each in psutil.Process().net_connections("tcp")
                    if each.raddr and each.laddr.port == self.port
                ]

    def on_call(self, peer: str) -> None:
        """`peer` is as gRPC names it, such as ipv4:10.0.0.5:40000."""
        address, now = unquote(peer).partition(":")[2], time.monotonic()
        self._served += now - self._known.pop(address, -math.inf) >= PORT_REUSED_AFTER
        self._known[address] = now
        if len(self._known) > MAX_KNOWN:
            self._known.popitem(last=False)

    def tick(self) -> None:
        self._history.append((now := time.monotonic(), self._opened - self._served))
        while self._history[0][0] < now - WINDOW:
            self._history.popleft()
        self.failing = self._failures() > FAILURES_TOLERATED

    def _failures(self) -> int:
        return self._opened - self._served - (self._history[0][1] if self._history else 0)
