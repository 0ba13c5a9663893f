"""One real sidecar among simulated replicas: as many as it can link to, and then a thousand."""

import asyncio
from contextlib import AsyncExitStack

import grpc

import imaginary
from kvlink_proto import payload_hash
from kvlink_proto.v1 import peer_pb2 as peer_api
from kvlink_proto.v1.peer_pb2_grpc import PeerServiceStub, add_PeerServiceServicer_to_server
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.daemon.config import Settings
from kvlink_sidecar.rpc.peer_client import CLUSTER_KEY
from prefixes.spreading import cpu_percents, until
from prefixes.talker import REPLICA, Cache, Talker
from rig import records
from rig.fleet import Fleet
from stand_ins import channel_to, states
from versus.rows import Row, within

LINKS = Settings.max_links


class Replicas(imaginary.Others):
    """Each is busy from when its summaries are asked for."""

    def restart_engine(self, name, life):
        scheduler, worker = states(name, REPLICA)
        self._payloads[key := payload_hash(worker.worker.payload)] = worker.worker.payload
        record = Record(node=name, address=self.address, generation=1, version=life)
        record.workers.append(records.worker(key, name))
        record.engines.append(scheduler.scheduler.engine)
        self.members.merge(record, 0)

    async def WatchSummaries(self, request, context):
        (name,), outbox = request.incarnations, asyncio.Queue()
        outbox.put_nowait((cache := Cache(name, outbox.put_nowait)).writer.whole())
        caching = asyncio.create_task(cache.keep_caching())
        try:
            while True:
                yield peer_api.WatchSummariesResponse(summaries=[(await outbox.get()).summary])
        finally:
            caching.cancel()


def crowd(bench):
    few, many = (
        asyncio.run(measure(n, bench.sizes.seconds)) for n in (LINKS + 1, bench.sizes.crowd)
    )
    yield Row(
        *(f"A sidecar with {LINKS} links among {bench.sizes.crowd:,}", many),
        *(f"among {LINKS + 1}", few, within(1.1), "% of a core"),
        case="simulated nodes, all busy",
    )


async def watch(address, name):
    """As one of the peers that link to it, on a connection of its own."""
    own = [("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(address, own) as channel:
        request = peer_api.WatchSummariesRequest(incarnations=[name])
        async for _ in PeerServiceStub(channel).WatchSummaries(
            request, metadata=[(CLUSTER_KEY, b"default")]
        ):
            pass


async def measure(size, seconds):
    async with AsyncExitStack() as stack:
        server = grpc.aio.server()
        others = Replicas(size, f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        add_PeerServiceServicer_to_server(others, server)
        await server.start()
        stack.push_async_callback(server.stop, 1)
        fleet = stack.enter_context(Fleet())
        node = await asyncio.to_thread(fleet.sidecar, "real", "--join", others.address)
        talker = Talker(await stack.enter_async_context(channel_to(node)), "real")
        work = [others.keep_pinging(), talker.run(), talker.cache.keep_caching()]
        tasks = [
            *map(asyncio.create_task, work + [watch(node.address, "real") for _ in range(LINKS)])
        ]
        for task in tasks:
            stack.callback(task.cancel)
        await until(lambda: len(talker.holders) == LINKS, "the summaries of all its links")
        await asyncio.sleep(2)
        percents = await cpu_percents([node], seconds)
        assert node.status().nodes["alive"] == size
        assert not any(task.done() for task in tasks), tasks
        return percents
