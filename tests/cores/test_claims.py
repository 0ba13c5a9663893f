from dataclasses import replace

import pytest

from kvlink_connector.hold.leases import Leases
from kvlink_connector.load.claims import (
    LINGER,
    LINK_EVERY,
    MAX_SPENT,
    RENEW_EVERY,
    RENEWALS_A_SECOND,
    REPLAYED,
    VOIDED,
    Claims,
)
from kvlink_connector.stock import Stock
from kvlink_connector.wire.messages import Renew, StepOrders, StepReport
from kvlink_connector.wire.source import Attempt
from kvlink_proto.metrics import READS, UNFENCED_READS
from kvlink_proto.v1.engine_pb2 import LOAD_RESULT_STALE, Lease, Release
from kvlink_proto.v1.lease_pb2 import (
    CAUSE_ABORTED,
    OUTCOME_ABORTED,
    OUTCOME_DONE,
    OUTCOME_FAILED,
    OUTCOME_REJECTED,
    Notice,
    Report,
)
from kvlink_sidecar.core.ledger import GRACE, Ledger
from rig.cores import PREFILLER, STOCK_PARAMS, Outlet, checked, issued

SOURCE = checked(issued())
STOCK = Stock(allowed=True).read_params(STOCK_PARAMS)


class Decoder(Claims):
    def __init__(self, name="D"):
        super().__init__(outlet := Outlet())
        self.outlet, self.counts, self.decoder = outlet, outlet.tally, name

    def said(self):
        """The notices that have left at once, and those of the next batch."""
        return [[e.notice for e in events] for events in (self.outlet.urgent, self.outlet.batch())]

    def unsent(self, now, paused=False):
        return [event.notice for event in self.unsent_claims(now, paused)]

    def step(self, now=0):
        return self.take_orders(now)

    def begin(self, request_id, source=SOURCE, shared=False, loads=True):
        assert self.claim(request_id, source, shared)
        self.commit(request_id)
        self.dispatch(request_id, loads)
        return self._orders.attempts.pop(request_id)


def notice(attempt=0, outcome=None):
    return Notice(
        prefiller=PREFILLER,
        node_hint="node",
        lease_id=SOURCE.lease,
        decoder="D",
        attempt=attempt,
        report=outcome and Report(outcome=outcome),
    )


@pytest.fixture
def claims():
    return Decoder()


@pytest.mark.parametrize("loads", [True, False])
def test_a_good_read_sends_nothing_but_a_report_in_the_next_batch(claims, loads):
    claims.begin("request", loads=loads)
    claims.on_loaded("request", failed=False)
    claims.on_finished("request", aborted=False)
    assert (claims.said(), bool(claims)) == ([[], [notice(0, OUTCOME_DONE)]], False)
    assert (claims.unsent(0), claims.step()) == ([], StepOrders())
    assert claims.counts.of(READS) == ({"ok": 1} if loads else {})
    assert claims.counts.of(UNFENCED_READS) == {}


def test_a_claim_goes_to_the_sidecar_only_while_no_step_carries_it(claims):
    claims.begin("first")
    assert claims.unsent(100) == [notice(0)]
    claims.step(100)
    claims.claim("second", replace(SOURCE, lease="another"))
    assert [each.attempt for each in claims.unsent(100 + 2 * RENEW_EVERY - 0.01)] == [1]
    assert [each.attempt for each in claims.unsent(100 + 2 * RENEW_EVERY)] == [0, 1]


def test_an_engine_that_does_not_step_renews_its_leases_only_if_it_is_paused(claims):
    claims.claim("request", SOURCE)
    assert [claims.unsent(100, paused)[0].renews for paused in (True, False)] == [True, False]


def test_a_request_is_to_load_and_needs_a_link_until_vllm_has_queued_its_read(claims):
    claims.claim("request", SOURCE)
    claims.step(100)
    claims.claim("stock", STOCK)
    needed = [claims.step(100 + after).needed for after in (0, LINK_EVERY - 1, LINK_EVERY)]
    assert (claims.to_load("request"), needed) == (
        SOURCE,
        [{STOCK.peer}, set(), {SOURCE.peer, STOCK.peer}],
    )
    claims.commit("request")
    assert (claims.to_load("request"), claims.step(200).needed) == (None, {STOCK.peer})
    assert (claims.to_load("another"), bool(claims)) == (None, True)


@pytest.mark.parametrize("aborted", [True, False])
def test_an_end_before_the_claim_has_left_still_frees_the_lease(claims, aborted):
    claims.claim("request", SOURCE)
    claims.on_finished("request", aborted)
    assert (claims.said(), claims.step()) == ([[notice(0, OUTCOME_ABORTED)], []], StepOrders())
    ledger = Ledger()
    ledger.on_held(PREFILLER, Lease(lease_id=SOURCE.lease), 0)
    ledger.on_notice(claims.outlet.urgent[0].notice, 0)
    assert [release.cause for release in ledger.take_due(GRACE)] == [CAUSE_ABORTED]
    assert claims.claim("retry", SOURCE)


@pytest.mark.parametrize("aborted", [True, False])
def test_a_request_that_ends_after_vllm_has_queued_its_read_is_given_up_once(claims, aborted):
    claims.claim("request", SOURCE)
    claims.commit("request")
    claims.on_finished("request", aborted)
    reported = [[notice(0, OUTCOME_ABORTED if aborted else OUTCOME_FAILED)], []]
    claims.dispatch("request", loads=True)
    assert [*claims.step().attempts] == ["request"]
    assert (claims.said(), claims.unsent(100), claims.step()) == (reported, [], StepOrders())
    claims.on_loaded("request", failed=not aborted)
    assert (claims.said(), bool(claims)) == (reported, False)
    assert claims.counts.of(READS) == ({} if aborted else {"failed": 1})
    assert claims.begin("retry").number == 1


def test_an_aborted_read_that_succeeds_leaves_the_lease_to_a_retry(claims):
    claims.begin("request")
    claims.on_finished("request", aborted=True)
    claims.on_loaded("request", failed=False)
    assert (claims.said()[1], claims.claim("retry", SOURCE)) == ([], True)


def test_of_two_siblings_one_loads_and_the_other_waits_for_it(claims):
    assert [claims.claim(each, SOURCE) for each in ("first", "second", "third")] == [1, 0, 0]
    assert (claims.waits_for_sibling("first"), claims.waits_for_sibling("second")) == (False, True)
    claims.on_finished("third", aborted=True)
    assert not claims.waits_for_sibling("third")
    claims.on_loaded("first", failed=False)
    assert (claims.waits_for_sibling("second"), claims.to_load("second")) == (False, None)


def test_a_retry_loads_while_the_aborted_read_is_open(claims):
    claims.begin("request")
    claims.on_finished("request", aborted=True)
    assert claims.begin("retry").number == 1
    claims.on_stale("request")  # The retry's read has freed the lease.
    claims.on_loaded("retry", failed=False)
    claims.on_loaded("request", failed=True)
    assert claims.said() == [[notice(0, OUTCOME_ABORTED)], [notice(1, OUTCOME_DONE)]]
    assert (claims.counts.of(READS), bool(claims)) == ({"ok": 1}, False)


@pytest.mark.parametrize("reading", [True, False])
def test_a_retry_that_overtakes_the_abort_takes_over_the_claim(claims, reading):
    claims.begin("request") if reading else claims.claim("request", SOURCE)
    claims.claim("unrelated", other := replace(SOURCE, lease="other"))
    assert not any([claims.claim("retry", SOURCE), claims.claim("sibling", SOURCE)])
    claims.claim("unrelated sibling", other)
    claims.on_finished("request", aborted=True)
    assert (claims.to_load("retry"), claims.waits_for_sibling("retry")) == (SOURCE, False)
    claims.on_loaded("request", failed=False)
    assert all(map(claims.waits_for_sibling, ["sibling", "unrelated sibling"]))


def test_after_a_failed_read_its_siblings_compute_and_take_over_nothing_later(claims):
    claims.begin("request")
    claims.claim("sibling", SOURCE)
    claims.on_loaded("request", failed=True)
    claims.begin("retry")
    claims.on_finished("retry", aborted=True)
    assert (claims.waits_for_sibling("sibling"), "sibling" in claims) == (False, False)


@pytest.mark.parametrize("loads", [True, False])
def test_a_lease_that_was_given_back_is_not_read_again(claims, loads):
    claims.begin("request", loads=loads)
    claims.on_loaded("request", failed=False)
    assert not claims.claim("replay", SOURCE)
    assert (claims.counts.of(READS)["stale"], claims.needs_steps) == (1, False)


def test_only_the_latest_leases_are_remembered_as_spent(claims):
    sources = [replace(SOURCE, lease=str(number)) for number in range(MAX_SPENT + 1)]
    for source in sources:
        claims.begin("request", source, loads=False)
    assert [claims.claim("replay", source) for source in sources[:2]] == [True, False]


def test_a_failed_read_is_counted_by_its_cause_and_can_be_tried_again(claims):
    claims.on_stale("unknown")
    for stale in False, True, True:
        claims.begin("request")
        if stale:
            claims.on_stale("request")
        claims.on_loaded("request", failed=True)
    assert claims.said() == [[notice(number, OUTCOME_FAILED) for number in range(3)], []]
    assert claims.counts.of(READS) == {"failed": 1, "stale": 2}


def test_a_shared_lease_is_given_back_a_while_after_its_last_reader(claims):
    claims.begin("first", shared=True)
    claims.on_loaded("first", failed=False)
    assert claims.step(0).given_back == claims.step(LINGER / 2).given_back == []
    late, _ = claims.begin("late", shared=True), claims.begin("failing", shared=True)
    claims.on_loaded("late", failed=False)
    assert claims.step(5).given_back == claims.step(10).given_back == []
    claims.on_loaded("failing", failed=True)
    assert (claims.step(10).given_back, claims.needs_steps) == ([late], False)
    assert not claims.claim("replay", SOURCE, shared=True)


def test_a_shared_lease_lingers_from_the_step_after_its_read(claims):
    attempt = claims.begin("request", shared=True, loads=False)
    assert (claims.step(20).given_back, claims.needs_steps, claims.said()) == ([], True, [[], []])
    assert claims.step(20 + LINGER).given_back == [attempt]
    assert claims.said() == [[], [notice(0, OUTCOME_DONE)]]


def test_a_declined_lease_is_reported_with_its_outcome(claims):
    claims.decline(SOURCE, OUTCOME_FAILED)
    assert (claims.said(), claims.step()) == ([[notice(0, OUTCOME_FAILED)], []], StepOrders())


def test_a_stock_lease_is_given_back_unread_only_if_nobody_can_want_it(claims):
    claims.decline(STOCK, OUTCOME_FAILED)
    assert claims.step() == StepOrders()
    claims.decline(STOCK, OUTCOME_REJECTED)
    assert claims.step().given_back == [Attempt(STOCK, "D", 0)]
    claims.claim("request", STOCK)
    claims.decline(STOCK, OUTCOME_REJECTED)
    assert (claims.step().given_back, claims.said(), claims.unsent(100)) == ([], [[], []], [])


def test_a_good_read_with_no_fence_is_counted(claims):
    for failed in True, True, False:
        claims.begin("request", STOCK)
        claims.on_loaded("request", failed)
    assert claims.counts.of(UNFENCED_READS) == {"decoder": 1}


def test_a_claim_is_renewed_in_its_first_step_and_then_with_all_others(claims):
    def renewed(now):
        return claims.step(now).renewals.get(PREFILLER)

    assert renewed(99.9) is None
    claims.begin("first")
    assert renewed(100) == Renew([SOURCE.lease], [("D", 0)], "node")
    claims.claim("waiting", replace(SOURCE, lease="waiting"))
    claims.begin("reading", replace(SOURCE, lease="reading"))
    assert renewed(100.1) == Renew(["waiting", "reading"], [("D", 1), ("D", 2)], "node")
    assert renewed(100.2) is None
    assert renewed(100 + RENEW_EVERY).lease_ids == [SOURCE.lease, "waiting", "reading"]


def test_a_retry_that_queues_on_a_decoder_with_no_sidecar_keeps_its_lease():
    leases, ledger = Leases(1, Outlet()), Ledger()
    leases.fill(orders := StepOrders(), ["request"])
    leases.hold("request", grant := orders.granted["request"])
    ledger.on_held(PREFILLER, *leases.held(), 0)
    source, first, second = checked(issued(grant=grant)), Decoder("D1"), Decoder("D2")

    first.claim("request", source)
    first.on_finished("request", aborted=True)
    ledger.on_notice(*first.said()[0], 0)
    second.claim("retry", source)  # The ledger has not heard of it when the grace ends.
    renewal = second.step().renewals[PREFILLER]
    leases.on_report(
        StepReport(claimed=set(zip(renewal.lease_ids, renewal.claimants, strict=True)))
    )

    (due,) = ledger.take_due(GRACE)
    heard = [{"decoder": name, "attempt": number} for name, number in ledger.attempts(due.key)]
    leases.on_release(Release(lease_id=grant.lease_id, cause=due.cause, heard=heard))
    leases.fill(orders := StepOrders(), [])
    assert orders.released == []


def test_a_finished_request_has_its_claim_until_its_read_has_ended():
    decoder = Decoder()
    decoder.begin("r")
    decoder.on_finished("r", aborted=False)
    assert "r" in decoder
    decoder.on_loaded("r", failed=True)
    assert "r" not in decoder


@pytest.mark.parametrize(("longest", "gap"), [(5, 2), (1, 1), (0, RENEW_EVERY)])
def test_a_long_queue_is_renewed_less_often_but_in_time(longest, gap):
    claims = Claims(Outlet(), longest)
    for number in range(2 * RENEWALS_A_SECOND):
        claims.claim(str(number), replace(SOURCE, lease=str(number)))
    renewed = [bool(claims.take_orders(100 + after).renewals) for after in (0, gap - 0.1, gap)]
    assert renewed == [True, False, True]


@pytest.mark.parametrize("source", [SOURCE, STOCK])
def test_a_lease_that_is_renounced_is_freed_at_once_and_its_request_loads_nothing(claims, source):
    claims.claim("request", source)
    claims.renounce("request", "why")
    assert (claims.to_load("request"), claims.counts.take().loads[0].request_id) == (
        None,
        "request",
    )
    orders, fenced = claims.step(100), source is SOURCE
    assert (orders.given_back, orders.renewals) == ([Attempt(STOCK, "D", 0)] * (not fenced), {})
    claims.commit("request")
    claims.dispatch("request", loads=False)
    assert claims.said() == [[notice(0, OUTCOME_REJECTED)] * fenced, []]
    assert claims.counts.of(READS) == {"refused": 1}


def test_a_stale_read_and_a_replay_are_told_with_their_request_and_prefiller(claims):
    for request_id, stale in ("late", True), ("good", False):
        claims.begin(request_id)
        if stale:
            claims.on_stale(request_id)
        claims.on_loaded(request_id, failed=stale)
    claims.claim("replay", SOURCE)
    told = [(e.request_id, e.prefiller, e.result, e.cause) for e in claims.counts.take().loads]
    stale = "P", LOAD_RESULT_STALE
    assert told == [("late", *stale, VOIDED), ("replay", *stale, REPLAYED)]


def test_each_reader_of_a_shared_lease_loads_what_its_own_params_were_checked_for(claims):
    claims.begin("first", shared=True)
    assert claims.begin("second", own := replace(SOURCE, tokens=2), shared=True).source == own


def test_a_renounced_claim_holds_up_neither_a_shared_lease_nor_a_sibling(claims):
    claims.claim("queued", SOURCE, shared=True)
    read = claims.begin("read", shared=True)
    claims.claim("follows", SOURCE)
    claims.on_loaded("read", failed=False)
    claims.renounce("queued", "why")
    assert (claims.released_siblings, "follows" in claims) == (["follows"], False)
    assert [claims.step(now).given_back for now in (100, 100 + LINGER)] == [[], [read]]
