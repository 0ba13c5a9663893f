import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlink_proto.v1.engine_pb2 import Lease
from kvlink_proto.v1.lease_pb2 import (
    CAUSE_ABORTED,
    CAUSE_DECODER_GONE,
    CAUSE_READ,
    CAUSE_READ_FAILED,
    OUTCOME_ABORTED,
    OUTCOME_DONE,
    OUTCOME_FAILED,
    OUTCOME_REJECTED,
    Notice,
    Report,
)
from kvlink_sidecar.core import ledger as module
from kvlink_sidecar.core.ledger import GRACE, DueRelease, Ledger

KEY = ("P", "lease")
LEASE = Lease(lease_id="lease", request_id="request")


def claim(decoder="D"):
    return Notice(prefiller="P", lease_id="lease", decoder=decoder)


def report(outcome, decoder="D"):
    notice = claim(decoder)
    notice.report.CopyFrom(Report(outcome=outcome))
    return notice


def ledger_after(*notices):
    ledger = Ledger()
    ledger.on_held("P", LEASE, 0)
    for notice in notices:
        ledger.on_notice(notice, 0)
    return ledger


@pytest.mark.parametrize(
    ("outcome", "cause"), [(OUTCOME_FAILED, CAUSE_READ_FAILED), (OUTCOME_ABORTED, CAUSE_ABORTED)]
)
def test_a_failure_or_an_abort_releases_only_after_the_report_and_a_grace(outcome, cause):
    ledger = ledger_after(claim())
    assert ledger.take_due(10) == []
    ledger.on_notice(report(outcome), 10)
    ledger.on_notice(report(outcome), 10 + GRACE / 2)  # A repeat does not prolong the grace.
    assert ledger.take_due(10 + GRACE / 2) == []
    assert ledger.take_due(10 + GRACE) == [DueRelease(KEY, cause)]


def test_a_retry_within_the_grace_keeps_the_lease_and_a_late_claim_does_not():
    assert ledger_after(report(OUTCOME_FAILED), claim("other")).take_due(1000) == []
    late = ledger_after(report(OUTCOME_FAILED), claim())
    assert late.take_due(GRACE) == [DueRelease(KEY, CAUSE_READ_FAILED)]


def test_a_rejection_releases_at_once_unless_another_request_has_a_claim():
    assert ledger_after(report(OUTCOME_REJECTED)).take_due(0) == [DueRelease(KEY, CAUSE_ABORTED)]
    assert ledger_after(claim("other"), report(OUTCOME_REJECTED)).take_due(1000) == []


def test_only_the_claimants_exit_releases():
    ledger = ledger_after(claim())
    ledger.on_retired(frozenset({"other"}), 0)
    assert ledger.take_due(10) == []
    ledger.on_retired(frozenset({"D"}), 10)
    assert ledger.take_due(10 + GRACE) == [DueRelease(KEY, CAUSE_DECODER_GONE)]


@given(st.permutations(["held", "claim", "exit"]))
def test_a_claimants_exit_releases_whichever_news_comes_first(events):
    ledger = Ledger()
    steps = {
        "held": lambda: ledger.on_held("P", LEASE, 0),
        "claim": lambda: ledger.on_notice(claim(), 0),
        "exit": lambda: ledger.on_retired(frozenset({"D"}), 0),
    }
    for event in events:
        steps[event]()
    assert ledger.take_due(GRACE) == [DueRelease(KEY, CAUSE_DECODER_GONE)]


def test_a_release_that_the_scheduler_missed_comes_again_with_its_replay():
    ledger = ledger_after(report(OUTCOME_DONE))
    assert ledger.take_due(0) == [DueRelease(KEY, CAUSE_READ)]
    ledger.on_replay("P", [LEASE], 1)
    assert ledger.take_due(1) == [DueRelease(KEY, CAUSE_READ)]
    ledger.on_replay("P", [], 2)
    assert (ledger.take_due(2), list(ledger.leases())) == ([], [])


def test_notices_for_unknown_leases_are_kept_within_bounds(monkeypatch):
    monkeypatch.setattr(module, "MAX_EARLY_NOTICES", 1)
    crowded, aged = Ledger(), Ledger()
    for ledger in (crowded, aged):
        ledger.on_notice(report(OUTCOME_DONE), 0)
    crowded.on_notice(Notice(prefiller="P", lease_id="another"), 0)
    aged.take_due(module.EARLY_NOTICE_TTL)
    for ledger in (crowded, aged):
        ledger.on_held("P", LEASE, 100)
        assert ledger.take_due(100) == []


def test_a_late_notice_does_not_crowd_out_an_early_one(monkeypatch):
    monkeypatch.setattr(module, "MAX_EARLY_NOTICES", 1)
    ledger = Ledger()
    ledger.on_notice(report(OUTCOME_DONE), 0)
    ledger.on_freed("P", "another")
    ledger.on_notice(Notice(prefiller="P", lease_id="another"), 0)
    ledger.on_held("P", LEASE, 0)
    assert ledger.take_due(0) == [DueRelease(KEY, CAUSE_READ)]


def test_a_lease_that_ended_before_it_was_listed_leaves_nothing_behind():
    ledger = Ledger()
    ledger.on_notice(report(OUTCOME_FAILED), 0)
    ledger.on_freed("P", "lease")
    assert ledger.take_due(GRACE) == []


def test_more_news_of_exits_does_not_prolong_a_grace():
    ledger = ledger_after()
    ledger.on_retired(frozenset({"D"}), 10)
    ledger.on_retired(frozenset({"D", "other"}), 11)
    ledger.on_notice(claim(), 11)
    assert ledger.take_due(10 + GRACE) == [DueRelease(KEY, CAUSE_DECODER_GONE)]


def test_a_report_that_comes_while_the_scheduler_is_away_counts_when_it_is_back():
    ledger = ledger_after()
    ledger.on_replay("P", [], 0)
    ledger.on_notice(report(OUTCOME_DONE), 0)
    ledger.on_replay("P", [LEASE], 0)
    assert ledger.take_due(0) == [DueRelease(KEY, CAUSE_READ)]


@given(st.permutations(["held", "claim", "claim", "report", "report"]))
def test_in_any_order_one_release_comes_and_only_after_the_report(events):
    ledger, releases = Ledger(), []
    for position, event in enumerate(events):
        if event == "held":
            ledger.on_held("P", LEASE, 0)
        else:
            ledger.on_notice(claim() if event == "claim" else report(OUTCOME_DONE), 0)
        releases += ledger.take_due(0)
        whole = {"held", "report"} <= set(events[: position + 1])
        assert releases == ([DueRelease(KEY, CAUSE_READ)] if whole else [])


def test_a_read_is_final():
    ledger = ledger_after(claim("other"), claim("third"), report(OUTCOME_DONE))
    ledger.on_running({"other"})
    ledger.on_notice(report(OUTCOME_FAILED, decoder="other"), 0)
    ledger.on_notice(report(OUTCOME_FAILED, decoder="third"), 0)
    assert ledger.take_due(0) == [DueRelease(KEY, CAUSE_READ)]


def test_news_of_a_running_decoder_does_not_revive_an_attempt_that_failed():
    ledger = ledger_after(report(OUTCOME_FAILED))
    ledger.on_running({"D"})
    assert ledger.take_due(GRACE) == [DueRelease(KEY, CAUSE_READ_FAILED)]


def test_a_decoders_return_counts_also_before_its_lease_is_known():
    ledger = Ledger()
    ledger.on_retired(frozenset({"D"}), 0)
    ledger.on_notice(claim(), 0)
    ledger.on_retired(frozenset(), 1)
    ledger.on_running({"D"})
    ledger.on_held("P", LEASE, 1)
    assert (ledger.take_due(1000), list(ledger.leases())) == ([], [("P", "request", True)])


def test_a_claim_revives_an_attempt_whose_decoder_is_no_longer_shown_as_retired():
    ledger = ledger_after(claim())
    ledger.on_retired(frozenset({"D"}), 0)
    ledger.on_retired(frozenset(), 1)
    ledger.on_notice(claim(), 1)
    assert ledger.take_due(1000) == []


@given(st.permutations(["replay", "claim", "exit"]))
def test_an_exit_releases_nothing_before_its_grace_has_run(events):
    ledger = Ledger()
    steps = {
        "replay": lambda: ledger.on_replay("P", [LEASE], 10),
        "claim": lambda: ledger.on_notice(claim(), 10),
        "exit": lambda: ledger.on_retired(frozenset({"D"}), 10),
    }
    for event in events:
        steps[event]()
        assert ledger.take_due(10) == []
    assert ledger.take_due(10 + GRACE) == [DueRelease(KEY, CAUSE_DECODER_GONE)]


def test_attempts_past_the_limit_are_dropped_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(module, "MAX_ATTEMPTS", 2)
    ledger = ledger_after(claim(), claim("second"), claim("third"), report(OUTCOME_DONE))
    assert ledger.attempts(KEY) == [("D", 0), ("second", 0)]
    assert ledger.take_due(0) == [DueRelease(KEY, CAUSE_READ)]


def read(ledger, lease_id, now=0):
    notice = report(OUTCOME_DONE)
    notice.lease_id = lease_id
    ledger.on_notice(notice, now)


def known_as_read(ledger, now=0):
    ledger.on_replay("P", [Lease(lease_id=lease_id) for lease_id in "abc"], now)
    return {release.key[1] for release in ledger.take_due(now)}


@pytest.mark.parametrize(("limit", "age"), [(2, 2), (3, module.EARLY_NOTICE_TTL)])
def test_the_oldest_early_notice_goes_first(monkeypatch, limit, age):
    monkeypatch.setattr(module, "MAX_EARLY_NOTICES", limit)
    ledger = Ledger()
    for now, lease_id in enumerate("abc", 100):
        read(ledger, lease_id, now)
    ledger.take_due(100 + age)
    assert known_as_read(ledger, 100 + age) == {"b", "c"}


def test_the_lease_that_was_freed_first_is_forgotten_first(monkeypatch):
    monkeypatch.setattr(module, "MAX_FREED", 2)
    ledger = Ledger()
    for lease_id in "abc":
        ledger.on_freed("P", lease_id)
    for lease_id in "abc":
        read(ledger, lease_id)
    assert known_as_read(ledger) == {"a"}


def test_the_count_has_all_leases_and_those_with_a_live_attempt():
    ledger = ledger_after(claim())
    ledger.on_held("P", Lease(lease_id="other"), 0)
    assert ledger.count() == (2, 1)
    ledger.on_notice(report(OUTCOME_FAILED), 0)
    assert ledger.count() == (2, 0)
