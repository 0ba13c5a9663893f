"""What one sidecar spends on ten times its usual work, and on a worker that is stuck."""

import asyncio
import urllib.request
from contextlib import AsyncExitStack, asynccontextmanager

import psutil

import imaginary
from kvlink_proto.v1.engine_pb2 import AttachRequest, Event, Lease
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from kvlink_sidecar.core.gossip.rings import RINGS
from rig import records
from rig.fleet import Fleet
from rig.waiting import wait_equal, wait_for
from stand_ins import attach_engine, channel_to, states
from versus.arms import in_turns
from versus.cpu import cpu_seconds
from versus.rows import Row, Target, within

SCRAPE_EVERY = 0.02  # Far more often than Prometheus would, so that any cost of it shows.
LEASES_A_MESSAGE = 100
LARGE_PAYLOAD = 200_000


def engines(bench):
    yield _row(bench, "engines", bench.sizes.engines, _attach)


def leases(bench):
    yield _row(bench, "leases", bench.sizes.leases, _hold)


def members(bench):
    yield _row(bench, "members", bench.sizes.members, _meet)


def _row(bench, what, usual, work):
    cases = [(count, scraped) for scraped in (True, False) for count in (10 * usual, usual)]
    costs = {case: [] for case in cases}
    for case in in_turns(cases, bench.sizes.rounds):
        with Fleet() as fleet:
            costs[case].append(asyncio.run(work(fleet, *case)))
    many, few, *unscraped = costs.values()
    return Row(
        f"Sidecar's CPU for {10 * usual:,} {what}",
        *(many, f"ours with {usual:,}", few, within(12)),
        also={"with no scrapes": unscraped[0], f"with {usual:,} and no scrapes": unscraped[1]},
    )


@asynccontextmanager
async def _metered(sidecar, scraped):
    """Gives a function that says how much CPU the sidecar has used since."""

    def scrape():
        with urllib.request.urlopen(f"http://{sidecar.metrics_address}/metrics") as answer:
            answer.read()

    async def keep_scraping():
        while scraped:
            await asyncio.sleep(SCRAPE_EVERY)
            await asyncio.to_thread(scrape)

    scrape()
    before, scraping = cpu_seconds(sidecar.process.pid), asyncio.create_task(keep_scraping())
    yield lambda: cpu_seconds(sidecar.process.pid) - before
    scraping.cancel()


async def _attach(fleet, count, scraped):
    """One after another, so that each is a change of its own."""
    sidecar = fleet.sidecar("node")
    async with channel_to(sidecar) as channel, AsyncExitStack() as stack:
        async with _metered(sidecar, scraped) as spent:
            for name in (f"P{number}" for number in range(count)):
                await stack.enter_async_context(attach_engine(channel, name, records.PRODUCER))
            cost = spent()
        assert sidecar.status().engines["ready"] == count
    return cost


async def _hold(fleet, count, scraped):
    sidecar, names = fleet.sidecar("node"), [f"{number:032x}" for number in range(count)]
    scheduler, _ = states("P", records.PRODUCER)
    async with channel_to(sidecar) as channel:
        call = EngineServiceStub(channel).Attach()
        await call.write(AttachRequest(**records.GREETING, session="P", events=[scheduler]))
        await call.read()

        async def tell(events, leases_then):
            for start in range(0, count, LEASES_A_MESSAGE):
                await call.write(AttachRequest(events=events[start : start + LEASES_A_MESSAGE]))
            await asyncio.to_thread(
                wait_equal, lambda: sidecar.status().leases["held"], leases_then
            )

        async with _metered(sidecar, scraped) as spent:
            await tell([Event(held=Lease(lease_id=name, request_id=name)) for name in names], count)
            await tell([Event(freed=name) for name in names], 0)
            return spent()


async def _meet(fleet, count, scraped):
    """Once the sidecar has joined, the engine of each of the others restarts."""
    async with imaginary.cluster(count) as others:
        sidecar = await asyncio.to_thread(fleet.sidecar, "node", "--join", others.address)

        async def until(census, state, expected):
            await asyncio.to_thread(
                wait_equal, lambda: getattr(sidecar.status(), census)[state], expected
            )

        await until("nodes", "alive", count)
        # Each stream carries each change, so a short run must not be over before they are open.
        await asyncio.to_thread(wait_for, lambda: len(others.outboxes) >= min(RINGS, count - 1))
        async with _metered(sidecar, scraped) as spent:
            for name in others.names:
                others.restart_engine(name, life=2)
                await asyncio.sleep(0.001)
            others.restart_engine("the-last", life=1)
            await until("nodes", "alive", count + 1)
            cost = spent()
        await asyncio.to_thread(sidecar.process.stop)
    return cost


def stuck_worker(bench):
    count = bench.sizes.passers_by
    growth = {}
    for case in (count, True), (count // 2, True), (count, False):
        with Fleet() as fleet:
            growth[case] = [asyncio.run(_pass_by(fleet, *case))]
    yield Row(
        f"Sidecar's growth as {count} prefillers pass a stuck worker",
        *(growth[count, True], f"ours with {count // 2}", growth[count // 2, True]),
        Target("at most 2 MB more", lambda fewer: fewer + 2e6),
        "MB",
        also={"beside a worker that reads": growth[count, False]},
    )


async def _pass_by(fleet, count, stuck):
    sidecar, reading = fleet.sidecar("node"), asyncio.Event()
    process = psutil.Process(sidecar.process.pid)

    async def until_ready(engines):
        await asyncio.to_thread(wait_equal, lambda: sidecar.status().engines["ready"], engines)

    async def attach(name):
        """It does not wait for its links, as a stuck worker would keep it waiting."""
        calls = []
        for number, state in enumerate(states(name, records.PRODUCER, 1, LARGE_PAYLOAD)):
            calls.append(call := EngineServiceStub(channel).Attach())
            session = f"{name}/{number}"
            await call.write(AttachRequest(**records.GREETING, session=session, events=[state]))
        await until_ready(2)
        return calls

    reading.set()
    async with (
        channel_to(sidecar) as channel,
        channel_to(sidecar) as decoders,
        attach_engine(decoders, "D", records.CONSUMER, reading),
    ):
        if stuck:
            reading.clear()
        before = process.memory_info().rss
        for number in range(count):
            for call in await attach(f"P{number}"):
                call.cancel()
            await until_ready(1)
        growth = process.memory_info().rss - before
        staying = await attach("stays")
        reading.set()
        await asyncio.to_thread(wait_equal, sidecar.links, [("D", "stays", "ready")])
        del staying
    return growth
