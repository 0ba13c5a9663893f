"""Real sidecars with TLS, each on a machine of its own: a network namespace."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from rig.certificates import Authority
from rig.namespace import lan
from rig.waiting import wait_equal, wait_for


@pytest.fixture
def start(fleet):
    tls = Authority(fleet.folder / "ca").issue("tls")
    return lambda name, machine, *flags, **options: fleet.sidecar(
        name, "--tls-dir", tls, *flags, place=machine, **options
    )


def wait_alive(sidecars):
    everyone = {sidecar.name: "alive" for sidecar in sidecars}
    for sidecar in sidecars:
        wait_equal(lambda s=sidecar: s.states("nodes", "name"), everyone)


def test_nodes_gossip_over_ipv6(start):
    with lan(2, ipv6=True) as (first, second):
        a = start("a", first, "--advertise", f"{first.host}:7410", listen="[::]:7410")
        b = start("b", second, join=a)
        wait_alive([a, b])
        assert [row["address"] for row in a.rows("nodes")] == ["[fd00::1]:7410", "[fd00::2]:7410"]


def test_a_seeds_name_is_looked_up_again(start):
    with lan(3) as machines, ExitStack() as stack:
        # `ip netns exec` lays the files in this folder over those in /etc.
        (etc := Path("/etc/netns", machines[0].name)).mkdir(parents=True)
        stack.callback(shutil.rmtree, etc)
        (etc / "nsswitch.conf").write_text("hosts: files\n")
        (etc / "host.conf").write_text("multi on\n")
        (etc / "hosts").write_text("")
        a = start("a", machines[0], "--join", "seeds.test:7410")
        wait_for(lambda: "cannot resolve the seed seeds.test:7410" in a.process.log)

        b, c = start("b", machines[1]), start("c", machines[2])
        (etc / "hosts").write_text("".join(f"{m.host} seeds.test\n" for m in machines))
        wait_alive([a, b, c])
