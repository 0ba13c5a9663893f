import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("rig")

from rig import model  # noqa: E402
from rig.engines import RELEASES, ForkServer  # noqa: E402
from rig.fleet import Fleet  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test may skip on a user's machine, but not in CI."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return model.write_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def fork_servers(tmp_path_factory):
    model_dir = model.write_config(tmp_path_factory.mktemp("weightless-model"))
    servers = {}
    with tempfile.TemporaryDirectory(prefix="kvlink-") as folder:

        def server_for(release):
            if release not in servers:
                Path(folder, release).mkdir()
                servers[release] = ForkServer(Path(folder, release), release, model_dir)
            return servers[release]

        yield server_for
        for server in servers.values():
            server.process.kill()


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def weightless(fork_servers, release):
    """A fleet that can start weightless engines, once for each vLLM release."""
    with Fleet(fork_servers(release)) as fleet:
        yield fleet
    print(fleet.engine_log)  # Shown when the test has failed.


@pytest.fixture
def fleet():
    with Fleet() as fleet:
        yield fleet
