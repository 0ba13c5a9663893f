import contextlib
import functools
import os

import pytest
from hypothesis import Phase, settings

pytest.register_assert_rewrite("rig")

from rig import model  # noqa: E402
from rig.engines import OFFICIAL, RELEASES  # noqa: E402
from rig.fleet import Fleet, fork_server  # noqa: E402

collect_ignore = ["kubernetes", "libfabric", "rdma"]  # Each has a make target of its own.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A mutant needs no smallest example.
settings.register_profile("mutants", settings.default, phases=[Phase.explicit, Phase.generate])


QUICK = (
    "tests/cores/",
    "tests/daemon/",
    "tests/serve/test_one_pair.py",
    f"tests/weightless/test_contract.py::test_every_hook_of_the_seam_does_its_job[{OFFICIAL[0]}]",
)
NEED_ROOT = (
    "tests/daemon/test_doctor.py::test_a_node_whose_port_is_blocked",
    "tests/daemon/test_local_users.py::test_as_another_user",
    "tests/daemon/test_network.py",
    "tests/daemon/test_systemd.py",
)


def pytest_itemcollected(item):
    if item.nodeid.startswith(QUICK) and not item.nodeid.startswith(NEED_ROOT):
        item.add_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test may skip on a user's machine, but not in CI, unless it needs a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return model.write_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def fork_servers():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda release: stack.enter_context(fork_server(release)))


@pytest.fixture(params=RELEASES if os.environ.get("SOAK_ALL") else RELEASES[-1:])
def release(request):
    return request.param


@pytest.fixture
def weightless(fork_servers, release):
    """A fleet that can start weightless engines."""
    with Fleet(fork_servers(release)) as fleet:
        yield fleet
    print(fleet.engine_log)  # Shown when the test has failed.


@pytest.fixture
def fleet():
    with Fleet() as fleet:
        yield fleet
