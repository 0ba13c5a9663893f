"""Carries notices to other nodes' ledgers, in batches and with retries."""

import asyncio
import contextlib
import logging
import time
from collections import deque

from kvlink_proto.v1.lease_pb2 import OUTCOME_DONE, Notice
from kvlink_proto.v1.peer_pb2 import NotifyRequest
from kvlink_sidecar.core.limits import PAGE_BYTES
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.rpc.peers import Peers

log = logging.getLogger(__name__)

# A dropped notice costs little: NIXL's own notification, or the lease's expiry, frees the blocks.
MAX_WAITING = 10_000  # For each node. The oldest go first.
MAX_ROUTES_TO_STRANGERS = 64  # A request can name any node.
GIVE_UP_AFTER = 30.0
BATCH = 1000
CALL_TIMEOUT = 2.0
RETRY_DELAY = 0.2
# A good read's report matters only if NIXL has lost its notification, so it waits for a batch.
GOOD_READ_DELAY = 5.0


class Courier:
    def __init__(self, node: Node, peers: Peers) -> None:
        self._node = node
        self._peers = peers
        self._waiting: dict[str, deque[Notice]] = {}
        self._urgent: dict[str, asyncio.Event] = {}

    def post(self, destination: str, notice: Notice) -> bool:
        """Returns whether the caller has to start `deliver` for this destination."""
        new = destination not in self._waiting
        if new:
            address_of = self._node.address_of
            if not address_of(destination) and (
                sum(not address_of(node) for node in self._waiting) >= MAX_ROUTES_TO_STRANGERS
            ):
                return False
            self._waiting[destination] = deque(maxlen=MAX_WAITING)
            self._urgent[destination] = asyncio.Event()
        self._waiting[destination].append(notice)
        good = notice.report.outcome == OUTCOME_DONE
        if not good or len(self._waiting[destination]) >= BATCH:
            self._urgent[destination].set()
        return new

    async def deliver(self, destination: str) -> None:
        waiting = self._waiting[destination]
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._urgent[destination].wait(), GOOD_READ_DELAY)
            while waiting:
                batch, size = NotifyRequest(), 0
                while waiting and len(batch.notices) < BATCH and size < PAGE_BYTES:
                    size += waiting[0].ByteSize()
                    batch.notices.append(waiting.popleft())
                await self._send(destination, batch)
        finally:
            del self._waiting[destination], self._urgent[destination]

    async def _send(self, destination: str, request: NotifyRequest) -> None:
        deadline = time.monotonic() + GIVE_UP_AFTER
        while True:
            try:
                peer = self._peers.shared(self._node.address_of(destination))
                await peer.notify(request, CALL_TIMEOUT)
                return
            except Unreachable as error:
                if time.monotonic() >= deadline:
                    log.warning("dropped notices for node %s: %s", destination, error)
                    return
            await asyncio.sleep(RETRY_DELAY)
