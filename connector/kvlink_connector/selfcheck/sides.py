"""Prefillers and a decoder of one rank each: the connector's own parts, around a plain tensor."""

import multiprocessing
import os
import queue
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from nixl._api import nixl_agent, nixl_agent_config

from kvlink_connector.links.table import LinkTable, RankPayloads, SidecarMessage
from kvlink_connector.links.thread import Links
from kvlink_connector.links.transport import Transport
from kvlink_connector.nixl import evidence
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.nixl.cuda_ipc import CudaIpc
from kvlink_connector.nixl.sampler import SCRATCH_BYTES
from kvlink_connector.tally import Tally
from kvlink_connector.wire.fence import FenceReader, FenceTable
from kvlink_connector.wire.messages import Payload
from kvlink_connector.wire.region import OwnMark, Region
from kvlink_proto.v1.record_pb2 import Profile

TIMEOUT = 90.0
PROGRESS_DELAY_US = 100_000
# A block of 64 tokens of Llama 3 8B, in one layer and in all.
LAYER_BYTES, BLOCK_BYTES = 256 << 10, 8 << 20
TOKEN = b"sixteen bytes..."

_Found = TypeVar("_Found")


class CheckFailed(Exception):
    pass


def until(look: Callable[[], _Found | None], what: str, timeout: float = TIMEOUT) -> _Found:
    deadline = time.monotonic() + timeout
    while (found := look()) is None:
        if time.monotonic() > deadline:
            raise CheckFailed(f"waited {timeout:g} s for {what}")
        time.sleep(0.001)
    return found


def pattern(device: str) -> Any:
    return (torch.arange(BLOCK_BYTES) % 251).to(torch.uint8).to(device)


def _agent(role: str, backend: str) -> Agent:
    config = nixl_agent_config(backends=[backend])
    agent = Agent.over(nixl_agent)(f"{role}-{os.getpid()}", config, PROGRESS_DELAY_US, [backend])
    agent.require_backends([backend])
    return agent


def prefill(pipe: Connection, device: str, backend: str, megabytes: int) -> None:
    """It holds one lease, and frees it on the decoder's notification."""
    cache = pattern(device).repeat((megabytes << 20) // BLOCK_BYTES)
    cache[-1].item()  # Waits until the device has written it.
    agent = _agent("prefiller", backend)
    table, mark, region = FenceTable(agent, 1), OwnMark(agent), agent.register_tensor(cache)
    table.write(0, TOKEN)
    pipe.send(
        Payload(
            vllm=agent.get_agent_metadata(),
            dcp_size=1,
            fence_address=table.address,
            fence_slots=table.slots,
            family=agent.name,
            sample=region,
            mark=mark.set(),
            machine=evidence.machine(),
            gpu=CudaIpc(region.memory).export([region]),
        )
    )
    while not pipe.poll(0.01):
        if agent.get_new_notifs():
            table.clear(0)
            pipe.send("freed")


class Decoder:
    def __init__(self, device: str, backend: str) -> None:
        self.blocks = torch.zeros(BLOCK_BYTES, dtype=torch.uint8, device=device)
        self.agent = agent = _agent("decoder", backend)
        self.region = agent.register_tensor(self.blocks)
        self.fence = FenceReader(agent)
        self.said: queue.Queue[SidecarMessage] = queue.Queue()
        scratch = agent.register_tensor(self.blocks.new_empty(SCRATCH_BYTES))
        transport = Transport(self, agent, Profile, scratch)
        self.links = Links(LinkTable(TIMEOUT, Tally()), transport, self.said.put)
        self._names: dict[str, str] = {}

    def load_remote(
        self,
        engine_key: str,
        payloads: RankPayloads,
        dcp_size: int,
        clock_offset: float | None,
        compatible: bool = False,
    ) -> tuple[dict[tuple[int, int], str], int]:
        if self.blocks.is_cuda:
            torch.cuda.set_device(self.blocks.device)  # For the link thread, as vLLM does.
        self._names[engine_key] = self.agent.add_remote_agent(payloads[0, 0])
        return {(0, 0): self._names[engine_key]}, 1

    def unload_remote(self, engine_key: str) -> None:
        self.agent.remove_remote_agent(self._names.pop(engine_key))

    def hear(self, wanted: Callable[[Any], bool], what: str) -> Any:
        """The next thing of that kind that the links would tell a sidecar."""

        def look() -> Any:
            return None if self.said.empty() or not wanted(said := self.said.get()) else said

        return until(look, what)

    def read(self, agent: str, source: Region, size: int, piece: int = BLOCK_BYTES) -> float:
        """Returns the seconds that it took."""
        started = time.monotonic()
        read = self.agent.read_region(agent, source, replace(self.region, size=piece), size)
        while not read.done():
            if time.monotonic() > started + TIMEOUT:
                raise CheckFailed(f"waited {TIMEOUT:g} s for the KV")
        return time.monotonic() - started


class Prefiller:
    """The decoder's side of a prefiller's process."""

    def __init__(self, key: str, device: str, backend: str, megabytes: int) -> None:
        context, self.key = multiprocessing.get_context("spawn"), key
        self._pipe, theirs = context.Pipe()
        arguments = theirs, device, backend, megabytes
        self.process = context.Process(target=prefill, args=arguments, daemon=True)
        self.process.start()

    def hear(self, what: str) -> Any:
        if self._pipe not in wait([self._pipe, self.process.sentinel], TIMEOUT):
            raise CheckFailed(f"the {self.key} has not {what}")
        return self._pipe.recv()
