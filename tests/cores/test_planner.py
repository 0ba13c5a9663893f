import weakref

import pytest

from kvlink_proto.v1.admin_pb2 import NODE_STATE_DEAD
from kvlink_proto.v1.engine_pb2 import (
    LINK_STATE_CLOSED,
    LINK_STATE_CONNECTING,
    LINK_STATE_FAILED,
    LINK_STATE_INCOMPATIBLE,
    LINK_STATE_READY,
    LINK_STATE_STALLED,
    AttachResponse,
    Connect,
    LinkReport,
    Lookup,
    RankPayload,
    Refusal,
)
from kvlink_sidecar.core.directory import Directory
from kvlink_sidecar.core.planner import (
    FIRST_RETRY,
    FORGET_AFTER,
    IDLE_AFTER,
    PROBE_INTERVAL,
    ROUTINE_PROBE_INTERVAL,
    Fetch,
    Order,
    Planner,
    Reader,
)
from rig.records import BOTH, CONSUMER, PRODUCER, node_with, profile


class Decoder:
    """One worker, and its sidecar's planner."""

    def __init__(self, *others, max_links=64, role=CONSUMER, replayed=()):
        self.directory, self.role, self.known = Directory(), role, []
        self.planner = Planner(max_links, self.directory)
        self.planner.on_reader(Reader("session", "D", b"D", profile(role)), replayed, 0)
        self.sees(*others)

    def sees(self, *others, itself=True):
        members = [node_with("D", self.role), *others] if itself else others
        changes = dict.fromkeys(self.known) | {member.record.node: member for member in members}
        self.known = list(changes)
        self.planner.on_engines(self.directory.update(changes))

    def plan(self, now=0, probes=True):
        actions = map(describe, self.planner.plan(now))
        return [action for action in actions if probes or action[0] != "probe"]

    def reports(self, target, state, now=0, reason=""):
        report = LinkReport(engine_id=target, incarnation=target, state=state, reason=reason)
        self.planner.on_report("session", report, now)

    def shown(self, target):
        reader = self.planner.readers["session"]
        link = (reader.links | reader.incompatible).get(target)
        return link and (link.engine_id, link.state, link.reason, link.failure)

    def reason(self, target):
        return self.shown(target)[2]

    def looks_up(self, target, now=0):
        self.planner.on_lookup("session", Lookup(incarnation=target, timeout_seconds=5), now)

    def link_all(self, now=0):
        targets = [target for _, target in self.plan(now)]
        for target in targets:
            self.reports(target, LINK_STATE_READY, now)
        return targets


def describe(action):
    if isinstance(action, Fetch):
        return "fetch", action.engine.entry.incarnation
    kind = action.message.WhichOneof("order")
    order = getattr(action.message, kind)
    if kind == "probe":
        return kind, *order.incarnations
    return kind, getattr(order, "incarnation", order)


def test_a_ready_prefiller_is_fetched_once_and_then_ordered():
    decoder = Decoder(node_with("P"))
    assert (decoder.plan(), decoder.plan()) == ([("fetch", "P")], [])
    (order,) = decoder.planner.on_fetched("P", [], 0.25)
    assert (order.message.connect.on_request, order.message.connect.lookup_seconds) == (False, 0.25)
    assert not decoder.planner.settled("P")
    assert not decoder.planner.settled("D")
    decoder.reports("P", LINK_STATE_STALLED)
    assert decoder.planner.settled("P")
    assert decoder.planner.settled("D")


def test_a_worker_is_left_alone_until_its_own_engine_has_started():
    decoder = Decoder()
    decoder.sees(node_with("P"), itself=False)
    assert decoder.plan() == []
    decoder.planner.on_engines(decoder.directory.update({"D": node_with("D", CONSUMER)}))
    assert decoder.plan() == [("fetch", "P")]


def test_an_engine_does_not_link_to_itself():
    decoder = Decoder(node_with("peer", BOTH), role=BOTH)
    assert decoder.link_all() == ["peer"]
    decoder.looks_up("D")
    assert decoder.plan() == [("refusal", "D")]


def test_a_silent_sidecar_brings_probes_and_only_a_failed_one_closes():
    decoder = Decoder(node_with("P"))
    decoder.link_all()
    decoder.sees(node_with("P", state=NODE_STATE_DEAD))
    assert (decoder.plan(1), decoder.plan(1)) == ([("probe", "P")], [])
    assert decoder.plan(1 + PROBE_INTERVAL) == [("probe", "P")]
    decoder.reports("P", LINK_STATE_STALLED)
    assert decoder.plan(1000) == []
    decoder.reports("P", LINK_STATE_FAILED, reason="no route")
    assert (decoder.plan(1000), decoder.reason("P")) == ([("close", "P")], "no route")


def test_a_restarted_sidecar_keeps_the_links_that_it_is_told_of():
    decoder = Decoder(replayed=[LinkReport(incarnation="P", state=LINK_STATE_READY)])
    assert decoder.plan(1) == [("probe", "P")]
    decoder.sees(node_with("P"))
    assert decoder.plan(ROUTINE_PROBE_INTERVAL - 1) == []
    assert decoder.plan(ROUTINE_PROBE_INTERVAL) == [("probe", "P")]


def test_retirement_closes_a_link_and_cancels_its_fetch():
    decoder = Decoder(node_with("P"))
    decoder.plan()
    decoder.sees(node_with("P", retired=True))
    decoder.looks_up("P")
    assert decoder.plan() == [("close", "P"), ("refusal", "P")]
    assert decoder.planner.on_fetched("P", [], 0) == []


def test_a_failed_link_is_tried_again_ever_more_slowly():
    decoder = Decoder(node_with("P"))
    decoder.plan()
    now = 0
    for delay in (FIRST_RETRY, 2 * FIRST_RETRY, 4 * FIRST_RETRY):
        decoder.planner.on_fetch_failed("P", "no answer", now)
        assert decoder.plan(now + delay - 0.1) == []
        now += delay
        assert decoder.plan(now) == [("fetch", "P")]


def test_a_lookup_waits_for_gossip_but_not_for_ever():
    decoder = Decoder(max_links=0)
    decoder.looks_up("early")
    decoder.looks_up("late")
    assert decoder.plan(1) == []
    decoder.sees(node_with("early"))
    assert decoder.plan(2) == [("fetch", "early")]
    assert decoder.plan(5) == []
    decoder.sees(node_with("early"), node_with("late"))
    assert decoder.plan(6) == []


def test_a_draining_engine_is_linked_only_for_a_request():
    decoder = Decoder(node_with("P", draining=True))
    assert decoder.plan() == []
    decoder.looks_up("P")
    assert decoder.plan() == [("fetch", "P")]


def test_a_draining_decoder_links_ahead_no_more():
    decoder = Decoder()
    decoder.sees(node_with("D", CONSUMER, draining=True), node_with("P"), itself=False)
    assert decoder.plan() == []


def test_producers_come_first_also_when_they_come_late():
    both = [node_with(f"both-{number}", BOTH) for number in range(5)]
    assert Decoder(*both, node_with("P"), max_links=1).link_all() == ["P"]

    decoder = Decoder(both[0], max_links=1)
    decoder.link_all()
    decoder.sees(both[0], node_with("P"))
    assert decoder.plan(1) == []
    assert decoder.plan(IDLE_AFTER, probes=False) == [("close", "both-0"), ("fetch", "P")]
    assert "kv_producer" in decoder.reason("both-0")


def test_past_the_cap_the_link_that_has_been_idle_longest_closes():
    decoder = Decoder(*map(node_with, "ABC"), max_links=2)
    busy, idle = decoder.link_all()
    (extra,) = set("ABC") - {busy, idle}
    decoder.looks_up(extra, 1)
    assert decoder.link_all(1) == [extra]
    decoder.planner.on_used("session", busy, 2)
    assert decoder.plan(IDLE_AFTER - 1, probes=False) == []
    assert decoder.plan(1000, probes=False) == [("close", idle)]
    assert "--max-links" in decoder.reason(idle)
    decoder.reports(idle, LINK_STATE_CLOSED)
    assert decoder.plan(2000, probes=False) == []


def refusal(target, reason, unfit=""):
    refusal = Refusal(incarnation=target, reason=reason, unfit_engine_id=unfit)
    return Order("session", AttachResponse(refusal=refusal))


@pytest.mark.parametrize("max_links", [0, 1], ids=["starts the fetch", "joins the fetch"])
def test_a_lookup_gets_one_order_to_connect_which_says_that_a_request_waits(max_links):
    decoder, payloads = Decoder(node_with("P"), max_links=max_links), [RankPayload(payload=b"P")]
    decoder.plan(1)
    decoder.looks_up("P", 1)
    decoder.plan(1)
    connect = Connect(
        engine_id="P", incarnation="P", payloads=payloads, on_request=True, lookup_seconds=2
    )
    order = Order("session", AttachResponse(connect=connect))
    assert decoder.planner.on_fetched("P", payloads, 3) == [order]
    assert decoder.planner.on_fetched("P", payloads, 3) == []


def test_a_failed_fetch_refuses_only_a_request_and_its_cause_shows_until_a_retry_succeeds():
    decoder = Decoder(node_with("P"))
    decoder.plan()
    assert decoder.planner.on_fetch_failed("P", "no answer", 0) == []
    decoder.looks_up("P")
    assert decoder.plan() == [("fetch", "P")]
    assert decoder.shown("P") == ("P", LINK_STATE_CONNECTING, "", "no answer")
    assert decoder.planner.on_fetch_failed("P", "no route", 0) == [refusal("P", "no route")]
    decoder.reports("P", LINK_STATE_READY)
    assert decoder.shown("P") == ("P", LINK_STATE_READY, "", "")


def test_a_link_that_was_ready_again_is_retried_soon():
    decoder = Decoder(node_with("P"))
    for state in (LINK_STATE_FAILED, LINK_STATE_FAILED, LINK_STATE_READY, LINK_STATE_FAILED):
        decoder.reports("P", state, 5)
    assert (decoder.plan(5), decoder.plan(5 + FIRST_RETRY)) == ([], [("fetch", "P")])


def test_an_incompatible_prefiller_is_shown_and_refused_until_it_is_gone():
    decoder = Decoder(node_with("P", PRODUCER | {"layout_hash": "other"}))
    engine_id, state, reason, _ = decoder.shown("P")
    assert (engine_id, state) == ("P", LINK_STATE_INCOMPATIBLE)
    assert reason.startswith("compatibility_hash differs")
    decoder.looks_up("P")
    assert decoder.planner.plan(0) == [refusal("P", reason, unfit="P")]
    decoder.sees()
    assert decoder.shown("P") is None


def test_a_lookup_that_waits_does_not_hold_up_the_refusals_behind_it():
    decoder = Decoder(node_with("P", retired=True))
    for target in ("unknown", "P", "D"):
        decoder.looks_up(target)
    assert decoder.planner.plan(0) == [
        refusal("P", "the prefiller has exited"),
        refusal("D", "an engine does not link to itself"),
    ]


def test_a_link_closes_when_its_engine_says_that_a_new_life_has_replaced_it():
    old = LinkReport(engine_id="P", incarnation="old", state=LINK_STATE_READY)
    decoder = Decoder(node_with("P", replaces=["old"]), replayed=[old])
    assert decoder.plan() == [("close", "old"), ("fetch", "P")]
    assert "new incarnation" in decoder.reason("old")


def test_a_closing_link_does_not_keep_the_others_from_being_probed():
    decoder = Decoder(node_with("A"), node_with("B"))
    closing, other = decoder.link_all()
    decoder.sees(node_with(closing, retired=True), node_with(other))
    assert decoder.plan() == [("close", closing)]
    assert decoder.plan(ROUTINE_PROBE_INTERVAL) == [("probe", other)]


def test_a_prefiller_that_begins_to_drain_is_not_linked_again():
    decoder = Decoder(node_with("P"))
    decoder.sees(node_with("P", draining=True))
    for _ in range(2):  # A restarted sidecar may hear of the close twice.
        decoder.reports("P", LINK_STATE_CLOSED)
    assert decoder.plan() == []


def test_decoders_spread_over_the_prefillers_and_the_ranks_of_one_choose_alike():
    planner = Decoder(*map(node_with, "STUVWXYZ"), max_links=1).planner
    for number in range(16):
        planner.on_reader(Reader(str(number), f"D{number // 2}", b"D", profile(CONSUMER)), [], 0)
    _, *chosen = (target for _, target in map(describe, planner.plan(0)))
    assert chosen[::2] == chosen[1::2]
    assert len(set(chosen)) > 3


def test_idle_links_give_way_only_to_a_producer_and_only_one_for_each():
    both = [node_with(f"both-{number}", BOTH) for number in range(3)]
    decoder = Decoder(*both, max_links=2)
    decoder.link_all()
    assert decoder.plan(IDLE_AFTER, probes=False) == []
    decoder.sees(*both, node_with("P"))
    assert [kind for kind, _ in decoder.plan(IDLE_AFTER, probes=False)] == ["close", "fetch"]


def test_a_link_that_a_restarted_sidecar_is_told_of_is_not_idle_yet():
    decoder = Decoder(node_with("P"), max_links=0)
    decoder.reports("P", LINK_STATE_READY, 1000)
    assert decoder.plan(1000 + IDLE_AFTER - 1, probes=False) == []
    assert decoder.plan(1000 + IDLE_AFTER, probes=False) == [("close", "P")]


def test_a_worker_that_closes_nothing_gets_twice_the_cap_of_links_and_no_more():
    decoder, linked = Decoder(max_links=2), []
    for number in range(6):
        decoder.sees(node_with(name := f"P{number}"))
        linked += [target for kind, target in decoder.plan() if kind == "fetch"]
        if name in linked:
            decoder.reports(name, LINK_STATE_FAILED)
    assert linked == ["P0", "P1", "P2", "P3"]
    decoder.reports("P0", LINK_STATE_CLOSED)
    assert decoder.plan() == [("fetch", "P5")]


def test_a_worker_that_has_exited_is_forgotten():
    decoder = Decoder(node_with("P"))
    reader = weakref.ref(decoder.planner.readers["session"])
    decoder.planner.on_exit("session")
    assert reader() is None


def test_a_failed_link_that_only_a_request_retries_stops_keeping_requests_away():
    decoder = Decoder(node_with("P", PRODUCER))
    decoder.planner.fed = True
    decoder.link_all()
    report = LinkReport(incarnation="P", state=LINK_STATE_FAILED, reason="x", awaits_request=True)
    decoder.planner.on_report("session", report, 0)
    for now, faults in (FIRST_RETRY, 1), (FIRST_RETRY + FORGET_AFTER, 0), (3600, 0):
        assert (decoder.plan(now), len(decoder.planner.faults(now))) == ([], faults)
    decoder.looks_up("P", 3600)
    assert decoder.plan(3600) == [("fetch", "P")]
