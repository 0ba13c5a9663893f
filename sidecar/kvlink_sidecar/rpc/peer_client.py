"""The calls of PeerService, on one channel. Each raises Unreachable, whatever went wrong."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from kvlink_proto.v1 import peer_pb2 as peer
from kvlink_proto.v1.admin_pb2 import (
    DrainRequest,
    DrainResponse,
    LoadInfo,
    MeasureRequest,
    MeasureResponse,
)
from kvlink_proto.v1.engine_pb2 import Summary
from kvlink_sidecar.core.limits import MAX_PEER_MESSAGE_BYTES
from kvlink_sidecar.errors import RefusalError
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.guard import decode

_M = TypeVar("_M", bound=Message)
CLUSTER_KEY = "kvlink-cluster-bin"
# The generated stub would turn a reply that is junk into None.
_SERVICE = f"/{peer.DESCRIPTOR.services_by_name['PeerService'].full_name}"


class Unreachable(Exception):
    """A peer cannot be called, or did not give what was asked."""


class WrongCluster(Unreachable):
    pass


class NoConnection(Unreachable):
    """The connection could not be made, or broke. The text is gRPC's own."""


class ConnectionRefused(NoConnection):
    """Nothing listens at the address."""


class PeerClient:
    def __init__(
        self, channel: grpc.aio.Channel, address: str, cluster: str, refusals: Refusals
    ) -> None:
        self._channel: Any = channel  # Its stubs have no type for calls that carry bytes.
        self._address = address
        self._metadata = ((CLUSTER_KEY, cluster.encode()),)
        self._refusals = refusals

    async def gossip(self, outgoing: AsyncIterable[peer.Gossip]) -> AsyncIterator[peer.Gossip]:
        requests = (peer.GossipRequest(gossip=m).SerializeToString() async for m in outgoing)
        with self._failing():
            call = self._channel.stream_stream(f"{_SERVICE}/Gossip")(requests)
            async for data in call:
                yield decode(peer.GossipResponse.FromString, data, MAX_PEER_MESSAGE_BYTES).gossip

    async def fetch_payloads(
        self, hashes: Sequence[bytes], timeout: float, if_answering: bool
    ) -> list[bytes]:
        request = peer.FetchPayloadsRequest(hashes=hashes, if_answering=if_answering)
        payloads: list[bytes] = []
        with self._failing():
            call = self._channel.unary_stream(f"{_SERVICE}/FetchPayloads")(
                request.SerializeToString(),
                timeout=timeout,
                metadata=self._metadata,
                wait_for_ready=True,  # The node may have only just come back.
            )
            async for data in call:
                if len(payloads) == len(hashes):
                    call.cancel()
                    raise Unreachable("it sent more payloads than were asked for")
                reply = decode(peer.FetchPayloadsResponse.FromString, data, MAX_PEER_MESSAGE_BYTES)
                payloads.append(reply.payload)
        return payloads

    async def watch_summaries(
        self, incarnations: Iterable[str]
    ) -> AsyncIterator[Sequence[Summary]]:
        request = peer.WatchSummariesRequest(incarnations=incarnations).SerializeToString()
        with self._failing():
            send = self._channel.unary_stream(f"{_SERVICE}/WatchSummaries")
            async for data in send(request, metadata=self._metadata):
                parse = peer.WatchSummariesResponse.FromString
                yield decode(parse, data, MAX_PEER_MESSAGE_BYTES).summaries

    async def notify(self, request: peer.NotifyRequest, timeout: float) -> None:
        await self._call("Notify", request, peer.NotifyResponse, timeout)

    async def await_links(self, incarnation: str, timeout: float) -> None:
        request = peer.AwaitLinksRequest(incarnation=incarnation)
        await self._call("AwaitLinks", request, peer.AwaitLinksResponse, timeout)

    async def inspect(self, request: peer.InspectRequest, timeout: float) -> peer.InspectResponse:
        return await self._call("Inspect", request, peer.InspectResponse, timeout)

    async def examine(self, request: peer.ExamineRequest, timeout: float) -> peer.ExamineResponse:
        return await self._call("Examine", request, peer.ExamineResponse, timeout)

    async def measure(self, request: MeasureRequest, timeout: float) -> MeasureResponse:
        sent = peer.MeasureHereRequest(request=request)
        return (await self._call("MeasureHere", sent, peer.MeasureHereResponse, timeout)).response

    async def drain(self, request: DrainRequest, node: str, timeout: float) -> DrainResponse:
        sent = peer.DrainHereRequest(request=request, node=node)
        return (await self._call("DrainHere", sent, peer.DrainHereResponse, timeout)).response

    async def list_loads(
        self, request: peer.ListLoadsHereRequest, timeout: float
    ) -> Sequence[LoadInfo]:
        reply = await self._call("ListLoadsHere", request, peer.ListLoadsHereResponse, timeout)
        return reply.loads

    async def close(self) -> None:
        await self._channel.close(None)

    async def _call(self, method: str, request: Message, reply: type[_M], timeout: float) -> _M:
        with self._failing():
            send = self._channel.unary_unary(f"{_SERVICE}/{method}")
            data = await send(request.SerializeToString(), timeout=timeout, metadata=self._metadata)
            return decode(reply.FromString, data, MAX_PEER_MESSAGE_BYTES)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise _classify(error) from None
        except RefusalError as refusal:
            self._refusals.note(refusal.cause, f"of {self._address}: {refusal}")
            raise Unreachable(refusal.reason) from None


def _classify(error: grpc.aio.AioRpcError) -> Unreachable:
    text = error.details() or error.code().name
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return WrongCluster(text)
    if error.code() != grpc.StatusCode.UNAVAILABLE:
        return Unreachable(text)
    # gRPC gives the errno only as text.
    return (ConnectionRefused if "Connection refused" in text else NoConnection)(text)
