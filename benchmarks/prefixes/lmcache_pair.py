"""Two real replicas that share prefixes by LMCache's P2P.

LMCache would contact outside hosts, so all of it runs in a network that has only loopback.
"""

import sys
from contextlib import contextmanager

from prefixes.replicas import ENV, FLAGS
from rig.fleet import Fleet
from rig.namespace import namespace
from rig.processes import ROOT, free_port, vllm_environment

INSTALLED = ROOT / ".venv-lmcache"
HOST = "127.0.0.1"
OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


class Pair:
    name = "LMCache"

    def __init__(self, fleet, place, model_dir):
        self._fleet, self._place = fleet, place
        paths = vllm_environment()["PYTHONPATH"]
        self._env = OFFLINE | {"PYTHONPATH": f"{paths}:{INSTALLED}"}
        with place.entered():
            self._run("coordinator", "--instance-timeout", 3600, "--port", port := free_port())
            self.engines = [self._engine(f"http://{HOST}:{port}", model_dir) for _ in range(2)]
            for engine in self.engines:
                engine.wait_healthy()
        fleet.freeze()

    @contextmanager
    def running(self):
        self._fleet.thaw()
        with self._place.entered():
            yield
        self._fleet.freeze()

    def _run(self, program, *flags):
        command = [sys.executable, INSTALLED / "bin/lmcache", program, "--host", HOST, *flags]
        self._fleet.run(f"{program}-{free_port()}", command, vllm_environment(**self._env))

    def _engine(self, coordinator, model_dir):
        port = free_port()
        self._run(
            *("server", "--port", port, "--http-port", free_port()),
            *("--prometheus-port", free_port(), "--eviction-policy", "LRU"),
            *("--l1-size-gb", 1, "--no-l1-use-lazy", "--supported-transfer-mode", "engine_driven"),
            *("--coordinator-url", coordinator, "--coordinator-advertise-ip", HOST),
            *("--p2p-advertise-url", f"{HOST}:{free_port()}"),
        )
        transfer = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "prefixes.lmcache_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": f"tcp://{HOST}",
                "lmcache.mp.port": port,
            },
        }
        options = {"env": ENV | self._env, "flags": FLAGS, "python": sys.executable}
        return self._fleet.serve(f"replica-{port}", model_dir, transfer, **options)


@contextmanager
def lmcache_pair(model_dir):
    with namespace() as place, Fleet() as fleet:
        yield Pair(fleet, place, model_dir)
