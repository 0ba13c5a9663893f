"""The connector's stream against a real sidecar, with no vLLM around it."""

import signal

from kvlink_connector import client
from kvlink_proto.v1.engine_pb2 import Event, Lease, SchedulerState
from kvlink_proto.v1.record_pb2 import EngineEntry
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
