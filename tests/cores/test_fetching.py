"""A rank's fetch of a peer's prefix. tests/weightless has it on vLLM and NIXL."""

import pytest

from kvlink_connector.hold.tags import TagTable
from kvlink_connector.load.fetching import PATIENCE
from kvlink_connector.load.worker import Verdict
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.prefixes import KEY_BYTES, Fetch, Taken
from rig import reading

BLOCK, SLOTS = 16, 8
KEYS = [bytes([number]) * KEY_BYTES for number in (1, 2, 3)]
CACHED = dict(zip((5, 2, 6), KEYS, strict=True))


class Vllm(reading.Vllm):
    def can_fetch(self, key):
        return key == "holder"

    def post_fetch(self, fetch_id, blocks, tokens):
        self.posted.append((fetch_id, blocks, tokens))


class Rank(reading.Rank):
    """It has been told to fetch three blocks."""

    def __init__(self):
        super().__init__(vllm=Vllm())
        self.tags = TagTable(self.memory, SLOTS)
        self.tags.change(CACHED)
        table = RemoteTable("peer", 0, SLOTS, tags=self.tags.address)
        self.holder = self.link(key="holder", tables=[table])
        self.step(fetches={"f": Fetch("holder", 0, 3 * BLOCK, [b"".join(KEYS)], [BLOCK], BLOCK)})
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
    assert (rank.step(landed="f"), [*rank.fetching.drained], rank.holder.pins) == ({}, ["f"], 0)
