"""A cluster of imaginary nodes, for one real sidecar to join.

This process holds their records, and answers for them as neighbours, with the real gossip core's
messages over real gRPC.
"""

import asyncio
from contextlib import asynccontextmanager

import grpc

from kvlink_proto import payload_hash
from kvlink_proto.v1 import peer_pb2 as peer_api
from kvlink_proto.v1.peer_pb2_grpc import PeerServiceServicer, add_PeerServiceServicer_to_server
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.core.gossip.members import Members, stamp_of
from kvlink_sidecar.core.gossip.pages import pages
from rig import records
from stand_ins import PAYLOAD_BYTES


@asynccontextmanager
async def cluster(size):
    """All but one of `size` nodes."""
    server = grpc.aio.server()
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    add_PeerServiceServicer_to_server(others := Others(size, address), server)
    await server.start()
    pinging = asyncio.create_task(others.keep_pinging())
    try:
        yield others
    finally:
        pinging.cancel()
        await server.stop(grace=1)


class Others(PeerServiceServicer):
    def __init__(self, size, address):
        self.members, self.names = Members(), [f"gpu-node-{n:04}" for n in range(size - 1)]
        self.address, self._payloads, self.outboxes = address, {}, set()
        for name in self.names:
            self.restart_engine(name, life=1)

    def restart_engine(self, name, life):
        workers, (engine,) = records.gpu_node(name, life)
        for worker, rank in zip(workers, engine.ranks, strict=True):
            payload = worker.payload_hash.ljust(PAYLOAD_BYTES)
            worker.payload_hash = rank.payload_hash = payload_hash(payload)
            self._payloads[worker.payload_hash] = payload
        stamp = {"node": name, "address": self.address, "generation": 1, "version": life}
        stamp["metrics_address"] = self.address
        self.members.merge(record := Record(workers=workers, engines=[engine], **stamp), 0)
        self._tell_all(*pages([record]))

    def publish(self, record):
        """As the next version of its node's."""
        record.version += 1
        self.members.merge(record, 0)
        self._tell_all(*pages([record]))

    async def keep_pinging(self):
        while True:
            self._tell_all(peer_api.Gossip(ping=peer_api.Ping(summary=self.members.summary)))
            await asyncio.sleep(1)

    async def FetchPayloads(self, request, context):
        for key in request.hashes:
            yield peer_api.FetchPayloadsResponse(payload=self._payloads[key])

    async def Gossip(self, requests, context):
        outbox = asyncio.Queue()
        receiving = asyncio.create_task(self._receive(requests, outbox))
        receiving.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                yield peer_api.GossipResponse(gossip=message)
        finally:
            self.outboxes.discard(outbox)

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
                self.outboxes.add(outbox)  # No news may come before the greeting.
            elif gossip.HasField("digest"):
                stamps = [stamp_of(member.record) for member in self.members.by_name.values()]
                digest = peer_api.Gossip(digest=peer_api.Digest(stamps=stamps, reply=True))
                replies = [*pages(self.members.repairs(gossip.digest.stamps)), digest]
            for reply in replies:
                outbox.put_nowait(reply)

    def _tell_all(self, message):
        for outbox in self.outboxes:
            outbox.put_nowait(message)
