"""Two network namespaces, joined by a wire with a delay and a rate. Run as a module, the wire.

It is a program, since not every kernel has netem.
"""

import contextlib
import fcntl
import heapq
import math
import os
import select
import socket
import struct
import sys
import time
from pathlib import Path

from rig.namespace import enter, namespace
from rig.processes import Process, vllm_environment
from rig.waiting import wait_for

ONE_WAY = 0.001
MTU = 65_000  # Near loopback's, so that the wire keeps up.
TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000


@contextlib.contextmanager
def delayed_link(folder, bytes_per_second=math.inf):
    with namespace() as near, namespace() as far:
        command = [sys.executable, "-m", "versus.delay", near.name, far.name, str(bytes_per_second)]
        wire = Process(command, Path(folder, "wire.log"), vllm_environment())
        try:
            wait_for(lambda: wire.check_running() or wire.log, "the wire")
            for number, place in enumerate((near, far), 1):
                place.host = f"10.0.0.{number}"
                place.ip(f"link set eth0 mtu {MTU} txqueuelen 10000 up")
                place.ip(f"address add {place.host}/24 dev eth0")
                # Where BBR is the default, its pacing takes longer than all that is compared.
                place.ip("route replace 10.0.0.0/24 dev eth0 congctl reno")
            yield near, far
        finally:
            wire.kill()


def round_trips(places, count=200):
    """Of one byte, over TCP."""
    near, far = (place.entered() if place else contextlib.nullcontext() for place in places)
    with near:
        server = socket.create_server((places[0].host if places[0] else "127.0.0.1", 0))
    with server, far, socket.create_connection(server.getsockname()) as client:
        times = []
        with server.accept()[0] as echo:
            for _ in range(count):
                started = time.perf_counter()
                client.send(b"?")
                echo.send(echo.recv(1))
                client.recv(1)
                times.append(time.perf_counter() - started)
    return times


def _open_tap(name):
    enter(f"/run/netns/{name}")
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"eth0", IFF_TAP | IFF_NO_PI))
    return tap


def _carry(one, other, bytes_per_second):
    far_end, frames = {one: other, other: one}, []
    sent_by = dict.fromkeys(far_end, 0.0)  # When each direction is free again.
    while True:
        wait = max(0, frames[0][0] - time.monotonic()) if frames else None
        for tap in select.select(far_end, [], [], wait)[0]:
            frame = os.read(tap, MTU + 64)
            sent_by[tap] = max(sent_by[tap], time.monotonic()) + len(frame) / bytes_per_second
            heapq.heappush(frames, (sent_by[tap] + ONE_WAY, far_end[tap], frame))
        while frames and frames[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # That end is not up yet.
                os.write(*heapq.heappop(frames)[1:])


if __name__ == "__main__":
    taps = [_open_tap(name) for name in sys.argv[1:3]]
    with contextlib.suppress(PermissionError):  # Or busy engines would stretch the delay.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("ready", flush=True)
    _carry(*taps, float(sys.argv[3]))
