"""What each link costs a new decoder, as the fleet grows."""

import asyncio
import time
from contextlib import AsyncExitStack

import psutil

from rig import records
from rig.waiting import wait_equal
from stand_ins import attach_engine, channel_to
from versus.arms import CONSUMER, PAUSE, PRODUCER, KVLink, KVLinkUnshared, kv_waits, nodes_of
from versus.geometry import IN_ORDER, SHORT
from versus.rows import NO_MORE, Row

ROUNDS = 3


def real_fleets(bench):
    """Two cores take minutes to make the 8,192 links that 128 prefillers want among themselves."""
    costs, prefillers = {}, []
    with bench.arm(KVLinkUnshared) as arm:
        for count in bench.sizes.real_fleets:
            prefillers += arm.prefillers(nodes_of(count - len(prefillers)))
            costs[count] = []
            for _ in range(min(ROUNDS, bench.sizes.rounds)):
                with arm.newcomer(CONSUMER, count * SHORT, flags=("--max-links", count)) as decoder:
                    assert decoder.node.status().links["ready"] == count
                    costs[count].append(decoder.publishing())
                    kv_waits(decoder, prefillers, IN_ORDER)
    yield from _rows(costs, "real prefillers", "the worker's", "MB")


def stand_in_fleets(bench):
    with bench.arm(KVLink) as arm:
        costs = asyncio.run(_link_to_stand_ins(arm, bench.sizes))
    yield from _rows(costs, "stand-in prefillers", "the sidecar's", "kB")


async def _link_to_stand_ins(arm, sizes):
    costs, attached = {}, 0
    async with AsyncExitStack() as stack:
        for count in sizes.stand_in_fleets:
            for size in nodes_of(count - attached):
                node = await asyncio.to_thread(arm.node, PRODUCER)
                channel = await stack.enter_async_context(channel_to(node))
                names = [f"P{attached + number}" for number in range(size)]
                engines = (attach_engine(channel, name, records.PRODUCER) for name in names)
                await asyncio.gather(*map(stack.enter_async_context, engines))
                attached += size
            costs[count] = [await _link(arm, count) for _ in range(min(ROUNDS, sizes.rounds))]
    return costs


async def _link(arm, count):
    node = await asyncio.to_thread(arm.node, CONSUMER, flags=("--max-links", count))
    await asyncio.to_thread(wait_equal, lambda: node.status().engines["ready"], count)
    await asyncio.sleep(10 * PAUSE)  # Its new neighbours compare digests with it.
    sidecar = psutil.Process(node.process.pid)
    async with channel_to(node) as channel:
        memory, started = sidecar.memory_info().rss, time.monotonic()
        async with attach_engine(channel, node.name, records.CONSUMER):
            cost = time.monotonic() - started, sidecar.memory_info().rss - memory
            assert node.status().links["ready"] == count
    await asyncio.to_thread(node.process.stop)
    return cost


def _rows(costs, fleet, whose, memory_unit):
    smallest, *between, largest = costs
    for index, (what, unit) in enumerate([("time", "ms"), (f"{whose} memory", memory_unit)]):
        each = {count: [cost[index] / count for cost in trials] for count, trials in costs.items()}
        yield Row(
            f"For each link to {largest} {fleet}: {what}",
            *(each[largest], f"ours with {smallest}", each[smallest], NO_MORE, unit),
            also={f"with {count}": each[count] for count in between},
        )
