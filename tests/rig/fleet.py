import itertools
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from rig import calls, model
from rig.connector_config import transfer_config
from rig.engines import Engine, ForkServer, Host
from rig.faults import Faults
from rig.processes import BIN, Process, clean_environment, free_port
from rig.routers import VllmRouter
from rig.serve import Server
from rig.sidecar import Sidecar

# Over TCP a prefiller has to answer each read, so a frozen one is silent.
TCP = "tcp"
# The kernel copies from the prefiller without its help, as RDMA does.
ONE_SIDED = "tcp,cma"


@contextmanager
def fork_server(release, first_on_path=None):
    """What a fleet needs to start weightless engines on this release."""
    with tempfile.TemporaryDirectory(prefix="kvlink-") as name:
        folder = Path(name)
        server = ForkServer(folder, release, model.write_config(folder), first_on_path)
        try:
            yield server
        finally:
            server.process.kill()


class Fleet:
    """Starts a test's processes, and ends them all when it is left."""

    def __init__(self, fork_server=None):
        # Not pytest's folder, whose path can be too long for a Unix socket.
        self.folder = Path(tempfile.mkdtemp(prefix="kvlink-"))
        self._fork_server = fork_server
        self._sidecars, self._servers, self._hosts = [], [], []
        self._numbers = itertools.count()
        self.transports, self.devices = TCP, "lo"
        self.place = None  # A network namespace for its hosts.
        self._logged_before = len(fork_server.process.log) if fork_server else 0

    @property
    def engine_log(self):
        """What this fleet's weightless engines have logged."""
        return self._fork_server.process.log[self._logged_before :]

    @property
    def model_dir(self):
        """Of its weightless engines: a config, and a few small tensors."""
        return self._fork_server.model_dir

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self._hosts:
            host.kill()
        for owner in (*self._servers, *self._sidecars):
            owner.process.kill()
        crashes = [s.process.log for s in self._sidecars if "Traceback" in s.process.log]
        shutil.rmtree(self.folder)
        assert not crashes, crashes[0]

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def _signal(self, signum):
        for owner in (*self._servers, *self._sidecars):
            owner.process.signal(signum)

    def sidecar(self, name, *flags, join=None, **options):
        seeds = ("--join", join.address) if join else ()
        self._sidecars.append(Sidecar(self.folder, name, (*seeds, *flags), **options))
        return self._sidecars[-1].start()

    def serve(self, name, model_dir, transfer=None, **options):
        self._servers.append(Server(self.folder, name, model_dir, transfer, **options))
        return self._servers[-1]

    def run(self, name, command, env):
        """Any other program."""
        process = Process(command, self.folder / f"{name}.log", env)
        self._servers.append(SimpleNamespace(process=process))
        return process

    def router(self, prefillers, decoders, *flags):
        return VllmRouter(self, {"prefill": prefillers, "decode": decoders}, flags).wait_healthy()

    def tool(self, node, *arguments, **env):
        """A `kvlink` command that runs on."""
        command = [BIN / "kvlink", "--socket", node.socket, *arguments]
        return self.run(f"{arguments[0]}-{next(self._numbers)}", command, clean_environment(**env))

    def host(self):
        self._hosts.append(Host(self._fork_server))
        self._hosts[-1].call(
            calls.set_environment, UCX_TLS=self.transports, UCX_NET_DEVICES=self.devices
        )
        if self.place:
            self._hosts[-1].call(calls.enter_network, self.place.name)
        return self._hosts[-1]

    def engine(self, engine_id, role, sidecar, host=None, wait=True, extra=None, **options):
        """A weightless engine, in a process of its own unless `host` is given."""
        host, name = host or self.host(), f"{engine_id}#{next(self._numbers)}"
        socket = getattr(sidecar, "socket", sidecar)
        transfer = transfer_config(engine_id, role, socket, **extra or {})
        if port := options.pop("side_channel", None):
            host.call(calls.set_environment, VLLM_NIXL_SIDE_CHANNEL_PORT=str(port))
        faults = None
        if options.pop("faulty", False):
            faults = Faults(self.folder / name)
            host.call(calls.set_environment, **faults.environment)
            transfer["kv_connector_module_path"] = Faults.MODULE
        model_dir = options.pop("model_dir", self.model_dir)
        host.begin(calls.start_engine, name, model_dir, transfer, **options)
        if wait:
            host.finish()
        return Engine(host, name, faults)

    def stock(self, engine_id, role, extra=None, **options):
        """A weightless engine with vLLM's own connector."""
        extra = {"module": None, "kv_lease_duration": 3600, **(extra or {})}
        options.setdefault("side_channel", free_port())
        return self.engine(engine_id, role, "", extra=extra, **options)

    def prefiller(self, sidecar, engine_id="P", extra=None, **options):
        """Its leases outlast any test, so a block that comes free was released."""
        extra = {"kv_lease_duration": 3600, **(extra or {})}
        return self.engine(engine_id, "kv_producer", sidecar, extra=extra, **options)

    def decoder(self, sidecar, engine_id="D", **options):
        return self.engine(engine_id, "kv_consumer", sidecar, **options)

    def replica(self, sidecar, engine_id="R", extra=None, **options):
        extra = {"kvlink_replica": True, **(extra or {})}
        return self.engine(engine_id, "kv_both", sidecar, extra=extra, **options)
