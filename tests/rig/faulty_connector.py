"""KVLink's connector over a NIXL with the faults that faults.py switches on."""

import os
from pathlib import Path
from types import SimpleNamespace

from vllm.distributed.nixl_utils import NixlWrapper

from kvlink_connector import NixlConnector

__all__ = ["NixlConnector"]

real = SimpleNamespace(**vars(NixlWrapper))
unposted, doomed = set(), set()  # Handles of data reads.


def strikes(name, agent):
    switch = Path(os.environ["RIG_FAULTS"], name)
    try:
        applies = switch.read_text() in agent.name
    except FileNotFoundError:
        return False
    if applies:
        switch.with_suffix(".struck").touch()
    return applies


def send_notif(agent, *arguments, **options):
    if not strikes("drop-notifications", agent):
        for _ in range(5 if strikes("repeat-reports", agent) else 1):
            real.send_notif(agent, *arguments, **options)


def make_prepped_xfer(agent, operation, local, local_ids, remote, remote_ids, **options):
    if strikes("wrong-block", agent):
        remote_ids = [remote_ids[1], *remote_ids[1:]]
    handle = real.make_prepped_xfer(
        agent, operation, local, local_ids, remote, remote_ids, **options
    )
    if strikes("fail-reads", agent):
        doomed.add(handle)
    elif strikes("hold-reads", agent):
        unposted.add(handle)
    return handle


def transfer(agent, handle):
    return "PROC" if handle in unposted or handle in doomed else real.transfer(agent, handle)


def check_xfer_state(agent, handle):
    if handle in doomed:
        doomed.remove(handle)
        return "ERR"
    if handle in unposted:
        if strikes("hold-reads", agent):
            return "PROC"
        unposted.remove(handle)
        real.transfer(agent, handle)
    return real.check_xfer_state(agent, handle)


for fault in (send_notif, make_prepped_xfer, transfer, check_xfer_state):
    setattr(NixlWrapper, fault.__name__, fault)
