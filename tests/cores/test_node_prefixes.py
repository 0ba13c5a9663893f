"""Summaries of caches, through all the cores of a node."""

import pytest

from kvlink_proto.v1.engine_pb2 import LINK_STATE_READY, LINK_STATE_STALLED, LinkReport, Summary
from rig.nodes import Host
from rig.records import REPLICA


@pytest.fixture
def host():
    """Has the replica R, and knows of S on another node."""
    here, there = Host("here"), Host("there")
    here.start("R", REPLICA)
    there.start("S", REPLICA)
    here.hear_of(there)
    here.node.advance(0)
    return here


def summary(incarnation):
    return Summary(incarnation=incarnation, whole=True, added=b"8 bytes.")


def kept(host):
    host.node.advance(0)
    return [each.incarnation for each in host.node.summaries.news({}, ["R", "S"])]


def test_only_an_engine_s_own_scheduler_says_what_it_has_cached(host):
    host.tell("R worker", summary=summary("R"))
    host.tell("R scheduler", summary=summary("S"))
    assert (kept(host), host.node.has_new_summaries) == ([], False)
    host.tell("R scheduler", summary=summary("R"))
    assert (kept(host), host.node.has_new_summaries) == (["R"], True)
    host.node.on_exit("R scheduler", 0)
    assert kept(host) == []


def test_a_peer_s_summary_is_kept_while_the_link_to_it_is_ready(host):
    assert (Host().node.holders, host.node.holders) == ({}, {"R scheduler": set()})
    host.tell("R worker", link=LinkReport(incarnation="S", state=LINK_STATE_READY))
    host.node.summaries.add(summary("S"))
    assert (kept(host), host.node.holders) == (["S"], {"R scheduler": {"S"}})
    host.tell("R worker", link=LinkReport(incarnation="S", state=LINK_STATE_STALLED))
    assert (kept(host), host.node.holders) == ([], {"R scheduler": set()})
