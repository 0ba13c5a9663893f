"""The installer and the unit, under a real systemd in a container with no network."""

import os
import shutil
import sys
import tomllib

import pytest

from rig.clone import copy_working_tree, run
from rig.processes import ROOT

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

CHECK = """
/clone/systemd/install.sh
systemctl start kvlink-sidecar
# Type=notify: no waiting is needed.
kvlink status --json
test "$(stat -c '%U:%G %a' /run/kvlink/sidecar.sock)" = "kvlink:kvlink 660"

useradd --groups kvlink member
useradd outsider
runuser -u member kvlink nodes
runuser -u outsider kvlink nodes 2>&1 | grep "no permission to open /run/kvlink/sidecar.sock"

systemctl kill --signal KILL kvlink-sidecar
timeout 60 sh -c 'until kvlink nodes; do sleep 0.2; done'
test "$(systemctl show --value -p NRestarts kvlink-sidecar)" = 1

echo 'cluster = "kept"' > /etc/kvlink/sidecar.toml
/clone/systemd/install.sh
systemctl restart kvlink-sidecar
kvlink status | grep "in cluster kept"

systemctl stop kvlink-sidecar
test "$(systemctl show --value -p Result kvlink-sidecar)" = success
test -d /run/kvlink
echo all checks passed
"""


@pytest.mark.timeout(1200)
def test_install_start_crash_upgrade_and_stop(tmp_path):
    if os.geteuid() != 0 or not all(map(shutil.which, ["debootstrap", "systemd-nspawn"])):
        pytest.skip("needs root, debootstrap and systemd-nspawn")
    root = tmp_path / "root"
    run("debootstrap", "--variant=minbase", "--include=systemd,python3-venv", "bookworm", root)
    copy_working_tree(root / "clone")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = project["project"]["dependencies"] + project["build-system"]["requires"]
    for_container = (
        "--python-version",
        "3.11",
        "--only-binary",
        ":all:",
        "--dest",
        root / "wheels",
    )
    run(sys.executable, "-m", "pip", "download", *for_container, *needs)
    (root / "etc/systemd/system/check.service").write_text(CHECK_UNIT)
    (root / "check.sh").write_text(CHECK)

    run(
        *("systemd-nspawn", "--directory", root, "--boot", "--private-network", "--register=no"),
        *("--keep-unit", "--console=pipe", "--", "--unit=check.service"),
    )

    log = (root / "check.log").read_text()
    shutil.rmtree(root)
    assert log.endswith("\nall checks passed\n"), log
