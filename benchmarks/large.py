"""What one real sidecar costs with a large cluster's records: `large.py [NODES [SECONDS]]`.

The other nodes are imaginary. This process holds their records, and answers for them as
neighbours, with the real gossip core's messages over real gRPC. The sidecar hosts a decoder of
eight workers, each with its full 64 links, and is scraped every 15 s.
"""

import asyncio
import sys
import time
from itertools import count

import grpc
import psutil

from kvlink_proto import payload_hash
from kvlink_proto.channels import socket_target
from kvlink_proto.v1 import peer_pb2 as peer_api
from kvlink_proto.v1.peer_pb2_grpc import PeerServiceServicer, add_PeerServiceServicer_to_server
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.core.gossip.members import Members, stamp_of
from kvlink_sidecar.core.gossip.pages import pages
from rig import records
from rig.fleet import Fleet
from stand_ins import PAYLOAD_BYTES, attach_engine


class Others(PeerServiceServicer):
    def __init__(self, size, address):
        self.members, self.names = Members(), [f"gpu-node-{n:04}" for n in range(size - 1)]
        self._address, self._payloads, self._outboxes = address, {}, []
        for name in self.names:
            self.restart_engine(name, life=1)

    def restart_engine(self, name, life):
        workers, (engine,) = records.gpu_node(name, life)
        for worker, rank in zip(workers, engine.ranks, strict=True):
            payload = worker.payload_hash.ljust(PAYLOAD_BYTES)
            worker.payload_hash = rank.payload_hash = payload_hash(payload)
            self._payloads[worker.payload_hash] = payload
        stamp = {"node": name, "address": self._address, "generation": 1, "version": life}
        self.members.merge(record := Record(workers=workers, engines=[engine], **stamp), 0)
        self._tell_all(*pages([record]))

    def ping(self):
        self._tell_all(peer_api.Gossip(ping=peer_api.Ping(summary=self.members.summary)))

    async def FetchPayloads(self, request, context):
        for key in request.hashes:
            yield peer_api.FetchPayloadsResponse(payload=self._payloads[key])

    async def Gossip(self, requests, context):
        self._outboxes.append(outbox := asyncio.Queue())
        receiving = asyncio.create_task(self._receive(requests, outbox))
        receiving.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                yield peer_api.GossipResponse(gossip=message)
        finally:
            self._outboxes.remove(outbox)

    async def _receive(self, requests, outbox):
        async for request in requests:
            gossip, replies = request.gossip, []
            for record in gossip.update.records:
                self.members.merge(record, 0)
            if gossip.HasField("hello"):
                self.members.merge(gossip.hello.record, 0)
                own = self.members.by_name[gossip.hello.expected or self.names[0]].record
                hello = peer_api.Hello(protocol_version=1, cluster="default", record=own)
                replies = [peer_api.Gossip(hello=hello)]
            elif gossip.HasField("digest"):
                stamps = [stamp_of(member.record) for member in self.members.by_name.values()]
                digest = peer_api.Gossip(digest=peer_api.Digest(stamps=stamps, reply=True))
                replies = [*pages(self.members.repairs(gossip.digest.stamps)), digest]
            for reply in replies:
                outbox.put_nowait(reply)

    def _tell_all(self, message):
        for outbox in self._outboxes:
            outbox.put_nowait(message)


async def main(size="1000", seconds="60"):
    server = grpc.aio.server()
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    add_PeerServiceServicer_to_server(others := Others(int(size), address), server)
    await server.start()
    lives = count(2)

    async def sample(title, duration, churn=False):
        process.cpu_percent()
        started = time.monotonic()
        for second in range(duration):
            others.ping()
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
        sidecar = await asyncio.to_thread(fleet.sidecar, "real", "--join", address)
        process = psutil.Process(sidecar.process.pid)
        await sample("joining", 10)
        await sample("idle", int(seconds))
        linking = asyncio.create_task(sample("linking a decoder", 10))
        async with (
            grpc.aio.insecure_channel(socket_target(sidecar.socket)) as channel,
            attach_engine(channel, "D", records.CONSUMER, ranks=8, **records.LARGE_MODEL),
        ):
            await linking
            await sample("idle, with the decoder", int(seconds))
            await sample("and one record changing a second", int(seconds), churn=True)
    await server.stop(None)


asyncio.run(main(*sys.argv[1:]))
