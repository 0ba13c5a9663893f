"""The thread between a step and a decoder's reads."""

import threading
import time
from collections import deque
from types import SimpleNamespace

import pytest

from kvlink_connector.load import thread
from kvlink_connector.load.worker import Verdict
from rig.waiting import wait_for


class Worker:
    """Its posts take until the test lets them end."""

    def __init__(self):
        self.verdicts, self.calls, self.may_end = deque(), [], threading.Event()
        self.last_posted = 0.0

    def start(self, request_id, loads, now):
        self.calls.append(request_id)
        assert self.may_end.wait(60)
        self.verdicts.append(Verdict(request_id, failed=False))

    def on_aborted(self, request_ids, now):
        self.calls.append(request_ids)

    def advance(self, now):
        return None

    def abandon(self):
        pass


@pytest.fixture
def worker():
    return Worker()


@pytest.fixture
def reads(worker):
    reads = thread.ReadThread(worker, lambda: worker.calls.append(threading.current_thread().name))
    reads.start("r", loads=True)
    reads.wake()
    yield reads
    worker.may_end.set()
    reads.stop()


def test_a_step_does_not_wait_for_a_post_and_its_calls_keep_their_order(reads, worker):
    wait_for(lambda: "r" in worker.calls)
    reads.abort({"r", "a request with no read"})
    assert (reads.take_verdicts(idle=False), reads.take_verdicts(idle=True)) == ([], [])
    worker.may_end.set()
    assert wait_for(lambda: reads.take_verdicts(idle=False)) == [Verdict("r", failed=False)]
    assert (worker.calls, reads.has_reads) == (["kvlink-reads", "r", {"r"}], False)


def test_an_idle_step_waits_for_a_new_read(reads, worker, monkeypatch):
    monkeypatch.setattr(thread, "IDLE_WAIT", 60)
    threading.Timer(0.01, worker.may_end.set).start()
    assert reads.take_verdicts(idle=True) == [Verdict("r", failed=False)]


def test_an_idle_step_waits_for_an_old_read_only_if_that_has_posted_since(
    reads, worker, monkeypatch
):
    later = time.monotonic() + 100
    monkeypatch.setattr(thread, "IDLE_WAIT", 60)
    monkeypatch.setattr(thread, "time", SimpleNamespace(monotonic=lambda: later))
    assert reads.take_verdicts(idle=True) == []
    worker.last_posted = later
    threading.Timer(0.01, worker.may_end.set).start()
    assert reads.take_verdicts(idle=True) == [Verdict("r", failed=False)]


def test_a_pause_begins_only_when_the_post_has_ended(reads, worker):
    wait_for(lambda: "r" in worker.calls)
    threading.Timer(0.01, worker.may_end.set).start()
    with reads.paused() as held:
        assert list(held.verdicts) == [Verdict("r", failed=False)]


def test_a_bug_on_the_thread_stops_the_step_rather_than_leave_requests_waiting(reads, worker):
    worker.may_end.set()
    reads.hand_over(lambda *_: 1 / 0)
    reads.wake()
    with pytest.raises(RuntimeError, match="thread for reads has failed") as raised:
        wait_for(lambda: reads.take_verdicts(idle=False) and None)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
