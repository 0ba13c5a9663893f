import ctypes

import msgspec
import pytest

from kvlink_connector.hold.answers import SWEEP_EVERY, Answers
from kvlink_connector.hold.worker import (
    DROP_NOTIFICATIONS_EVERY,
    NEVER_ASKED,
    SELDOM,
    SOONEST_LISTEN,
    HoldWorker,
)
from kvlink_connector.stock import Stock
from kvlink_connector.wire.fence import Grant
from kvlink_connector.wire.messages import UNFENCED, Done, Renew, StepOrders, StepReport
from kvlink_connector.wire.prefixes import Taken
from kvlink_connector.wire.push import Ask, Asks, Keys, Leg, Verb
from kvlink_connector.wire.ring import Rings
from rig.cores import OwnMemory

GRANT = Grant("lease", 3, b"sixteen bytes...")
CLEARED = bytes(16)
KEYS = Keys(b"own", b"transfer")
REQUEST = {"request"}


class Rank(HoldWorker):
    def __init__(self, stock_peers=False, pushes=False):
        self.memory, self.report, self.renewed = OwnMemory(), StepReport(), []
        parts = Stock(stock_peers), self.report, Answers(Rings(self.memory)) if pushes else None
        super().__init__(self.renewed.extend, self.memory, 4, *parts)
        self.follow(StepOrders(granted={"request": GRANT}))

    def hears(self, message, sender="reader", awaited=REQUEST, now=100):
        raw = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
        self.memory.inbox = {sender: [raw]}
        return self.take_released(awaited, now)

    @property
    def token(self):
        return ctypes.string_at(self.table.address + 16 * GRANT.slot, 16)


@pytest.fixture
def rank():
    return Rank()


def test_both_routes_together_give_one_completion_and_clear_the_token_first(rank):
    rank.follow(StepOrders(released=["request"]))
    assert rank.token == GRANT.token
    assert rank.hears(Done("lease", "D", 0, senders=1)) == REQUEST
    assert rank.token == CLEARED
    rank.follow(StepOrders(released=["request"]))
    rank.on_freed(REQUEST)
    assert (rank.take_released(REQUEST, 100), rank.report) == (set(), StepReport())


def test_the_ledgers_release_alone_frees_the_blocks(rank):
    rank.follow(StepOrders(released=["request"]))
    assert (rank.take_released(REQUEST, 100), rank.take_released(REQUEST, 100)) == (REQUEST, set())


def test_a_release_waits_until_vllm_awaits_it(rank):
    assert rank.hears(Done("lease", "D", 0, senders=1), awaited=()) == set()
    assert rank.take_released(REQUEST, 100) == REQUEST


def test_senders_count_once_and_within_one_attempt(rank):
    for sender, *attempt in ("a", "D", 0), ("a", "D", 0), ("b", "D", 1), ("b", "E", 0):
        assert rank.hears(Done("lease", *attempt, senders=2), sender) == set()
    assert rank.hears(Done("lease", "D", 0, senders=2), "b") == REQUEST


def test_a_repeated_request_id_is_not_freed_by_the_old_leases_notification(rank):
    new = Grant("new lease", GRANT.slot, b"another token...")
    rank.follow(StepOrders(revoked=["request"], granted={"request": new}))
    assert (rank.hears(Done("lease", "D", 0, senders=1)), rank.token) == (set(), new.token)


def test_a_lease_that_vllm_expires_loses_its_token(rank):
    rank.on_freed({"request", "never held"})
    assert (rank.token, rank.report) == (CLEARED, StepReport(expired=REQUEST))


def test_a_void_lease_fails_its_fence_and_still_ends_in_the_usual_way(rank):
    rank.void_all()
    assert (rank.token, rank.hears(Done("lease", "D", 0, senders=1))) == (CLEARED, REQUEST)


def test_a_renewal_reaches_vllm_and_names_its_claimants_to_the_scheduler(rank):
    assert rank.hears(Renew(["ended", "lease"], [("D", 0), ("D", 1)])) == set()
    assert rank.renewed == ["request"]
    assert ("lease", ("D", 1)) in rank.report.claimed


@pytest.mark.parametrize("raw", [b"", b"request:1", b"HB:request", b"\x92\xa4done\x01", b"\xc1"])
def test_a_foreign_notification_is_ignored(rank, raw):
    assert (rank.hears(raw), rank.renewed) == (set(), [])


def test_stock_decoders_are_heard_where_they_are_allowed():
    rank = Rank(stock_peers=True)
    for junk in b"request", b"request:0", b"other:1", b"\xff:1":
        assert rank.hears(junk) == set()
    rank.hears(b"HB:other,request")
    assert rank.renewed == ["request"]
    assert ("lease", (UNFENCED, 0)) in rank.report.claimed
    assert (rank.hears(b"request:2", "a"), rank.hears(b"request:2", "b")) == (set(), REQUEST)
    assert rank.report.read_unfenced == REQUEST


def test_with_no_lease_held_nixl_is_asked_only_now_and_then(rank):
    def is_asked(now):
        rank.hears(b"junk", now=now)
        return not rank.memory.inbox

    assert [is_asked(100), is_asked(100)] == [True, True]
    rank.on_freed(REQUEST)
    due = 100 + DROP_NOTIFICATIONS_EVERY
    assert [is_asked(due - 0.1), is_asked(due), is_asked(due)] == [False, True, False]


def test_a_rank_that_has_never_held_a_lease_drops_what_it_is_sent():
    memory = OwnMemory()
    memory.inbox = {"reader": [b"junk"]}
    assert HoldWorker(None, memory, 4, Stock(False), StepReport()).take_released((), 100) == set()
    assert memory.inbox == {}


def asks(serial, verb):
    return Asks(1, serial, 0, [Ask(verb, "D", 0, KEYS)])


def test_asks_are_answered_between_steps_and_the_step_hears_the_rest():
    rank = Rank(pushes=True)
    assert rank.on_legs({"request": Leg(KEYS, b"\x90", "lease")}, 100)
    pauses = [rank.listen(now) - now for now in (100, 100.16, 200)]
    assert pauses == pytest.approx([NEVER_ASKED, 0.02, SWEEP_EVERY])
    messages = asks(0, Verb.ASK), Renew(["lease"], [("E", 1)])
    rank.memory.inbox = {"reader": [*map(msgspec.msgpack.encode, messages)]}
    rank.listen(201)
    assert rank._answers._readers["reader"].heard == 201
    assert b"\x92\x00\x90" in rank.memory.buffers[0].raw
    assert (rank.report, rank.renewed) == (StepReport(), [])
    rank.take_released(REQUEST, 200)
    assert rank.report.take().claimed == {("lease", ("D", 0)), ("lease", ("E", 1))}
    rank.hears(asks(1, Verb.DROP), now=200)
    assert rank.report.take() == StepReport(given_up={("lease", ("D", 0))})
    rank.take_released(REQUEST, 200)
    assert not rank.report


@pytest.mark.parametrize(("size", "soon"), [(1, False), (100_000, True)])
def test_a_leg_that_was_asked_for_needs_listening_only_if_its_ring_is_full(size, soon):
    rank = Rank(pushes=True)
    rank.memory.inbox = {"reader": [msgspec.msgpack.encode(asks(0, Verb.ASK))]}
    assert rank.on_legs({"request": Leg(KEYS, msgspec.msgpack.encode("x" * size))}, 100) == soon


def test_a_rank_that_is_not_in_push_mode_ignores_asks(rank):
    assert (rank.hears(asks(0, Verb.ASK)), rank.listen(100)) == (set(), None)


def test_each_reader_and_each_leg_is_kept_apart():
    rank = Rank(pushes=True)
    rank.on_legs({name: Leg(KEYS, b"\x90", name) for name in "ab"}, 100)
    for serial, verb in enumerate([Verb.ASK, Verb.DROP]):
        for decoder in "DE":
            message = Asks(ord(decoder), serial, 0, [Ask(verb, decoder, 0, KEYS)])
            rank.hears(message, sender=decoder)
            assert rank.listen(100) == 100 + SOONEST_LISTEN
            assert rank._answers._readers[decoder].serial == serial + 1
    assert rank.report.given_up == rank.report.claimed == {("a", ("D", 0)), ("b", ("E", 0))}


def test_the_schedulers_renewals_reach_vllm_and_a_lopsided_one_does_no_harm(rank):
    rank.follow(StepOrders(renewed=["other"]))
    rank.hears(Renew(["lease"], []))
    assert rank.renewed == ["other", "request"]


def test_copied_blocks_are_reported_once_and_only_if_they_can_be_cached(rank):
    assert rank.take_taken() == []
    rank.hears(Taken([3, 0, 4]))
    rank.hears(Taken([1, 3]))
    assert (rank.take_taken(), rank.take_taken()) == ([3, 1], [])


def test_an_idle_rank_still_takes_its_notifications_now_and_then():
    rank = Rank(pushes=True)
    due = rank.listen_seldom(100)
    rank.memory.inbox = {"reader": [msgspec.msgpack.encode(Taken([1]))]}
    assert (due, rank.listen_seldom(100), rank.take_taken()) == (100 + SELDOM, due, [])
    assert (rank.listen_seldom(due), rank.take_taken()) == (due + SELDOM, [1])
