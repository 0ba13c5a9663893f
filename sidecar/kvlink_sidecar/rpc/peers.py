"""Channels to other sidecars."""

import asyncio
import logging
import socket
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import grpc

from kvlink_proto.channels import CHANNEL_OPTIONS
from kvlink_proto.v1.peer_pb2_grpc import PeerServiceStub
from kvlink_sidecar.address import Address
from kvlink_sidecar.config import Settings
from kvlink_sidecar.rpc.tls import SERVER_NAME, Identity

if TYPE_CHECKING:
    from kvlink_proto.v1.peer_pb2_grpc import PeerServiceAsyncStub

log = logging.getLogger(__name__)

CLUSTER_KEY = "kvlink-cluster-bin"
CLOSE_IDLE_AFTER = 120.0


class Unreachable(Exception):
    """A peer cannot be called, or did not give what was asked."""


class Peers:
    def __init__(self, settings: Settings, identity: Identity | None) -> None:
        self.metadata = ((CLUSTER_KEY, settings.cluster.encode()),)
        self._loopback_only = settings.loopback_only
        self._identity = identity
        self._channels: dict[str, tuple[grpc.aio.Channel, PeerServiceAsyncStub]] = {}
        self._last_used: dict[str, float] = {}

    def open(self, address: str) -> tuple[grpc.aio.Channel, "PeerServiceAsyncStub"]:
        """A channel of the caller's own."""
        try:
            parsed = Address.parse(address)
        except ValueError as error:
            raise Unreachable(f"bad address {address!r}: {error}") from None
        if self._loopback_only and not parsed.loopback:
            raise Unreachable(f"{parsed} is beyond loopback: set --tls-dir or --insecure")
        target = f"dns:///{parsed}"  # Or a host named `unix` would be taken for a scheme.
        if self._identity is None:
            channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        else:
            options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
            channel = grpc.aio.secure_channel(target, self._identity.channel_credentials(), options)
        return channel, cast("PeerServiceAsyncStub", PeerServiceStub(channel))

    def stub(self, address: str | None) -> "PeerServiceAsyncStub":
        """A shared channel, for short calls."""
        if address is None:
            raise Unreachable("it is not a member")
        if address not in self._channels:
            self._channels[address] = self.open(address)
        self._last_used[address] = time.monotonic()
        return self._channels[address][1]

    async def close_idle(self, idle_for: float = CLOSE_IDLE_AFTER) -> None:
        now = time.monotonic()
        idle = [address for address, used in self._last_used.items() if now - used >= idle_for]
        channels = [self._channels.pop(address)[0] for address in idle]
        for address in idle:
            del self._last_used[address]
        for channel in channels:
            await channel.close(None)


async def resolve(seeds: Iterable[Address]) -> list[str]:
    """A DNS name stands for all its addresses."""

    async def addresses_of(seed: Address) -> list[str]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                seed.host, seed.port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            log.warning("cannot resolve the seed %s: %s", seed, error)
            return []
        return [str(Address(str(info[4][0]), seed.port)) for info in found]

    return sorted(set().union(*await asyncio.gather(*map(addresses_of, seeds))))


def describe(error: Unreachable | grpc.aio.AioRpcError) -> str:
    return str(error.details() if isinstance(error, grpc.aio.AioRpcError) else error)
