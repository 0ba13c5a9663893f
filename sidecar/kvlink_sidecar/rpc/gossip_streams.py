"""Moves gossip messages between gRPC streams and the protocol's core."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

import grpc

from kvlink_proto.v1.peer_pb2 import Gossip, GossipRequest
from kvlink_sidecar.core.gossip.actions import Dial
from kvlink_sidecar.core.gossip.protocol import Protocol
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.rpc.peers import Peers

log = logging.getLogger(__name__)

# Past this a neighbour loses messages, and digests repair that once it reads again.
MAX_BACKLOG = 4096
# How long a closing stream may take to send what it still has.
FLUSH_TIMEOUT = 0.5


class _Pipe:
    def __init__(self) -> None:
        self.outbox: asyncio.Queue[Gossip | None] = asyncio.Queue()
        self.closing = False
        self.deadline: asyncio.Timeout | None = None  # While a dial is using the pipe.

    def close(self) -> None:
        self.closing = True
        self.outbox.put_nowait(None)
        if self.deadline and self.deadline.when() is None:
            self.deadline.reschedule(asyncio.get_running_loop().time() + FLUSH_TIMEOUT)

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
            pipe.close()

    def close_all(self) -> None:
        for stream_id in self._pipes:
            self.close(stream_id)

    async def dial(self, job: Dial) -> None:
        pipe, answered, failure = self._pipes[job.stream], False, None
        try:
            peer = self._peers.open(job.address)
            try:
                async with asyncio.timeout(None) as pipe.deadline:
                    if pipe.closing:
                        pipe.close()
                    async for message in peer.gossip(pipe.messages()):
                        answered = True
                        self._feed(job.stream, message)
            finally:
                pipe.deadline = None
                await peer.close()
        except Unreachable as error:
            failure = error
        except TimeoutError:
            failure = Unreachable("no answer")
        finally:
            self._end(job.stream)
        # A stream that worked is dialled again, and that dial says whether anything is wrong.
        if failure and not answered:
            refused = await self._peers.is_tls_refusal(job.address, failure)
            if not refused and not job.long_shot:
                log.warning("no gossip with %s: %s", job.address, failure)

    @contextmanager
    def serve(self, requests: AsyncIterable[GossipRequest]) -> Iterator[AsyncIterator[Gossip]]:
        """Gives the messages to send on a stream that another node has opened."""
        stream_id = self._protocol.on_inbound(time.monotonic())
        self.expect(stream_id)

        async def receive() -> None:
            with suppress(grpc.aio.BaseError):  # The server is stopping.
                async for request in requests:
                    self._feed(stream_id, request.gossip)

        receiving = asyncio.create_task(receive())
        receiving.add_done_callback(lambda _: self.close(stream_id))
        try:
            yield self._pipes[stream_id].messages()
            if receiving.done() and not receiving.cancelled():
                receiving.result()  # It may have met junk.
        finally:
            receiving.cancel()
            self._end(stream_id)

    def _feed(self, stream_id: int, message: Gossip) -> None:
        self._protocol.on_message(stream_id, message, time.monotonic())
        self._wake()

    def _end(self, stream_id: int) -> None:
        self._pipes.pop(stream_id).outbox.put_nowait(None)
        self._protocol.on_closed(stream_id, time.monotonic())
        self._wake()
