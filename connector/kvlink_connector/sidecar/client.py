"""A worker's or scheduler's stream to its sidecar. Nothing here makes the caller wait.

The stream attaches again whenever it breaks, and begins with the process's whole state. Events
queue meanwhile. A full queue drops its oldest, and the whole state is then sent again, so only
notices can be lost; NIXL's notification or the lease's expiry stands in for those.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import grpc

from kvlink_connector.logs import log
from kvlink_connector.sidecar.tally import Tally
from kvlink_proto.channels import socket_channel
from kvlink_proto.v1.engine_pb2 import AttachRequest, AttachResponse, Event
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from kvlink_proto.versions import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION

MAX_QUEUED = 20_000
TOTALS_INTERVAL = 0.2
# A deferred event waits this long. For a while after each, the sender looks for more by itself.
DEFERRAL = 0.02
WATCH_FOR = 2.0
REMINDER_INTERVAL = 1.0
REATTACH_DELAY = 0.1
REATTACH_DELAY_WHEN_REFUSED = 2.0
GOODBYE_TIMEOUT = 1.0

Deferred = Callable[[], Event | None]  # None if it is no news any more.


class SidecarUnavailable(RuntimeError):
    pass


class Party(Protocol):
    """The process's side of the stream. All three are called on the client's threads."""

    def whole_state(self) -> list[Event]: ...

    def reminders(self) -> list[Event]:
        """What to say about once a second."""

    def on_order(self, order: AttachResponse) -> None: ...


class SidecarClient:
    def __init__(self, socket: str, party: Party) -> None:
        self.tally = Tally()
        self.node = ""
        self.socket = socket
        self._party = party
        self._session = secrets.token_hex(6)
        self._queue: deque[Event | Deferred] = deque(maxlen=MAX_QUEUED)
        self._changed = threading.Condition()
        self._resend_state = self._urgent = False
        self._due = self._watch_until = 0.0
        self._attempt = 0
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
                else f"no sidecar answered at {self.socket} within {timeout:g} s: start it with "
                "`systemctl start kvlink-sidecar`, check that this user is in the socket's group, "
                "or set kvlink_socket"
            )

    def send(self, event: Event) -> None:
        with self._changed:
            self._append(event)
            self._urgent = True
            self._changed.notify_all()

    def defer(self, build: Deferred) -> None:
        """For news of leases, which comes just as a read begins or ends. It is built and sent a
        little later, so that the engine's thread neither pays for that nor wakes another.
        """
        with self._changed:
            now = time.monotonic()
            if not self._queue:
                self._due = now + DEFERRAL
            self._append(build)
            if now >= self._watch_until:
                self._changed.notify_all()
            self._watch_until = now + WATCH_FOR

    def resend_state(self) -> None:
        with self._changed:
            self._resend_state = True
            self._changed.notify_all()

    def close(self) -> None:
        """Sends what is queued, and says goodbye by ending the stream."""
        with self._changed:
            self._closing.set()
            self._changed.notify_all()
        if self._channel is not None:
            self._thread.join(GOODBYE_TIMEOUT)
            self._channel.close()
            self._thread.join()

    def _append(self, event: Event | Deferred) -> None:
        self._resend_state |= len(self._queue) == MAX_QUEUED
        self._queue.append(event)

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
            return
        try:
            self._party.on_order(order)
        except Exception:
            log.exception("KVLink: could not carry out a %s order", order.WhichOneof("order"))

    def _on_break(self, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            if not self._refusal:
                log.error("KVLink: the sidecar refuses this engine: %r", error.details())
            self._refusal = str(error.details())
            self._answered.set()
        elif not self._closing.is_set():
            log.warning("KVLink: lost the sidecar at %s; existing links go on", self.socket)

    def _pressed(self) -> bool:
        return self._urgent or self._resend_state or self._closing.is_set()

    def _wait_for_batch(self) -> None:
        if not (self._pressed() or self._queue):
            watching = time.monotonic() < self._watch_until
            self._changed.wait(DEFERRAL if watching else TOTALS_INTERVAL)
        if self._queue and not self._pressed():
            self._changed.wait(max(0.0, self._due - time.monotonic()))

    def _requests(self, attempt: int) -> Iterator[AttachRequest]:
        """Runs on a thread of gRPC's, which pulls a batch when the stream has room for it."""
        events = [*self._party.whole_state(), Event(totals=self.tally.take())]
        yield AttachRequest(
            protocol_version=PROTOCOL_VERSION,
            oldest_protocol_version=OLDEST_PROTOCOL_VERSION,
            session=self._session,
            takes_more=True,
            events=events,
        )
        totals_due = reminders_due = time.monotonic()
        closing = False
        while not closing:
            with self._changed:
                self._wait_for_batch()
                if attempt != self._attempt:
                    return
                queued, closing = list(self._queue), self._closing.is_set()
                resend_state, self._resend_state = self._resend_state, False
                self._queue.clear()
                self._urgent = False
            built = (event if isinstance(event, Event) else event() for event in queued)
            events = [event for event in built if event is not None]
            now = time.monotonic()
            if resend_state:
                events += self._party.whole_state()
            if now >= reminders_due:
                reminders_due = now + REMINDER_INTERVAL
                events += self._party.reminders()
            if self.tally.changed and (closing or now >= totals_due):
                totals_due = now + TOTALS_INTERVAL
                events.append(Event(totals=self.tally.take()))
            if events:
                yield AttachRequest(events=events)
