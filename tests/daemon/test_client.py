"""The connector's stream against a real sidecar, with no vLLM around it."""

import queue
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvlink_connector.sidecar import client
from kvlink_proto.channels import socket_channel
from kvlink_proto.v1.engine_pb2 import AttachRequest, AttachResponse, Event, Lease, SchedulerState
from kvlink_proto.v1.engine_pb2_grpc import (
    EngineServiceServicer,
    EngineServiceStub,
    add_EngineServiceServicer_to_server,
)
from kvlink_proto.v1.lease_pb2 import OUTCOME_DONE, Notice, Report
from kvlink_proto.v1.record_pb2 import EngineEntry
from rig.records import GREETING
from rig.waiting import wait_equal


class Prefiller:
    def __init__(self):
        self.leases = []

    def whole_state(self):
        engine = EngineEntry(engine_id="P", incarnation="life")
        return [Event(scheduler=SchedulerState(engine=engine, leases=list(self.leases)))]

    def reminders(self):
        return []

    def on_order(self, order):
        pass


def test_a_full_queue_makes_no_sender_wait_and_loses_no_state(fleet, monkeypatch):
    monkeypatch.setattr(client, "MAX_QUEUED", 10)
    sidecar, prefiller = fleet.sidecar("node"), Prefiller()
    stream = client.SidecarClient(sidecar.socket, prefiller)
    stream.attach(60)
    try:
        sidecar.process.signal(signal.SIGSTOP)
        for number in range(2000):  # Far more than the queue and the socket's buffers take.
            prefiller.leases.append(Lease(lease_id=str(number), request_id="x" * 10_000))
            stream.send(Event(held=prefiller.leases[-1]))
        sidecar.process.signal(signal.SIGCONT)
        wait_equal(lambda: sidecar.metric("kvlink_leases"), 2000)
    finally:
        stream.close()


def test_deferred_events_are_sent_by_themselves_and_keep_their_place(fleet):
    sidecar = fleet.sidecar("node")
    stream = client.SidecarClient(sidecar.socket, Prefiller())
    stream.attach(60)
    try:
        stream.defer(lambda: Event(held=Lease(lease_id="a", request_id="first")))
        wait_equal(lambda: sidecar.states("leases", "request_id"), {"first": "held"})
        stream.defer(lambda: Event(held=Lease(lease_id="b", request_id="second")))
        stream.defer(lambda: None)
        stream.send(Event(freed="b"))
        stream.send(Event(freed="a"))
        stream.send(Event(held=Lease(lease_id="c", request_id="third")))
        wait_equal(lambda: sidecar.states("leases", "request_id"), {"third": "held"})
    finally:
        stream.close()


def test_orders_that_wait_together_share_a_message(fleet):
    prefiller, done = Prefiller(), Report(outcome=OUTCOME_DONE)
    prefiller.leases = [Lease(lease_id=str(number)) for number in range(50)]
    reports = [
        Event(notice=Notice(prefiller="life", node_hint="node", lease_id=str(number), report=done))
        for number in range(50)
    ]
    events, requests = [*prefiller.whole_state(), *reports], queue.SimpleQueue()
    requests.put(AttachRequest(**GREETING, events=events))
    with socket_channel(fleet.sidecar("node").socket) as channel:
        released, shared = set(), False
        for message in EngineServiceStub(channel).Attach(iter(requests.get, None), timeout=60):
            shared |= bool(message.more)
            orders = (message, *message.more)
            released |= {order.release.lease_id for order in orders if order.HasField("release")}
            if len(released) == 50:
                requests.put(None)
    assert (len(released), shared) == (50, True)


def test_an_order_from_a_newer_sidecar_does_not_break_the_stream(fleet):
    orders, prefiller = [], Prefiller()
    prefiller.on_order = orders.append
    future = AttachResponse.FromString(b"\xc2\x3e\x06future")
    replies = [AttachResponse(welcome="node"), future, AttachResponse(warm="life")]
    replies.append(AttachResponse(close="a", more=[future, AttachResponse(drain=True)]))

    class NewerSidecar(EngineServiceServicer):
        def Attach(self, requests, context):
            yield from replies
            list(requests)

    server, socket = grpc.server(ThreadPoolExecutor(1)), str(fleet.folder / "newer.sock")
    add_EngineServiceServicer_to_server(NewerSidecar(), server)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    stream = client.SidecarClient(socket, prefiller)
    try:
        stream.attach(60)
        wait_equal(
            lambda: [order.WhichOneof("order") for order in orders],
            ["welcome", None, "warm", "close", None, "drain"],
        )
    finally:
        stream.close()
        server.stop(None)


def test_a_connector_that_the_sidecar_cannot_serve_says_why(fleet, monkeypatch):
    monkeypatch.setattr(client, "PROTOCOL_VERSION", 3)
    monkeypatch.setattr(client, "OLDEST_PROTOCOL_VERSION", 2)
    stream = client.SidecarClient(fleet.sidecar("node").socket, Prefiller())
    with pytest.raises(client.SidecarUnavailable, match="speaks protocol 1, not 2 to 3"):
        stream.attach(3600)
