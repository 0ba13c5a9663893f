"""The board, and what a prefiller's scheduler posts on it."""

import ctypes
import random

import msgspec
import pytest

from kvlink_connector.hold.postings import Postings, Running
from kvlink_connector.wire import board as module
from kvlink_connector.wire.board import BUCKET_ENTRIES, BUCKETS, Board, Look, Posting, Scratch
from kvlink_connector.wire.digest import Content
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.push import keys_of
from rig.cores import CONTENT, OwnMemory, issued

KEYS = keys_of("request", {}, CONTENT)
SIZES = 4, 0
BLOCKS = [10, 11, 12, 13], [20]


def key(number):
    return number.to_bytes(16)


def message(run, blocks=0):
    return msgspec.msgpack.encode(Posting(run, blocks=[[run] * blocks]))


class Small(Board):
    def __init__(self, room=1000):
        self.memory = OwnMemory()
        super().__init__(self.memory, module._MESSAGES + room)
        self.scratch, self.seen = Scratch(self.memory), {}

    def look(self, *keys):
        return Look(self.scratch, RemoteTable("P", 0, 0, board=self.address), keys, self.seen)

    def runs(self, *keys):
        look = self.look(*keys)
        assert look.done()
        self.seen = look.seen
        return {at: seen.posting and seen.posting.run for at, seen in look.seen.items()}


def test_a_message_is_fetched_once_and_its_withdrawal_shows():
    board = Small()
    assert board.post(key(1), message(7))
    assert board.runs(key(1), key(2)) == board.runs(key(1)) == {key(1): 7}
    assert len(board.memory.reads) == 3
    board.post(key(1), b"")
    assert (board.runs(key(1)), len(board.memory.buffers)) == ({key(1): None}, 2)


def test_a_full_bucket_takes_a_key_only_in_place_of_a_withdrawn_one():
    board, (late, *keys) = Small(), [key(1 + n * BUCKETS) for n in range(BUCKET_ENTRIES + 1)]
    assert all(board.post(each, message(1)) for each in keys)
    assert not board.post(late, message(2))
    board.post(keys[3], b"")
    assert board.post(late, message(2))
    assert board.runs(late, *keys) == dict.fromkeys({*keys} - {keys[3]}, 1) | {late: 2}


def test_a_message_with_no_room_withdraws_its_key_and_spares_the_others():
    board = Small()
    for number in 1, 2:
        board.post(key(number), message(number, 400))
    assert not board.post(key(2), message(3, 700))
    assert board.runs(key(1), key(2)) == {key(1): 1, key(2): None}


@pytest.mark.parametrize("seed", range(5))
def test_a_reader_never_takes_a_message_that_was_not_posted_under_its_key(seed):
    """Writes, which wrap round often, fall between the two READs of each look."""
    rng, board, keys = random.Random(seed), Small(), [key(n) for n in range(1, 5)]
    posted, torn = {each: set() for each in keys}, 0

    def write(run):
        posted[at := rng.choice(keys)].add(raw := message(run % 100, rng.randrange(150)))
        assert board.post(at, raw)

    take_entries = Look._take_entries
    for run in range(0, 3000, 10):
        write(run)
        look = board.look(*keys)
        look._take_entries = lambda raw, look=look, run=run: (
            take_entries(look, raw),
            [write(run + n) for n in range(rng.randrange(10))],
        )
        assert look.done()
        torn += any(board.seen.get(each.key) is look.seen.get(each.key) for each in look._changed)
        board.seen = look.seen
        assert all(msgspec.msgpack.encode(s.posting) in posted[at] for at, s in look.seen.items())
    assert torn


def test_an_entry_that_points_past_the_board_is_not_followed():
    board = Small()
    board.post(key(1), message(1))
    ctypes.memset(board.address + module._bucket(key(1)) + 16, 0xFF, 4)
    assert board.runs(key(1)) == {}


def test_legs_meet_by_transfer_and_prompt():
    def keys(request_id, content=CONTENT, **params):
        return keys_of(request_id, params, content)

    assert keys("cmpl-a-0-0123abcd") == keys("2_cmpl-a-0-4567ef01") == keys("cmpl-a-0")
    assert keys("one", transfer_id="t") == keys("other", transfer_id="t")
    assert keys("one", transfer_id=7) == keys("one", transfer_id="") == keys("one")
    assert not {*keys("cmpl-a-0")} & {*keys("cmpl-a-1")}
    for other in Content([1, 2, 4]), Content([1, 2, 3], "adapter"), Content([1, 2, 3], "", "salt"):
        assert (keys("\ud800", other).own, keys("\ud800", other).transfer) != keys("\ud800")
        assert keys("\ud800", other).transfer == keys("\ud800").transfer


class Prefill(Postings):
    def __init__(self, **options):
        super().__init__(SIZES, **options)
        self.on_arrival("r", KEYS)

    def step(self, computed=None, in_flight=0, last=False, preemptions=0):
        """Returns the run and the blocks that are posted, if there is news."""
        running = None if computed is None else Running(computed, in_flight, last, preemptions, "L")
        self.news = self.take_news(lambda _: running, lambda _: BLOCKS)
        if raw := self.news.get(KEYS.own):
            self.posting = msgspec.msgpack.decode(raw, type=Posting)
            return self.posting.run, list(self.posting.blocks)
        return raw


def test_only_full_blocks_of_steps_that_have_ended_are_posted():
    prefill = Prefill()
    assert (prefill.step(), prefill.step()) == ((1, []), None)
    # The hit of 4 tokens may be on a block that another request is computing in this step.
    assert (prefill.step(4), prefill.step(10, in_flight=6)) == ((1, [[], []]), None)
    assert prefill.step(14, in_flight=4, last=True) == (1, [[10, 11], []])
    assert (prefill.posting.tokens, prefill.posting.last_chunk) == (10, True)


def test_tokens_that_a_drafter_may_rewrite_are_held_back():
    prefill = Prefill(unsettled=2)
    prefill.step(0)
    assert prefill.step(9) == (1, [[10], []])


@pytest.mark.parametrize("loss", [{}, {"computed": 12, "preemptions": 1}, {"computed": 4}])
def test_blocks_that_were_lost_begin_a_new_run(loss):
    prefill = Prefill()
    prefill.step(0)
    prefill.step(8)
    run, blocks = prefill.step(**loss)
    assert (run, any(blocks)) == (2, False)


def test_a_finished_prefill_is_posted_until_its_lease_ends():
    prefill = Prefill()
    assert prefill.on_finished("r", params := issued(), lambda: KEYS) == params
    prefill.step()
    assert prefill.posting.params["kvlink"] == params["kvlink"]
    assert prefill.news[KEYS.transfer] == prefill.news[KEYS.own]
    prefill.on_freed("r")
    assert (prefill.has_news, prefill.step(), prefill.news[KEYS.transfer]) == (True, b"", b"")
    assert [name for name, kept in vars(prefill).items() if kept and type(kept) is dict] == ["news"]


def test_kv_of_another_adapter_than_the_one_that_was_posted_is_withdrawn():
    prefill = Prefill()
    prefill.on_finished("r", issued(), lambda: keys_of("request", {}, Content([1, 2, 3], "new")))
    assert prefill.step() == b""


def test_a_repeat_holds_nothing_unless_the_first_is_aborted():
    prefill = Prefill()
    for request_id in "retry", "sample":
        prefill.on_arrival(request_id, KEYS, later_sample=request_id == "sample")
    assert [prefill.may_hold(each) for each in ("r", "retry", "other")] == [True, False, True]
    prefill.on_finished("r", None, lambda: KEYS)
    assert (prefill.may_hold("retry"), prefill.step()) == (True, (2, []))
    params = prefill.on_finished("retry", issued(), lambda: KEYS)
    assert prefill.on_finished("sample", None, lambda: KEYS) == params
    prefill.on_freed("retry")
    prefill.on_arrival("late sample", KEYS, later_sample=True)
    assert (prefill.may_hold("late sample"), prefill.step()) == (False, b"")
