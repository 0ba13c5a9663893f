"""Leases, through all the cores of a node."""

import pytest

from kvlink_proto.metrics import LEASE_RELEASES
from kvlink_proto.v1.admin_pb2 import LEASE_STATE_CLAIMED, LEASE_STATE_HELD
from kvlink_proto.v1.engine_pb2 import AttemptName, Lease, Release
from kvlink_proto.v1.lease_pb2 import (
    CAUSE_ABORTED,
    CAUSE_DECODER_GONE,
    CAUSE_READ,
    CAUSE_READ_FAILED,
    OUTCOME_DONE,
    OUTCOME_FAILED,
    OUTCOME_REJECTED,
    Notice,
    Report,
)
from kvlink_sidecar.core.agents import RETIRED_FOR
from kvlink_sidecar.core.ledger import GRACE
from kvlink_sidecar.core.node import Forward
from kvlink_sidecar.observe import listings
from rig.nodes import Host
from rig.records import CONSUMER

LEASE = Lease(lease_id="lease", request_id="request")


def notice(outcome=None, decoder="D", attempt=7):
    report = outcome and Report(outcome=outcome)
    return Notice(prefiller="P", lease_id="lease", decoder=decoder, attempt=attempt, report=report)


@pytest.fixture
def host():
    """A prefiller whose one lease a decoder on the same node has claimed."""
    host = Host()
    host.start("P")
    host.start("D", CONSUMER)
    host.node.advance(0)
    host.tell("P scheduler", held=LEASE)
    host.tell("D scheduler", notice=notice())
    return host


def causes(host, now):
    return [release.cause for _, release in host.orders("release", now)]


def states(host):
    return [row.state for row in listings.leases(host.node)]


def lose_stream(host, session, now):
    host.node.on_exit(session, now)
    assert causes(host, now) == []


@pytest.mark.parametrize("process", ["scheduler", "worker"])
def test_a_decoder_that_is_back_within_the_grace_keeps_its_leases(host, process):
    lose_stream(host, f"D {process}", 10)
    back = 10 + GRACE / 2
    host.start("D", CONSUMER, back)
    host.tell("D scheduler", back, notice=notice())  # This outruns the news of its return.
    assert causes(host, back) == causes(host, 1000) == []
    assert states(host) == [LEASE_STATE_CLAIMED]
    host.tell("D worker", 1000, notice=notice(OUTCOME_DONE))
    assert causes(host, 1000) == [CAUSE_READ]


def test_a_decoder_that_came_back_and_then_exits_loses_its_leases(host):
    lose_stream(host, "D scheduler", 10)
    host.start("D", CONSUMER, 11)
    assert causes(host, 11) == []
    lose_stream(host, "D scheduler", 20)
    assert causes(host, 20 + GRACE) == [CAUSE_DECODER_GONE]


def test_a_read_counts_also_while_its_decoder_is_retired(host):
    lose_stream(host, "D scheduler", 10)
    host.tell("D worker", 11, notice=notice(OUTCOME_DONE))
    assert causes(host, 11) == [CAUSE_READ]


def test_a_retired_decoders_claims_do_not_prolong_the_grace(host):
    lose_stream(host, "D worker", 10)
    host.tell("D scheduler", 11, notice=notice())
    assert causes(host, 10 + GRACE) == [CAUSE_DECODER_GONE]


@pytest.mark.parametrize("process", ["scheduler", "worker"])
def test_a_retirement_that_is_no_longer_shown_is_not_a_return(host, process):
    lose_stream(host, f"D {process}", 10)
    host.node.tick(10 + RETIRED_FOR)
    assert causes(host, 10 + RETIRED_FOR) == [CAUSE_DECODER_GONE]
    assert states(host) == [LEASE_STATE_HELD]


def test_a_release_names_every_attempt_that_the_ledger_knows_of(host):
    host.tell("D worker", notice=notice(OUTCOME_FAILED, attempt=8))
    lose_stream(host, "D scheduler", 0)
    heard = [AttemptName(decoder="D", attempt=number) for number in (7, 8)]
    release = Release(lease_id="lease", cause=CAUSE_DECODER_GONE, heard=heard)
    assert host.orders("release", GRACE) == [("P scheduler", release)]


@pytest.fixture
def ignored(host):
    """The scheduler has ignored a release, for an attempt that it heard of only over NIXL."""
    host.tell("D worker", notice=notice(OUTCOME_FAILED))
    assert causes(host, GRACE) == [CAUSE_READ_FAILED]
    return host


def test_an_ignored_release_leaves_the_lease_held_until_the_scheduler_frees_it(ignored):
    ignored.tell("D scheduler", 10, notice=notice())
    assert causes(ignored, 1000) == []
    assert states(ignored) == [LEASE_STATE_HELD]
    assert listings.lease_counts(ignored.node)["P"] == 1
    assert not any(ignored.node.totals.by_label(LEASE_RELEASES.name).values())
    ignored.tell("P scheduler", 1000, freed="lease")
    assert (states(ignored), listings.lease_counts(ignored.node)["P"]) == ([], 0)


@pytest.mark.parametrize(
    ("outcome", "cause"), [(OUTCOME_DONE, CAUSE_READ), (OUTCOME_FAILED, CAUSE_READ_FAILED)]
)
def test_after_an_ignored_release_the_other_attempt_can_still_end_the_lease(
    ignored, outcome, cause
):
    ignored.node.ledger.on_notice(notice(decoder="retry"), 10)
    assert (causes(ignored, 100), states(ignored)) == ([], [LEASE_STATE_CLAIMED])
    ignored.node.ledger.on_notice(notice(outcome, decoder="retry"), 100)
    ((_, release),) = ignored.orders("release", 100 + GRACE)
    assert (release.cause, [name.decoder for name in release.heard]) == (cause, ["D", "retry"])


def test_a_schedulers_exit_takes_its_leases_out_of_the_ledger(host):
    host.tell("D worker", notice=notice(OUTCOME_FAILED))
    host.node.on_exit("P scheduler", 1)
    assert (causes(host, 1000), states(host)) == ([], [])


def test_a_new_incarnation_has_only_the_leases_that_it_states(host):
    host.attach_scheduler("P", incarnation="next", leases=[Lease(lease_id="a", request_id="new")])
    assert list(host.node.ledger.leases()) == [("next", "new", False)]


def test_a_scheduler_that_repeats_its_state_keeps_the_claims(host):
    host.attach_scheduler("P", leases=[LEASE])
    assert states(host) == [LEASE_STATE_CLAIMED]


@pytest.mark.parametrize("replayed", [False, True])
def test_the_grace_runs_from_a_claimants_exit_though_the_lease_was_known_later(host, replayed):
    host.attach_scheduler("P")
    lose_stream(host, "D scheduler", 10)
    if replayed:
        host.attach_scheduler("P", now=11, leases=[LEASE])
    else:
        host.tell("P scheduler", 11, held=LEASE)
    host.tell("P scheduler", 11, notice=notice())
    assert (causes(host, 11), causes(host, 10 + GRACE)) == ([], [CAUSE_DECODER_GONE])


@pytest.mark.parametrize(
    ("outcome", "due"), [(OUTCOME_REJECTED, [CAUSE_ABORTED]), (OUTCOME_DONE, [])]
)
def test_only_bad_news_is_passed_on_before_the_scheduler_has_listed_the_lease(outcome, due):
    host = Host()
    host.start("P")
    host.node.advance(0)
    host.tell("D scheduler", notice=notice(outcome))
    assert causes(host, 0) == due


def test_a_release_for_a_scheduler_that_is_away_waits_for_its_return():
    host = Host()
    host.node.ledger.on_notice(notice(OUTCOME_REJECTED), 0)
    assert causes(host, 0) == []
    host.start("P", leases=[LEASE])
    assert causes(host, 1) == [CAUSE_ABORTED]


def test_a_notice_follows_its_hint_until_gossip_knows_better_and_stops_at_a_retirement():
    here, there = Host("here"), Host("there")
    hinted = Notice(prefiller="P", node_hint="hinted")

    def route(notice):
        here.node.advance(0)
        here.tell("D worker", notice=notice)
        return here.actions(Forward)

    assert route(Notice(prefiller="a stock engine")) == []
    assert route(hinted) == [Forward("hinted", hinted)]
    there.start("P")
    here.hear_of(there)
    assert route(hinted) == [Forward("there", hinted)]
    assert (here.node.address_of("there"), here.node.address_of("hinted")) == ("there:1", None)
    there.node.on_exit("P scheduler", 0)
    here.hear_of(there)
    assert route(hinted) == []


def test_a_claim_that_renews_reaches_the_scheduler_while_its_attempt_is_open(host):
    renewal = notice()
    renewal.renews = True
    assert host.orders("renew", 0) == []
    host.tell("D scheduler", notice=renewal)
    assert (host.orders("renew", 0), host.orders("renew", 0)) == ([("P scheduler", "lease")], [])
    host.tell("D scheduler", notice=notice(OUTCOME_FAILED))
    host.tell("D scheduler", notice=renewal)
    assert host.orders("renew", 0) == []
