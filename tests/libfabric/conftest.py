import pytest

from rig.engines import OFFICIAL
from rig.fleet import fork_server
from rig.processes import ROOT


@pytest.fixture(scope="session")
def fork_servers():
    with fork_server(OFFICIAL[-1], first_on_path=ROOT / ".venv-libfabric/nixl") as server:
        yield lambda release: server
