"""The work that a worker's link thread does beside loads and probes."""

from types import SimpleNamespace

import pytest

from kvlink_connector.links import pacing
from kvlink_connector.nixl import sweeper, warmer


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in pacing, sweeper, warmer:
        monkeypatch.setattr(module, "time", clock)
    return clock


class Read:
    def __init__(self, table):
        self.table, self.state = table, "in flight"

    def done(self):
        if self.state == "failed":
            raise ConnectionError
        return self.state == "done"

    def abandon(self):
        self.state = "abandoned"


@pytest.fixture
def warming(clock):
    """A warmer with two READs to make on each of two links, and the READs that it has begun."""
    reads = []
    core = warmer.Warmer(lambda table: reads.append(Read(table)) or reads[-1])
    core.add("A", ["a1", "a2"])
    core.add("B", ["b1", "b2"])
    clock.sleep(core.advance())
    assert not reads
    clock.sleep(0.001)
    core.advance()
    return core, reads


def run_out(core, reads):
    while core.advance() is not None:
        if reads[-1].state == "in flight":
            reads[-1].state = "done"
    return [read.table for read in reads]


def test_warm_ups_go_one_at_a_time_so_that_threads_take_turns(warming):
    core, reads = warming
    core.advance()
    assert len(reads) == 1
    assert run_out(core, reads) == ["a1", "a2", "b1", "b2"]


def test_a_link_may_unload_only_with_no_warm_up_in_flight_and_then_gets_no_more(warming):
    core, reads = warming
    assert (core.drop("A"), core.drop("B")) == (False, True)
    assert run_out(core, reads) == ["a1"]
    assert core.drop("A")


def test_a_failed_warm_up_ends_only_its_own_links(warming):
    core, reads = warming
    reads[0].state = "failed"
    assert run_out(core, reads) == ["a1", "b1", "b2"]


def test_a_silent_peer_is_given_up(warming, clock):
    core, reads = warming
    clock.sleep(warmer.GIVE_UP_AFTER)
    assert run_out(core, reads) == ["a1", "b1", "b2"]
    assert reads[0].state == "abandoned"


def test_finishing_leaves_nothing_in_flight_and_starts_nothing(warming):
    core, reads = warming
    core.finish()
    assert [read.state for read in reads] == ["abandoned"]


@pytest.mark.parametrize(
    ("since_step", "load", "rest"), [(0.01, 0.05, 0.1), (0.01, 9, 0.25), (60, 0.05, 0)]
)
def test_only_an_engine_that_is_stepping_gets_a_rest_after_a_load(clock, since_step, load, rest):
    pace = pacing.Pacing()
    pace.on_step()
    clock.sleep(since_step)
    with pace.working():
        clock.sleep(load)
    assert pace.rest_left() == pytest.approx(rest)
    clock.sleep(1)
    assert pace.rest_left() == 0


def test_steady_unloads_do_not_put_sweeps_off_and_the_last_is_followed_by_all(clock):
    start, swept = clock.now, []
    core = sweeper.Sweeper(lambda: swept.append(clock.now - start))
    for _ in range(4):
        core.on_unload()
        clock.sleep(0.5)
        core.advance()
    while (wait := core.advance()) is not None:
        clock.sleep(wait)
    assert swept == [1, 1.5, 2, 2.5, 5.5, 17.5]
