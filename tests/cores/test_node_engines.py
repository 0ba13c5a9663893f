"""An engine's start, drain and exit, through all the cores of a node."""

from kvlink_proto.metrics import LEASE_RELEASES
from kvlink_proto.v1.admin_pb2 import LoadInfo
from kvlink_proto.v1.engine_pb2 import LoadReport, Series, Totals
from kvlink_sidecar.core import totals
from kvlink_sidecar.core.agents import RETIRED_FOR
from kvlink_sidecar.core.node import Tell, WarmUp
from rig.nodes import Host


def test_only_a_worker_without_a_name_is_assigned_one():
    host = Host()
    host.attach_worker("named")
    host.attach_worker("P", agent_name="")
    assert [(session, order.agent_name) for session, order in host.orders("assignment")] == [
        ("P worker", "node/P/pp0-tp0/P worker")
    ]


def test_only_a_starting_engine_is_warmed_up():
    host = Host()
    host.start("started")
    host.start("P", warm_up_seconds=30)
    assert host.actions(WarmUp) == [WarmUp("P scheduler", "P", 30)]


def test_the_record_follows_each_change_and_shows_a_former_life_for_a_while():
    host = Host()

    def sizes(now):
        host.node.tick(now)
        host.node.advance(now)
        return len(host.node.gossip.record.workers), len(host.node.gossip.record.engines)

    host.attach_worker("P")
    assert sizes(0) == (1, 0)
    host.attach_scheduler("P")
    assert sizes(0) == (1, 1)
    host.attach_worker("P", now=10, payload=b"new weights")
    host.attach_scheduler("P", now=10, incarnation="next")
    assert (sizes(10 + RETIRED_FOR - 1), sizes(10 + RETIRED_FOR)) == ((2, 2), (1, 1))


def test_the_log_tells_of_other_nodes_and_of_all_engines():
    here, there = Host("here"), Host("there")
    here.start("P")
    here.hear_of(there)
    assert here.actions(Tell) == [Tell("node there: alive"), Tell("engine P (P): ready")]


def test_a_drain_is_ordered_until_every_process_of_the_engine_has_taken_it():
    host = Host()
    host.start("P")
    host.start("other")
    assert host.node.drain("P", True) == {"P": False}
    assert host.orders("drain") == [("P worker", True), ("P scheduler", True)]
    host.attach_worker("P", draining=True)
    assert host.node.drain("P", True) == {"P": False}
    assert host.orders("drain") == [("P scheduler", True)]
    assert host.node.drain("", False) == {"P": False, "other": True}
    assert host.orders("drain") == [("P worker", False)]


def test_a_worker_that_attaches_before_its_scheduler_does_not_pass_for_drained():
    host = Host()
    host.attach_worker("P")
    host.node.advance(0)
    assert host.node.schedulers_of("P") is None
    host.attach_scheduler("P")
    assert host.node.schedulers_of("P") == {"P": "node"}


def test_a_drain_looks_for_the_leases_on_the_node_of_the_scheduler():
    here, there = Host("here"), Host("there")
    here.start("other")
    here.attach_worker("P")
    there.attach_scheduler("P")
    here.hear_of(there)
    here.node.advance(0)
    assert here.node.schedulers_of("P") == {"P": "there"}


def test_each_process_has_its_own_totals_which_are_folded_away_after_its_exit(monkeypatch):
    monkeypatch.setattr(totals, "MAX_DEPARTED", 0)
    host = Host()

    def expired(session, count, now):
        series = Series(metric=LEASE_RELEASES.name, labels=["expired"], values=[count])
        host.tell(session, now, totals=Totals(series=[series]))

    expired("first", 1, 0)
    expired("first", 3, 10)
    host.node.on_exit("first", 10)
    expired("first", 10, 20)
    expired("second", 100, 20)
    assert host.node.totals.by_label(LEASE_RELEASES.name)["expired"] == 113
    assert host.node.totals.lately(LEASE_RELEASES.name, 609) == {"expired": 2}
    assert not host.node.totals.lately(LEASE_RELEASES.name, 610)


def test_only_a_scheduler_s_loads_are_kept_and_under_its_engine_s_id():
    host = Host()
    host.start("D")
    for session in "D worker", "D scheduler":
        host.tell(session, 10, totals=Totals(loads=[LoadReport(request_id=session, age_seconds=1)]))
    assert host.node.loads.find("", 9, 12) == [
        LoadInfo(request_id="D scheduler", decoder="D", node="node", age_seconds=3)
    ]


def test_a_session_s_farewell_does_not_excuse_its_next_life_s_crash():
    host = Host()
    host.start("P", says_farewell=True)
    host.tell("P scheduler", farewell="")
    host.node.on_exit("P scheduler", 0)
    host.attach_scheduler("P", incarnation="next", says_farewell=True)
    host.node.on_exit("P scheduler", 0)
    assert [each.ending.crashed for each in host.node.agents.engines()] == [False, True]


def test_the_revision_changes_with_a_node_that_has_no_engine():
    here, there = Host("here"), Host("there")
    here.node.advance(0)
    before = here.node.revision
    here.hear_of(there)
    here.node.advance(0)
    assert here.node.revision != before


def test_a_worker_s_want_of_protection_is_kept_for_the_doctor():
    (host := Host()).attach_worker("P", unprotected="its UCX is unknown")
    assert host.node.planner.readers["P worker"].unprotected == "its UCX is unknown"
