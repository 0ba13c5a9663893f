"""The installer and the units, under a real systemd in a container with no network."""

import pytest

from rig.images import download_wheels
from rig.machines import machine, need_containers
from rig.namespace import namespace


@pytest.mark.timeout(1200)
def test_install_start_crash_hang_upgrade_stop_and_uninstall(tmp_path):
    need_containers()
    download_wheels(tmp_path / "wheels")
    with namespace() as place, machine(tmp_path / "node", place, tmp_path / "wheels") as node:
        log = node.shell("sh -ex tests/daemon/systemd_check.sh")
    print(log)
    assert log.endswith("\nall checks passed\n"), log
