"""A worker's side of its stream: it lists its agent, and takes orders for its links."""

import threading
import time
from collections.abc import Callable
from typing import Any

from kvlink_connector.links.table import CLOSING, LookUp, SidecarMessage
from kvlink_connector.links.thread import Links
from kvlink_connector.logs import log
from kvlink_connector.sidecar.client import SidecarClient, SidecarUnavailable
from kvlink_connector.wire.source import Peer
from kvlink_proto.v1.engine_pb2 import (
    Assignment,
    AttachResponse,
    Event,
    Lookup,
    Measured,
    WorkerState,
)


class RankListing:
    def __init__(self, socket: str, state: WorkerState) -> None:
        self.state = state
        self.client = SidecarClient(socket, self)
        self.links: Links | None = None  # They need the agent that the sidecar assigns.
        self.on_unfit: Callable[[Peer, str], None] = lambda peer, reason: None
        self._lock = threading.Lock()
        self._assignment = Assignment()
        self._assigned = threading.Event()

    def attach(self, timeout: float) -> Assignment:
        self.client.attach(timeout)
        if not self._assigned.wait(timeout):
            raise SidecarUnavailable(f"the sidecar at {self.client.socket} assigned no agent")
        return self._assignment

    def update(self, **fields: Any) -> None:
        """None clears a field."""
        with self._lock:
            name: Any
            for name in fields:
                self.state.ClearField(name)
            self.state.MergeFrom(WorkerState(**fields))
        self.client.resend_state()

    def say(self, message: SidecarMessage) -> None:
        if isinstance(message, LookUp):
            peer, left = message.peer, message.deadline - time.monotonic()
            lookup = Lookup(engine_id=peer.engine_id, incarnation=peer.key, timeout_seconds=left)
            self.client.send(Event(lookup=lookup))
        elif isinstance(message, Measured):
            self.client.send(Event(measured=message))
        else:
            if message.cause and message.state != CLOSING:
                log.warning(
                    "KVLink: the link to engine %r is down: %s", message.engine_id, message.reason
                )
            self.client.send(Event(link=message))

    # What the client calls.

    def whole_state(self) -> list[Event]:
        state = WorkerState()
        with self._lock:
            state.MergeFrom(self.state)
        if self.links:
            with self.links.table(wake=False) as table:
                state.links.extend(table.whole_state())
        return [Event(worker=state)]

    def reminders(self) -> list[Event]:
        if not self.links:
            return []
        with self.links.table(wake=False) as table:
            return table.take_updates()

    def on_order(self, order: AttachResponse) -> None:
        match order.WhichOneof("order"), self.links:
            case "assignment", _:
                self._assignment = order.assignment
                self._assigned.set()
            case "drain", _:
                self.update(draining=order.drain)
            case "connect", Links() as links:
                links.on_connect(order.connect)
            case "probe", Links() as links:
                links.probe(*order.probe.incarnations)
            case "measure", Links() as links:
                links.measure(order.measure)
            case "close", Links() as links:
                with links.table() as table:
                    table.on_close(order.close)
            case "refusal", Links() as links:
                refusal = order.refusal
                links.on_refusal(refusal.incarnation, refusal.reason)
                if refusal.unfit_engine_id:
                    self.on_unfit(
                        Peer(refusal.unfit_engine_id, refusal.incarnation), refusal.reason
                    )
