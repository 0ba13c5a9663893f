import json
import subprocess

import grpc

from kvlink_proto.channels import socket_channel
from kvlink_proto.v1 import admin_pb2, admin_pb2_grpc
from kvlink_sidecar.cli.render import as_dict
from rig.processes import BIN, Process, clean_environment, free_port, http, scrape
from rig.waiting import wait_for


class Sidecar:
    """A real `kvlink-sidecar`. It keeps its socket and ports when it is started again."""

    def __init__(self, folder, name, flags=(), bin_dir=BIN, env=None, place=None, listen=None):
        """`place` is a network namespace to run in."""
        self.name = name
        self.socket = str(folder / f"{name}.sock")
        self.metrics_address = f"127.0.0.1:{free_port()}"
        self.address = listen or (f"{place.host}:7410" if place else f"127.0.0.1:{free_port()}")
        self._place = place
        self._log_path = folder / f"{name}.log"
        self._flags = flags
        self._bin = bin_dir
        self._env = clean_environment(**env or {})

    def launch(self):
        command = [
            *(self._place.prefix if self._place else ()),
            *(self._bin / "kvlink-sidecar", "--socket", self.socket, "--node-name", self.name),
            *("--listen", self.address, "--metrics-listen", self.metrics_address, *self._flags),
        ]
        self.process = Process(command, self._log_path, self._env)

    def start(self):
        self.launch()
        status = wait_for(self.status, f"sidecar {self.name} to answer")
        self.address, self.metrics_address = status.address, status.metrics_address
        return self

    def run_tool(self, *arguments, check=True):
        command = [self._bin / "kvlink", "--socket", self.socket, *arguments]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, check=check)

    def tool(self, *command):
        """What `kvlink COMMAND --json` prints."""
        return json.loads(self.run_tool(*command, "--json").stdout)

    def faults(self, *arguments):
        """The cause of each fault that `kvlink doctor` finds, by check."""
        done = self.run_tool("doctor", *arguments, "--json", check=False)
        found = [row for row in json.loads(done.stdout) if row["severity"] == "fault"]
        assert done.returncode == bool(found)
        assert all(row["remedy"] for row in found)
        return {row["check"]: row["cause"] for row in found}

    def rows(self, listing):
        """The same as `tool`, without the cost of a process, for polling."""
        method = f"List{listing.title()}"
        answer = self._call(method, getattr(admin_pb2, f"{method}Request")())
        return [as_dict(row) for row in getattr(answer, listing)]

    def states(self, listing, key):
        return {row[key]: row["state"] for row in self.rows(listing)}

    def links(self, for_prefixes=False):
        """Those that requests depend on, or the others."""
        rows = (row for row in self.rows("links") if row.get("for_prefixes", False) == for_prefixes)
        return [(row["decoder"], row["prefiller"], row["state"]) for row in rows]

    def metric(self, name, **labels):
        return scrape(f"http://{self.metrics_address}/metrics", name, **labels)

    def targets(self):
        return json.load(http.open(f"http://{self.metrics_address}/targets"))

    def status(self):
        """None until the sidecar answers."""
        self.process.check_running()
        try:
            return self._call("GetStatus", admin_pb2.GetStatusRequest())
        except grpc.RpcError:
            return None

    def _call(self, method, request):
        with socket_channel(self.socket) as channel:
            return getattr(admin_pb2_grpc.AdminServiceStub(channel), method)(request, timeout=30)
