"""What one real sidecar costs with a large cluster's records: `large.py [NODES [SECONDS]]`.

The other nodes are imaginary. The sidecar hosts a decoder of eight workers, each with its full 64
links, and is scraped every 15 s.
"""

import asyncio
import sys
import time
from itertools import count

import psutil

import imaginary
from rig import records
from rig.fleet import Fleet
from stand_ins import attach_engine, channel_to


async def main(size="1000", seconds="60"):
    async with imaginary.cluster(int(size)) as others:
        await measure(others, size, seconds)


async def measure(others, size, seconds):
    lives = count(2)

    async def sample(title, duration, churn=False):
        process.cpu_percent()
        started = time.monotonic()
        for second in range(duration):
            if churn:
                life = next(lives)
                others.restart_engine(others.names[life % len(others.names)], life)
            if second % 15 == 0:
                await asyncio.to_thread(sidecar.metric, "kvlink_nodes")
            await asyncio.sleep(started + second + 1 - time.monotonic())
        cpu, megabytes = process.cpu_percent(), process.memory_info().rss / 1e6
        status = await asyncio.to_thread(sidecar.status)
        assert status.nodes["alive"] == int(size), status
        links = status.links["ready"]
        print(f"{title:36}{cpu:5.1f}% of a core {megabytes:5.0f} MB {links:4} links", flush=True)

    with Fleet() as fleet:
        sidecar = await asyncio.to_thread(fleet.sidecar, "real", "--join", others.address)
        process = psutil.Process(sidecar.process.pid)
        await sample("joining", 10)
        await sample("idle", int(seconds))
        linking = asyncio.create_task(sample("linking a decoder", 10))
        async with (
            channel_to(sidecar) as channel,
            attach_engine(channel, "D", records.CONSUMER, ranks=8, **records.LARGE_MODEL),
        ):
            await linking
            await sample("idle, with the decoder", int(seconds))
            await sample("and one record changing a second", int(seconds), churn=True)


asyncio.run(main(*sys.argv[1:]))
