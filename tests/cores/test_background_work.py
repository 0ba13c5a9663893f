"""How a worker's link thread spreads out its loads."""

from types import SimpleNamespace

import pytest

from kvlink_connector.links import pacing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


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
