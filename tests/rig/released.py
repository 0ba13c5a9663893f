"""The last release of KVLink, installed from git. It must work in one fleet with this one."""

import sys

import pytest

from rig.clone import run
from rig.processes import ROOT
from rig.programs import need

VERSION, COMMIT = "0.1.0", "7aa1ebe"


def install(folder):
    """Returns a new folder in `folder`, for PYTHONPATH. The commands are in its `bin`."""
    need("git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone of the project")
    source, target = folder / f"{VERSION}.tar", folder / VERSION
    run("git", "archive", "--prefix", "kvlink/", "--output", source, COMMIT, cwd=ROOT)
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source)
    return target


def sidecar_options(installed):
    """With these, `fleet.sidecar` starts that release's sidecar, and runs its tool."""
    return {"bin_dir": installed / "bin", "env": {"PYTHONPATH": str(installed)}}
