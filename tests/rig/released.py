"""Earlier releases of KVLink, installed from git."""

import sys

import pytest

from rig.clone import run
from rig.processes import ROOT
from rig.programs import need

PREVIOUS = "bc00627"  # It must work in one fleet with the working tree.
REFUSED = "ada2245"


def install(commit, folder):
    """Returns a new folder in `folder`, for PYTHONPATH. The commands are in its `bin`."""
    need("git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone of the project")
    source, target = folder / f"{commit}.tar", folder / commit
    run("git", "archive", "--prefix", "kvlink/", "--output", source, commit, cwd=ROOT)
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source)
    return target


def sidecar_options(installed):
    """With these, `fleet.sidecar` starts that release's sidecar, and runs its tool."""
    return {"bin_dir": installed / "bin", "env": {"PYTHONPATH": str(installed)}}
