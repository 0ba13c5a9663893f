"""How fast summaries spread among real sidecars with stand-in engines, and what that costs them."""

import asyncio
import time
from contextlib import AsyncExitStack

from prefixes.replicas import start_nodes
from prefixes.talker import Talker
from rig.fleet import Fleet
from rig.waiting import wait_for
from stand_ins import channel_to
from versus.cpu import cpu_seconds
from versus.rows import Row, Target

SOON = Target("at most 0.2 s", lambda _: 0.2)
CHEAP = Target("under 5% of a core", lambda _: 5)


class News:
    """The time from a prompt's end until all other schedulers have its last anchor."""

    def __init__(self, others):
        self._others, self.pending, self.times = others, {}, []

    def on_prompt(self, anchor):
        self.pending[anchor] = [time.monotonic(), self._others]

    def on_anchors(self, anchors):
        for anchor in self.pending.keys() & anchors:
            self.pending[anchor][1] -= 1
            if not self.pending[anchor][1]:
                self.times.append(time.monotonic() - self.pending.pop(anchor)[0])

    async def take(self):
        await until(lambda: not self.pending, "every anchor to reach every node")
        times, self.times = self.times, []
        return times


async def until(condition, what):
    await asyncio.to_thread(wait_for, condition, what)


async def cpu_percents(nodes, seconds):
    before = [cpu_seconds(node.process.pid) for node in nodes]
    await asyncio.sleep(seconds)
    after = [cpu_seconds(node.process.pid) for node in nodes]
    return [100 * (end - start) / seconds for start, end in zip(before, after, strict=True)]


def spreading(bench):
    with Fleet() as fleet:
        nodes = start_nodes(fleet, [None] * bench.sizes.nodes)
        quiet, busy, idle_cpu, busy_cpu = asyncio.run(measure(nodes, bench.sizes))
    title, case = f"From a prefix's end until {len(nodes)} nodes know of it", "stand-in engines"
    yield Row(title, busy, "a quiet fleet", quiet, SOON, case=f"{case}, all busy")
    yield Row(title, busy, "a quiet fleet", quiet, SOON, statistic="p99", case=f"{case}, all busy")
    title = f"A sidecar among {len(nodes)} busy engines"
    yield Row(title, busy_cpu, "idle", idle_cpu, CHEAP, "% of a core", case=case)


async def measure(nodes, sizes):
    news = News(len(nodes) - 1)
    async with AsyncExitStack() as stack:
        channels = [await stack.enter_async_context(channel_to(node)) for node in nodes]
        talkers = [Talker(c, f"replica-{n}", news.on_anchors) for n, c in enumerate(channels)]
        for talker in talkers:
            stack.callback(asyncio.create_task(talker.run()).cancel)
        await until(lambda: all(len(t.holders) == len(nodes) - 1 for t in talkers), "summaries")
        await asyncio.sleep(2)  # Gossip about the new links.
        idle_cpu = await cpu_percents(nodes, sizes.seconds / 2)
        for talker in talkers:
            news.on_prompt(talker.cache.end_prompt())
            await asyncio.sleep(0.2)
        quiet = await news.take()
        caching = [asyncio.create_task(t.cache.keep_caching(news.on_prompt)) for t in talkers]
        busy_cpu = await cpu_percents(nodes, sizes.seconds)
        for task in caching:
            task.cancel()
        return quiet, await news.take(), idle_cpu, busy_cpu
