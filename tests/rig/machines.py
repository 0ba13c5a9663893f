"""Containers that boot systemd. Each has this machine's /usr, under a layer of its own, an almost
empty /etc, and a clone of the project. Its network is a namespace that leads nowhere.
"""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from rig.clone import copy_working_tree, run
from rig.processes import Process, clean_environment
from rig.waiting import wait_for

USER_ID, HOME = 1000, "/home/admin"
PATH = "/usr/local/bin:/usr/bin:/usr/sbin"


class Machine:
    def __init__(self, root, place):
        self.root, self.place, self.init = root, place, None

    def write(self, path, text, mode=0o644):
        (file := self.root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)

    def shell(self, script, as_root=True, **env):
        """Runs in the clone, and returns what it printed."""
        user = () if as_root else (f"--setuid={USER_ID}", f"--setgid={USER_ID}")
        variables = [f"{k}={v}" for k, v in ({"PATH": PATH, "HOME": HOME} | env).items()]
        command = ["nsenter", "--all", f"--target={self.init}", *user, "env", "-i", "-C", "/clone"]
        done = subprocess.run(
            [*command, *variables, "bash", "-ec", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout


def need_containers():
    has_venv = (
        subprocess.run(["sh", "-c", "/usr/bin/python3 -c 'import ensurepip'"]).returncode == 0
    )
    if os.geteuid() != 0 or not has_venv or not shutil.which("systemd-nspawn"):
        pytest.skip("needs root, systemd-container and python3-venv")


@contextmanager
def machine(root, place, wheels, *flags):
    """Its host name is the name of the folder `root`. `flags` are for systemd-nspawn."""
    booted = Machine(root, place)
    _populate(booted)
    with _own_cgroups() as joining:
        command = [
            *("sh", "-ec", f'{joining}; exec "$@"', "sh", "systemd-nspawn", "--boot"),
            *(f"--directory={root}", f"--hostname={root.name}", f"--machine={place.name}"),
            *(f"--network-namespace-path=/run/netns/{place.name}", "--resolv-conf=off"),
            *("--register=no", "--keep-unit", "--console=pipe", "--link-journal=no"),
            *(f"--overlay=/usr:{root}/.usr:/usr", f"--bind={root}/.local:/usr/local"),
            *(f"--bind-ro={wheels}:/wheels", *flags, "--", "--unit=basic.target"),
        ]
        process = Process(command, root.with_suffix(".log"), clean_environment())
        try:
            booted.init = wait_for(lambda: _init_of(process), "the container's systemd")
            booted.shell("systemctl is-system-running --wait || true")
            yield booted
        finally:
            for child in psutil.Process(process.pid).children() if booted.init else ():
                child.kill()  # The kernel ends the rest of its container.
            process.stop()
    shutil.rmtree(root)


def _init_of(process):
    process.check_running()
    children = psutil.Process(process.pid).children()
    sockets = {c.pid: f"/proc/{c.pid}/root/run/systemd/private" for c in children}
    up = (c.pid for c in children if c.name() == "systemd" and os.path.exists(sockets[c.pid]))
    return next(up, None)


def _populate(machine):
    root = machine.root
    for folder in "usr", ".usr", ".local/bin", "opt", "root", "var/tmp", "etc/systemd/system":
        (root / folder).mkdir(parents=True)
    for name in "bin", "sbin", "lib", "lib64":
        (root / name).symlink_to(f"usr/{name}")
    run("cp", "-rL", *(f"/etc/{n}" for n in ("os-release", "pam.d", "login.defs")), root / "etc")
    run("cp", "-a", "/etc/security", "/etc/alternatives", root / "etc")
    for unit in "systemd-binfmt", "systemd-modules-load", "systemd-sysctl":  # The kernel is shared.
        (root / f"etc/systemd/system/{unit}.service").symlink_to("/dev/null")
    users = {"root": (0, "/root"), "admin": (USER_ID, HOME), "nobody": (65534, "/")}
    files = {
        "passwd": "".join(f"{n}:x:{i}:{i}::{at}:/bin/sh\n" for n, (i, at) in users.items()),
        "group": "".join(f"{name}:x:{id_}:\n" for name, (id_, _) in users.items()),
        "hosts": f"127.0.0.1 localhost\n127.0.1.1 {root.name}\n",
        "machine-id": secrets.token_hex(16) + "\n",  # Or the first boot would enable services.
        "pip.conf": "[global]\nno-index = true\nfind-links = /wheels\nno-cache-dir = true\n",
    }
    for name, text in files.items():
        machine.write(f"etc/{name}", text)
    (home := root / HOME.lstrip("/")).mkdir(mode=0o700, parents=True)
    os.chown(home, USER_ID, USER_ID)
    copy_working_tree(root / "clone")


@contextmanager
def _own_cgroups():
    """Two systemds in one cgroup would stop each other's services. Gives a command to join them."""
    name, made = f"kvlink-{secrets.token_hex(4)}", []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, ours = line.split(":", 2)
        for mount in {"": ("unified", ""), "name=systemd": ("systemd",)}.get(controllers, ()):
            if (
                (parent := Path("/sys/fs/cgroup", mount, ours[1:]))
                .joinpath("cgroup.procs")
                .exists()
            ):
                made.append(parent / name)
                made[-1].mkdir()
    try:
        yield "; ".join(f"echo $$ >{cgroup}/cgroup.procs" for cgroup in made)
    finally:
        for cgroup in made:
            for folder, *_ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)
