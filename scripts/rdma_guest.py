"""Runs a command in a qemu guest that has two soft-RoCE devices, joined by a wire.

The guest sees this machine's files and cannot change them. It has no network to the outside.
"""

import gzip
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / ".venv-rdma"
PROGRAMS = "qemu-system-x86_64", "busybox", "modprobe", "rdma", "tc", "apt-get"
# The first that exists. Debian 12's usual 6.1 will not do: its soft-RoCE never sends the event
# LAST_WQE_REACHED, which UCX waits for before it frees a queue pair.
KERNELS = "linux-image-6.12-amd64", "linux-image-amd64"
# Sidecars without TLS need tcp_diag, to tell which user a peer is.
MODULES = "virtio_pci 9pnet_virtio 9p overlay crc32_generic rdma_rxe veth sch_netem tcp_diag"
SYSTEM_VERBS = Path("/usr/lib/x86_64-linux-gnu/libibverbs.so.1")
VERDICT = "the guest's command ended with"

INIT = """#!/busybox sh
/busybox mkdir -p /host /changes /root
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs tmpfs /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work none /root
/busybox cp /boot.sh /busybox /root/
exec /busybox switch_root /root /bin/sh /boot.sh
"""

# Soft-RoCE knows no network namespaces. So that packets between two local addresses take the wire,
# where netem can cut them, a route for each device goes before the table of local addresses.
BOOT = """
export PATH={path} HOME=/scratch TMPDIR=/scratch KVLINK_GUEST=1 CI=true
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/shm /scratch; mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /scratch
# To soft-RoCE alone, UCX's default of 7 retries means "for ever".
export UCX_RC_RETRY_COUNT=6
ulimit -l unlimited; ulimit -n 65536
ip link set lo up
ip link add wire0 address 02:00:00:00:00:01 type veth peer name wire1 address 02:00:00:00:00:02
ip rule add pref 100 lookup local; ip rule del pref 0
for n in 0 1; do
    echo 1 > /proc/sys/net/ipv4/conf/wire$n/accept_local
    echo 1 > /proc/sys/net/ipv6/conf/wire$n/disable_ipv6
    ip address add 10.0.0.$((n + 1))/24 dev wire$n; ip link set wire$n mtu 9000 up
    ip neighbour add 10.0.0.$((2 - n)) lladdr 02:00:00:00:00:0$((2 - n)) dev wire$n
    ip route add 10.0.0.$((2 - n)) dev wire$n table 1$n
    ip rule add pref 10 oif wire$n lookup 1$n
    rdma link add rxe$n type rxe netdev wire$n
done
# NIXL's wheel has a private libibverbs, which lacks the provider for soft-RoCE.
for private in {packages}/nixl_cu1*.libs/libibverbs-*; do ln -sf {verbs} "$private"; done
cd {root}
{command}
echo "{verdict} $?"
/busybox poweroff -f
"""


def output(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def kernel() -> Path:
    """Debian's, unpacked and not installed."""
    depends = output("apt-cache", "depends", *KERNELS)
    package = re.findall(r"Depends: linux-image-(\d\S+)", depends)[0]
    if not (done := CACHE / f".done-{package}").exists():
        shutil.rmtree(CACHE, ignore_errors=True)
        CACHE.mkdir()
        output("apt-get", "download", "-qq", f"linux-image-{package}", cwd=CACHE)
        output("dpkg", "--extract", next(CACHE.glob("*.deb")), CACHE)
        output("depmod", "--basedir", CACHE, package)
        done.touch()
    return next(CACHE.glob("boot/vmlinuz-*"))


def initramfs(version: str, command: list[str]) -> Path:
    shutil.rmtree(folder := CACHE / "initramfs", ignore_errors=True)
    (folder / "modules").mkdir(parents=True)
    modprobe = "modprobe", "--dirname", CACHE, "--set-version", version, "--show-depends", "--all"
    in_order = dict.fromkeys(re.findall(r"insmod (\S+)", output(*modprobe, *MODULES.split())))
    for number, module in enumerate(in_order):
        (folder / f"modules/{number:02}.ko").write_bytes(lzma.decompress(Path(module).read_bytes()))
    shutil.copy(str(shutil.which("busybox")), folder)
    (folder / "init").write_text(INIT)
    (folder / "init").chmod(0o755)
    packages = distribution("nixl").locate_file("")
    places = {"path": os.environ["PATH"], "packages": packages, "root": ROOT}
    quoted = {name: shlex.quote(str(place)) for name, place in places.items()}
    script = BOOT.format(**quoted, verbs=SYSTEM_VERBS, command=shlex.join(command), verdict=VERDICT)
    (folder / "boot.sh").write_text(script)
    names = "\n".join(str(path.relative_to(folder)) for path in folder.rglob("*")).encode()
    pack = "busybox", "cpio", "-o", "-H", "newc"
    packed = subprocess.run(pack, cwd=folder, input=names, capture_output=True, check=True).stdout
    (archive := CACHE / "initramfs.gz").write_bytes(gzip.compress(packed, 1))
    return archive


def main() -> None:
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(f"needs {', '.join(missing)}: see docs/development.md")
    image = kernel()
    qemu: list[str | Path] = [
        *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "max", "-smp", "2"),
        *("-m", "10G", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", image, "-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
        *("-initrd", initramfs(image.name.removeprefix("vmlinuz-"), sys.argv[1:])),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
    ]
    status = "the guest stopped before its command ended"
    with subprocess.Popen(qemu, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
        for raw in guest.stdout or ():
            print(line := raw.decode(errors="replace").rstrip(), flush=True)
            if line.startswith(VERDICT):
                status = line
    sys.exit(0 if status == f"{VERDICT} 0" else status)


if __name__ == "__main__":
    main()
