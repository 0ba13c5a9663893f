"""Links, through all the cores of a node."""

import pytest

from kvlink_proto.v1.engine_pb2 import (
    LINK_STATE_CLOSED,
    LINK_STATE_CLOSING,
    LINK_STATE_INCOMPATIBLE,
    LINK_STATE_READY,
    Activity,
    LinkReport,
    Lookup,
    Measured,
    Path,
    Probe,
    Refusal,
)
from kvlink_sidecar.core.node import PLAN_INTERVAL
from kvlink_sidecar.core.planner import IDLE_AFTER, ROUTINE_PROBE_INTERVAL, Fetch
from kvlink_sidecar.core.pulses import HUNG_AFTER
from kvlink_sidecar.observe import listings
from rig.nodes import Host
from rig.records import CONSUMER


def report(state, **fields):
    return LinkReport(engine_id="P", incarnation="P", state=state, **fields)


@pytest.fixture
def host():
    """A decoder with a ready link to a prefiller on the same node."""
    host = Host()
    host.start("P")
    host.start("D", CONSUMER)
    assert len(host.actions(Fetch)) == 1
    host.tell("D worker", link=report(LINK_STATE_READY, probe_seconds=0.5))
    return host


def rows(host):
    return [(row.state, row.probe_seconds) for row in listings.links(host.node)]


def test_a_repeated_ready_report_does_not_cost_a_probe(host):
    host.tell("D worker", ROUTINE_PROBE_INTERVAL, link=report(LINK_STATE_READY))
    host.node.tick(ROUTINE_PROBE_INTERVAL)
    assert host.orders("probe", ROUTINE_PROBE_INTERVAL) == [("D worker", Probe(incarnations=["P"]))]


def test_a_repeated_ready_report_brings_a_new_probe_time(host):
    host.tell("D worker", 1, link=report(LINK_STATE_READY, probe_seconds=0.25))
    assert (host.node.advance(1), rows(host)) == ([], [(LINK_STATE_READY, 0.25)])


def test_a_link_that_its_worker_closes_is_left_alone_until_it_is_closed(host):
    for state in (LINK_STATE_CLOSING, LINK_STATE_READY, LINK_STATE_CLOSING):
        host.tell("D worker", 100, link=report(state))
        host.tell("D worker", 100, lookup=Lookup(incarnation="P", timeout_seconds=5))
        assert (host.node.advance(100), rows(host)) == ([], [(LINK_STATE_CLOSING, 0)])
    host.tell("D worker", 101, link=report(LINK_STATE_CLOSED))
    assert len(host.actions(Fetch, 101)) == 1


def test_a_closing_report_leaves_the_sidecars_own_reason_and_brings_no_second_order(host):
    host.node.on_exit("P scheduler", 1)
    assert host.orders("close", 1) == [("D worker", "P")]
    host.tell("D worker", 1, link=report(LINK_STATE_CLOSING))
    assert host.node.advance(1) == []
    assert [row.reason for row in listings.links(host.node)] == ["the prefiller has exited"]


@pytest.fixture
def capped():
    """A decoder that links only for requests."""
    host = Host(max_links=0)
    host.start("P")
    host.start("D", CONSUMER)
    host.node.advance(0)
    return host


def test_a_lookup_is_answered_at_once_whatever_follows_it(capped):
    capped.tell("D worker", lookup=Lookup(incarnation="P", timeout_seconds=5))
    capped.tell("D worker", link=LinkReport(incarnation="other", state=LINK_STATE_READY))
    capped.node.tick(0)
    assert len(capped.actions(Fetch)) == 1


def test_a_link_is_idle_from_its_last_use_and_is_looked_at_once_a_beat(capped):
    def closes(now):
        capped.node.tick(now)
        return capped.orders("close", now)

    capped.attach_worker("D", CONSUMER, links=[report(LINK_STATE_READY)])
    assert [row.decoder for row in listings.links(capped.node)] == ["D"]
    capped.tell("D worker", 10 + PLAN_INTERVAL / 2, used="P")
    beat = 10 + IDLE_AFTER
    assert closes(beat + PLAN_INTERVAL / 4) == closes(beat + PLAN_INTERVAL / 2) == []
    assert closes(beat + PLAN_INTERVAL) == [("D worker", "P")]


def test_a_worker_that_states_its_links_anew_is_planned_for_at_once(host):
    host.attach_worker("D", CONSUMER)
    assert len(host.actions(Fetch)) == 1


def test_a_worker_that_exits_or_sleeps_has_no_links(host):
    host.attach_worker("D", CONSUMER, payload=b"")
    assert rows(host) == []
    host.attach_worker("D", CONSUMER, links=[report(LINK_STATE_READY)])
    host.node.on_exit("D worker", 0)
    assert rows(host) == []


def test_a_links_path_and_measurement_are_kept(host):
    path = Path(transport="rdma", chosen=True, bytes_per_second=5, firm=True)
    host.tell("D worker", link=report(LINK_STATE_READY, path=path))
    for session, incarnation in ("D worker", "P"), ("D worker", "gone"), ("gone", "P"):
        host.tell(session, measured=Measured(incarnation=incarnation, id=session + incarnation))
    assert host.node.planner.readers["D worker"].links["P"].measured.id == "D workerP"
    (row,) = listings.links(host.node)
    assert (row.transport, row.transport_chosen) == ("rdma", True)
    assert (row.bytes_per_second, row.bandwidth_is_firm) == (5, True)


def test_a_link_on_a_barred_transport_is_a_fault_for_feeds_and_is_left_alone(host):
    host.tell("D worker", link=report(LINK_STATE_INCOMPATIBLE, reason="tcp"))
    assert not host.node.planner.readers["D worker"].links["P"].open
    assert [(t.prefiller, t.reason) for t in host.node.planner.faults(0)] == [("P", "tcp")]
    host.node.tick(1001)  # Between two pulses.
    assert host.node.advance(1001) == []


def test_a_worker_that_is_short_of_loads_links_only_on_request():
    host = Host()
    host.start("P")
    host.attach_worker("D", CONSUMER, links_on_request_only=True)
    host.attach_scheduler("D", CONSUMER)
    assert host.actions(Fetch) == []
    host.tell("D worker", lookup=Lookup(engine_id="P", incarnation="P", timeout_seconds=1))
    assert len(host.actions(Fetch)) == 1


@pytest.mark.parametrize(("still", "hangs"), [(HUNG_AFTER, False), (HUNG_AFTER + 1, True)])
def test_readers_hear_of_a_hang_with_no_feed_and_for_as_long_as_it_lasts(host, still, hangs):
    hung = Refusal(incarnation="P", reason="its sidecar says that it hangs", unfit_engine_id="P")
    for now, seconds in (1, still), (2, still), (3, 0):
        host.tell("P scheduler", now, activity=Activity(still_seconds=seconds))
        host.node.tick(now)
        assert host.orders("refusal", now) == [("D worker", hung)] * bool(hangs and seconds)


def test_a_lookup_by_id_covers_each_data_parallel_engine_and_names_one_that_cannot_pair():
    host = Host(max_links=0)
    for name in "P_dp0", "P_dp1", "Q":
        host.start(name)
    host.start("D", CONSUMER)
    host.node.advance(0)
    host.tell("D worker", lookup=Lookup(engine_id="P_dp1", incarnation="gone", timeout_seconds=1))
    assert host.actions(Fetch) == []
    host.tell("D worker", lookup=Lookup(engine_id="P_dp1", timeout_seconds=1))
    assert [each.engine.entry.engine_id for each in host.actions(Fetch)] == ["P_dp0", "P_dp1"]
    host.node.planner.readers["D worker"].profile.pool = "another"
    host.tell("D worker", lookup=Lookup(engine_id="Q", timeout_seconds=1))
    assert [refusal.unfit_engine_id for _, refusal in host.orders("refusal")] == ["Q"]
