"""The installer and the units, under a real systemd in a container with no network."""

import os
import shutil
from pathlib import Path

import pytest

from rig.clone import copy_working_tree, run
from rig.images import download_wheels

CHECK_UNIT = """
[Unit]
SuccessAction=poweroff
FailureAction=poweroff
[Service]
Type=oneshot
Environment=PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
ExecStart=/bin/sh -ex /check.sh
StandardOutput=file:/check.log
"""


@pytest.mark.timeout(1200)
def test_install_start_crash_hang_upgrade_stop_and_uninstall(tmp_path):
    if os.geteuid() != 0 or not all(map(shutil.which, ["debootstrap", "systemd-nspawn"])):
        pytest.skip("needs root, debootstrap and systemd-nspawn")
    root = tmp_path / "root"
    run("debootstrap", "--variant=minbase", "--include=systemd,python3-venv", "bookworm", root)
    copy_working_tree(root / "clone")
    download_wheels(root / "wheels")
    (root / "etc/systemd/system/check.service").write_text(CHECK_UNIT)
    shutil.copy(Path(__file__).with_name("systemd_check.sh"), root / "check.sh")

    run(
        *("systemd-nspawn", "--directory", root, "--boot", "--private-network", "--register=no"),
        *("--keep-unit", "--console=pipe", "--", "--unit=check.service"),
    )

    log = (root / "check.log").read_text()
    shutil.rmtree(root)
    print(log)
    assert log.endswith("\nall checks passed\n"), log
