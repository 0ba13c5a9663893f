"""What `doctor` and /targets make of nodes that have stopped or died, and of an empty offer."""

import pytest

from kvlink_proto.v1.admin_pb2 import LinkInfo
from kvlink_proto.v1.engine_pb2 import LINK_STATE_STALLED
from kvlink_proto.v1.peer_pb2 import Accusation
from kvlink_proto.v1.serving_pb2 import FeedReport, Standing
from kvlink_sidecar.core.gossip.members import stamp_of
from kvlink_sidecar.doctor.links import of_links
from kvlink_sidecar.doctor.members import of_absent
from kvlink_sidecar.doctor.usefulness import of_feeds
from kvlink_sidecar.observe.absence import Absence
from kvlink_sidecar.observe.targets import targets
from rig.nodes import Host
from rig.records import CONSUMER, PRODUCER


def pod(name, *engines, addressed=True):
    """An engine's role is by its first letter, and its API is at its name."""
    host = Host(name)
    host.node.gossip.record.metrics_address = f"{name}:2"
    for engine in engines:
        host.start(engine, PRODUCER if engine[0] == "P" else CONSUMER)
        host.node.agents.schedulers[f"{engine} scheduler"].http_address = f"{engine}:8" * addressed
    return host


def report(*offered, decided=True, **left_out):
    standings = {
        f"{name}:8": Standing(role="prefill" if name[0] == "P" else "decode", reason=reason)
        for name, reason in (dict.fromkeys(offered, "") | left_out).items()
    }
    return FeedReport(router="smg", engines=standings, decided=decided)


class Site:
    """A node with the engines P and D, which hears of the others."""

    def __init__(self, *offered):
        self.host = pod("here", "P", "D")
        self.node = self.host.node
        if offered:
            self.node.feeds.on_report(report(*offered), 0)

    def sees(self, other, fate=""):
        self.host.hear_of(other)
        if fate == "stop":
            other.node.gossip.leave()
            self.host.hear_of(other)
        elif fate == "die":
            self.node.gossip.members.accuse(Accusation(stamp=stamp_of(other.node.gossip.record)), 0)
            self.node.gossip.members.expire(10)
        self.node.advance(10)
        return self

    def faults(self, *answering):
        return {found.check: found.cause for found in of_absent(Absence(self.node), answering)}

    def targets(self):
        return {t["targets"][0]: t["labels"]["__meta_kvlink_node"] for t in targets(self.node)}


def test_a_stopped_sidecar_is_a_fault_and_a_target_while_its_engine_answers():
    site = Site().sees(pod("there", "P2"), "stop")
    assert (
        "'there' was stopped, and left these engines running: P2" in site.faults("P2:8")["stopped"]
    )
    assert site.targets().items() >= {"there:2": "there", "P2:8": "there"}.items()
    assert site.faults() == {}


def test_an_engine_that_a_feed_offers_or_that_cannot_be_asked_counts_as_running():
    assert list(Site("P2").sees(pod("there", "P2"), "stop").faults()) == ["stopped"]
    site = Site().sees(pod("there", "P2", addressed=False), "stop")
    assert list(site.faults()) == ["stopped"]


def test_a_sidecar_that_is_stopped_after_its_engine_is_neither():
    there = pod("there", "P2")
    for session in "P2 worker", "P2 scheduler":
        there.node.on_exit(session, 0)
    site = Site().sees(there, "stop")
    assert (site.faults("P2:8"), "there:2" in site.targets()) == ({}, False)


def test_an_address_that_a_new_pod_has_taken_says_nothing_of_the_old_one():
    successor = pod("new", "P3")
    successor.node.agents.schedulers["P3 scheduler"].http_address = "P2:8"
    for first in "old", "new":
        site, pods = Site("P", "D", "P2"), [(pod("old", "P2"), "stop"), (successor, "")]
        for seen in pods if first == "old" else pods[::-1]:
            site.sees(*seen)
        assert (site.faults("P2:8"), site.targets()["P2:8"]) == ({}, "new")


def test_a_pod_that_has_vanished_is_no_fault_and_nor_is_the_link_to_it():
    site = Site("P", "D").sees(pod("gone", "P2"), "die")
    assert site.faults() == {}
    stalled = {"decoder": "D", "state": LINK_STATE_STALLED, "probe_seconds": 1}
    links = [LinkInfo(prefiller=name, **stalled) for name in ("P", "P2")]
    assert [f.prefiller for f in of_links(links, Absence(site.node).left_to_feeds())] == ["P"]
    unfed = Site().sees(pod("gone", "P2"), "die")
    assert Absence(unfed.node).left_to_feeds() == set()


@pytest.mark.parametrize("why", ["no feed", "it answers", "it is offered", "its model's last"])
def test_a_dead_node_stays_a_fault_while_it_may_be_missed(why):
    gone = pod("gone", "P2")
    if why == "its model's last":
        gone.node.agents.schedulers["P2 scheduler"].served_model = "other"
    offered = {"no feed": (), "it is offered": ("P", "D", "P2")}.get(why, ("P", "D"))
    site = Site(*offered).sees(gone, "die")
    answering = ["P2:8"] * (why == "it answers")
    assert site.faults(*answering) == {"nodes": "these nodes have died or are cut off: gone"}
    assert "gone:2" in site.targets()


def test_a_dead_node_that_had_no_engine_was_no_part_of_a_scale_down():
    site = Site("P", "D").sees(pod("router"), "die")
    assert (list(site.faults()), "router:2" in site.targets()) == (["nodes"], True)


def test_losing_most_of_a_large_fleet_at_once_is_a_fault():
    site = Site("P", "D")
    for number in range(49):
        site.sees(pod(f"well-{number}", f"D{number}"))
    for number in range(50):
        site.sees(pod(f"gone-{number}", f"P{number}"), "die")
    assert site.faults() == {}
    site.sees(pod("gone-last", "P-last"), "die")
    assert site.faults()["nodes"].endswith(" and 41 more")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (report("P", "D", P2="it is draining"), None),
        (report(decided=False), None),
        (report(), "offers no engine"),
        (
            report("D", P="it is draining"),
            "offers no prefiller. It leaves out P:8 (it is draining)",
        ),
    ],
)
def test_a_feed_that_offers_no_engine_of_a_role_is_a_fault_at_once(given, cause):
    node = Site("P", "D").node  # Another feed, which serves, does not hide it.
    given.id = "second"
    node.feeds.on_report(given, 0)
    found = [(finding.check, finding.cause) for finding in of_feeds(node, 0)]
    assert found == ([("serving", f"the feed for smg {cause}")] if cause else [])
