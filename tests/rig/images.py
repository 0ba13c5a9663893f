"""Builds the shipped images with buildah, on bases made here, so that no registry is needed."""

import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from rig.clone import copy_working_tree, run
from rig.processes import ROOT

# What is slow to make, and does not follow from the working tree. Delete it to start anew.
CACHE = ROOT / ".venv-kubernetes/cache"
VERSION = "0.2.0"
PAUSE = "localhost/pause:1"


def buildah(*arguments):
    storage = "--root", CACHE / "storage", "--runroot", CACHE / "run", "--storage-driver=overlay"
    return run("buildah", *storage, *arguments).strip()


def download_wheels(folder, *more):
    """For Debian 12's Python: KVLink's needs, with its extra `routers`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = project["project"]["dependencies"] + project["build-system"]["requires"]
    needs += project["project"]["optional-dependencies"]["routers"]
    for_debian = "--python-version", "3.11", "--only-binary", ":all:", "--dest", folder
    run(sys.executable, "-m", "pip", "download", *for_debian, *needs, *more)


def build_all(folder):
    """Returns an archive of each image, under the name that the manifests use."""
    CACHE.mkdir(parents=True, exist_ok=True)
    for name, make in ("debian", _debian), ("cpu-vllm", _cpu_vllm), ("pause:1", _pause):
        if f"localhost/{name}" not in buildah("images", "--format={{.Name}}:{{.Tag}}"):
            container = make()
            buildah("commit", "--rm", "--quiet", container, f"localhost/{name}")
    clone = copy_working_tree(folder / "clone")
    download_wheels(CACHE / "wheels", "smg==1.13.0", *_grpc_of_vllm())
    (folder / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    recipes = {
        "kvlink": ("Containerfile", "debian"),
        "kvlink-router": ("Containerfile", "debian", "--target=router"),
        "vllm-kvlink": ("Containerfile.vllm", "cpu-vllm"),
    }
    archives = [_export("pause:1", PAUSE, folder)]
    for name, (recipe, base, *flags) in recipes.items():
        buildah(
            *("build", "--isolation=chroot", "--pull-never", "--tag", f"localhost/{name}", *flags),
            *("--file", clone / "deploy" / recipe, f"--build-arg=BASE=localhost/{base}"),
            *(f"--volume={CACHE}/wheels:/wheels:ro", f"--volume={folder}/pip.conf:/etc/pip.conf"),
            clone,
        )
        archives.append(_export(name, f"{name}:{VERSION}", folder))
        buildah("rmi", f"localhost/{name}")
    return archives


def _export(image, name, folder):
    archive = folder / f"{image.partition(':')[0]}.tar"
    buildah("push", "--quiet", f"localhost/{image}", f"docker-archive:{archive}:{name}")
    return archive


def _debian():
    container = buildah("from", "scratch")
    packages = "--include=python3-venv,libnuma1,libgomp1"
    run("debootstrap", "--variant=minbase", packages, "bookworm", buildah("mount", container))
    buildah("config", "--env=PATH=/usr/local/bin:/usr/bin:/bin", container)
    return container


def _cpu_vllm():
    """Stands in for vLLM's own image: it has vLLM and pip, and nothing of KVLink's."""
    container = buildah("from", "--pull-never", "localhost/debian")
    root = Path(buildah("mount", container))
    run("chroot", root, "python3", "-m", "venv", "/opt/venv")
    with tempfile.TemporaryDirectory(dir=CACHE) as made:
        run(sys.executable, "-m", "venv", made)
        run(f"{made}/bin/python", ROOT / "scripts/install_cpu_vllm.py")
        packages = "lib/python3.11/site-packages"
        shutil.rmtree(root / "opt/venv" / packages)
        run("cp", "-a", f"{made}/{packages}", root / "opt/venv" / packages)
        script = Path(made, "bin/vllm").read_text().replace(made, "/opt/venv")
    (root / "opt/venv/bin/vllm").write_text(script)
    (root / "opt/venv/bin/vllm").chmod(0o755)
    buildah("config", "--env=PATH=/opt/venv/bin:/usr/bin:/bin", container)
    return container


def _grpc_of_vllm():
    """The versions that the recipe keeps, so that the wheels which suit them are fetched."""
    container = buildah("from", "--pull-never", "localhost/cpu-vllm")
    listed = buildah(
        "run", "--isolation=chroot", container, "python3", "-m", "pip", "list", "--format=freeze"
    )
    buildah("rm", container)
    return [line for line in listed.split() if line.startswith(("protobuf==", "grpcio=="))]


def _pause():
    container = buildah("from", "--pull-never", "localhost/debian")
    buildah("config", '--entrypoint=["sleep", "infinity"]', "--user=65535", container)
    return container
