"""What a link is in NIXL: loaded agents and probes."""

import ctypes
from collections.abc import Callable
from typing import Protocol

import msgspec

from kvlink_connector.links.keeper import Keeper
from kvlink_connector.links.table import LinkError, RankPayloads, Remote
from kvlink_connector.links.watchdog import Watchdog
from kvlink_connector.nixl import evidence
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.nixl.cuda_ipc import CudaIpc
from kvlink_connector.nixl.sampler import Sampler
from kvlink_connector.wire.fence import TOKEN_BYTES, RemoteTable, Transfer
from kvlink_connector.wire.messages import Payload
from kvlink_connector.wire.region import Region
from kvlink_proto.pairing import as_one_engine, obstacle
from kvlink_proto.v1.engine_pb2 import LinkCause
from kvlink_proto.v1.record_pb2 import Profile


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
        profile: Callable[[], Profile],
        scratch: Region,
        sleep_mode: bool = False,
    ) -> None:
        """`scratch` is registered memory of the KV cache's kind."""
        self._vllm = vllm
        self._agent = agent
        self._profile = profile
        # Probes land here, and it is never looked at.
        self._sink = agent.register_host(ctypes.create_string_buffer(TOKEN_BYTES))
        self.machine = evidence.machine()
        self.ipc = CudaIpc(scratch.memory, sleep_mode)
        self.sampler = Sampler(agent, scratch)
        self.keeper = Keeper(agent, self.probe)
        self.watchdog = Watchdog(agent.possible_connections, self.probe)

    def family(self, payloads: RankPayloads) -> str:
        try:
            return msgspec.msgpack.decode(payloads[0, 0], type=Payload).family
        except (msgspec.DecodeError, KeyError):
            return ""  # Loading the agent will fail with the cause.

    def load(self, key: str, payloads: RankPayloads) -> Remote:
        try:
            ranks = {at: msgspec.msgpack.decode(raw, type=Payload) for at, raw in payloads.items()}
        except msgspec.DecodeError as error:
            raise LinkError(LinkCause.LINK_CAUSE_PROFILE, f"bad payload: {error}") from None
        first = ranks[0, 0]
        # The sidecar's verdict is not enough, as it may predate this worker's present weights.
        checked = bool(first.profile)
        profiles = [Profile.FromString(ranks[rank].profile) for rank in sorted(ranks)]
        for profile in as_one_engine(profiles) if checked else ():
            if reason := obstacle(self._profile(), profile):
                raise LinkError(LinkCause.LINK_CAUSE_PROFILE, reason)
        for_vllm = {rank: payload.vllm for rank, payload in ranks.items()}
        self.keeper.before_load(ranks.values())
        try:
            agents, senders = self._vllm.load_remote(
                key, for_vllm, first.dcp_size, first.clock_offset, compatible=checked
            )
        except Exception as error:  # vLLM rejects a peer with any kind, also with assertions.
            self.keeper.after_unload()
            if self._agent.raised(error):
                raise
            raise LinkError(LinkCause.LINK_CAUSE_LAYOUT, repr(error)) from error
        tables = [ranks[rank].table(agent) for rank, agent in agents.items()]
        caches = (ranks[rank].cache(agent, self.machine) for rank, agent in agents.items())
        exports = (ranks[rank].gpu for rank in agents if ranks[rank].machine == self.machine)
        no_ipc = self.ipc.hold(key, filter(None, exports))
        return Remote(tables, senders, tuple(filter(None, caches)), no_ipc)

    def unload(self, key: str) -> None:
        self.ipc.release(key)
        self._vllm.unload_remote(key)
        self.keeper.after_unload()

    def knows_connections(self, remote: Remote) -> bool:
        return all(cache.agent in self._agent.connections for cache in remote.caches)

    def probe(self, table: RemoteTable) -> Transfer:
        return self._agent.read_host(table, 0, self._sink, TOKEN_BYTES)

    def may_unload(self, key: str) -> bool:
        return not self.sampler.busy(key)

    def settle(self) -> None:
        self.sampler.settle()
