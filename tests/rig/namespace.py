"""Network namespaces, with nftables to break them. Unix sockets still reach into each."""

import ctypes
import os
import secrets
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from rig.clone import run


def enter(path):
    with open(path) as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0


class Namespace:
    def __init__(self, name):
        self.name = name
        self.host = "127.0.0.1"
        self.prefix = ("ip", "netns", "exec", name)

    def cut(self, match=""):
        """Drops the incoming packets that an nftables expression matches, or all, in silence."""
        chain = f"chain incoming {{ type filter hook input priority 0; {match} counter drop; }}"
        run(*self.prefix, "nft", f"table inet cut {{ {chain}; }}")

    def stop_hearing(self, others):
        self.cut(f"ip saddr {{ {', '.join(other.host for other in others)} }}")

    def has_dropped(self):
        return "counter packets 0 " not in run(*self.prefix, "nft", "list table inet cut")

    def mend(self):
        run(*self.prefix, "nft", "delete table inet cut")

    @contextmanager
    def entered(self):
        """Moves this thread here for a while, and with it the processes that it starts."""
        with open("/proc/thread-self/ns/net") as home:
            enter(f"/run/netns/{self.name}")
            try:
                yield
            finally:
                enter(f"/proc/self/fd/{home.fileno()}")

    def ip(self, arguments):
        run("ip", "-n", self.name, *arguments.split())


@contextmanager
def namespace():
    """A network of its own, with only loopback."""
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "nft"])):
        pytest.skip("needs root, iproute2 and nftables")
    place = Namespace(f"kvlink-{secrets.token_hex(4)}")
    run("ip", "netns", "add", place.name)
    try:
        place.ip("link set lo up")
        yield place
    finally:
        run("ip", "netns", "delete", place.name)


@contextmanager
def lan(size, ipv6=False):
    """Machines on one switch, which leads nowhere else."""
    with ExitStack() as stack:
        switch, *machines = (stack.enter_context(namespace()) for _ in range(size + 1))
        switch.ip("link add switch up type bridge")
        for number, machine in enumerate(machines, 1):
            switch.ip(f"link add port{number} type veth peer name eth0 netns {machine.name}")
            switch.ip(f"link set port{number} master switch up")
            machine.ip("link set eth0 up")
            if ipv6:
                machine.host = f"[fd00::{number}]"
                machine.ip(f"address add fd00::{number}/64 dev eth0 nodad")
            else:
                machine.host = f"10.0.0.{number}"
                machine.ip(f"address add {machine.host}/24 dev eth0")
        yield machines
