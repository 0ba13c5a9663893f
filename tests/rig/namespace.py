import os
import secrets
import shutil
from contextlib import contextmanager

import pytest

from rig.clone import run

CUT = "table inet cut { chain incoming { type filter hook input priority 0; policy drop; }; }"


class Namespace:
    """A network of its own, with only loopback. Unix sockets still reach the sidecars outside."""

    def __init__(self, name):
        self.name = name

    def cut(self):
        """Drops every packet, in silence."""
        run("ip", "netns", "exec", self.name, "nft", CUT)

    def mend(self):
        run("ip", "netns", "exec", self.name, "nft", "delete table inet cut")


@contextmanager
def namespace():
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "nft"])):
        pytest.skip("needs root, iproute2 and nftables")
    name = f"kvlink-{secrets.token_hex(4)}"
    run("ip", "netns", "add", name)
    try:
        run("ip", "-n", name, "link", "set", "lo", "up")
        yield Namespace(name)
    finally:
        run("ip", "netns", "delete", name)
