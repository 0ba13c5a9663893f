"""Lookups and completions, between real sidecars and the connector's own client."""

import itertools
import os
import queue
import threading
import time
from contextlib import ExitStack

import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvlink_connector.sidecar.client import MAX_QUEUED
from kvlink_connector.wire.params import Ticket, Ticketed
from kvlink_connector.wire.source import Attempt, Peer
from kvlink_proto.channels import socket_channel
from kvlink_proto.v1.engine_pb2 import LINK_STATE_CLOSED, Event, Lease, LinkReport, Lookup
from kvlink_proto.v1.lease_pb2 import CAUSE_READ, OUTCOME_DONE
from rig import records
from rig.waiting import DEADLINE, wait_equal
from stand_ins import attach_client, states
from versus.arms import CONSUMER, PRODUCER, KVLink
from versus.rows import Row, Target, within

# A client sends early once a quarter of its queue is full. A lease takes up to three places there,
# and a full queue drops events, which these stand-ins could not make good as an engine does.
IN_FLIGHT, BATCH = MAX_QUEUED * 3 // 10, 50
FLAT = 2e6  # Bytes. What the allocator's own ups and downs come to.


def _attach(stack, node, name, role):
    """The party and the client of an engine's scheduler, and of its worker."""
    return [attach_client(stack, node, state) for state in states(name, role)]


def lookups(bench):
    with bench.arm(KVLink) as arm, ExitStack() as stack:
        _attach(stack, arm.node(PRODUCER), "P", records.PRODUCER)
        node = arm.node(CONSUMER, flags=("--max-links", 0))
        _, (party, worker) = _attach(stack, node, "D", records.CONSUMER)
        orders, looked_up, empty = queue.SimpleQueue(), [], []
        party.on_order = lambda order: order.HasField("connect") and orders.put(time.perf_counter())
        health = health_pb2_grpc.HealthStub(stack.enter_context(socket_channel(node.socket)))
        for _ in range(1 + bench.sizes.lookups):  # The first one fills the cache.
            started = time.perf_counter()
            worker.send(Event(lookup=Lookup(incarnation="P", timeout_seconds=DEADLINE)))
            looked_up.append(orders.get(timeout=DEADLINE) - started)
            worker.send(Event(link=LinkReport(incarnation="P", state=LINK_STATE_CLOSED)))
            health.Check(health_pb2.HealthCheckRequest())  # Untimed, as it overlaps that report.
            started = time.perf_counter()
            health.Check(health_pb2.HealthCheckRequest())
            empty.append(time.perf_counter() - started)
    for target in within(1.5), Target("under 1 ms", lambda _: 0.001):
        yield Row("Cached lookup", looked_up[1:], "an empty call", empty[1:], target, "ms", "p99")


def completions(bench):
    """Each is held, claimed, reported, released and freed. Both sidecars share one core.

    That is the most that a lease can cost: no notification from NIXL comes first.
    """
    with bench.arm(KVLink) as arm, ExitStack() as stack:
        cores = sorted(os.sched_getaffinity(0))
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, cores[:1])
        nodes = arm.node(PRODUCER), arm.node(CONSUMER)
        os.sched_setaffinity(0, cores[1:] or cores)
        (party, prefiller), _ = _attach(stack, nodes[0], "P", records.PRODUCER)
        (_, decoder), _ = _attach(stack, nodes[1], "D", records.CONSUMER)
        wait_equal(lambda: nodes[1].status().engines["ready"], 2)
        held, room = set(), threading.Semaphore(IN_FLIGHT // BATCH)
        releases = itertools.count(1)

        def on_order(order):
            if order.release.cause == CAUSE_READ:
                held.remove(order.release.lease_id)
                prefiller.defer(lambda: Event(freed=order.release.lease_id))
                if next(releases) % BATCH == 0:
                    room.release()

        def begin(number):
            held.add(lease := f"{number:032x}")
            ticket = Ticket("P", "", lease, "", "", "", "")
            attempt = Attempt(
                Ticketed(peer=Peer("P", "P"), lease=lease, ticket=ticket), "D", number
            )
            prefiller.defer(lambda: Event(held=Lease(lease_id=lease, request_id=lease)))
            prefiller.defer(attempt.claim)
            decoder.defer(lambda: attempt.report(OUTCOME_DONE))

        def complete_for(seconds):
            started, count = time.monotonic(), 0
            while time.monotonic() - started < seconds and room.acquire(timeout=seconds):
                for number in itertools.islice(numbers, BATCH):
                    begin(number)
                count += BATCH
            memory = sum(psutil.Process(n.process.pid).memory_info().rss for n in nodes)
            return count / (time.monotonic() - started), memory

        party.on_order, numbers = on_order, itertools.count()
        _, before = complete_for(2 * bench.sizes.seconds)
        rates, memory = zip(
            *(complete_for(bench.sizes.seconds / 5) for _ in range(20)), strict=True
        )
        wait_equal(lambda: (len(held), nodes[0].metric("kvlink_leases")), (0, 0))  # None is lost.
    goal = Target("at least as many", lambda goal: goal, at_least=True)
    yield Row("Completions, none lost", list(rates), "the goal", [10_000], goal, "a second")
    flat = Target(f"at most {FLAT / 1e6:g} MB more", lambda earlier: earlier + FLAT)
    yield Row("Both sidecars' memory after those", [memory[-1]], "before", [before], flat, "MB")
