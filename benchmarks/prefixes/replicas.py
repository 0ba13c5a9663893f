"""Fleets of real `vllm serve` replicas, with KVLink and with no connector."""

import time
from collections import Counter
from contextlib import contextmanager

from prefixes.workload import LONGEST
from rig import model
from rig.certificates import Authority
from rig.connector_config import transfer_config
from rig.routers import PlainSmg
from rig.waiting import wait_for

KVLINK, STOCK = "KVLink", "stock"
ROUND_ROBIN, CACHE_AWARE = "round_robin", "cache_aware"
# As much KV for as little arithmetic as can be, in the type that a CPU computes fastest. A prefill
# then costs some tens of times a transfer on loopback, as it does on a GPU with RDMA.
SHAPE = model.Shape(2, 64, 2, kv_heads=2, head_size=128, inner=128, positions=LONGEST + 192)
BYTES_A_TOKEN = SHAPE.layers * SHAPE.kv_heads * SHAPE.head_size * 2 * 4
CACHE_TOKENS = 19_200  # 100,000 of a trace's tokens for each of a replica's six agents.
FLAGS = (
    *("--dtype", "float32", "--block-size", 32),
    *("--kv-cache-memory-bytes", CACHE_TOKENS * BYTES_A_TOKEN),
)
ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # The model is in the core's process, as on one GPU.
SETTLE = 0.3  # For a prefix to become known, or for timers that were due during a freeze.


def computed_tokens(engine):
    return engine.metric("vllm:prompt_tokens_by_source_total", source="local_compute")


def start_nodes(fleet, places):
    """A sidecar with TLS for each place, which is a network namespace or None."""
    authority, nodes = Authority(fleet.folder / "authority"), []
    for number, place in enumerate(places):
        tls, seed = authority.issue(name := f"node-{number}"), nodes[0] if nodes else None
        nodes.append(fleet.sidecar(name, "--tls-dir", tls, join=seed, place=place))
    return nodes


def wait_linked(nodes):
    """Each has one replica."""

    def linked(node):
        return node.status().links["ready"] >= len(nodes) - 1

    wait_for(lambda: all(map(linked, nodes)), "the replicas to link")


class Replicas:
    """They run only in their turns, so that each arm pays for its own idle processes."""

    def __init__(self, fleet, name, model_dir, count):
        self.name, self._fleet = name, fleet
        self._nodes = start_nodes(fleet, [None] * count) if name == KVLINK else []
        transfers = [
            transfer_config(f"replica-{number}", "kv_both", node.socket, kvlink_replica=True)
            for number, node in enumerate(self._nodes)
        ]
        self.engines = [
            fleet.serve(f"replica-{number}", model_dir, transfer, env=ENV, flags=FLAGS)
            for number, transfer in enumerate(transfers or [None] * count)
        ]

    def make_ready(self):
        for number, engine in enumerate(self.engines):
            engine.wait_healthy().complete(model.prompt(f"warm-up {number}", 512))
        wait_linked(self._nodes)
        self._fleet.freeze()

    @contextmanager
    def running(self):
        self._fleet.thaw()
        time.sleep(SETTLE)
        yield
        self._fleet.freeze()

    def router(self, policy):
        """A new one, which knows of no prefix."""
        urls = [engine.url for engine in self.engines]
        with self.running():
            router = PlainSmg(self._fleet, flags=("--policy", policy, "--worker-urls", *urls))
            wait_for(lambda: len(router.engines()) == len(urls), "SMG to find the replicas")
        return router

    def computed_tokens(self):
        """By each engine."""
        with self.running():
            return [computed_tokens(engine) for engine in self.engines]

    def offered_tokens(self):
        """What has come of the tokens that peers had."""
        with self.running():
            return sum((Counter(node.status().prefix_tokens) for node in self._nodes), Counter())
