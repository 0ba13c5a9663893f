"""Which prefills a decoder's drain waits for."""

import time
from types import SimpleNamespace

import pytest

from kvlink_connector.sidecar import pulse
from kvlink_proto.address import Address
from kvlink_proto.v1.engine_pb2 import Activity
from kvlink_proto.v1.serving_pb2 import FeedReport, Standing
from kvlink_sidecar.core.pulses import HUNG_AFTER, MISSED_BEATS, Pulses
from kvlink_sidecar.feeds.reports import SILENT_FEED_PATIENCE, FeedReports
from kvlink_sidecar.feeds.vllm_router import ENTRY_LIFE, VllmRouter
from rig.processes import free_port


def awaited(prefiller, unrouted=None, quiet=5):
    """With no `unrouted`, there is no feed."""
    engines = {"d:1": Standing(draining=True, unrouted_seconds=unrouted)} if unrouted else {}
    feeds = FeedReports([FeedReport(engines=engines)], ())
    return feeds.coming_traffic("d:1", [Activity(quiet_seconds=quiet)], {"P": prefiller})


def seen(**activity):
    (pulses := Pulses()).on_answer("P", Activity(**activity), 0)
    return pulses.activity("P", 0)


def test_a_prefill_that_is_one_long_step_is_waited_for():
    assert "prefills on P" in awaited(seen(oldest_prefill_seconds=8, still_seconds=8), 4)


def test_a_prefill_may_be_queued_behind_a_long_step():
    assert "prefills on P" in awaited(seen(still_seconds=8), 4)
    assert awaited(seen(still_seconds=2), 4) == ""


def test_a_prefiller_that_hangs_holds_no_drain_up():
    assert awaited(seen(oldest_prefill_seconds=99, still_seconds=HUNG_AFTER + 1), 4) == ""


def test_a_scheduler_that_has_fallen_silent_has_no_activity_and_in_the_end_hangs():
    (pulses := Pulses()).on_answer("P", Activity(), 0)
    for _ in range(MISSED_BEATS + 1):
        assert pulses.activity("P", 0) is not None
        pulses.on_asked("P")
    assert pulses.activity("P", HUNG_AFTER) is None
    hung = pulses.activity("P", HUNG_AFTER + 1)
    assert FeedReports((), ()).own_traffic("p:1", [hung]) == "its scheduler, which hangs"


def test_a_prefiller_that_cannot_be_asked_gets_time_to_finish():
    assert "word from P" in awaited(None, SILENT_FEED_PATIENCE - 1)
    assert awaited(None, SILENT_FEED_PATIENCE) == ""


@pytest.mark.parametrize(("age", "waits"), [(4, False), (4.5, True)])
def test_with_no_feed_the_prefills_from_before_the_decoder_fell_quiet_count(age, waits):
    assert bool(awaited(Activity(oldest_prefill_seconds=age))) == waits


def test_vllm_router_is_known_to_forget_an_engine_after_the_clock_was_set_back(monkeypatch):
    router, wall, steady = VllmRouter(Address("127.0.0.1", free_port())), time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: wall() - 3600)
    assert router.may_use("d:1")  # An earlier feed may have announced it.
    monkeypatch.setattr(time, "monotonic", lambda: steady() + ENTRY_LIFE)
    assert not router.may_use("d:1")


def test_a_prefill_keeps_its_age_when_the_clock_is_set_back(monkeypatch):
    clock = SimpleNamespace(time=lambda: 5000, monotonic=lambda: 100)
    monkeypatch.setattr(pulse, "time", clock)
    (engine := pulse.Pulse()).on_arrival("prefill", reached_api=4998)
    clock.time, clock.monotonic = lambda: 1400, lambda: 106
    assert engine.take(1, True, ["prefill"]).oldest_prefill_seconds == 8
    engine.on_end("prefill")
    assert engine.take(0, False, []).oldest_prefill_seconds == 0
