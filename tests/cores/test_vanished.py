"""Which silent feeds a drain need not wait for. `test_drain.py` has a pod that really vanishes."""

import asyncio
import socket

import pytest

from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.admin import vanished
from kvlink_sidecar.core.gossip.members import ALIVE, DEAD, LEFT, SUSPECT, Member
from rig.processes import free_port


def gone(**nodes):
    """Each node is given by its state and its address."""
    members = {name: Member(Record(address=at), state) for name, (state, at) in nodes.items()}

    async def ask_twice():
        (judge := vanished.Vanished()).among(members, members)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return judge.among([*members, "forgotten"], members)

    return asyncio.run(ask_twice())


def test_a_machine_that_refuses_or_accepts_may_still_run_its_feed():
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        accepts, refuses = (f"127.0.0.1:{port}" for port in (frozen.getsockname()[1], free_port()))
        assert gone(frozen=(DEAD, accepts), killed=(DEAD, refuses)) == set()


@pytest.mark.parametrize("state", [ALIVE, SUSPECT, LEFT, DEAD])
def test_only_a_dead_node_vanishes_when_its_address_is_silent(state, monkeypatch):
    monkeypatch.setattr(vanished, "TIMEOUT", 0)
    assert bool(gone(pod=(state, f"127.0.0.1:{free_port()}"))) == (state == DEAD)


def test_a_pod_is_gone_when_another_has_its_address():
    address = f"127.0.0.1:{free_port()}"
    assert gone(old=(DEAD, address), new=(ALIVE, address)) == {"old"}
