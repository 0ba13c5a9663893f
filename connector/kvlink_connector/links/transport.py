"""What a link is in NIXL: loaded agents, probes, and the upkeep of the pool's endpoints."""

import ctypes
from collections.abc import Callable
from typing import Protocol

import msgspec

from kvlink_connector.links.table import LinkError, RankPayloads, Remote
from kvlink_connector.nixl import evidence
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.nixl.sampler import Sampler
from kvlink_connector.nixl.sweeper import Sweeper
from kvlink_connector.nixl.warmer import Warmer
from kvlink_connector.wire.fence import TOKEN_BYTES, RemoteTable, Transfer
from kvlink_connector.wire.messages import Payload
from kvlink_connector.wire.region import Region
from kvlink_proto.pairing import obstacle
from kvlink_proto.v1.engine_pb2 import LinkCause
from kvlink_proto.v1.record_pb2 import Profile

NO_LINK = ""  # In place of a key, for READs of our own memory.


class Loader(Protocol):
    """What loads agents and prepares their descriptors: vLLM's worker, as the seam has it."""

    def load_remote(
        self,
        engine_key: str,
        payloads: RankPayloads,
        dcp_size: int,
        clock_offset: float | None,
        compatible: bool = False,
    ) -> tuple[dict[tuple[int, int], str], int]: ...

    def unload_remote(self, engine_key: str) -> None: ...


class Transport:
    """For one thread at a time, but for `family`."""

    def __init__(
        self,
        vllm: Loader,
        agent: Agent,
        threads: int,
        profile: Callable[[], Profile],
        scratch: Region,
    ) -> None:
        """`scratch` is registered memory of the KV cache's kind."""
        self._vllm = vllm
        self._agent = agent
        self._threads = threads
        self._profile = profile
        # Its second half takes probes and warm-ups, and is never looked at.
        cells = agent.register_host(ctypes.create_string_buffer(2 * TOKEN_BYTES))
        self._own = RemoteTable(agent.name, cells, slots=0)
        self._sink = cells + TOKEN_BYTES
        self._cold = [self._own]
        self._warmer = Warmer(lambda table: agent.read_in_pool(table, self._sink))
        self._sweeper = Sweeper(self._sweep)
        self.machine = evidence.machine()
        self.sampler = Sampler(agent, scratch)

    def family(self, payloads: RankPayloads) -> str:
        try:
            return msgspec.msgpack.decode(payloads[0, 0], type=Payload).family
        except (msgspec.DecodeError, KeyError):
            return ""  # The load will say what is wrong.

    def load(self, key: str, payloads: RankPayloads) -> Remote:
        try:
            ranks = {at: msgspec.msgpack.decode(raw, type=Payload) for at, raw in payloads.items()}
        except msgspec.DecodeError as error:
            raise LinkError(LinkCause.LINK_CAUSE_PROFILE, f"bad payload: {error}") from None
        first = ranks[0, 0]
        # The sidecar's verdict is not enough, as it may predate this worker's present weights.
        checked = bool(first.profile)
        for payload in ranks.values() if checked else ():
            if reason := obstacle(self._profile(), Profile.FromString(payload.profile)):
                raise LinkError(LinkCause.LINK_CAUSE_PROFILE, reason)
        for_vllm = {rank: payload.vllm for rank, payload in ranks.items()}
        try:
            agents, senders = self._vllm.load_remote(
                key, for_vllm, first.dcp_size, first.clock_offset, compatible=checked
            )
        except Exception as error:  # vLLM rejects a peer with any kind, also with assertions.
            if self._agent.raised(error):
                raise
            raise LinkError(LinkCause.LINK_CAUSE_LAYOUT, repr(error)) from error
        tables = [ranks[rank].table(agent) for rank, agent in agents.items()]
        caches = (ranks[rank].cache(agent, self.machine) for rank, agent in agents.items())
        return Remote(tables, senders, tuple(filter(None, caches)))

    def unload(self, key: str, on_rdma: bool = False) -> None:
        self._sweeper.on_unload()
        with self._agent.keeping(on_rdma):
            self._vllm.unload_remote(key)

    def probe(self, table: RemoteTable) -> Transfer:
        return self._agent.read_host(table, 0, self._sink, TOKEN_BYTES)

    def warm(self, key: str, remote: Remote) -> None:
        # A thread that runs begins to connect all its endpoints, also the one to its own agent.
        # One that is left half made keeps the progress thread at its far end spinning.
        tables, self._cold = [*self._cold, *remote.tables], []
        if list(self._agent.backends) == ["UCX"]:
            self._warmer.add(key, self._for_each_thread(tables))

    def cool(self, key: str) -> bool:
        """Ends a link's warm-up. Returns whether it may unload now."""
        return self._warmer.drop(key) and not self.sampler.busy(key)

    def tend(self) -> float | None:
        """Goes on with warm-ups and sweeps. Returns how soon to call again, if at all."""
        waits = self._sweeper.advance(), self._warmer.advance()
        return min((wait for wait in waits if wait is not None), default=None)

    def settle(self) -> None:
        self._warmer.finish()
        self.sampler.settle()

    def _sweep(self) -> None:
        if "UCX" in self._agent.backends:
            self._warmer.add(NO_LINK, self._for_each_thread([self._own]))

    def _for_each_thread(self, tables: list[RemoteTable]) -> list[RemoteTable]:
        """Each table, often enough in a row to reach all of NIXL's pool threads."""
        return [table for table in tables for _ in range(2 * self._threads)]
