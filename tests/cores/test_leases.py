import pytest

from kvlink_connector.hold.leases import Leases
from kvlink_connector.wire.messages import StepOrders, StepReport
from kvlink_proto.metrics import LEASE_RELEASES, UNFENCED_READS
from kvlink_proto.v1.engine_pb2 import Event, Lease, Release
from kvlink_proto.v1.lease_pb2 import (
    CAUSE_ABORTED,
    CAUSE_DECODER_GONE,
    CAUSE_READ,
    OUTCOME_ABORTED,
    Notice,
)
from rig.cores import Outlet


class Prefiller(Leases):
    def __init__(self):
        super().__init__(2, outlet := Outlet())
        self.events, self.counts = outlet.batch, outlet.tally

    def step(self, *scheduled):
        self.fill(orders := StepOrders(), scheduled)
        return orders

    def lease(self, request_id="request"):
        grant = self.step(request_id).granted[request_id]
        self.hold(request_id, grant)
        return grant.lease_id

    def release(self, lease_id, cause, *heard):
        names = [{"decoder": decoder, "attempt": number} for decoder, number in heard]
        self.on_release(Release(lease_id=lease_id, cause=cause, heard=names))
        return self.step().released


@pytest.fixture
def leases():
    return Prefiller()


def test_the_held_share_counts_a_shared_block_once_and_ends_with_the_leases():
    leases = Leases(10, Outlet())
    leases.fill(orders := StepOrders(), ["a", "b"])
    leases.hold("a", orders.granted["a"], [[1, 2], [3]])
    leases.hold("b", orders.granted["b"], [[1, 2], [4]])
    assert leases.held_share() == 0.4
    leases.on_freed("a")
    assert leases.held_share() == 0.3
    leases.on_freed("b")
    assert leases.held_share() == 0


def test_each_request_gets_its_own_slot_and_token_once(leases):
    a, b = leases.step("a", "b").granted.values()
    assert ({a.slot, b.slot}, len(a.token), len(a.lease_id)) == ({0, 1}, 16, 32)
    assert (a.token != b.token, a.lease_id != b.lease_id) == (True, True)
    assert (leases.step("a", "b"), leases.grant_of("a")) == (StepOrders(), a)


@pytest.mark.parametrize("end", ["revoke", "on_freed"])
def test_a_slot_is_returned_and_goes_to_a_request_that_had_none(leases, end):
    granted = leases.step("a", "b", "c").granted
    assert (list(granted), leases.grant_of("c")) == (["a", "b"], None)
    getattr(leases, end)("a")
    assert leases.step("c").granted["c"].slot == granted["a"].slot
    assert leases.grant_of("a") is None


def test_the_workers_hear_once_of_each_request_that_ends_without_a_lease(leases):
    assert leases.step("a", "b", "no slot").revoked == []
    for request_id in "a", "a", "no slot", "never scheduled":
        leases.revoke(request_id)
    assert (leases.step().revoked, leases.step().revoked) == (["a", "no slot"], [])


def test_the_sidecar_hears_of_a_lease_from_its_start_to_its_end(leases):
    lease_id = leases.lease("odd \ud800")
    lease = Lease(lease_id=lease_id, request_id="odd ?")
    assert (leases.held(), leases.events()) == ([lease], [Event(held=lease)])
    for _ in range(2):
        leases.on_freed("odd \ud800")
    assert (leases.events(), leases.held()) == ([Event(freed=lease_id)], [])
    assert (leases.counts.of(LEASE_RELEASES), leases.counts.of(UNFENCED_READS)) == ({"read": 1}, {})


def test_a_lease_that_ends_within_a_batch_is_never_listed(leases):
    lease_id = leases.lease()
    leases.on_report(StepReport(claimed={(lease_id, ("D", 1))}))
    leases.on_freed("request")
    assert (leases.events(), leases.take_claims("P")) == ([Event(freed=lease_id)], [])


def test_claims_that_came_over_nixl_are_passed_on_while_they_are_repeated(leases):
    lease_id = leases.lease()
    claim = Event(notice=Notice(prefiller="P", lease_id=lease_id, decoder="D", attempt=1))
    for _ in range(2):
        leases.on_report(StepReport(claimed={(lease_id, ("D", 1))}))
        assert (leases.take_claims("P"), leases.take_claims("P")) == ([claim], [])
    assert leases.release(lease_id, CAUSE_ABORTED, ("other", 0)) == []


def test_a_lease_is_counted_under_the_first_cause_of_its_end(leases):
    first = leases.lease("released")
    leases.lease("expired")
    assert leases.release(first, CAUSE_DECODER_GONE) == ["released"]
    leases.release(first, CAUSE_READ)
    leases.on_report(
        StepReport(expired={"released", "expired", "unknown"}, read_unfenced={"expired"})
    )
    leases.on_freed("released")
    leases.on_freed("expired")
    assert leases.counts.of(LEASE_RELEASES) == {"decoder_gone": 1, "expired": 1}
    assert leases.counts.of(UNFENCED_READS) == {"prefiller": 1}


def test_word_of_a_lease_that_is_not_held_is_dropped(leases):
    grant = leases.step("computing").granted["computing"]
    leases.on_report(StepReport(expired={"computing"}, claimed={(grant.lease_id, ("D", 0))}))
    assert leases.release(grant.lease_id, CAUSE_READ) == []


@pytest.mark.parametrize(
    ("cause", "heard", "freed"),
    [
        (CAUSE_ABORTED, [("D1", 0)], False),
        (CAUSE_ABORTED, [("D1", 0), ("D2", 0)], False),
        (CAUSE_ABORTED, [("D1", 0), ("D2", 1)], True),
        (CAUSE_READ, [("D1", 0)], True),
        (CAUSE_ABORTED, [], True),  # A released sidecar names none.
    ],
)
def test_a_lease_outlives_a_release_that_did_not_know_of_its_claimant(leases, cause, heard, freed):
    lease_id = leases.lease()
    leases.on_report(StepReport(claimed={(lease_id, ("D2", 1))}))
    assert leases.release(lease_id, cause, *heard) == ["request"] * freed


def test_all_leases_can_be_released_at_once(leases):
    leases.lease("a")
    leases.lease("b")
    leases.release_all()
    assert leases.step().released == ["a", "b"]
    leases.on_freed("a")
    assert leases.counts.of(LEASE_RELEASES) == {"aborted": 1}


def test_what_was_computed_is_void_until_the_request_ends_or_begins_anew(leases):
    granted = leases.step("a", "b").granted
    leases.void(["a", "later"])
    assert [leases.is_void(each) for each in ("a", "b", "later")] == [True, False, False]
    leases.begin_anew("b")
    assert leases.step() == StepOrders()
    leases.void()
    leases.begin_anew("a")
    assert (leases.is_void("a"), leases.is_void("b")) == (False, True)
    assert (leases.step().granted, leases.step().granted) == ({"a": granted["a"]}, {})
    leases.revoke("b")
    assert not leases.is_void("b")


@pytest.mark.parametrize("stalled", [True, False])
def test_a_renewal_from_the_sidecar_counts_unless_leases_have_stalled_the_engine(leases, stalled):
    for lease_id in leases.lease(), leases.lease("freed"), "unknown":
        leases.on_renewal(lease_id)
    leases.on_freed("freed")
    leases.fill(orders := StepOrders(), [], stalled)
    assert (orders.renewed, leases.step().renewed) == ([] if stalled else ["request"], [])


def test_an_ask_that_was_taken_back_goes_to_the_ledger_as_an_abort():
    Leases(1, outlet := Outlet()).on_given_up([("lease", ("D", 7))], "P")
    notice = Notice(prefiller="P", lease_id="lease", decoder="D", attempt=7)
    notice.report.outcome = OUTCOME_ABORTED
    assert outlet.urgent == [Event(notice=notice)]


def test_a_lease_whose_offer_has_failed_half_way_is_not_held():
    leases = Leases(1, Outlet())
    leases.fill(orders := StepOrders(), ["request"])
    leases.hold("request", orders.granted["request"])
    leases.revoke("request")
    assert leases.count == 0


def test_an_engine_is_not_stalled_unless_it_says_so():
    leases = Leases(1, Outlet())
    leases.fill(orders := StepOrders(), ["request"])
    leases.hold("request", grant := orders.granted["request"])
    leases.on_renewal(grant.lease_id)
    leases.fill(orders := StepOrders(), [])
    assert orders.renewed == ["request"]


def test_a_lease_for_a_turn_that_never_comes_is_unused_and_not_expired(leases):
    came, _ = map(leases.lease, turns := ("came", "never came"))
    for request_id in turns:
        leases.mark_for_next_turn(request_id)
    leases.release(came, CAUSE_READ)
    leases.on_report(StepReport(expired={"never came"}))
    for request_id in turns:
        leases.on_freed(request_id)
    assert leases.counts.of(LEASE_RELEASES) == {"read": 1, "unused": 1}
