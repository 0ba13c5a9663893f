"""How a prefiller's rank pairs asks with legs. test_asks.py has the other end."""

import ctypes
from collections import defaultdict

import msgspec
import pytest

from kvlink_connector.hold.answers import (
    GIVEN_UP,
    MISMATCH_GRACE,
    OTHER_PROMPT,
    REMEMBER_FOR,
    SWEEP_EVERY,
    Answers,
)
from kvlink_connector.wire import ring
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.push import Ask, Asks, Keys, Leg, Posting, Verb
from rig.cores import OwnMemory

KEYS, OTHER = Keys(b"own", b"transfer"), Keys(b"other", b"transfer")
UNRELATED, WHOLE = Keys(b"unrelated", b"another"), Keys(b"transfer", b"transfer")
ASK, DROP, GIVE_UP = Verb


class Prefiller(Answers):
    """A posting is told by its run, and a refusal by its cause."""

    def __init__(self):
        self.memory, self.now, self.readers = OwnMemory(), 100.0, {}
        self.rings, self.serials = ring.Rings(self.memory), defaultdict(int)
        super().__init__(self.rings)

    def leg(self, name, run=1, keys=KEYS, finished=False, size=0):
        posting = msgspec.msgpack.encode(Posting(run, blocks=[[1] * size])) if run else b""
        self.on_leg(name, Leg(keys, posting, name * finished), self.now)

    def begin(self, sender):
        buffer = self.memory.register_host(ctypes.create_string_buffer(ring.BUFFER_BYTES))
        table = RemoteTable("P", 0, 0, rings=self.rings.address)
        self.readers[sender] = ring.RingReader(self.memory, table, buffer, len(self.memory.buffers))
        self.serials[sender] = 0

    def hears(self, *attempts, verb=ASK, keys=KEYS, sender="D"):
        """A sender's first letter is its decoder."""
        if sender not in self.readers:
            self.begin(sender)
        reader, asks = self.readers[sender], [Ask(verb, sender[0], n, keys) for n in attempts]
        self.on_asks(
            sender, Asks(reader.session, self.serials[sender], reader.read, asks), self.now
        )
        self.serials[sender] += 1

    def told(self, after=0.0, sender="D"):
        self.now += after
        self.advance(self.now)
        reader, messages = self.readers[sender], []
        for _ in range(3):
            reader.poll()
            reader.transfer.done()
            messages += reader.take()
        answers = (msgspec.msgpack.decode(raw, type=tuple[int, Posting]) for raw in messages)
        return [(attempt, posting.refusal or posting.run) for attempt, posting in answers]

    def reported(self, after=0.0):
        self.now += after
        self.advance(self.now)
        reports, self.claimed, self.given_up = (self.claimed, self.given_up), set(), set()
        return [sorted(f"{lease} {d}{n}" for lease, (d, n) in each) for each in reports]

    def is_empty(self):
        tables = self._legs, self._alike, self._waiting, self._never_taken, self._unwanted
        return not any((*tables, self._owing, *(each.asks for each in self._readers.values())))


@pytest.fixture
def prefiller(monkeypatch):
    monkeypatch.setattr(ring, "RINGS", 3)
    return Prefiller()


@pytest.mark.parametrize("asked_first", [True, False])
def test_an_ask_hears_of_each_change_once_and_claims_the_lease(prefiller, asked_first):
    for event in [lambda: prefiller.hears(5), lambda: prefiller.leg("a")][:: asked_first or -1]:
        event()
    assert (prefiller.told(), prefiller.told(), prefiller.reported()) == ([(5, 1)], [], [[], []])
    prefiller.leg("a", 2)
    prefiller.leg("a", 3, finished=True)
    assert (prefiller.told(), prefiller.reported()) == ([(5, 3)], [["a D5"], []])
    prefiller.leg("a", None)
    assert (prefiller.told(), prefiller.is_empty()) == ([], True)


def test_only_a_leg_that_nobody_has_asked_for_makes_an_ask_likely(prefiller):
    prefiller.hears(0)
    prefiller.leg("a")
    assert prefiller.last_news < 0
    prefiller.leg("b")
    assert prefiller.last_news == prefiller.now


def test_each_leg_of_a_repeated_transfer_has_one_taker_with_all_its_ranks(prefiller):
    prefiller.leg("a", 1, finished=True)
    prefiller.leg("b", 2)
    for sender, attempt in ("D", 0), ("E", 0), ("D rank", 0), ("D", 1):
        prefiller.hears(attempt, sender=sender)
    assert [prefiller.told(sender=each) for each in prefiller.readers] == [
        *([(0, 1)], [(0, 2)], [(0, 1)])
    ]
    prefiller.leg("c", 3)
    assert prefiller.told() == [(1, 3)]


def test_an_ask_that_comes_again_finds_its_own_leg_before_a_free_one(prefiller):
    prefiller.leg("a", 1)
    prefiller.leg("b", 2)
    prefiller.hears(0, 1)
    prefiller.hears(0, verb=DROP)
    prefiller.begin("D")
    prefiller.hears(1)
    assert prefiller.told() == [(1, 2)]
    prefiller.hears(1)
    prefiller.leg("b", 3, finished=True)
    prefiller.leg("b", None)
    assert prefiller.told() == [(1, 3)]


@pytest.mark.parametrize("retried", [False, True])
def test_an_aborted_leg_refuses_its_ask_unless_a_retry_has_overtaken_it(prefiller, retried):
    prefiller.hears(0)
    prefiller.leg("a")
    if retried:
        prefiller.leg("retry", 2)
    prefiller.leg("a", None)
    assert (prefiller.told(), prefiller.is_empty()) == (
        [(0, 2 if retried else GIVEN_UP)],
        not retried,
    )


@pytest.mark.parametrize("verb", [DROP, GIVE_UP])
@pytest.mark.parametrize("finished", [False, True])
def test_a_leg_that_is_given_up_is_reported_once_it_has_a_lease(prefiller, verb, finished):
    prefiller.hears(0)
    prefiller.leg("a", finished=finished)
    prefiller.told()
    for _ in range(2):  # By each rank.
        prefiller.hears(0, verb=verb)
    assert prefiller.reported()[1] == ["a D0"] * finished
    if not finished:
        prefiller.leg("a", finished=True)
        assert (prefiller.reported(), prefiller.told()) == ([[], ["a D0"]], [])
    prefiller.leg("a", None)
    assert prefiller.is_empty()


def test_a_decoders_retry_takes_over_the_leg_and_a_late_word_of_the_first_changes_nothing(
    prefiller,
):
    prefiller.leg("a", finished=True)
    prefiller.hears(0, 1)
    prefiller.hears(0, verb=GIVE_UP)
    assert (prefiller.told(), prefiller.reported()) == (
        [(0, 1), (1, 1)],
        [["a D0", "a D1"], ["a D0"]],
    )
    prefiller.hears(0, verb=GIVE_UP, sender="D rank")
    prefiller.hears(2)
    assert (prefiller.reported(), prefiller.told()) == ([[], []], [])


@pytest.mark.parametrize(
    ("verb", "keys", "after", "given_up"),
    [
        (GIVE_UP, KEYS, 0, ["a D0"]),
        (GIVE_UP, WHOLE, REMEMBER_FOR - 1, ["a D0", "b D0", "c D0"]),
        (GIVE_UP, WHOLE, REMEMBER_FOR, []),
        (DROP, KEYS, 0, []),
    ],
)
def test_legs_that_come_after_their_ask_was_given_up(prefiller, verb, keys, after, given_up):
    prefiller.hears(0, verb=verb, keys=keys)
    for name, own in ("a", KEYS), ("b", KEYS), ("c", OTHER), ("d", UNRELATED):
        prefiller.leg(name, keys=own, finished=True)
    assert (prefiller.reported(after), prefiller.reported(SWEEP_EVERY)) == (
        [[], given_up],
        [[], []],
    )


def test_legs_are_looked_over_only_now_and_then(prefiller):
    prefiller.leg("a", finished=True)
    prefiller.reported()
    prefiller.hears(0, verb=GIVE_UP, keys=WHOLE)
    assert [prefiller.reported(SWEEP_EVERY / 2)[1] for _ in range(2)] == [[], ["a D0"]]


@pytest.mark.parametrize("later", ["ask", "leg"])
def test_a_finished_leg_with_another_prompt_refuses_the_ask_after_a_grace(prefiller, later):
    events = [lambda: prefiller.leg("a", keys=OTHER, finished=True), lambda: prefiller.hears(0)]
    prefiller.hears(1, keys=UNRELATED)
    prefiller.leg("a", keys=OTHER)
    for event in events[:: 1 if later == "ask" else -1]:
        prefiller.now += 1
        event()
    assert (prefiller.told(MISMATCH_GRACE - 0.5), prefiller.told(0.5)) == ([], [(0, OTHER_PROMPT)])
    assert prefiller.reported() == [[], ["a D0"]]


@pytest.mark.parametrize("state", ["taken", "running"])
def test_another_prompt_of_a_list_refuses_nothing(prefiller, state):
    prefiller.hears(0)
    if state == "taken":
        prefiller.hears(0, keys=OTHER, sender="E")
    prefiller.leg("a", keys=OTHER, finished=state == "taken")
    assert prefiller.told(2 * MISMATCH_GRACE) == []


@pytest.mark.parametrize(
    ("ended_ago", "comes_again", "told"),
    [(0, False, [(0, GIVEN_UP)]), (0, True, []), (REMEMBER_FOR - MISMATCH_GRACE, False, [])],
)
def test_an_ask_for_a_leg_that_has_ended_unasked(prefiller, ended_ago, comes_again, told):
    prefiller.leg("a", None)
    prefiller.now += ended_ago
    if comes_again:
        prefiller.leg("again", finished=True)
        prefiller.hears(0, sender="E")
    prefiller.hears(0)
    prefiller.hears(1, keys=UNRELATED)
    assert (prefiller.told(MISMATCH_GRACE - 0.5), prefiller.told(0.5)) == ([], told)


def test_long_tickets_wait_for_the_reader_and_hold_up_no_other(prefiller):
    prefiller.hears(*range(30))
    prefiller.hears(0, keys=OTHER, sender="E")
    prefiller.now += 1
    for number in range(30):
        prefiller.leg(str(number), number + 1, finished=True, size=20_000)
    prefiller.leg("other", keys=OTHER)
    told = prefiller.told()
    assert (len(told), prefiller.told(sender="E"), prefiller.is_behind) == (1, [(0, 1)], True)
    while prefiller.is_behind:
        prefiller.hears()
        told += prefiller.told(1)
    assert (told, prefiller.last_news) == ([(n, n + 1) for n in range(30)], prefiller.now - 2)


def test_a_lost_message_closes_the_ring_but_its_successors_can_still_give_up(prefiller):
    prefiller.leg("a", finished=True)
    prefiller.hears(0, 1)
    prefiller.serials["D"] += 1
    prefiller.hears(2)
    prefiller.hears(0, verb=DROP)
    assert (prefiller.reported(), len(prefiller.rings.free)) == ([["a D0"], ["a D0"]], 3)
    prefiller.leg("a", None)
    assert prefiller.is_empty()


@pytest.mark.parametrize("state", ["idle", "asking", "owed"])
def test_a_silent_reader_keeps_its_ring_only_if_it_costs_nothing(prefiller, state):
    prefiller.hears(*[0] * (state != "idle"))
    if state == "owed":
        prefiller.leg("a", finished=True, size=100_000)
    prefiller.told(REMEMBER_FOR - 1)
    assert not prefiller.readers["D"].lost
    prefiller.told(1)
    assert (prefiller.readers["D"].lost, prefiller.is_behind) == (state != "idle", False)


def test_with_no_ring_free_the_longest_idle_reader_gives_way(prefiller):
    for sender in "ABCBD":
        prefiller.now += 1
        prefiller.hears(*[0] * (sender == "A"), sender=sender)
    assert sorted(prefiller._readers) == ["A", "B", "D"]
    prefiller.leg("a", finished=True)  # A is owed its answer.
    for sender in "BDE":
        prefiller.hears(1, keys=OTHER, sender=sender)
    assert sorted(prefiller._readers) == ["A", "B", "D"]


def test_an_ask_that_has_its_leg_is_no_longer_among_those_that_wait(prefiller):
    prefiller.hears(0)
    prefiller.leg("a")
    prefiller.leg("b", keys=OTHER, finished=True)
    assert prefiller.told(2 * MISMATCH_GRACE) == [(0, 1)]
