"""Installs an official release of vLLM in a folder, to go first on this environment's path.

Usage: install_release.py VERSION FOLDER. The folder also gets each dependency for which pip now
resolves another version than this environment has, so that tests see what a new install would.
"""

import fcntl
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

# Kernels and codecs for CUDA, which nothing imports without a GPU. torch has a rule of its own.
FOR_CUDA = re.compile(
    r"torch|nvidia|nvtx|pynv|flashinfer|tilelang|tokenspeed|fastsafet|instantt|.*-kernels", re.I
)
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "-qq", "--no-warn-conflicts"]


def install(folder: Path, *arguments: str) -> None:
    options = "--no-compile", "--upgrade", "--target", str(folder)
    subprocess.run([*PIP_INSTALL, *options, *arguments], check=True)


def install_without_torch(version: str, folder: Path) -> list[Requirement]:
    """Returns all that the release requires."""
    install(folder, "--no-deps", f"vllm=={version}")
    (vllm,) = metadata.distributions(name="vllm", path=[str(folder)])
    stated = map(Requirement, vllm.requires or ())
    needs = [need for need in stated if not need.marker or need.marker.evaluate({"extra": ""})]
    pins = newly_resolved([str(need) for need in needs if not FOR_CUDA.match(need.name)])
    if pins:
        install(folder, "--no-deps", *pins)
    print(f"  vLLM {version} (official)", *pins)
    return needs


def newly_resolved(wanted: list[str]) -> list[str]:
    """Pins for what pip would choose today, where that is not installed already."""
    options = "--dry-run", "--upgrade", "--upgrade-strategy", "eager", "--report", "-"
    torch = f"torch=={metadata.version('torch')}"
    report = json.loads(subprocess.check_output([*PIP_INSTALL, *options, torch, *wanted]))
    return ["{name}=={version}".format(**each["metadata"]) for each in report["install"]]


def link_torch(torch: Requirement, folder: Path) -> None:
    """PyPI's torch takes 5 GB with the libraries that it loads, so releases share it."""
    shared = folder.resolve().with_name(str(torch))
    with open(f"{shared}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / ".done").exists():
            install(shared, str(torch))
            (shared / ".done").touch()
    for entry in shared.glob("[!.]*"):
        if not (folder / entry.name).exists():
            (folder / entry.name).symlink_to(Path("..", shared.name, entry.name))


def main(version: str, folder: Path) -> None:
    (torch,) = (need for need in install_without_torch(version, folder) if need.name == "torch")
    if metadata.version("torch") not in torch.specifier:
        link_torch(torch, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
