"""The two sides of the comparison, behind one interface, and the prefillers that each runs."""

import itertools
import time
from contextlib import contextmanager

import psutil

from rig import calls
from rig.certificates import Authority
from rig.fleet import Fleet
from rig.processes import free_port
from rig.waiting import wait_for
from versus import geometry

PRODUCER, CONSUMER = "kv_producer", "kv_consumer"
ENGINES_A_NODE = 8
# Between trials, for the work that the last one has left behind.
PAUSE = 0.05

_seeds = itertools.count(1000)


class Arm:
    connector = "NixlConnector"
    environment = settings = ()

    def __init__(self, fleet, places):
        """`places` are the network namespaces of the prefillers and the decoders, or None."""
        self.fleet = fleet
        self._places = dict(zip((PRODUCER, CONSUMER), places, strict=True))
        self._numbers = itertools.count()

    def engine(self, role, node, room, host=None, wait=True):
        host, port = host or self.fleet.host(), free_port()
        host.call(calls.set_environment, **dict(self.environment))
        if place := self._places[role]:
            host.call(calls.enter_network, place.name)
            host.call(
                calls.set_environment,
                UCX_NET_DEVICES="eth0",
                VLLM_NIXL_SIDE_CHANNEL_HOST=place.host,
            )
        engine = self.fleet.engine(
            engine_id := f"{role}-{next(self._numbers)}",
            role,
            node or "",
            host=host,
            wait=wait,
            extra={"kv_lease_duration": 3600, "module": self.module, "connector": self.connector}
            | dict(self.settings),
            side_channel=port,
            kind="versus.timed:Engine",
            model_dir=self.fleet.folder / "model",
            room=room,
        )
        engine.node = node
        engine.named = {  # As a router for push mode names it.
            "remote_engine_id": engine_id,
            "remote_host": place.host if place else "127.0.0.1",
            "remote_port": port,
        }
        return engine

    @contextmanager
    def newcomer(self, role, room, **node_options):
        """A new engine, on a new node."""
        engine = self.engine(role, self.node(role, **node_options), room)
        self.come_to_rest(engine)
        yield engine
        engine.host.kill()
        if engine.node:
            wait_for(lambda: {a["state"] for a in engine.node.rows("agents")} == {"retired"})
            engine.node.process.stop()

    def come_to_rest(self, engine):
        """Waits for what follows a start, as the seconds that vLLM's API server takes would."""
        process = psutil.Process(engine.host.pid)
        wait_for(lambda: process.cpu_percent(0.3) < 5, "an engine to come to rest")

    def prefillers(self, sizes, room=geometry.SHORT):
        """A node and a process for each size, with that many engines."""
        homes = [(self.node(PRODUCER), self.fleet.host(), size) for size in sizes]
        engines = [[] for _ in sizes]
        for turn in range(max(sizes)):
            starting = [
                (n, node, host) for n, (node, host, size) in enumerate(homes) if turn < size
            ]
            for number, node, host in starting:
                engines[number].append(self.engine(PRODUCER, node, room, host, wait=False))
            for _, _, host in starting:
                host.finish()
        return [engine for group in engines for engine in group]


class Stock(Arm):
    module = "versus.quiet"

    def node(self, role, **_):
        return None


class StockAsShipped(Stock):
    module = None

    def come_to_rest(self, engine):
        """It never does."""


class StockPacked(Stock):
    """With the layout that KVLink chooses, to show how much of a gain is that setting's."""

    environment = (("VLLM_KV_CACHE_LAYOUT", "BLHNC"),)


class StockPush(Stock):
    connector = "NixlPushConnector"


class KVLink(Arm):
    module = "kvlink_connector"

    def __init__(self, fleet, places):
        super().__init__(fleet, places)
        self._authority = Authority(fleet.folder / "authority")
        self._seed = None

    def node(self, role, name=None, flags=(), joins=True):
        name, place = name or f"node-{next(self._numbers)}", self._places[role]
        tls = self._authority.issue(f"tls-{next(self._numbers)}")
        seed = self._seed if joins else None
        listen = place and f"{place.host}:{free_port()}"
        node = self.fleet.sidecar(
            name, "--tls-dir", tls, *flags, join=seed, place=place, listen=listen
        )
        if seed:
            wait_for(lambda: node.status().nodes["alive"] == seed.status().nodes["alive"] > 1)
        elif joins:
            self._seed = node
        return node


class KVLinkUnshared(KVLink):
    """Its prefillers make no links for prefixes, which in a fleet would cost their own cores."""

    settings = (("kvlink_share_prefixes", False),)


class KVLinkPush(KVLink):
    connector = "NixlPushConnector"


@contextmanager
def arm(kind, server=None, places=(None, None)):
    with Fleet(server) as fleet:
        geometry.write_config(fleet.folder / "model")
        yield kind(fleet, places)


def in_turns(arms, rounds):
    """Each arm once a round, and each of them first as often as last."""
    for number in range(rounds):
        yield from arms[:: -1 if number % 2 else 1]


def nodes_of(count):
    return [min(ENGINES_A_NODE, count - start) for start in range(0, count, ENGINES_A_NODE)]


def new_seed():
    return next(_seeds)


def offers(prefillers, layout, tokens=geometry.SHORT):
    """One new prefill from each."""
    seeded = zip(_seeds, prefillers, strict=False)
    made = [(s, tokens, p.offer(s, tokens, layout)) for s, p in seeded]
    time.sleep(PAUSE)
    return made


def kv_waits(decoder, prefillers, layout, tokens=geometry.SHORT):
    """One request for each prefiller, all at once."""
    times = decoder.load(offers(prefillers, layout, tokens), layout)
    settle(decoder, *prefillers)
    return [done - arrived for arrived, done in times]


def settle(*engines):
    for engine in engines:
        engine.settle()
