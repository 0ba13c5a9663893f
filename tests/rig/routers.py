"""The real routers, on static lists or with feeds. Retries are off, as they hide errors."""

import json
import re

from rig.processes import BIN, clean_environment, free_port, http
from rig.serve import Endpoint
from rig.waiting import wait_for


def start_feed(fleet, node, *arguments, **env):
    return fleet.tool(node, "feed", *arguments, **env)


def _by_address(entries):
    roles = {}
    for address, role in sorted(entries):
        roles.setdefault(address, []).append(role)
    return {address: " and ".join(its) for address, its in roles.items()}


class _Router(Endpoint):
    """With `static` engines, by role, it needs no feed."""

    def __init__(self, fleet, static=None, flags=(), retries=False, **env):
        super().__init__()
        self._env, self.metrics_address = env, f"127.0.0.1:{free_port()}"
        flags = flags if retries else ("--disable-retries", "--disable-circuit-breaker", *flags)
        self._fleet, self._static, self._more = fleet, static or {}, flags
        self.discovery = f"127.0.0.1:{free_port()}"
        self.start()

    def start(self):
        command = [
            *self._command(),
            *("--host", "127.0.0.1", "--port", self.port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", self.metrics_address[10:]),
            *self._more,
            *(p for role, its in self._static.items() for e in its for p in (f"--{role}", e.url)),
        ]
        env = clean_environment(no_proxy="127.0.0.1,localhost", **self._env)
        self.process = self._fleet.run(f"{self.name}-{free_port()}", command, env)
        wait_for(self._listening, f"{self.name} to listen", longest_pause=0.02)

    def _listening(self):
        self.process.check_running()
        try:
            with http.open(f"{self.url}/liveness", timeout=5):
                return True
        except OSError as error:
            return hasattr(error, "code")


class VllmRouter(_Router):
    name = "vllm-router"

    def feed(self, node, *flags):
        return start_feed(self._fleet, node, self.name, self.discovery, *flags)

    def engines(self):
        """By address, the role of each that it would use. Only its log says."""
        found = {}  # A decoder that prefills too has two entries.
        for change, role, address in re.findall(
            r"(Add|Remove) (Prefill|Decode) \[HTTP:([^,]+),", self.process.log
        ):
            found[address, role.lower()] = change == "Add"
        return _by_address(entry for entry, present in found.items() if present)

    def _command(self):
        discovery = () if self._static else ("--vllm-discovery-address", self.discovery)
        return BIN / self.name, "--vllm-pd-disaggregation", "--kv-connector", "nixl", *discovery


class Smg(_Router):
    name = "smg"

    def feed(self, node, *flags, **env):
        return start_feed(self._fleet, node, self.name, self.url, *flags, **env)

    def workers(self):
        with http.open(f"{self.url}/workers", timeout=30) as answer:
            return json.load(answer)["workers"]

    def engines(self):
        usable = (worker for worker in self.workers() if worker["is_healthy"])
        return {worker["url"].removeprefix("http://"): worker["worker_type"] for worker in usable}

    def _command(self):
        return BIN / self.name, "launch", "--pd-disaggregation"


class PlainSmg(Smg):
    """For replicas, as is the next."""

    def _command(self):
        return BIN / self.name, "launch"


class PlainVllmRouter(Smg):
    """Its worker API looks like SMG's."""

    name = "vllm-router"

    def _command(self):
        return (BIN / self.name,)
