import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

BIN = Path(sys.executable).parent
TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
# A release that scripts/build_cpu_vllm.py has built, to serve with in place of the installed one.
BUILT_VLLM = os.environ.get("RIG_BUILT_VLLM")

# Each process takes a range of its own. Those of one run have ids that are close together.
_first_port = 10_000 + os.getpid() % 22 * 1000
_ports = itertools.cycle(range(_first_port, _first_port + 1000))

# Loopback must not go through a proxy that the environment names.
http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def clean_environment(**more):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("KVLINK_", "VLLM_"))}
    inherited.pop("NOTIFY_SOCKET", None)
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return inherited | {"KVLINK_CONFIG": os.devnull} | more


def vllm_environment(**more):
    """What vLLM needs to run on loopback, on one core and with no GPU."""
    settings = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(TESTS), str(ROOT / "benchmarks")]),
        "TORCHDYNAMO_DISABLE": "1",
        "UCX_NET_DEVICES": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_TARGET_DEVICE": "cpu",
    }
    settings |= more
    if BUILT_VLLM:
        settings["PYTHONPATH"] += os.pathsep + BUILT_VLLM
        settings["TRITON_INTERPRET"] = "1"
        # With any value, data-parallel ranks may share a NUMA node.
        settings["VLLM_CPU_SIM_MULTI_NUMA"] = "0"
    return clean_environment(**settings)


def free_port():
    """From below the kernel's own range, so it stays free until used, and over a restart."""
    while True:
        port = next(_ports)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def scrape(url, name, **labels):
    """The sum of the series that have this name and these labels. There must be one."""
    with http.open(url, timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
    assert values, f"{url} has no {name} with {labels}"
    return sum(values)


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, command, log_path, env):
        self.log_path = Path(log_path)
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=self.log_path.parent,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def check_running(self):
        assert self.popen.poll() is None, (
            f"exited with {self.popen.returncode}:\n{self.log[-6000:]}"
        )

    def signal(self, signum):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signum)

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(60)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()
