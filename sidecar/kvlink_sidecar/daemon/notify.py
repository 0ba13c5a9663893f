"""systemd's readiness, status line and watchdog: sd_notify(3)."""

import asyncio
import functools
import logging
import os
import socket
from collections.abc import Callable

log = logging.getLogger(__name__)

STATUS_INTERVAL = 3.0


@functools.cache
def _datagrams() -> socket.socket:
    """Stays open, so that the watchdog is fed also when no descriptor is left."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def notify(state: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        try:
            _datagrams().sendto(state.encode(), "\0" + path[1:] if path[0] == "@" else path)
        except OSError as error:
            log.warning("cannot notify systemd at %s: %s", path, error)


async def keep_informed(status: Callable[[], str]) -> None:
    """Runs on the event loop, so a loop that hangs starves the watchdog."""
    patience = os.environ.get("WATCHDOG_USEC", "")
    interval = min(STATUS_INTERVAL, int(patience) / 3e6) if patience.isdecimal() else 0
    while os.environ.get("NOTIFY_SOCKET"):
        notify(f"WATCHDOG=1\nSTATUS={status()}")
        await asyncio.sleep(interval or STATUS_INTERVAL)
