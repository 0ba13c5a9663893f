from kvlink_proto.v1.admin_pb2 import NODE_STATE_DEAD
from kvlink_proto.v1.engine_pb2 import (
    LINK_STATE_CLOSED,
    LINK_STATE_FAILED,
    LINK_STATE_READY,
    LINK_STATE_STALLED,
    LinkReport,
    Lookup,
)
from kvlink_sidecar.core.directory import Directory
from kvlink_sidecar.core.planner import (
    FIRST_RETRY,
    IDLE_AFTER,
    PROBE_INTERVAL,
    ROUTINE_PROBE_INTERVAL,
    Fetch,
    Planner,
    Reader,
)
from rig.records import BOTH, CONSUMER, node_with, profile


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

    def reports(self, target, state, now=0):
        self.planner.on_report("session", LinkReport(incarnation=target, state=state), now)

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
    decoder.reports("P", LINK_STATE_FAILED)
    assert decoder.plan(1000) == [("close", "P")]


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


def test_past_the_cap_the_link_that_has_been_idle_longest_closes():
    decoder = Decoder(*map(node_with, "ABC"), max_links=2)
    busy, idle = decoder.link_all()
    (extra,) = set("ABC") - {busy, idle}
    decoder.looks_up(extra, 1)
    assert decoder.link_all(1) == [extra]
    decoder.planner.on_used("session", busy, 2)
    assert decoder.plan(IDLE_AFTER - 1, probes=False) == []
    assert decoder.plan(1000, probes=False) == [("close", idle)]
    decoder.reports(idle, LINK_STATE_CLOSED)
    assert decoder.plan(2000, probes=False) == []
