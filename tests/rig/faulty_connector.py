"""KVLink's connector over a NIXL with faults, each on while its file exists in $RIG_FAULTS.

`drop-notifications` loses notifications, and logs a line in its file for each.
`wrong-block` makes each read fetch one block from the wrong place.
"""

import os
from pathlib import Path

from vllm.distributed.nixl_utils import NixlWrapper

from kvlink_connector import NixlConnector

__all__ = ["NixlConnector"]

_send_notif, _make_prepped_xfer = NixlWrapper.send_notif, NixlWrapper.make_prepped_xfer


def _switch(name):
    return Path(os.environ["RIG_FAULTS"], name)


def send_notif(*arguments, **options):
    if _switch("drop-notifications").exists():
        with _switch("drop-notifications").open("a") as dropped:
            dropped.write("dropped\n")
    else:
        _send_notif(*arguments, **options)


def make_prepped_xfer(agent, operation, local, local_ids, remote, remote_ids, **options):
    if _switch("wrong-block").exists():
        remote_ids = [remote_ids[1], *remote_ids[1:]]
    return _make_prepped_xfer(agent, operation, local, local_ids, remote, remote_ids, **options)


NixlWrapper.send_notif, NixlWrapper.make_prepped_xfer = send_notif, make_prepped_xfer
