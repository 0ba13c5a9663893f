"""A worker's or scheduler's stream to its sidecar. Nothing here makes the caller wait.

The stream attaches again whenever it breaks, and begins with the process's whole state. Events
queue meanwhile. A full queue drops its oldest, and the whole state is then sent again, so only
notices can be lost; NIXL's notification or the lease's expiry stands in for those.
"""

import math
import os
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import grpc

from kvlink_connector.logs import log
from kvlink_connector.tally import Tally
from kvlink_proto import RUN_VARIABLE
from kvlink_proto.channels import socket_channel
from kvlink_proto.loads import clip
from kvlink_proto.v1.engine_pb2 import AttachRequest, AttachResponse, Event
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from kvlink_proto.versions import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION

MAX_QUEUED = 20_000  # Then the oldest are dropped, and the whole state is sent again.
# A message costs about a millisecond whatever is in it, so good news shares one in this time.
BATCH_INTERVAL = 1.0
# After a quiet spell the sender looks for news this often, so the engine's thread never wakes it.
LOOK_INTERVAL = 0.2
REATTACH_DELAY = 0.1
REATTACH_DELAY_WHEN_REFUSED = 2.0
GOODBYE_TIMEOUT = 1.0

Deferred = Callable[[], Event | None]  # None if it is no news any more.


class SidecarUnavailable(RuntimeError):
    pass


def no_answer(socket: str, timeout: float) -> str:
    return (
        f"no sidecar answered at {socket} within {timeout:g} s: start it with `systemctl start "
        "kvlink-sidecar`, check that this user is in the socket's group, or set kvlink_socket"
    )


class Outlet(Protocol):
    """What the books of leases and claims need of a client."""

    tally: Tally

    def send(self, event: Event) -> None: ...

    def defer(self, build: Deferred) -> None: ...


class Party(Protocol):
    """The process's side of the stream. All three are called on the client's threads."""

    def whole_state(self) -> list[Event]: ...

    def reminders(self) -> list[Event]:
        """What to say with each batch."""

    def on_order(self, order: AttachResponse) -> None: ...


class SidecarClient:
    def __init__(self, socket: str, party: Party) -> None:
        self.tally = Tally()
        self.node = ""
        self.socket = socket
        self._party = party
        self._session = ".".join(filter(None, (os.environ.get(RUN_VARIABLE), secrets.token_hex(6))))
        self._queue: deque[Event | Deferred] = deque(maxlen=MAX_QUEUED)
        self._changed = threading.Condition()
        self._resend_state = self._urgent = False
        self._attempt, self._send_due = 0, math.inf
        self._closing = threading.Event()
        self._answered = threading.Event()  # With a welcome, or with a refusal.
        self._refusal = ""
        self._channel: grpc.Channel | None = None
        self._thread = threading.Thread(target=self._run, name="kvlink-client", daemon=True)

    def attach(self, timeout: float) -> None:
        """The one call that waits, at start-up. Call it in the final process: vLLM forks."""
        if self._channel is not None:
            self.resend_state()
            return
        self._channel = socket_channel(self.socket)
        self._thread.start()
        if not self._answered.wait(timeout) or not self.node:
            self.close()
            raise SidecarUnavailable(
                f"the sidecar at {self.socket} refused this engine: {self._refusal}"
                if self._refusal
                else no_answer(self.socket, timeout)
            )

    def send(self, event: Event) -> None:
        self._append(event, urgent=True)

    def defer(self, build: Deferred) -> None:
        """For good news. It is built on the sender's thread, and leaves with the next message."""
        self._append(build, urgent=len(self._queue) > MAX_QUEUED // 4)

    def send_by(self, build: Deferred, due: float) -> None:
        with self._changed:
            self._append(build, urgent=False)
            self._send_due = min(self._send_due, due)
            self._changed.notify_all()

    def resend_state(self) -> None:
        with self._changed:
            self._resend_state = True
            self._changed.notify_all()

    def close(self) -> None:
        """Sends what is queued, and ends the stream. vLLM shuts down while it handles an error."""
        error = sys.exception()
        with self._changed:
            self._queue.append(Event(farewell=clip(repr(error)) * isinstance(error, Exception)))
            self._closing.set()
            self._changed.notify_all()
        if self._channel is not None:
            self._thread.join(GOODBYE_TIMEOUT)
            self._channel.close()
            self._thread.join()

    def _append(self, event: Event | Deferred, urgent: bool) -> None:
        with self._changed:
            self._resend_state |= len(self._queue) == MAX_QUEUED
            self._queue.append(event)
            if urgent:
                self._urgent = True
                self._changed.notify_all()

    def _run(self) -> None:
        assert self._channel is not None
        stub = EngineServiceStub(self._channel)
        while not self._closing.is_set():
            try:
                for order in stub.Attach(self._requests(self._attempt), wait_for_ready=True):
                    for each in (order, *order.more):
                        self._obey(each)
            except grpc.RpcError as error:
                self._on_break(error)
            except ValueError:
                return  # The channel was closed just before the call.
            with self._changed:
                self._attempt += 1
                self._changed.notify_all()
            self._closing.wait(REATTACH_DELAY_WHEN_REFUSED if self._refusal else REATTACH_DELAY)

    def _obey(self, order: AttachResponse) -> None:
        if order.HasField("welcome"):
            log.info("KVLink: attached to the sidecar of node %r", order.welcome)
            self.node, self._refusal = order.welcome, ""
            self._answered.set()
        try:
            self._party.on_order(order)
        except Exception:
            log.exception("KVLink: could not carry out a %s order", order.WhichOneof("order"))
        if order.roll_call:
            self.send(Event(roll_call=order.roll_call))

    def _on_break(self, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            if not self._refusal:
                log.error("KVLink: the sidecar refuses this engine: %r", error.details())
            self._refusal = str(error.details())
            self._answered.set()
        elif not self._closing.is_set():
            log.warning("KVLink: lost the sidecar at %s; existing links go on", self.socket)

    def _requests(self, attempt: int) -> Iterator[AttachRequest]:
        """Runs on a thread of gRPC's, which pulls a batch when the stream has room for it."""
        events = [*self._party.whole_state(), Event(totals=self.tally.take())]
        yield AttachRequest(
            protocol_version=PROTOCOL_VERSION,
            oldest_protocol_version=OLDEST_PROTOCOL_VERSION,
            session=self._session,
            answers_roll_calls=True,
            events=events,
        )
        batch_due, closing = 0.0, False
        while not closing:
            with self._changed:
                look = max(time.monotonic() + LOOK_INTERVAL, batch_due)
                while not (self._urgent or self._resend_state or self._closing.is_set()):
                    left = min(look, self._send_due) - time.monotonic()
                    if left <= 0 or attempt != self._attempt:
                        break
                    self._changed.wait(left)
                if attempt != self._attempt:
                    return
                queued, closing = list(self._queue), self._closing.is_set()
                resend_state, self._resend_state = self._resend_state, False
                urgent, self._urgent = self._urgent, False
                self._queue.clear()
                self._send_due = math.inf
            built = (event if isinstance(event, Event) else event() for event in queued)
            events = [event for event in built if event is not None]
            if resend_state:
                events += self._party.whole_state()
            if (now := time.monotonic()) >= batch_due or closing:
                routine = self._party.reminders()
                if self.tally.changed:
                    routine.append(Event(totals=self.tally.take()))
                if routine or (queued and not urgent):
                    batch_due = now + BATCH_INTERVAL
                events += routine
            if events:
                yield AttachRequest(events=events)
