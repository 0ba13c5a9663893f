"""How long a step waits for its reads. tests/weightless has the reads themselves."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvlink_connector.decode import worker as module
from kvlink_connector.decode.worker import FENCE_SPIN, IDLE_SPIN, YOUNG, Reads
from kvlink_connector.links.thread import READY
from kvlink_connector.wire.messages import Attempt
from kvlink_connector.wire.params import Ticket

TICK = 0.0001


@pytest.fixture
def step(monkeypatch):
    """Posts reads whose fences never answer, and returns a step that says how long it waited."""
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    link = Mock(state=READY, remote=Mock(tables=[Mock(slots=1)]))
    reads = Reads(Mock(), Mock(pin=lambda _: link), Mock(verdict=lambda _: None), Mock(), Mock())
    for number in range(100):
        reads.expect(str(number), Attempt(Ticket("P", "", "", "0", "d", "seal"), "P", "D", number))
        reads.start(str(number), Mock(awaiting_kvs=True))

    def step(idle, landings=(), after=0.0, any_ended=False):
        clock.now = started = clock.now + after
        if idle:
            reads.allow_waiting()
        for poll in range(1000):
            reads.confirm({str(poll)} if poll in landings else set())
            if not reads.worth_waiting(any_ended):
                break
            clock.now += TICK
        return pytest.approx(clock.now - started, abs=1.1 * TICK)

    return step


def test_a_step_that_computes_never_waits_for_data(step):
    assert step(idle=False) == 0


def test_it_waits_for_fences_once_however_many_reads_land(step):
    assert step(idle=False, landings=range(100)) == FENCE_SPIN
    assert step(idle=False) == 0


def test_an_idle_step_waits_for_young_reads_only(step):
    assert step(idle=True) == IDLE_SPIN
    assert step(idle=False) == 0
    assert step(idle=True, after=YOUNG) == 0


def test_an_idle_step_waits_once_more_for_the_fence(step):
    assert step(idle=True, landings=range(20, 100)) == 20 * TICK + IDLE_SPIN


def test_a_read_that_has_ended_is_not_held_up_for_the_others(step):
    assert step(idle=True, any_ended=True) == 0
