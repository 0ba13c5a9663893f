"""Moves gossip messages between gRPC streams and the protocol's core."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import contextmanager

import grpc

from kvlink_proto.v1.peer_pb2 import Gossip, GossipRequest, GossipResponse
from kvlink_sidecar.gossip.protocol import Protocol
from kvlink_sidecar.rpc.peers import Peers, Unreachable, describe

log = logging.getLogger(__name__)

# Past this a neighbour loses messages, and digests repair that once it reads again.
MAX_BACKLOG = 4096
# How long a closing stream may take to send what it still has.
FLUSH_TIMEOUT = 0.5


class _Pipe:
    def __init__(self) -> None:
        self.outbox: asyncio.Queue[Gossip | None] = asyncio.Queue()
        self.call: grpc.aio.Call | None = None

    async def messages(self) -> AsyncIterator[Gossip]:
        while (message := await self.outbox.get()) is not None:
            yield message


class GossipStreams:
    def __init__(self, protocol: Protocol, peers: Peers, wake: Callable[[], None]) -> None:
        self._protocol = protocol
        self._peers = peers
        self._wake = wake
        self._pipes: dict[int, _Pipe] = {}

    @property
    def idle(self) -> bool:
        return not self._pipes

    def expect(self, stream_id: int) -> None:
        """Holds a stream's messages until `dial` has opened it."""
        self._pipes[stream_id] = _Pipe()

    def send(self, stream_id: int, message: Gossip) -> None:
        pipe = self._pipes.get(stream_id)
        if pipe is not None and pipe.outbox.qsize() < MAX_BACKLOG:
            pipe.outbox.put_nowait(message)

    def close(self, stream_id: int) -> None:
        if (pipe := self._pipes.get(stream_id)) is not None:
            pipe.outbox.put_nowait(None)
            asyncio.get_running_loop().call_later(
                FLUSH_TIMEOUT, lambda: pipe.call and pipe.call.cancel()
            )

    def close_all(self) -> None:
        for stream_id in self._pipes:
            self.close(stream_id)

    async def dial(self, stream_id: int, address: str) -> None:
        pipe = self._pipes[stream_id]
        try:
            channel, stub = self._peers.open(address)
            async with channel:
                requests = (GossipRequest(gossip=message) async for message in pipe.messages())
                pipe.call = call = stub.Gossip(requests, metadata=self._peers.metadata)
                await self._receive(stream_id, call)
        except (Unreachable, grpc.aio.AioRpcError) as error:
            log.warning("no gossip with %s: %s", address, describe(error))
        finally:
            self._end(stream_id)

    @contextmanager
    def serve(self, requests: AsyncIterable[GossipRequest]) -> Iterator[AsyncIterator[Gossip]]:
        """Gives the messages to send on a stream that another node has opened."""
        stream_id = self._protocol.on_inbound(time.monotonic())
        self.expect(stream_id)
        self._wake()
        receiving = asyncio.create_task(self._receive(stream_id, requests))
        receiving.add_done_callback(lambda _: self.close(stream_id))
        try:
            yield self._pipes[stream_id].messages()
        finally:
            receiving.cancel()
            self._end(stream_id)

    async def _receive(
        self, stream_id: int, incoming: AsyncIterable[GossipRequest | GossipResponse]
    ) -> None:
        async for envelope in incoming:
            self._protocol.on_message(stream_id, envelope.gossip, time.monotonic())
            self._wake()

    def _end(self, stream_id: int) -> None:
        self._pipes.pop(stream_id).outbox.put_nowait(None)
        self._protocol.on_closed(stream_id, time.monotonic())
        self._wake()
