"""A flood of summaries through real sidecars. The engines are stand-ins."""

import threading
from contextlib import ExitStack

import psutil

from kvlink_connector.sidecar.client import SidecarClient
from kvlink_proto.summaries import ANCHOR_BYTES, MAX_ANCHORS
from kvlink_proto.v1 import engine_pb2 as api
from kvlink_proto.v1.lease_pb2 import OUTCOME_DONE, Notice, Report
from rig.records import REPLICA
from rig.waiting import DEADLINE, wait_equal, wait_for
from stand_ins import states

LARGEST = bytes(MAX_ANCHORS * ANCHOR_BYTES)
LAST = b"the last"
FLOOD_BYTES, MOST_GROWTH = 128 << 20, 64 << 20


class Replica:
    """Its scheduler and its worker. It takes no order after a summary, unless it is `reading`."""

    def __init__(self, stack, node, name):
        self.name, self.sent, self.flooding = name, 0, False
        self.heard, self.released, self.reading = {}, set(), threading.Event()
        self.reading.set()
        self.scheduler, self.worker = (
            _Process(stack, node, state, self._obey) for state in states(name, REPLICA)
        )
        stack.callback(self.reading.set)

    def flood(self):
        """Sends whole summaries as fast as its stream takes them, and then `LAST`."""

        def summary():
            if flooding := self.flooding:
                self.sent += len(LARGEST)
                self.scheduler.client.send_by(summary, 0)
            added = LARGEST if flooding else LAST
            return api.Event(summary=api.Summary(incarnation=self.name, whole=True, added=added))

        self.flooding = True
        self.scheduler.client.send_by(summary, 0)

    def _obey(self, client, order):
        for summary in order.summaries.summaries:
            self.heard[summary.incarnation] = summary.added[: len(LAST)]
            self.reading.wait()
        if order.HasField("release"):
            self.released.add(order.release.lease_id)
        elif order.HasField("connect"):
            link = api.LinkReport(incarnation=order.connect.incarnation, state=api.LINK_STATE_READY)
            client.send(api.Event(link=link))
        elif order.pulse:
            client.send(api.Event(activity=api.Activity()))


class _Process:
    def __init__(self, stack, node, state, obey):
        self.whole_state, self.reminders = lambda: [state], list
        self.on_order = lambda order: obey(self.client, order)
        self.client = SidecarClient(node.socket, self)
        self.client.attach(DEADLINE)
        stack.callback(self.client.close)


def test_a_flood_of_summaries_holds_up_nothing_else_and_fills_no_sidecar(fleet):
    def memory():
        return [psutil.Process(node.process.popen.pid).memory_info().rss for node in (a, b)]

    def stays_well_until(condition):
        def check():
            assert a.states("nodes", "name") == b.states("nodes", "name") == alive
            assert max(now - then for now, then in zip(memory(), before, strict=True)) < MOST_GROWTH
            return condition()

        wait_for(check)

    a = fleet.sidecar("a")
    b, alive = fleet.sidecar("b", join=a), {"a": "alive", "b": "alive"}
    with ExitStack() as stack:
        holder, frozen = Replica(stack, a, "holder"), Replica(stack, a, "frozen")
        reader = Replica(stack, b, "reader")
        for node, links in (a, 4), (b, 2):
            wait_equal(
                lambda n=node: [link[2] for link in n.links(for_prefixes=True)], ["ready"] * links
            )
        before = memory()
        frozen.reading.clear()
        for replica in holder, reader:
            replica.flood()
        stays_well_until(lambda: frozen.heard and holder.heard and reader.heard)

        holder.scheduler.client.send(api.Event(held=api.Lease(lease_id="L", request_id="r")))
        stays_well_until(lambda: a.states("leases", "request_id") == {"r": "held"})
        done = Report(outcome=OUTCOME_DONE)
        notice = Notice(prefiller="holder", node_hint="a", lease_id="L", report=done)
        reader.scheduler.client.send(api.Event(notice=notice))
        stays_well_until(lambda: holder.released == {"L"})
        stays_well_until(lambda: min(holder.sent, reader.sent) > FLOOD_BYTES)

        holder.flooding = reader.flooding = False
        frozen.reading.set()
        wait_equal(lambda: frozen.heard, {"holder": LAST, "reader": LAST})
        wait_equal(lambda: (holder.heard, reader.heard), ({"reader": LAST}, {"holder": LAST}))
