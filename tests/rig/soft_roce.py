"""The two RDMA devices of scripts/rdma_guest.py's guest, and the wire between them."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from rig.clone import run

VERBS_ONLY = "rc_v,self"


def packets(device):
    """How many it has received."""
    return int(Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts").read_text())


def held_by(pid):
    """A process's queue pairs, memory regions and pinned kilobytes."""
    held = {}
    for kind in "qp", "mr":
        listed = json.loads(run("rdma", "--json", "resource", "show", kind))
        held[kind] = sum(each.get("pid") in _threads(pid) for each in listed)
    (pinned,) = re.findall(r"VmPin:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return held | {"pinned kB": int(pinned)}


def _threads(pid):
    return {int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()}


@contextmanager
def wire(impairment):
    """With a netem rule in both directions, such as `loss 100%`."""
    for end in "wire0", "wire1":
        run("tc", "qdisc", "add", "dev", end, "root", "netem", *impairment.split())
    try:
        yield
    finally:
        for end in "wire0", "wire1":
            run("tc", "qdisc", "delete", "dev", end, "root")
