"""Two prefillers and two decoders, each on a node of its own, behind both routers at once.

Each event returns what it has timed, and asserts only that the routers come to the right set.
"""

import json
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager

from rig import forking_vllm
from rig.clone import run
from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.model import prompt, write_model
from rig.namespace import namespace
from rig.processes import TESTS, free_port
from rig.routers import Smg, VllmRouter
from rig.streaming import Load
from rig.waiting import wait_equal, wait_for

# In the order of a roll.
ROLES = {"P1": "prefill", "D1": "decode", "P2": "prefill", "D2": "decode"}
AT_RANDOM = "--policy", "random"
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
STOP_TIMEOUT = 30


@contextmanager
def deployment(kind, model_dir):
    """In a network of its own, where a path can be cut."""
    forking_vllm.context()
    with namespace() as place, Fleet() as fleet:
        (folder := fleet.folder / "new-weights").mkdir()
        write_model(folder, seed=1)  # It downloads the tokenizer.
        with place.entered():
            yield kind(fleet, place, model_dir)


class Static:
    """Stock engines, on each router's static list."""

    def __init__(self, fleet, place, model_dir):
        self.fleet, self.place, self.model_dir = fleet, place, model_dir
        self.ports = {name: free_port() for name in ROLES}
        self.engines, self.routers = {}, []
        self.kvlink = ""  # A folder with another release of KVLink, for the engines that start.

    def start(self):
        self._start_all()
        static = {r: [self.engines[n] for n in ROLES if ROLES[n] == r] for r in KV_ROLES}
        self.routers = [kind(self.fleet, static, AT_RANDOM) for kind in (VllmRouter, Smg)]
        wait_equal(self.routers[1].engines, self.listed(*ROLES))
        return {}

    @contextmanager
    def loaded(self, timeout=60):
        """Gives each router's load, by its name."""
        with ExitStack() as stack:
            loads = {r.name: stack.enter_context(Load(r, timeout)) for r in self.routers}
            self._go_on = loads[VllmRouter.name].send_more
            self._go_on(3)
            yield loads
            self._go_on(3)
            for load in loads.values():
                load.stop()

    def listed(self, *names):
        return {f"127.0.0.1:{self.ports[name]}": ROLES[name] for name in names}

    def roll(self, after_each=lambda name: None):
        for name in ROLES:
            self._take_down(name)
            self._start(name)
            self.engines[name].wait_healthy()
            after_each(name)
        return {}

    def change_weights(self):
        self.model_dir = self.fleet.folder / "new-weights"

    def kill(self):
        """A prefiller, since over TCP a decoder's death can take its prefiller along."""
        self.engines["P1"].process.kill()
        times = self._until_without("P1")
        self._start("P1")
        self.engines["P1"].wait_healthy()
        return times | {f"{name}, back": t for name, t in self._until(*ROLES).items()}

    def hang(self, name="D1"):
        """Its API goes on answering /health."""
        stopped = self.engines[name].processes()[1:]
        for process in stopped:
            process.suspend()
        times = self._until_without(name)
        for process in stopped:
            process.resume()
        self._until(*ROLES)
        return times

    def cut(self):
        """D1's path to P1."""
        decoder, prefiller = (self._connections(name) for name in ("D1", "P1"))
        shared = [ports for ports in decoder if ports[::-1] in prefiller]
        pairs = [f"{one} . {other}, {other} . {one}" for one, other in shared]
        self.place.cut(f"tcp sport . tcp dport {{ {', '.join(pairs)} }}")
        times = self._until_without("P1")
        assert self.place.has_dropped()
        self.place.mend()
        self._until(*ROLES)
        return times

    def _connections(self, name):
        """The two ports of each."""
        pids = {process.pid for process in self.engines[name].processes()}
        sockets = re.findall(r":(\d+) +\S+:(\d+) +users.*?pid=(\d+)", run("ss", "-Htnp"))
        return {(ours, theirs) for ours, theirs, pid in sockets if int(pid) in pids}

    def _start_all(self):
        for name in ROLES:
            self._start(name)
        for engine in self.engines.values():  # What an engine does once is not an event's.
            engine.wait_healthy().complete(prompt("warm-up"))

    def _start(self, name):
        self.engines[name] = self.fleet.serve(
            name,
            self.model_dir,
            self._transfer(name),
            port=self.ports[name],
            flags=("--shutdown-timeout", self._stop_timeout),
            env={
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
                "RIG_KVLINK": str(self.kvlink),
                "RIG_NETWORK": self.place.name,
            },
        )

    _stop_timeout = STOP_TIMEOUT  # vLLM's own way to let requests and leases end.

    def _transfer(self, name):
        return transfer_config(None, KV_ROLES[ROLES[name]], "", module="versus.quiet")

    def _take_down(self, name):
        self.engines[name].process.stop()
        self.engines[name].process.kill()

    def _until_without(self, name):
        """No router will ever know, so the fault lasts about as long as it does with feeds."""
        self._go_on(22)
        return {}

    def _until(self, *names):
        return {}


class Fed(Static):
    """KVLink's engines. Each router has two feeds, on nodes with no engine."""

    _stop_timeout = 0
    under_run = ()  # The engines that `kvlink run` sets up, and stops on a SIGTERM.

    def start(self):
        self._parents = {}
        seed = self.fleet.sidecar("routers")
        self.nodes = {
            name: self.fleet.sidecar(f"of-{name}", join=seed) for name in (*ROLES, "spare")
        }
        self.nodes["routers"] = seed
        self.routers = [kind(self.fleet, flags=AT_RANDOM) for kind in (VllmRouter, Smg)]
        self.feeds = {
            node: [router.feed(self.nodes[node]) for router in self.routers]
            for node in ("routers", "spare")
        }
        self._start_all()
        self._until(*ROLES)
        return {}

    def add(self):
        """From the moment at which its /health answers."""
        self._take_down("D2")
        self._start("D2")
        self.engines["D2"].wait_healthy(longest_pause=0.02)
        return self._until(*ROLES)

    def lose_sidecars(self):
        for name in "routers", "P1", "D1":
            self.nodes[name].process.kill()
        for name in "spare", "P2", "D2":
            self.nodes[name].process.signal(signal.SIGSTOP)
        self._go_on(18)  # Longer than vllm-router keeps an entry.
        for name in "spare", "P2", "D2":
            self.nodes[name].process.signal(signal.SIGCONT)
        for name in "routers", "P1", "D1":
            self.nodes[name].start()
        for node in self.nodes.values():
            wait_equal(lambda node=node: node.status().engines["ready"], len(ROLES))
        return {}

    def lose_feeds(self):
        for feed in self.feeds["spare"]:
            feed.kill()
        self._go_on(18)
        self.feeds["spare"] = [router.feed(self.nodes["spare"]) for router in self.routers]
        return {}

    def restart_routers(self):
        """From the moment at which each listens."""
        times = {}
        for router in self.routers:
            router.process.kill()
            router.start()
            times |= self._until(*ROLES, routers=[router])
        return times

    def metric(self, name, **labels):
        return sum(self.nodes[node].metric(name, **labels) for node in ROLES)

    def _start(self, name):
        super()._start(name)
        (self.fleet.folder / f"{name}.pid").write_text(str(self.engines[name].process.pid))

    def _transfer(self, name):
        if name in self.under_run:
            return self._start_parent(name)
        address = f"127.0.0.1:{self.ports[name]}"
        role, socket = KV_ROLES[ROLES[name]], self.nodes[name].socket
        return transfer_config(name, role, socket, kvlink_http_address=address)

    def _start_parent(self, name):
        """Returns the config that `kvlink run` has made of the engine's name and policy."""
        kept = "engine_id", "kv_load_failure_policy", "kv_connector_extra_config"
        given = {
            key: value for key, value in transfer_config(name, None, "").items() if key in kept
        }
        parent = self._parents[name] = self.fleet.tool(
            self.nodes[name],
            *("run", "--role", ROLES[name], "--", sys.executable, "-m", "rig.relay_vllm"),
            *("serve", f"{name}.pid", "--port", self.ports[name]),
            *("--kv-transfer-config", json.dumps(given)),
            PYTHONPATH=str(TESTS),
        )
        said = wait_for(lambda: parent.check_running() or re.search(r"config: (.*)\n", parent.log))
        return json.loads(said[1])

    def _take_down(self, name):
        """Nothing but the drain protects its requests, as vLLM is given no time to end them."""
        if parent := self._parents.pop(name, None):
            assert (parent.stop(), f"{name} is drained\n" in parent.log) == (0, True), parent.log
            self.engines[name].process.popen.wait(60)
        else:
            assert self.nodes[name].run_tool("drain", name).stderr == ""
        self.engines[name].process.kill()

    def _until_without(self, name):
        return self._until(*(other for other in ROLES if other != name))

    def _until(self, *names, routers=None):
        """By router, the seconds until it has just these engines."""
        started, times, routers = time.monotonic(), {}, routers or self.routers

        def all_have():
            for router in routers:
                if router.name not in times and router.engines() == self.listed(*names):
                    times[router.name] = time.monotonic() - started
            return len(times) == len(routers)

        try:
            wait_for(all_have, f"the routers to have {names}", longest_pause=0.05)
        except AssertionError:
            print(self.feeds["routers"][0].log, *(router.engines() for router in routers))
            raise
        return times
