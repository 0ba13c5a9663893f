"""A rank's fetch of a peer's prefix. tests/weightless has it on vLLM and NIXL."""

from dataclasses import replace

import pytest

from kvlink_connector.hold.tags import TagTable
from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.load.fetching import EVICTED, PATIENCE
from kvlink_connector.load.worker import Verdict
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.prefixes import KEY_BYTES, Fetch, Fetched, Taken
from kvlink_proto import transports
from rig import reading

BLOCK, SLOTS = 16, 8
REJECTED = "the block lists do not fit"
KEYS = [bytes([number]) * KEY_BYTES for number in (1, 2, 3)]
CACHED = dict(zip((5, 2, 6), KEYS, strict=True))


class Vllm(reading.Vllm):
    def can_fetch(self, key):
        return key == "holder"

    def post_fetch(self, fetch_id, blocks, tokens):
        if self.rejects:
            self.failed.add(fetch_id)
            raise AssertionError(REJECTED)
        self.posted.append((fetch_id, blocks, tokens))


class Rank(reading.Rank):
    """It has been told to fetch three blocks, or whatever is given."""

    def __init__(self, cached=(CACHED,), table=(), **given):
        """`cached` has the blocks of each of the holder's ranks."""
        super().__init__(vllm=Vllm())
        ranks = [TagTable(self.memory, SLOTS) for _ in cached]
        for tags, blocks in zip(ranks, cached, strict=True):
            tags.change(blocks)
        tables = [RemoteTable("peer", 0, SLOTS, tags=tags.address) for tags in ranks]
        tables[0], self.tags = replace(tables[0], **dict(table)), ranks[-1]
        self.holder = self.link(key="holder", tables=tables)
        self.whole = Fetch("holder", 0, 3 * BLOCK, [b"".join(KEYS)], [BLOCK], BLOCK)
        self.order(replace(self.whole, **given))

    def order(self, fetch):
        self.step(fetches={"f": fetch})
        self.step()  # vLLM names the blocks in a later step.
        self.start("f", True, self.now)

    def outcome(self, *step, **how):
        self.step(*step, **how)
        (verdict,) = self.taken
        assert verdict == Verdict("f", failed=False, fetched=verdict.fetched)
        return verdict.fetched


@pytest.fixture
def rank():
    return Rank()


def test_a_fetch_finds_its_blocks_and_tells_the_holder_that_it_has_a_copy(rank):
    assert (rank.step(), rank.vllm.posted) == ({}, [("f", [[*CACHED]], 3 * BLOCK)])
    fetched = rank.outcome(0.25, landed="f")
    assert (fetched.end, fetched.error, fetched.seconds) == (3 * BLOCK, "", 0.25)
    assert rank.notified() == [("peer", Taken([6, 2, 5]))]
    assert (rank.holder.pins, rank.vllm.ended) == (0, ["f"])


@pytest.mark.parametrize("refilled", [False, True])
def test_a_block_that_was_reused_during_the_read_ends_the_prefix(rank, refilled):
    rank.step()
    rank.tags.change({2: CACHED[2] if refilled else b""})
    fetched = rank.outcome(landed="f")
    assert (fetched.end, fetched.evicted, rank.notified()) == (BLOCK, True, [])


def test_a_late_fetch_fails_no_request_and_keeps_its_blocks_until_its_read_ends(rank):
    rank.step()
    fetched = rank.outcome(PATIENCE)
    assert (fetched.end, fetched.in_flight, [*rank.fetching.drained]) == (0, True, [])
    assert (fetched.seconds, "not sent it within" in fetched.error) == (PATIENCE, True)
    assert rank.holder.probe_wanted
    assert (rank.step(landed="f"), [*rank.fetching.drained], rank.holder.pins) == ({}, ["f"], 0)


@pytest.mark.parametrize("block", [5, 2, 6])
def test_one_rank_that_moves_on_during_the_read_ends_the_prefix_for_all(block):
    rank = Rank([CACHED, CACHED])
    rank.step()
    rank.tags.change({block: b""})
    assert rank.outcome(landed="f").end == [*CACHED].index(block) * BLOCK


@pytest.mark.parametrize("first", [CACHED, {5: KEYS[0], 6: KEYS[2]}])
def test_only_the_blocks_before_the_first_that_some_rank_lacks_are_read(first):
    rank = Rank([first, CACHED | {2: b""}], start=4 * BLOCK, end=7 * BLOCK)
    rank.step()
    assert rank.vllm.posted == [("f", [[5]], 5 * BLOCK)]
    assert rank.outcome(landed="f") == Fetched("f", 5 * BLOCK, "P", 0, EVICTED, evicted=True)


@pytest.mark.parametrize(("unit", "end"), [(BLOCK, 3 * BLOCK), (2 * BLOCK, 2 * BLOCK), (0, 0)])
def test_a_part_of_a_prefix_ends_on_a_whole_unit(unit, end):
    rank = Rank(end=4 * BLOCK, keys=[b"".join([*KEYS, b"x" * KEY_BYTES])], unit=unit)
    rank.step()
    assert [tokens for _, _, tokens in rank.vllm.posted] == [end] * bool(end)


@pytest.mark.parametrize("cached", [{}, {0: KEYS[0][:-1] + b"x"}, {0: KEYS[0][:2] + bytes(10)}])
def test_nothing_is_read_from_a_holder_that_has_no_such_key(cached):
    rank = Rank([cached])
    assert (rank.outcome(), rank.vllm.posted) == (Fetched("f", 0, "P", 0, EVICTED, True), [])


def test_a_key_is_found_among_others_that_begin_alike():
    keys = [bytes(range(number, number + KEY_BYTES)) for number in (1, 2, 3)]
    alike = {0: keys[0][:2] + bytes(10), 7: keys[1][:7] + bytes(5)}
    rank = Rank([alike | dict(zip(CACHED, keys, strict=True))], keys=[b"".join(keys)])
    rank.step()
    assert rank.vllm.posted == [("f", [[*CACHED]], 3 * BLOCK)]


def test_no_tag_is_read_past_the_end_of_the_table():
    rank = Rank([dict(zip(range(SLOTS - 3, SLOTS), KEYS, strict=True))])
    rank.step()
    assert rank.outcome(landed="f").end == 3 * BLOCK


@pytest.mark.parametrize("lost", [b"", b"l" * KEY_BYTES])
def test_the_holder_also_hears_of_the_earlier_blocks_that_both_have(lost):
    had = b"h" * KEY_BYTES
    rank = Rank([CACHED | {7: had}], earlier=lost + had)
    rank.step()
    rank.outcome(landed="f")
    assert rank.notified() == [("peer", Taken([6, 2, 5, 7]))]


def test_a_notice_that_cannot_be_sent_costs_no_token(rank):
    rank.step()
    rank.memory.fault = "notify"
    assert rank.outcome(landed="f").end == 3 * BLOCK


def test_a_fetch_without_its_link_ends_at_its_start():
    rank = Rank(holder="gone", start=BLOCK)
    assert rank.outcome() == Fetched("f", BLOCK, error="the link to the peer is not ready")
    assert rank.vllm.ended == ["f"]


@pytest.mark.parametrize(
    ("table", "transport", "cause"),
    [
        ({"tags": 0}, transports.RDMA, "the peer's cache has another shape"),
        ({"may_unmap": True}, transports.TCP, "an engine in sleep mode"),
        ({"may_unmap": True}, transports.UNKNOWN, "an engine in sleep mode"),
    ],
)
def test_a_holder_that_cannot_be_read_safely_is_not_read(table, transport, cause):
    rank = Rank(table=table)
    rank.holder.transport = transport
    assert (rank.outcome().error.startswith(cause), rank.memory.reads) == (True, [])
    assert (rank.step(), rank.holder.pins) == ({}, 0)


def test_a_holder_in_sleep_mode_is_read_over_rdma():
    rank = Rank(table={"may_unmap": True})
    rank.holder.transport = transports.RDMA
    rank.step()
    assert rank.outcome(landed="f").end == 3 * BLOCK


def test_a_read_that_breaks_gives_nothing_and_is_no_sign_of_life(rank):
    rank.step()
    fetched = rank.outcome(failed="f")
    assert (fetched.end, fetched.error, rank.holder.last_read) == (0, "NIXL's READ failed", 0)


def test_blocks_that_vllm_rejects_are_kept_until_it_reports_their_read(rank):
    rank.vllm.rejects = True
    fetched = rank.outcome()
    assert (fetched.error, fetched.in_flight) == (repr(AssertionError(REJECTED)), True)
    assert (rank.step(), [*rank.fetching.drained], rank.holder.pins) == ({}, ["f"], 0)


@pytest.mark.parametrize("steps", [0, 1])
def test_new_weights_void_a_fetch_whether_or_not_its_read_has_begun(rank, steps):
    for _ in range(steps):
        rank.step()
    rank.fetching.void_all()
    fetched = rank.outcome(landed="f" * steps)
    assert (fetched.end, "weights were replaced" in fetched.error) == (0, True)
    assert (len(rank.vllm.posted), rank.notified()) == (steps, [])


@pytest.mark.parametrize(("other_landed", "seconds"), [(0.125, 0.375), (0.4375, 0.125)])
def test_a_fetch_is_timed_from_the_link_s_last_read_but_for_at_least_a_quarter(
    rank, other_landed, seconds
):
    moves, rank.vllm.bytes_read["f"] = [], 1000
    rank.holder.bandwidth.on_read = lambda *move: moves.append(move) or False
    rank.step()
    rank.holder.last_read = rank.now + other_landed
    rank.step(0.25)
    assert rank.outcome(0.25, landed="f").seconds == seconds
    assert moves == [(Moved(1000, 0.5, 0.25), rank.now)]


def test_a_later_fetch_registers_no_more_memory(rank):
    rank.step()
    rank.outcome(landed="f")
    registered = len(rank.memory.buffers)
    rank.order(rank.whole)
    rank.step()
    assert (rank.outcome(landed="f").end, len(rank.memory.buffers)) == (3 * BLOCK, registered)
