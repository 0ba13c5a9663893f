"""A node's own engines reach its directory at once, and gossip within a budget."""

from hypothesis import given
from hypothesis import strategies as st

from kvlink_sidecar.core.gossip.protocol import TICK
from kvlink_sidecar.core.publisher import BURST, ENTRIES_A_SECOND
from rig.nodes import Host


def test_each_change_of_an_ordinary_node_is_published_at_once():
    host = Host()
    for number in range(16):
        host.start(f"P{number}")
        host.node.advance(0)
        assert len(host.node.gossip.record.engines) == number + 1


def test_many_engines_that_start_in_a_row_share_records_and_are_all_published():
    host, records, count = Host(), {}, 500
    for number in range(count):
        host.start(f"P{number}", now=(now := number / count))
        host.node.advance(now)
        assert len(host.node.directory.engines) == number + 1
        records[host.node.gossip.record.version] = 2 * len(host.node.gossip.record.engines)
    assert 1 <= sum(records.values()) / ENTRIES_A_SECOND <= 1 + BURST + 2 * count / ENTRIES_A_SECOND
    host.node.advance(1 + 2 * TICK)
    assert len(host.node.gossip.record.engines) == count


STEPS = "attach_worker", "new_payload", "attach_scheduler", "new_life", "worker", "scheduler", ""


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.sampled_from("PQ"), st.booleans())))
def test_a_node_and_its_peers_see_the_same_engines(steps):
    host, peer, now = Host(), Host("peer"), 0
    for step, name, advance in steps:
        now += 10
        if step in ("worker", "scheduler"):
            host.node.on_exit(f"{name} {step}", now)
        elif step == "new_payload":
            host.attach_worker(name, now=now, payload=f"{name} again".encode())
        elif step == "new_life":
            host.attach_scheduler(name, now=now, incarnation=f"{name} again")
        elif step:
            getattr(host, step)(name, now=now)
        host.node.tick(now)
        if advance:
            host.node.advance(now)
    peer.hear_of(host, now)
    peer.node.advance(now)
    ours, theirs = host.node.directory, peer.node.directory
    assert (ours.engines, ours.retired) == (theirs.engines, theirs.retired)
    assert ours.unclaimed() == theirs.unclaimed()
