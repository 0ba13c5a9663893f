"""Channels to other sidecars."""

import asyncio
import logging
import socket
import time
from collections.abc import Iterable

import grpc

from kvlink_proto.address import Address
from kvlink_proto.channels import CHANNEL_OPTIONS
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.peer_client import NoConnection, PeerClient, Unreachable
from kvlink_sidecar.tls import SERVER_NAME
from kvlink_sidecar.tls.credentials import Credentials
from kvlink_sidecar.tls.diagnosis import diagnose

log = logging.getLogger(__name__)

CLOSE_IDLE_AFTER = 120.0
RELOAD_INTERVAL = 1.0


class Peers:
    def __init__(
        self, cluster: str, loopback_only: bool, credentials: Credentials | None, refusals: Refusals
    ) -> None:
        self._cluster = cluster
        self._loopback_only = loopback_only
        self._credentials = credentials
        self._refusals = refusals
        self._shared: dict[str, PeerClient] = {}
        self._last_used: dict[PeerClient, float] = {}

    def open(self, address: str) -> PeerClient:
        """A channel of the caller's own."""
        try:
            parsed = Address.parse(address)
        except ValueError as error:
            raise Unreachable(f"bad address {address!r}: {error}") from None
        if self._loopback_only and not parsed.loopback:
            raise Unreachable(f"{parsed} is beyond loopback: set --tls-dir or --insecure")
        target = f"dns:///{parsed}"  # Or a host named `unix` would be taken for a scheme.
        if self._credentials is None:
            channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        else:
            options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
            channel = grpc.aio.secure_channel(target, self._credentials.for_channel(), options)
        return PeerClient(channel, address, self._cluster, self._refusals)

    def shared(self, address: str | None) -> PeerClient:
        """A shared channel, for short calls."""
        if address is None:
            raise Unreachable("it is not a member")
        if address not in self._shared:
            self._shared[address] = self.open(address)
        self._last_used[self._shared[address]] = time.monotonic()
        return self._shared[address]

    async def is_tls_refusal(self, address: str, failure: Unreachable) -> bool:
        """Counts and logs it, if so."""
        if cause := await self.tls_fault(address, failure):
            self._refusals.note(RefusalCause.REFUSAL_CAUSE_TLS, f"with {address}: {cause}")
        return cause is not None

    async def tls_fault(self, address: str, failure: Unreachable) -> str | None:
        if not isinstance(failure, NoConnection):
            return None
        return await diagnose(str(failure), Address.parse(address), self._credentials)

    async def follow_certificates(self) -> None:
        while self._credentials:
            await asyncio.sleep(RELOAD_INTERVAL)
            self._credentials.callers.tick()
            if await asyncio.to_thread(self._credentials.reload, time.monotonic()):
                self._shared.clear()  # The old channels finish their calls, and close once idle.
            elif expired := self._credentials.expired:
                log.warning("%s: replace it, or peers will refuse this node", expired)

    async def close_idle(self, idle_for: float = CLOSE_IDLE_AFTER) -> None:
        now = time.monotonic()
        idle = {client for client, used in self._last_used.items() if now - used >= idle_for}
        self._shared = {address: c for address, c in self._shared.items() if c not in idle}
        for client in idle:
            del self._last_used[client]
        for client in idle:
            await client.close()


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
