"""KVLink's connector over a NIXL with the faults that faults.py switches on."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from vllm.distributed.nixl_utils import NixlWrapper

from kvlink_connector import NixlConnector

__all__ = ["NixlConnector"]

real = SimpleNamespace(**vars(NixlWrapper))
unposted, doomed = set(), set()  # Handles of data reads.
to_break = {}  # By handle, connections.
LONG = 4096  # Pieces. NIXL's thread pool would split this over four connections.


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
    if (breaks := strikes("break-connection", agent)) or strikes("long-reads", agent):
        # The same pieces again and again, backwards so that NIXL cannot merge them.
        count = max(LONG, len(local_ids))
        local_ids, remote_ids = (np.resize(ids[::-1], count) for ids in (local_ids, remote_ids))
    handle = real.make_prepped_xfer(
        agent, operation, local, local_ids, remote, remote_ids, **options
    )
    if breaks:
        Path(os.environ["RIG_FAULTS"], "break-connection").unlink(missing_ok=True)
        to_break[handle] = [*agent.connections.values()]
    elif strikes("fail-reads", agent):
        doomed.add(handle)
    elif strikes("hold-reads", agent):
        unposted.add(handle)
    return handle


def transfer(agent, handle):
    state = "PROC" if handle in unposted or handle in doomed else real.transfer(agent, handle)
    for connection in to_break.pop(handle, ()):
        connection.close()
    return state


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
