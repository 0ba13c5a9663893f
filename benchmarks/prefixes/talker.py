"""A replica with no vLLM behind it, which tells of its cache by the connector's own writer."""

import asyncio
import random
import time
from array import array
from collections import deque

from kvlink_connector.sidecar.summary import SummaryWriter
from kvlink_proto.v1 import engine_pb2 as api
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from kvlink_proto.v1.record_pb2 import ROLE_REPLICA
from rig import records
from stand_ins import states

REPLICA = {"role": ROLE_REPLICA, "fetches": True, "prefix_scheme": "a scheme"}
TOKENS_A_SECOND, PROMPT_TOKENS, CACHE_TOKENS, ANCHOR_TOKENS = 20_000, 2048, 400_000, 256


class Cache:
    """It is full, so each new anchor evicts one. `send` takes its summaries."""

    def __init__(self, name, send):
        self._send, self._anchors = send, deque()
        self.writer = SummaryWriter(self, lambda: api.Summary(incarnation=name))
        self._fill(CACHE_TOKENS)

    def send_by(self, take, deadline):
        asyncio.get_running_loop().call_at(deadline, lambda: self._send(take()))

    def end_prompt(self):
        """Returns its last anchor."""
        for _ in range(self._fill(PROMPT_TOKENS)):
            self.writer.remove(self._anchors.popleft())
        self.writer.send_soon()
        return self._anchors[-1]

    async def keep_caching(self, on_prompt=lambda anchor: None):
        due = time.monotonic()
        while True:
            due += random.uniform(0, 2) * PROMPT_TOKENS / TOKENS_A_SECOND
            await asyncio.sleep(due - time.monotonic())
            on_prompt(self.end_prompt())

    def _fill(self, tokens):
        for _ in range(count := tokens // ANCHOR_TOKENS + 1):
            self._anchors.append(anchor := random.getrandbits(64))
            self.writer.add(anchor)
        return count


class Talker:
    """`on_anchors` is called with those that its sidecar brings."""

    def __init__(self, channel, name, on_anchors=lambda anchors: None):
        self._channel, self._name, self._on_anchors = channel, name, on_anchors
        self._outboxes = asyncio.Queue(), asyncio.Queue()  # Of its scheduler and its worker.
        self.cache, self.holders = Cache(name, self._outboxes[0].put_nowait), set()

    async def run(self):
        scheduler, worker = states(self._name, REPLICA)
        await asyncio.gather(
            self._attach("scheduler", self._outboxes[0], scheduler, self.cache.writer.whole()),
            self._attach("worker", self._outboxes[1], worker),
        )

    async def _attach(self, part, outbox, *state):
        async def requests():
            yield api.AttachRequest(
                **records.GREETING, session=f"{self._name}/{part}", events=state
            )
            while True:
                yield api.AttachRequest(events=[await outbox.get()])

        async for message in EngineServiceStub(self._channel).Attach(requests()):
            for order in message, *message.more:
                if answer := self._obey(order):
                    outbox.put_nowait(answer)

    def _obey(self, order):
        for summary in order.summaries.summaries:
            self.holders.add(summary.incarnation)
            self._on_anchors(array("Q", summary.added))
        if order.roll_call:
            return api.Event(roll_call=order.roll_call)
        if order.pulse:
            return api.Event(activity=api.Activity())
        if target := order.close or order.connect.incarnation:
            state = api.LINK_STATE_CLOSED if order.close else api.LINK_STATE_READY
            return api.Event(link=api.LinkReport(incarnation=target, state=state))
        return None
