"""These tests run inside the guest of scripts/rdma_guest.py, by `make test-rdma`."""

import os

import pytest

from rig import waiting
from rig.engines import OFFICIAL
from rig.fleet import Fleet
from rig.soft_roce import VERBS_ONLY


@pytest.fixture
def weightless(fork_servers, monkeypatch):
    if not os.environ.get("KVLINK_GUEST"):
        pytest.skip("needs the guest: run `make test-rdma`")
    monkeypatch.setattr(waiting, "SLOWNESS", 4)
    with Fleet(fork_servers(OFFICIAL[-1])) as fleet:
        fleet.transports, fleet.devices = VERBS_ONLY, "rxe0:1"
        yield fleet
    print(*[line for line in fleet.engine_log.splitlines() if "INFO" not in line][-40:], sep="\n")
