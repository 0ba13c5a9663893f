"""A decoder in push mode: its search for the other leg, its parts, and its room."""

from dataclasses import replace

import msgspec
import pytest

from kvlink_connector.links.table import STALL_AFTER
from kvlink_connector.load.push import PushDecoder
from kvlink_connector.load.searches import DOUBT, EARLIER, ELSEWHERE, LAST_CHUNK, SLOW_LOOK
from kvlink_connector.wire.board import Board, Posting
from kvlink_connector.wire.messages import Done, Renew, StepOrders
from kvlink_connector.wire.push import Part, Sought, keys_of
from kvlink_connector.wire.source import Attempt, Peer
from kvlink_proto.v1.lease_pb2 import OUTCOME_ABORTED
from rig.cores import CONTENT, GRANT, issued
from rig.reading import LEG_TIMEOUT, TIMEOUT, Rank

SIZES = (4,)


def sought(transfer="r"):
    keys = keys_of(transfer, {}, CONTENT)
    return Sought(peer=Peer("P", ""), lease=transfer, tokens=14, keys=keys, block_sizes=SIZES)


SOUGHT, ATTEMPT = sought(), Attempt(sought(), "D", 0)
FINISHED = Posting(1, params=issued())


def running(tokens, run=1, **fields):
    blocks = [[10 * run + block for block in range(tokens // 4)]]
    return Posting(
        run, GRANT.lease_id, **{"block_sizes": SIZES} | fields, tokens=tokens, blocks=blocks
    )


class Pushed(Rank):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.board = Board(self.memory)

    def seek(self, allocate=True):
        self.step(sought={"r": ATTEMPT})
        if allocate:
            self.follow(StepOrders(attempts={"r": ATTEMPT}))
            self.start("r", loads=True)

    def sees(self, posting, key=SOUGHT.keys.own, **news):
        self.board.post(key, msgspec.msgpack.encode(posting) if posting else b"")
        return self.step(2 * ELSEWHERE, **news)

    def given_up(self):
        notices = (event.notice for event in self.outlet.urgent)
        return [each.lease_id for each in notices if each.report.outcome == OUTCOME_ABORTED]


@pytest.fixture
def unlinked(monkeypatch):
    return Pushed(monkeypatch)


@pytest.fixture
def rank(unlinked):
    unlinked.to_p = unlinked.link(board=unlinked.board.address)
    return unlinked


def test_each_part_is_read_once_and_one_fence_covers_them_all(rank):
    rank.seek()
    for posting in Posting(1), running(0), running(5), running(9):
        assert rank.sees(posting) == {}
    assert (rank.step(landed="r"), rank.to_p.pins, rank.sees(FINISHED)) == ({}, 0, {})
    assert rank.vllm.posted == [(0, 5, [10]), (5, 9, [10, 11]), (9, 14, [4, 5])]
    assert (rank.step(landed="r"), rank.pause, rank.given_up()) == ({"r": True}, None, [])
    claim, *done = (message for _, message in rank.notified())
    assert (claim, done) == (
        Renew([GRANT.lease_id], [("D", 0)]),
        [Done(GRANT.lease_id, "D", 0, 3)] * 2,
    )
    assert [search.found.source.lease for search in rank.searches.ended] == [GRANT.lease_id]


def test_a_lease_that_ended_before_the_last_part_had_landed_fails_the_whole(rank):
    rank.seek()
    rank.sees(running(8))
    rank.sees(FINISHED)
    rank.tokens.clear(GRANT.slot)
    assert (rank.step(landed="r"), rank.taken[0].stale) == ({"r": False}, True)


@pytest.mark.parametrize("parts", [0, 1])
def test_a_link_to_former_weights_takes_no_lease_of_the_new_ones(unlinked, parts):
    unlinked.link(key="former", board=unlinked.board.address)
    unlinked.seek()
    unlinked.sees(running(8 * parts))
    assert unlinked.sees(FINISHED, landed="r" * parts) == {"r": False}
    assert (len(unlinked.vllm.posted), unlinked.given_up()) == (parts, [GRANT.lease_id])
    assert "weights have changed" in unlinked.taken[0].timing.error


@pytest.mark.parametrize("then", [running(4, run=2), Posting(2, params=issued())])
def test_a_new_run_is_read_from_the_start_once_the_old_bytes_are_in(rank, then):
    rank.seek()
    rank.sees(running(8))
    rank.sees(then)
    assert len(rank.vllm.posted) == 1
    rank.step(landed="r")
    assert [start for start, *_ in rank.vllm.posted] == [0, 0]


@pytest.mark.parametrize("unlike", ["sizes", "kernel blocks"])
def test_between_unlike_blocks_all_is_read_at_the_end(rank, unlike):
    rank.vllm.reads_in_parts = lambda _: unlike == "sizes"
    rank.seek()
    rank.sees(running(8, block_sizes=(8,) if unlike == "sizes" else SIZES))
    rank.sees(FINISHED)
    assert (rank.vllm.posted, rank.to_p.pins) == ([(0, 14, [4, 5])], 1)


@pytest.mark.parametrize("end", ["withdrawn", "aborted", "new weights"])
def test_a_load_ends_only_when_its_parts_in_flight_have(rank, end):
    rank.seek()
    rank.sees(running(8))
    if end == "aborted":
        rank.on_aborted("r")
    elif end == "new weights":
        rank.void_all()
    assert rank.sees(None if end == "withdrawn" else running(12)) == {}
    assert (rank.step(landed="r"), len(rank.vllm.posted)) == ({"r": False}, 1)
    rank.sees(FINISHED)
    assert rank.given_up() == [GRANT.lease_id] * (end != "withdrawn")


def test_a_request_that_ends_without_blocks_gives_up_the_lease_when_there_is_one(rank):
    rank.seek(allocate=False)
    rank.step(unwanted=["r"])
    rank.sees(running(8))
    assert rank.given_up() == []
    rank.sees(FINISHED)
    assert (rank.given_up(), rank.pause, list(rank.searches.ended)) == ([GRANT.lease_id], None, [])


@pytest.mark.parametrize("comes", [False, True])
@pytest.mark.parametrize("other_prompt", [False, True])
def test_old_news_under_its_keys_gives_the_leg_time_to_come(rank, other_prompt, comes):
    rank.seek()
    assert (rank.sees(FINISHED, SOUGHT.keys.transfer) if other_prompt else rank.sees(None)) == {}
    if comes:
        rank.sees(Posting(1))
    assert rank.step(DOUBT) == ({} if comes else {"r": False})
    assert rank.given_up() == [GRANT.lease_id] * (other_prompt and not comes)


def test_only_a_leg_that_is_not_there_times_out(rank):
    rank.seek()
    assert rank.step(LEG_TIMEOUT - 1) == rank.sees(Posting(1)) == rank.step(9 * LEG_TIMEOUT) == {}
    rank.step(sought={"absent": replace(ATTEMPT, source=sought("absent"))})
    rank.step(LEG_TIMEOUT)
    assert [search.request_id for search in rank.searches.ended] == ["absent"]


def test_a_prefiller_that_falls_silent_fails_the_load(rank):
    rank.seek()
    rank.sees(running(0))
    rank.memory.fault = "silent"
    assert rank.step(2 * EARLIER) == rank.step(SLOW_LOOK) == {}
    assert rank.table.take_probes(rank.now) == [rank.to_p]
    rank.table.find_silent(rank.now + STALL_AFTER)
    ends = [rank.step(TIMEOUT) for _ in range(6)]
    assert ({"r": False} in ends, rank.to_p.pins, rank.pause) == (True, 0, None)


def test_boards_of_other_engines_are_tried_only_while_the_named_one_has_no_link(unlinked):
    elsewhere = Board(unlinked.memory)
    elsewhere.post(SOUGHT.keys.own, msgspec.msgpack.encode(running(4)))
    unlinked.link(engine_id="successor", key="other", board=elsewhere.address)
    named = unlinked.link(engine_id="P_dp1", board=unlinked.board.address)
    unlinked.seek()
    unlinked.step(10 * TIMEOUT)
    assert unlinked.vllm.posted == []
    unlinked.table.on_close(named.key)
    unlinked.step(2 * ELSEWHERE)
    assert unlinked.vllm.posted == [(0, 4, [10])]


@pytest.mark.parametrize("requests", [1, 1000])
def test_a_board_gets_one_read_a_round_however_many_wait_and_more_rounds_at_the_end(rank, requests):
    rank.seek()
    rank.step(sought={str(n): Attempt(sought(str(n)), "D", n) for n in range(1, requests)})
    for posting, pause in (running(0), EARLIER), (running(0, last_chunk=True), LAST_CHUNK):
        rank.sees(posting)
        before = len(rank.memory.reads)
        assert rank.pause == pytest.approx(pause)
        rank.step(pause / 2)
        rank.step(pause)
        assert len(rank.memory.reads) == before + 1


@pytest.mark.parametrize(
    ("start", "end", "lacking", "spans"),
    [
        (0, 9, [4, 2], [range(2), range(0)]),
        (0, 9, [1, 2], [range(0), range(0)]),  # The local cache had three blocks.
        (5, 13, [3, 2], [range(2), range(0)]),
        (9, 14, [3, 2], [range(1, 3), range(2)]),
    ],
)
def test_a_part_leaves_out_the_local_hit_and_the_groups_that_wait(start, end, lacking, spans):
    part = Part(replace(SOUGHT, block_sizes=(4, 0)), start, end, [], is_last=end == 14)
    assert part.spans(lacking) == spans


def test_requests_beyond_the_room_get_blocks_when_a_prefill_ends():
    push = PushDecoder(SIZES, room=28)
    for request_id in "abcd":
        push.seek(request_id, ATTEMPT)
    assert [*map(push.may_allocate, "abcdab")] == [True, True, False, False, True, True]
    push.on_searched("d")
    assert [*map(push.may_allocate, "cd")] == [False, True]
    push.fill(StepOrders(attempts={"a": ATTEMPT}))
    for request_id in "ab":
        push.on_finished(request_id)
    push.fill(orders := StepOrders())
    assert (push.may_allocate("c"), orders.unwanted, orders.sought) == (True, ["b"], {})
