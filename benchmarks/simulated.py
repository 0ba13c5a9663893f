"""Gossip at scale, in the simulator: `simulated.py [NODES...]`. Every figure is simulated.

Each node has eight workers. Links take 1 ms, and CPU time, gRPC and TLS are left out.
"""

import functools
import gc
import sys

from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.core.gossip import members
from rig.records import gpu_node
from rig.simulator import Simulator

CHANGES, IDLE_SECONDS = 20, 30


def share_equal_records():
    """A thousand copies of a thousand records would not fit in one process."""
    parse = functools.cache(Record.FromString)
    members.detach = lambda record: parse(record.SerializeToString())


def slowest_change(simulator, names):
    heard, slowest = {}, 0
    simulator.on_change = lambda host, *_: heard.setdefault(host, simulator.now)
    for life in range(1, CHANGES + 1):
        heard.clear()
        name, started = simulator.random.choice(names), simulator.now
        simulator.publish(name, *gpu_node(name, life))
        simulator.run_until(lambda: len(heard) == len(names))
        slowest = max(slowest, max(heard.values()) - started)
    return slowest


def measure(size):
    simulator, names = Simulator(), [f"gpu-node-{number:04}" for number in range(size)]
    for name in names:  # All at one instant, with three seeds.
        simulator.start(name, seeds=names[:3])
        simulator.publish(name, *gpu_node(name))
    cold_start = simulator.run_until(simulator.converged)
    simulator.run(10)

    change = slowest_change(simulator, names)
    simulator.sent_bytes = 0
    simulator.run(IDLE_SECONDS)
    idle = simulator.sent_bytes / size / IDLE_SECONDS

    for name in (lost := simulator.random.sample(names, size // 10)):
        simulator.vanish(name)
    loss = simulator.run_until(simulator.converged)
    false = sum(name not in lost for *_, name in simulator.verdicts)
    print(
        f"{size:5}{change * 1000:9.0f} ms{idle:8.0f} B/s{cold_start:10.2f} s{loss:12.2f} s{false:7}"
    )


def main(*sizes):
    share_equal_records()
    gc.disable()
    print("SIMULATED\nnodes      change  idle, each  cold start  a tenth lost  false")
    for size in sizes or (10, 100, 1000):
        measure(int(size))
        sys.stdout.flush()


main(*sys.argv[1:])
