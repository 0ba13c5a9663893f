"""What a sidecar does for feeds and drains."""

import pytest

from kvlink_proto.v1.engine_pb2 import (
    LINK_STATE_CLOSED,
    LINK_STATE_CONNECTING,
    LINK_STATE_FAILED,
    LINK_STATE_INCOMPATIBLE,
    LINK_STATE_READY,
    LINK_STATE_STALLED,
    Activity,
    LinkReport,
    Lookup,
    SchedulerState,
)
from kvlink_proto.v1.record_pb2 import Trouble
from kvlink_proto.v1.serving_pb2 import FeedReport, Standing
from kvlink_sidecar.core.feeds import FEED_TIMEOUT, HOST_LINGER
from kvlink_sidecar.core.limits import MAX_RECORD_BYTES
from kvlink_sidecar.core.node import CallRoll
from kvlink_sidecar.core.planner import (
    FIRST_RETRY,
    FORGET_AFTER,
    MAX_REASON_LENGTH,
    SLOW_CONNECT,
    Order,
)
from kvlink_sidecar.core.pulses import IN_TRANSIT, LONGEST_STEP, MISSED_BEATS, Pulses
from kvlink_sidecar.feeds.reports import SILENT_FEED_PATIENCE, FeedReports
from kvlink_sidecar.observe import listings
from rig.nodes import Host
from rig.records import CONSUMER


class Site(Host):
    """P, and D with an HTTP address."""

    def __init__(self, **options):
        super().__init__(**options)
        self.start("P")
        self.start("D", CONSUMER)
        (entry := self.node.agents.schedulers["D scheduler"]).http_address = "d:1"
        self.tell("D scheduler", scheduler=SchedulerState(engine=entry))
        self.node.advance(0)
        self.link(LINK_STATE_READY)

    def link(self, state, reason=""):
        self.tell("D worker", link=LinkReport(incarnation="P", state=state, reason=reason))

    def beat(self, now, fed=True, worker_answers=True):
        """Returns the sessions that are asked for their pulse."""
        self.tell("P scheduler", now, activity=Activity())
        if fed:
            self.node.feeds.on_report(FeedReport(id="feed"), now)
            self.node.advance(now)
        if worker_answers:
            self.tell("D worker", now, roll_call=1)
        self.node.tick(now)
        return [session for session, asked in self.orders("pulse", now) if asked]

    def faults(self, now):
        self.node.advance(now)
        return [(t.incarnation, t.prefiller, t.reason) for t in self.node.gossip.record.troubles]


def test_without_a_feed_nothing_is_asked_or_gossiped():
    site = Site()
    site.link(LINK_STATE_STALLED, "silent")
    version = site.node.gossip.record.version
    assert (site.beat(1, fed=False), site.node.gossip.record.version) == ([], version)
    assert (site.beat(2), site.faults(2)) == (["D scheduler"], [("D", "P", "silent")])

    site.beat(2 + FEED_TIMEOUT, fed=False)
    assert (site.node.gossip.record.has_feed, [*site.node.feeds.hosts]) == (False, ["node"])
    site.beat(2 + FEED_TIMEOUT + HOST_LINGER, fed=False)
    assert (site.node.feeds.hosts, site.faults(99)) == ({}, [])


@pytest.mark.parametrize(("fed", "probes"), [(False, 1), (True, 5)])
def test_links_are_probed_more_often_for_a_feed(fed, probes):
    site, count = Site(), 0
    for now in range(1, 11):
        if fed:
            site.node.feeds.on_report(FeedReport(), now)
        site.node.tick(now)
        count += len(site.orders("probe", now))
    assert count == probes


def test_a_link_is_a_fault_while_it_is_slow_to_make_and_from_a_failure_to_a_success():
    site = Site()
    site.beat(1)
    site.link(LINK_STATE_CONNECTING)
    site.tell("D worker", 1, used="P")
    assert site.node.planner.faults(0.9 + SLOW_CONNECT) == []
    assert site.node.planner.faults(1 + SLOW_CONNECT)[0].reason == "it is still being made"
    site.tell("D worker", lookup=Lookup(incarnation="P"))
    site.node.advance(0)
    assert site.node.planner.faults(99) == []  # Past --max-links, that is how links are made.

    site.link(LINK_STATE_FAILED, "x" * 1000)
    site.link(LINK_STATE_CONNECTING)
    assert site.faults(1) == [("D", "P", "x" * MAX_REASON_LENGTH)]
    site.link(LINK_STATE_READY)
    assert site.node.planner.faults(99) == []


def test_only_an_incompatible_link_is_listed_as_certain():
    site = Site()
    for state in LINK_STATE_STALLED, LINK_STATE_FAILED, LINK_STATE_INCOMPATIBLE:
        site.link(state, "down")
        (trouble,) = site.node.planner.faults(0)
        assert trouble.incompatible == (state == LINK_STATE_INCOMPATIBLE)


def test_a_scheduler_hangs_by_missed_beats_and_not_by_the_clock():
    site = Site()
    for beat in range(1, MISSED_BEATS + 1):
        site.beat(1000 * beat)  # The sidecar itself was frozen.
    assert site.faults(3000) == []
    site.beat(3001)
    assert site.faults(3001) == [("D", "", "its scheduler does not answer")]
    site.tell("D scheduler", 3001, activity=Activity(still_seconds=LONGEST_STEP + 1))
    assert "has not stepped" in site.faults(3001)[0][2]
    site.tell("D scheduler", 3001, activity=Activity(still_seconds=LONGEST_STEP))
    site.beat(3002)
    assert site.faults(3002) == []


def test_a_long_step_is_no_hang_and_a_silent_worker_is():
    site = Site()
    for now in range(1, 30):
        site.beat(now)
        site.tell("D scheduler", now, activity=Activity(requests=1, still_seconds=now))
        assert site.faults(now) == []
    for now in range(30, 30 + MISSED_BEATS):
        assert site.faults(now) == []
        site.tell("D scheduler", now, activity=Activity())
        site.beat(now, worker_answers=False)
    assert site.faults(now) == [("D", "", "one of its workers does not answer")]
    site.beat(now + 1)
    assert site.faults(now + 1) == []


def test_only_workers_that_a_feed_can_offer_are_called_each_second():
    site = Site()
    site.node.tick(1)
    assert site.actions(CallRoll, 1) == []
    site.beat(2)
    site.node.tick(3)
    assert site.actions(CallRoll, 3) == [CallRoll("P worker"), CallRoll("D worker")]
    site.node.tick(4)
    assert site.actions(CallRoll, 4) == [CallRoll("D worker")]


def test_a_node_that_is_away_has_no_complaints():
    site, other = Site(), Host("other")
    site.link(LINK_STATE_STALLED, "silent")
    site.beat(1)
    other.hear_of(site, 1)
    assert len(listings.fleet(other.node).troubles) == 1
    site.node.gossip.leave()
    other.hear_of(site, 1)
    assert len(listings.fleet(other.node).troubles) == 0


@pytest.mark.parametrize("fed", [True, False])
def test_a_failed_link_that_has_lost_its_place_under_the_cap_is_forgotten_for_a_feed(fed):
    site = Site(max_links=1)
    site.start("Q")
    site.node.advance(0)
    site.link(LINK_STATE_FAILED, "once")
    site.tell("D worker", link=LinkReport(incarnation="Q", state=LINK_STATE_READY))
    site.node.planner.fed = fed

    def closed(now):
        orders = (a.message for a in site.node.planner.plan(now) if isinstance(a, Order))
        return [order.close for order in orders if order.close]

    assert closed(FIRST_RETRY + FORGET_AFTER - 0.1) == []
    assert closed(FIRST_RETRY + FORGET_AFTER) == ["P"] * fed
    site.link(LINK_STATE_CLOSED if fed else LINK_STATE_FAILED, "once")
    assert len(site.node.planner.faults(99)) == (not fed)


def test_a_pulse_neither_hides_a_change_nor_outlives_its_stream():
    site = Site()
    site.beat(1)
    site.link(LINK_STATE_STALLED, "silent")
    site.tell("D scheduler", 1, activity=Activity())
    assert site.faults(1) == [("D", "P", "silent")]
    site.node.on_exit("D scheduler", 1)
    assert site.node.pulses.activity("D scheduler", 1) is None


def test_each_change_of_the_records_is_a_new_revision():
    host, revisions = Host(), []
    for name in "PQR":
        host.start(name)
        host.node.advance(0)
        revisions.append(host.node.revision - host.node.gossip.record.generation)
    assert revisions == [1, 2, 3]


def test_faults_never_take_a_record_past_its_limit():
    gossip = Host().node.gossip
    gossip.remark(True, [Trouble(incarnation=str(n), reason="x" * 200) for n in range(5000)])
    assert MAX_RECORD_BYTES / 2 < gossip.record.ByteSize() <= MAX_RECORD_BYTES


def test_a_drain_by_the_servers_id_takes_its_data_parallel_ranks():
    host = Host()
    for name in "P_dp0", "P_dp1", "P_dpx":
        host.start(name)
    assert set(host.node.drain("P", True)) == {"P_dp0", "P_dp1"}


def test_a_prefill_counts_until_it_has_had_time_to_reach_its_decoder():
    pulses = Pulses()
    pulses.on_answer("P", Activity(oldest_prefill_seconds=10), 0)
    pulses.on_answer("P", Activity(), 1)
    assert pulses.activity("P", 1.5).oldest_prefill_seconds == 11.5
    pulses.on_answer("P", Activity(requests=3), 1 + IN_TRANSIT)
    assert pulses.activity("P", 1 + IN_TRANSIT) == Activity(
        requests=3, oldest_prefill_seconds=IN_TRANSIT
    )


def feeds(silent=(), **standing):
    engines = {"a:1": Standing(**{"draining": True, "unrouted_seconds": 5} | standing)}
    return FeedReports([FeedReport(), FeedReport(router="R", engines=engines)], silent)


IDLE = Activity(quiet_seconds=5)


@pytest.mark.parametrize(
    ("state", "ranks", "awaited"),
    [
        (feeds(), [IDLE], ""),
        (feeds(draining=False), [IDLE], "R to forget it"),
        (feeds(unrouted_seconds=0), [IDLE], "R to forget it"),
        (feeds(unrouted_seconds=0.5), [IDLE], "requests that may be on their way"),
        (feeds(), [IDLE, Activity(quiet_seconds=0.5)], "requests that may be on their way"),
        (feeds(), [IDLE, None], "word from its scheduler"),
        (feeds(), [Activity(requests=1, quiet_seconds=9)] * 2, "2 requests to end"),
        (feeds(["n"]), [IDLE], "word from the feed on node n, or for 30 s with no request"),
        (feeds(["n"]), [Activity(quiet_seconds=SILENT_FEED_PATIENCE)], ""),
    ],
)
def test_what_a_drain_waits_for(state, ranks, awaited):
    assert state.own_traffic("a:1", ranks) == awaited


def test_only_prefills_from_before_the_router_forgot_hold_a_decoder_up():
    young, old = (Activity(oldest_prefill_seconds=age) for age in (4, 4.5))
    assert feeds().coming_traffic("a:1", [IDLE], {"P": young}) == ""
    assert "on Q" in feeds().coming_traffic("a:1", [IDLE], {"P": young, "Q": old})
    assert [feeds().answer_for(address) for address in ("a:1", "b:1", "")] == [True, False, False]
