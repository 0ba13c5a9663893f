"""A prefiller and a decoder of one rank each: the connector's own parts, around a plain tensor."""

import os
import queue
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from nixl._api import nixl_agent, nixl_agent_config

from kvlink_connector.links.table import LinkTable, RankPayloads, SidecarMessage
from kvlink_connector.links.thread import Links
from kvlink_connector.links.transport import Transport
from kvlink_connector.nixl import evidence
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.nixl.sampler import SCRATCH_BYTES
from kvlink_connector.tally import Tally
from kvlink_connector.wire.fence import FenceReader, FenceTable
from kvlink_connector.wire.messages import Payload
from kvlink_connector.wire.region import OwnMark
from kvlink_proto.v1.record_pb2 import Profile

TIMEOUT = 90.0
PROGRESS_DELAY_US = 100_000
TOKEN = b"sixteen bytes..."

_Found = TypeVar("_Found")


class CheckFailed(Exception):
    pass


def until(look: Callable[[], _Found | None], what: str) -> _Found:
    deadline = time.monotonic() + TIMEOUT
    while (found := look()) is None:
        if time.monotonic() > deadline:
            raise CheckFailed(f"waited {TIMEOUT:g} s for {what}")
        time.sleep(0.001)
    return found


def pattern(device: str) -> Any:
    return (torch.arange(SCRATCH_BYTES) % 251).to(torch.uint8).to(device)


def _agent(role: str, backend: str) -> Agent:
    config = nixl_agent_config(backends=[backend])
    agent = Agent.over(nixl_agent)(f"{role}-{os.getpid()}", config, PROGRESS_DELAY_US, [backend])
    agent.require_backends([backend])
    return agent


def prefill(pipe: Connection, device: str, backend: str, megabytes: int) -> None:
    """It holds one lease, and frees it on the decoder's notification."""
    cache = pattern(device).repeat(megabytes)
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
        )
    )
    while not pipe.poll(0.01):
        if agent.get_new_notifs():
            table.clear(0)
            pipe.send("freed")


class Decoder:
    def __init__(self, device: str, backend: str) -> None:
        self.blocks = torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device=device)
        self.agent = agent = _agent("decoder", backend)
        self.region = agent.register_tensor(self.blocks)
        self.fence = FenceReader(agent)
        self.said: queue.Queue[SidecarMessage] = queue.Queue()
        scratch = agent.register_tensor(torch.empty_like(self.blocks))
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
