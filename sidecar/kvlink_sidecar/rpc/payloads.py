"""Fetches handshake payloads by hash from the nodes that hold them, and caches them."""

import asyncio
from collections import OrderedDict, defaultdict

from kvlink_proto import payload_hash
from kvlink_proto.v1.engine_pb2 import RankPayload
from kvlink_sidecar.core.directory import Engine
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.rpc.peers import Peers

FETCH_TIMEOUT = 3.0
CACHE_BYTES = 32 << 20


class Payloads:
    def __init__(self, node: Node, peers: Peers) -> None:
        self._node = node
        self._peers = peers
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()
        self._cached_bytes = 0

    async def of(self, engine: Engine, if_answering: bool) -> list[RankPayload]:
        """All ranks' payloads, from all their nodes at once. Raises Unreachable."""
        found: dict[bytes, bytes] = {}
        missing: dict[str, list[bytes]] = defaultdict(list)
        for wanted, home in engine.homes.items():
            cached = None if if_answering else self._cached(wanted)
            if payload := cached or self._node.agents.payload(wanted):
                found[wanted] = payload
            else:
                missing[home].append(wanted)
        jobs = (self._fetch(home, hashes, if_answering) for home, hashes in missing.items())
        for fetched in await asyncio.gather(*jobs):
            found |= fetched
        return [
            RankPayload(pp_rank=r.pp_rank, tp_rank=r.tp_rank, payload=found[r.payload_hash])
            for r in engine.entry.ranks
        ]

    def prune(self) -> None:
        """Forgets the payloads of engines that are gone."""
        for key in [key for key in self._cache if key not in self._node.directory.owners]:
            self._cached_bytes -= len(self._cache.pop(key))

    async def _fetch(
        self, home: str, hashes: list[bytes], if_answering: bool
    ) -> dict[bytes, bytes]:
        try:
            peer = self._peers.shared(self._node.address_of(home))
            payloads = await peer.fetch_payloads(hashes, FETCH_TIMEOUT, if_answering)
        except Unreachable as error:
            raise Unreachable(f"cannot fetch from node {home}: {error}") from None
        fetched = {payload_hash(payload): payload for payload in payloads}
        if fetched.keys() != set(hashes):
            raise Unreachable(f"node {home} sent payloads that do not match their hashes")
        for key, payload in fetched.items():
            self._remember(key, payload)
        return fetched

    def _cached(self, key: bytes) -> bytes | None:
        if key in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def _remember(self, key: bytes, payload: bytes) -> None:
        if key not in self._cache:
            self._cache[key] = payload
            self._cached_bytes += len(payload)
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])
