"""KVLink's connector over a NIXL with the faults that faults.py switches on."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
from vllm.distributed.nixl_utils import NixlWrapper

from kvlink_connector import NixlConnector
from kvlink_connector.nixl.evidence import _received

__all__ = ["NixlConnector"]

real = SimpleNamespace(**vars(NixlWrapper))
unposted, doomed = set(), set()  # Handles of data reads.
to_break = {}  # By handle, the descriptors of sockets.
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


def one_connection_to_each_peer():
    """The busiest so far. All of a worker's TCP sockets are UCX's."""
    everyones = psutil.net_connections("tcp")
    ours = {each.fd: each for each in everyones if each.pid == os.getpid() and each.raddr}
    owners = {each.laddr.port: each.pid for each in everyones}
    received = _received(ours)
    by_peer = {owners.get(ours[fd].raddr.port): fd for fd in sorted(received, key=received.get)}
    return [fd for pid, fd in by_peer.items() if pid != os.getpid()]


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
        to_break[handle] = one_connection_to_each_peer()
    elif strikes("fail-reads", agent):
        doomed.add(handle)
    elif strikes("hold-reads", agent):
        unposted.add(handle)
    return handle


def transfer(agent, handle):
    state = "PROC" if handle in unposted or handle in doomed else real.transfer(agent, handle)
    for fd in to_break.pop(handle, ()):
        with suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
            connection.shutdown(socket.SHUT_RDWR)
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
