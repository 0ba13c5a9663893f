"""A feed at a fleet's size: its CPU, and what its router loses while links stall all over.

The sidecars, the feed and the router are real. Engines and their APIs are stand-ins.
"""

import argparse
import asyncio
import resource
import time
from random import Random

import psutil

from kvlink_proto.v1 import engine_pb2 as api
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from rig import records
from rig.fleet import Fleet
from rig.processes import free_port
from rig.routers import Smg, VllmRouter
from rig.waiting import wait_equal
from stand_ins import channel_to, states

ENGINES_A_NODE = 250
KEEP_ALIVE = 5  # As vLLM's server has it.
STALL, FLAP = 3, 0.2
MODELS = b'{"object": "list", "data": [{"id": "m", "object": "model", "owned_by": "vllm"}]}'


class Api(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._idle = transport, None

    def data_received(self, request):
        body = MODELS * (b"/v1/models" in request)
        self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        if self._idle:
            self._idle.cancel()
        self._idle = asyncio.get_running_loop().call_later(KEEP_ALIVE, self._transport.close)


class Process:
    """A worker or scheduler that answers for its life."""

    def __init__(self, channel, session, state):
        self._outbox = asyncio.Queue()
        self._outbox.put_nowait(
            api.AttachRequest(**records.GREETING, session=session, events=[state])
        )
        self._task = asyncio.create_task(self._run(EngineServiceStub(channel)))

    def say(self, **event):
        self._outbox.put_nowait(api.AttachRequest(events=[api.Event(**event)]))

    async def _run(self, stub):
        async def requests():
            while True:
                yield await self._outbox.get()

        async for message in stub.Attach(requests()):
            for order in message, *message.more:
                if order.roll_call:
                    self.say(roll_call=order.roll_call)
                elif order.pulse:
                    self.say(activity=api.Activity())


async def trial(fleet, kind, count, share, flaps, seconds):
    seed, port = fleet.sidecar("router"), free_port()
    nodes = [
        fleet.sidecar(f"node-{first}", "--max-links", 0, join=seed)
        for first in range(0, count, ENGINES_A_NODE)
    ]
    channels, workers, schedulers, servers = list(map(channel_to, nodes)), {}, [], []
    for number in range(count):
        name, host = f"{'PD'[number % 2]}{number}", f"127.1.{number // 250}.{number % 250 + 1}"
        role = records.CONSUMER if number % 2 else records.PRODUCER
        scheduler, worker = states(name, role, payload_bytes=0, **records.LARGE_MODEL)
        scheduler.scheduler.engine.http_address = f"{host}:{port}"
        scheduler.scheduler.warm_up_seconds = 0
        channel = channels[number // ENGINES_A_NODE]
        workers[name] = Process(channel, f"{name}/worker", worker)
        schedulers.append(Process(channel, name, scheduler))
        servers.append(await asyncio.get_running_loop().create_server(Api, host, port))
    router = kind(fleet, flags=("--log-level", "warn") if kind is Smg else ())
    feed = router.feed(seed)
    await asyncio.to_thread(wait_equal, lambda: len(router.engines()), count)
    await asyncio.sleep(3)

    process, logged = psutil.Process(feed.pid), len(feed.log)
    started, used = time.monotonic(), sum(process.cpu_times()[:2])
    pairs = [(d, p) for d in workers if d[0] == "D" for p in workers if p[0] == "P"]
    stalled = Random(0).sample(pairs, flaps or round(share * len(pairs)))
    phases = [(api.LINK_STATE_STALLED, STALL), (api.LINK_STATE_READY, seconds - STALL)]
    if flaps:  # So that the feed has news at each beat.
        phases = [(state, FLAP) for state, _ in phases] * round(seconds / FLAP / 2)
    for state, pause in phases:
        for decoder, prefiller in stalled:
            report = api.LinkReport(incarnation=prefiller, state=state, reason="no answer")
            workers[decoder].say(link=report)
        await asyncio.sleep(pause)
    cpu = (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - started)
    log = feed.log[logged:]
    expired = router.process.log.count("Remove ") if kind is VllmRouter else "-"
    cells = router.name, count, len(stalled), f"{cpu:.1%}", log.count("is not offered"), expired
    print("|", " | ".join(map(str, cells)), "|", "too many" in log, "|", flush=True)
    for server in servers:
        server.close()
    for channel in channels:
        await channel.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--most", type=int, default=1000, help="engines in the largest fleet")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| Router | Engines | Stalled links | Feed's CPU | Left out | Entries expired | Alarm |")
    trials = [(VllmRouter, 64, 0.15, 0), (VllmRouter, 128, 0.05, 0), (Smg, options.most, 0, 0)]
    trials += [(VllmRouter, options.most, 0, flaps) for flaps in (0, 1)]
    with asyncio.Runner() as runner:
        for row in trials:
            with Fleet() as fleet:
                runner.run(trial(fleet, *row, options.seconds))


if __name__ == "__main__":
    main()
