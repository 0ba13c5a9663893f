"""The thread that does a link table's work. tests/weightless has it on NIXL."""

import threading
import time

import pytest

from kvlink_connector.links.table import CLOSED, FAILED, LinkTable, Remote
from kvlink_connector.links.thread import Links
from kvlink_connector.tally import Tally
from kvlink_connector.wire.source import Peer
from kvlink_proto.v1.engine_pb2 import LINK_CAUSE_NIXL, Connect
from rig.waiting import wait_for

P = Peer("engine", "p")


class Transport:
    """Each call of a method that is `broken` raises."""

    def __init__(self):
        self.broken, self.calls = set(), []
        self.keeper = self.ipc = self.watchdog = self.sampler = self
        self.last_posted = 0.0
        self.may_load = threading.Event()
        self.may_load.set()

    def __getattr__(self, name):
        results = {"family": "", "load": Remote([None], 1), "probe": self, "done": True}
        results |= {"may_unload": True, "look": {}}

        def call(*_):
            self.calls.append(name)
            if name == "load":
                self.may_load.wait()
            if name in self.broken:
                raise RuntimeError(f"{name} is broken")
            return results.get(name)

        return call


@pytest.fixture
def links():
    said = []
    links = Links(LinkTable(0.05, Tally()), transport := Transport(), said.append)
    links.said, links.transport = said, transport
    yield links
    transport.may_load.set()
    links.stop()


def ended(wait):
    wait_for(lambda: wait.over, "the wait to end", timeout=10)
    return wait.error


def connect(links):
    with links.table() as table:  # Its deadline is far off, so that only the link can end it.
        wait = table.wait_for(P, time.monotonic() + 60)
    links.on_connect(Connect(engine_id=P.engine_id, incarnation=P.key))
    return ended(wait)


def test_the_thread_outlives_an_exception_and_waits_still_end(links):
    connect(links)
    links.transport.broken = {"may_unload"}
    with links.table() as table:
        table.on_close(P.key)
    wait_for(lambda: links.transport.calls.count("may_unload") > 2, "more rounds", timeout=10)
    links.transport.broken = set()
    wait_for(lambda: links.said[-1].state == CLOSED, "the link to close", timeout=10)
    assert ended(links.wait_for(P, time.monotonic())) == "the engine was not found within 0.05 s"
    assert connect(links) == ""


@pytest.mark.parametrize(
    ("broken", "what"),
    [
        ("load", "cannot load the prefiller's agents"),
        ("probe", "the probe failed"),
        ("done", "the probe failed"),
    ],
)
def test_an_error_fails_its_link_and_the_next_order_tries_again(links, broken, what):
    links.transport.broken = {broken}
    assert connect(links) == f"{what}: RuntimeError('{broken} is broken')"
    assert (links.said[-1].state, links.said[-1].cause) == (FAILED, LINK_CAUSE_NIXL)
    links.transport.broken = set()
    assert connect(links) == ""


def test_a_link_that_cannot_be_unloaded_still_closes(links):
    connect(links)
    links.transport.broken = {"unload"}
    links.sleep()
    assert links.said[-1].state == CLOSED


def test_a_load_that_hangs_holds_up_no_other_deadline(links):
    links.transport.may_load.clear()
    links.on_connect(Connect(incarnation="hangs"))
    wait_for(lambda: "load" in links.transport.calls, "the load")
    wait = links.wait_for(P, time.monotonic() - 1)
    links.expire_waits(time.monotonic())
    assert wait.error
