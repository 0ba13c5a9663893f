"""A feed at a fleet's size: its CPU, and what its router loses while links stall.

The feed, its sidecar and the router are real. The other nodes are imaginary, and their engines'
APIs are stand-ins.
"""

import argparse
import asyncio
import itertools
import resource
import time
from random import Random

import psutil

import imaginary
from kvlink_proto.v1.record_pb2 import Record, Trouble
from rig import records
from rig.fleet import Fleet
from rig.processes import free_port
from rig.routers import Smg, VllmRouter
from rig.waiting import wait_for

KEEP_ALIVE = 5  # As vLLM's server has it.
STALL, FLAP = 3, 0.2
MODELS = b'{"object": "list", "data": [{"id": "m", "object": "model", "owned_by": "vllm"}]}'
COLUMNS = "Router", "Engines", "Links down", "To fill", "CPU", "Left out", "Expired", "Alarm"


class Api(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._idle = transport, None

    def data_received(self, request):
        body = MODELS * (b"/v1/models" in request)
        self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        if self._idle:
            self._idle.cancel()
        self._idle = asyncio.get_running_loop().call_later(KEEP_ALIVE, self._transport.close)


def copy_of(others, name):
    return Record.FromString(others.members.by_name[name].record.SerializeToString())


async def start_apis(others):
    """Makes every other node's engine a decoder. Returns the servers."""
    port, servers = free_port(), []
    for number, name in enumerate(others.names):
        host, record = f"127.1.{number // 250}.{number % 250 + 1}", copy_of(others, name)
        role = records.CONSUMER if number % 2 else records.PRODUCER
        record.engines[0].profile.CopyFrom(records.profile(role, **records.LARGE_MODEL))
        record.engines[0].http_address = f"{host}:{port}"
        others.publish(record)
        servers.append(await asyncio.get_running_loop().create_server(Api, host, port))
    return servers


def list_links(others, pairs, down):
    for decoder, its in itertools.groupby(sorted(pairs), key=lambda pair: pair[0]):
        record = copy_of(others, decoder)
        del record.troubles[:]
        for _, prefiller in its if down else ():
            ends = (each.engines[0].incarnation for each in (record, copy_of(others, prefiller)))
            record.troubles.append(Trouble(incarnation=next(ends), prefiller=next(ends)))
        others.publish(record)


async def trial(fleet, others, kind, share, seconds):
    """With no `share` of links that stall, one link flaps, so the feed has news at each beat."""
    count, servers = len(others.names), await start_apis(others)
    node = await asyncio.to_thread(fleet.sidecar, "real", "--join", others.address)
    router = await asyncio.to_thread(kind, fleet, flags=("--log-level", "warn") * (kind is Smg))
    feed, started = router.feed(node), time.monotonic()
    await asyncio.to_thread(wait_for, lambda: len(router.engines()) == count, longest_pause=1)
    filled = time.monotonic() - started
    await asyncio.sleep(2)

    pairs = list(itertools.product(others.names[1::2], others.names[::2]))
    stalled = Random(0).sample(pairs, 1 if share is None else round(share * len(pairs)))
    phases = [FLAP] * round(seconds / FLAP) if share is None else [STALL, seconds - STALL]
    process, logged = psutil.Process(feed.pid), len(feed.log)
    process.cpu_percent()
    for down, pause in zip(itertools.cycle([True, False]), phases):
        list_links(others, stalled, down)
        await asyncio.sleep(pause)
    cpu, log = process.cpu_percent(), feed.log[logged:]
    left_out = {line.split()[3] for line in log.splitlines() if "is not offered" in line}
    expired = router.process.log.count("Remove ") if kind is VllmRouter else ""
    links = "1, flapping" if share is None else len(stalled)
    cells = links, f"{filled:.0f} s", f"{cpu:.0f}%", len(left_out), expired, "too many" in log
    print_row(router.name, count, *cells)
    for server in servers:
        server.close()


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


async def main(most, seconds):
    print_row(*COLUMNS)
    for kind, count, share in (
        *((VllmRouter, 64, 0.15), (VllmRouter, 128, 0.05)),
        *((VllmRouter, most, 0), (VllmRouter, most, None), (Smg, most, 0)),
    ):
        async with imaginary.cluster(count + 1) as others:
            with Fleet() as fleet:
                await trial(fleet, others, kind, share, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=1000, help="engines in the largest fleet")
    parser.add_argument("--seconds", type=float, default=15)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(main(**vars(parser.parse_args())))
