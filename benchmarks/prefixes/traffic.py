"""A workload through SMG, on each arm in turns."""

import asyncio
import json
import time
from dataclasses import dataclass, field

import aiohttp
import numpy as np

from prefixes import workload
from prefixes.replicas import CACHE_AWARE, KVLINK, ROUND_ROBIN, STOCK
from versus.rows import GEOMEAN, Row, Target, within

ANSWER_TOKENS = 4
AS_FAST = Target("at least 0.98 times", lambda stock: 0.98 * stock, at_least=True)


@dataclass(frozen=True)
class Load:
    clients: int
    pause: float  # The least time from an answer to the request that follows from it.


# Times are taken with a client for each core, so that they hold little queueing.
LIGHT, FULL = Load(clients=2, pause=0.25), Load(clients=8, pause=0)


@dataclass
class Run:
    waits: list[float] = field(default_factory=list)  # Until each request's first token.
    rates: list[float] = field(default_factory=list)  # Requests a second, in each turn.
    computed: list[float] = field(default_factory=list)  # Prompt tokens, by each engine.


def shared(bench, name, lines):
    spread = replay(bench, lines, ROUND_ROBIN, LIGHT, f"{name} spread")
    aware = replay(bench, lines, CACHE_AWARE, FULL, f"{name} aware")
    total = sum(map(workload.length_of, lines))

    def share(run):
        return [100 * sum(run.computed) / total]

    measure, ours = "Prompt tokens computed behind round robin", share(spread[KVLINK])
    yield Row(measure, ours, STOCK, share(spread[STOCK]), within(0.4), "%", case=name)
    yield Row(
        *(measure, ours, "stock, cache-aware", share(aware[STOCK]), within(1.25), "%"),
        case=name,
        also={"KVLink, cache-aware": share(aware[KVLINK])},
    )
    ours, stock = ([np.mean(spread[arm].waits)] for arm in (KVLINK, STOCK))
    measure = "Mean time to first token behind round robin"
    yield Row(measure, ours, STOCK, stock, within(0.5), case=name)
    yield throughput("Throughput behind the cache-aware policy", aware, name)


def unshared(bench):
    lines = [{"input_length": 32_768, "hash_ids": []}] * bench.sizes.unshared
    runs = replay(bench, lines, ROUND_ROBIN, FULL, "unshared")
    yield throughput("Throughput with nothing to share", runs, "")


def throughput(measure, runs, case):
    ours, stock = (runs[arm].rates for arm in (KVLINK, STOCK))
    return Row(measure, ours, STOCK, stock, AS_FAST, "requests a second", GEOMEAN, case)


def replay(bench, lines, policy, load, salt):
    """Each arm gets the same requests, a part at a time, so that the machine's drift is shared."""
    requests, arms = workload.scaled(lines, bench.words, salt), bench.replicas
    routers = {arm: arm.router(policy) for arm in arms}
    before = {arm: arm.computed_tokens() for arm in arms}
    offered, runs = arms[0].offered_tokens(), {arm.name: Run() for arm in arms}
    for turn, part in enumerate(np.array_split(range(len(requests)), bench.sizes.turns)):
        for arm in arms[:: -1 if turn % 2 else 1]:
            with arm.running():
                started = time.perf_counter()
                runs[arm.name].waits += asyncio.run(send(routers[arm].url, requests, part, load))
                runs[arm.name].rates.append(len(part) / (time.perf_counter() - started))
    for arm in arms:
        routers[arm].process.kill()
        runs[arm.name].computed = np.subtract(arm.computed_tokens(), before[arm]).tolist()
    bench.notes[f"{salt}, tokens computed"] = {name: run.computed for name, run in runs.items()}
    bench.notes[f"{salt}, tokens that peers had"] = dict(arms[0].offered_tokens() - offered)
    return runs


async def send(url, requests, numbers, load):
    clients, tasks = asyncio.Semaphore(load.clients), {}

    async def in_its_turn(request):
        if earlier := tasks.get(request.follows):
            await earlier
            await asyncio.sleep(load.pause)
        async with clients:
            return await ask(session, request.prompt)

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for number in numbers:
            tasks[number] = asyncio.create_task(in_its_turn(requests[number]))
        return await asyncio.gather(*tasks.values())


async def ask(session, prompt):
    """Returns the time to its first token."""
    body = {"model": "tiny", "prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True}
    started, first = time.perf_counter(), None
    async with session.post("/v1/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                first, chunk = first or time.perf_counter(), json.loads(line[6:])
    assert chunk["choices"][0]["finish_reason"] == "length", chunk
    return first - started
