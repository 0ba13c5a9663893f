"""A real Kubernetes cluster of two nodes, each in a network and a mount namespace of its own."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
from pathlib import Path

import psutil

from rig.clone import run
from rig.images import PAUSE
from rig.namespace import lan
from rig.processes import Process, clean_environment
from rig.waiting import wait_for

PROGRAMS = (
    *("buildah", "containerd", "coredns", "debootstrap", "etcd", "helm", "iptables", "kubectl"),
    *("kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubelet"),
    *("openssl", "runc"),
)
# The kubelet would write these for the whole machine. It is shown files that have them already.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
CGROUPS = Path("/sys/fs/cgroup")


class Cluster:
    def __init__(self, folder, control, machines):
        self.folder, self.control, self.machines = folder, control, machines
        self.names = [f"node-{number}" for number in range(1, len(machines) + 1)]
        self.kubeconfig = folder / "kubeconfig"
        self._cgroup = f"kvlink-{secrets.token_hex(4)}"
        self._processes = []

    def attempt(self, program, *arguments, given=None):
        command = [*self.control.prefix, program, "--kubeconfig", self.kubeconfig, *arguments]
        env = clean_environment(HOME=str(self.folder), no_proxy="*")
        return subprocess.run(command, input=given, env=env, capture_output=True, text=True)

    def do(self, program, *arguments, given=None):
        done = self.attempt(program, *arguments, given=given)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def kubectl(self, *arguments, given=None):
        return self.do("kubectl", *arguments, given=given)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))["items"]

    def spawn(self, name, place, *command):
        env = clean_environment(no_proxy="*")
        self._processes.append(Process([*place.prefix, *command], self.folder / f"{name}.log", env))
        return self._processes[-1]

    def processes(self, container):
        """Those of a container, as a pod's status lists it. Its first process comes first."""
        name = container["containerID"].rpartition("/")[2]
        (group,) = (CGROUPS / "pids" / self._cgroup).rglob(name)
        pids = map(int, (group / "cgroup.procs").read_text().split())
        return sorted(map(psutil.Process, pids), key=psutil.Process.create_time)

    def start_control_plane(self):
        folder, host, token = self.folder, self.control.host, secrets.token_hex(16)
        run("openssl", "genrsa", "-out", folder / "accounts.key")
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://{host}:6443", "certificate-authority": "pki/apiserver.crt"}
        self._write(
            "kubeconfig",
            **{"apiVersion": "v1", "kind": "Config", "current-context": "test"},
            clusters=[{"name": "test", "cluster": server}],
            users=[{"name": "test", "user": {"token": token}}],
            contexts=[{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        )
        self.spawn("etcd", self.control, "etcd", f"--data-dir={folder}/etcd")
        self.spawn(
            *("apiserver", self.control, "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
            *(f"--advertise-address={host}", f"--bind-address={host}", f"--cert-dir={folder}/pki"),
            *(f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC"),
            *("--service-cluster-ip-range=10.96.0.0/16", "--service-account-issuer=test"),
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--kubelet-preferred-address-types=InternalIP",
        )
        self._wait(
            lambda: not self.attempt("kubectl", "get", "--raw=/readyz").returncode, "the API"
        )
        shared = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        self.spawn("controllers", self.control, "kube-controller-manager", *shared)
        self.spawn("scheduler", self.control, "kube-scheduler", *shared)
        zone = f"kubernetes cluster.local {{\nkubeconfig {self.kubeconfig} test\n}}"
        (folder / "Corefile").write_text(f".:53 {{\nerrors\n{zone}\n}}\n")
        self.spawn("dns", self.control, "coredns", "-conf", folder / "Corefile")

    def start_nodes(self, archives):
        for number, machine in enumerate(self.machines, 1):
            for other in {self.control, *self.machines} - {machine}:
                other.ip(f"route add 10.244.{number}.0/24 via {machine.host}")
            machine.ip(f"route add default via {self.control.host}")
            self._start_node(number, machine, archives)
        # Or on a busy machine all the pods together would get the CPU time of one process.
        (CGROUPS / "cpu" / self._cgroup / "cpu.shares").write_text("4096")
        self._wait(lambda: len(self.get("nodes")) == len(self.names), "the nodes")
        self.kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=120s")
        # They are only counted, so the manifests can ask for them unchanged.
        devices = json.dumps({"status": {"capacity": {"nvidia.com/gpu": 8, "rdma/ib": 8}}})
        for name in self.names:
            self.kubectl("patch", "node", name, "--subresource=status", "--patch", devices)

    def stop(self):
        for process in reversed(self._processes):
            process.kill()
        # containerd's shims outlive it. They and the containers are in this cluster's cgroup.
        groups = [g for root in self._cgroup_roots() for g in (root, *root.rglob("*/"))]
        wait_for(lambda: not self._kill_all_in(groups), "the containers to end")
        for group in sorted(groups, reverse=True):
            group.rmdir()

    def _start_node(self, number, machine, archives):
        name = self.names[number - 1]
        (home := self.folder / name).joinpath("cni").mkdir(parents=True)
        ipam = {"type": "host-local", "subnet": f"10.244.{number}.0/24", "dataDir": f"{home}/ips"}
        bridge = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True, "ipam": ipam}
        self._write(f"{name}/cni/pods.conflist", cniVersion="1.0.0", name="pods", plugins=[bridge])
        (home / "containerd.toml").write_text(f"""
            version = 2
            root = "{home}/containerd"
            grpc.address = "{home}/containerd.sock"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE}"
            disable_apparmor = true
            restrict_oom_score_adj = true  # Root may lack CAP_SYS_RESOURCE, as in a container.
            cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{home}/cni" }}
        """)
        self._write(
            f"{name}/kubelet.json",
            apiVersion="kubelet.config.k8s.io/v1beta1",
            kind="KubeletConfiguration",
            authentication={"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            authorization={"mode": "AlwaysAllow"},
            cgroupRoot=f"/{self._cgroup}/{name}",
            clusterDNS=[self.control.host],
            clusterDomain="cluster.local",
            containerRuntimeEndpoint=f"unix://{home}/containerd.sock",
            evictionHard={"memory.available": "100Mi"},
            failSwapOn=False,
            featureGates={"KubeletInUserNamespace": True},  # It then minds no refused limit.
            imageGCHighThresholdPercent=100,
            podLogsDir=f"{home}/logs",
            resolvConf="",
            volumePluginDir=f"{home}/volume-plugins",
        )
        controllers = [path.parent for path in CGROUPS.glob("*/cgroup.procs")]
        for controller in controllers:
            (controller / self._cgroup / name / "daemons").mkdir(parents=True)
        for group in "", name, f"{name}/daemons":
            for setting in "cpuset.cpus", "cpuset.mems":
                inherited = (CGROUPS / "cpuset" / setting).read_text()
                (CGROUPS / "cpuset" / self._cgroup / group / setting).write_text(inherited)
        for setting, value in SYSCTLS.items():
            (home / Path(setting).name).write_text(f"{value}\n")
        here, config = shlex.quote(str(home)), shlex.quote(str(self.kubeconfig))
        boot = [
            "mount --make-rshared /",
            *(f"mount -t tmpfs tmpfs {path}" for path in ("/run", "/var/lib", "/var/log")),
            *(f"mount --bind {here}/{Path(s).name} /proc/sys/{s}" for s in SYSCTLS),
            *(f"echo $$ > {c}/{self._cgroup}/{name}/daemons/cgroup.procs" for c in controllers),
            f"containerd --config {here}/containerd.toml > {here}/containerd.log 2>&1 &",
            *(
                f"ctr -a {here}/containerd.sock -n k8s.io images import {shlex.quote(str(archive))}"
                for archive in archives
            ),
            f"kube-proxy --kubeconfig {config} --hostname-override {name} "
            f"--conntrack-max-per-core 0 --oom-score-adj 0 > {here}/proxy.log 2>&1 &",
            f"exec kubelet --kubeconfig {config} --config {here}/kubelet.json "
            f"--root-dir {here}/kubelet --hostname-override {name} --node-ip {machine.host}",
        ]
        (home / "boot.sh").write_text("\n".join(boot))
        # The mount namespace that `ip netns exec` makes has a /sys with no cgroups.
        mounts = "nsenter", f"--mount=/proc/{os.getpid()}/ns/mnt", "unshare", "--mount"
        self.spawn(name, machine, *mounts, "sh", "-e", home / "boot.sh")

    def _cgroup_roots(self):
        return list(CGROUPS.glob(f"*/{self._cgroup}"))

    def _kill_all_in(self, groups):
        pids = {
            int(pid) for group in groups for pid in (group / "cgroup.procs").read_text().split()
        }
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pids

    def _wait(self, condition, what):
        def met():
            for process in self._processes:
                process.check_running()
            return condition()

        wait_for(met, what, timeout=600)

    def _write(self, path, **document):
        (self.folder / path).write_text(json.dumps(document))


@contextlib.contextmanager
def cluster(folder):
    with lan(3) as (control, *machines):
        made = Cluster(folder, control, machines)
        try:
            made.start_control_plane()
            yield made
        finally:
            made.stop()
