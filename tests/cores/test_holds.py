import ctypes

import pytest
from kvlink_connector.prefill.holds import Holds

from kvlink_connector.wire.fence import FenceReader, FenceTable, RemoteTable
from kvlink_connector.wire.messages import Done, StepOrders, read_notification
from kvlink_connector.wire.params import Grant, Ticket, seal

GRANT = Grant("lease", 3, b"sixteen bytes...")


class OwnMemory:
    """Reads this process's memory at once. tests/weightless has the fence on real NIXL."""

    def __init__(self):
        self.buffers = []

    def register_host(self, buffer):
        self.buffers.append(buffer)
        return ctypes.addressof(buffer)

    def read_host(self, table, offset, target, length):
        ctypes.memmove(target, table.address + offset, length)
        return self

    def done(self):
        return True


class Rank:
    def __init__(self):
        self.memory = OwnMemory()
        self.table = FenceTable(self.memory, slots=4)
        self.holds = Holds(self.table)
        self.holds.follow(StepOrders(granted={"request": GRANT}))

    def passes(self, token=GRANT.token):
        reader, ticket = FenceReader(self.memory), Ticket("", "", "", "3", "d", seal(token, "d"))
        return reader.verdict(reader.start(RemoteTable("", self.table.address, 4), ticket))


@pytest.fixture
def rank():
    return Rank()


def test_both_routes_together_give_one_completion_and_clear_the_token_first(rank):
    rank.holds.follow(StepOrders(released=["request"]))
    rank.holds.on_done("reader", Done("lease", "D", 0, senders=1))
    assert rank.passes()
    assert rank.holds.take_released({"request"}) == {"request"}
    assert not rank.passes()
    rank.holds.follow(StepOrders(released=["request"]))
    assert rank.holds.take_released({"request"}) == set()


def test_a_release_waits_until_vllm_awaits_it(rank):
    rank.holds.on_done("reader", Done("lease", "D", 0, senders=1))
    assert rank.holds.take_released(set()) == set()
    assert rank.holds.take_released({"request"}) == {"request"}


def test_senders_count_once_and_within_one_attempt(rank):
    for sender, attempt in (("a", 0), ("a", 0), ("b", 1)):
        rank.holds.on_done(sender, Done("lease", "D", attempt, senders=2))
    assert rank.holds.take_released({"request"}) == set()
    rank.holds.on_done("b", Done("lease", "D", 0, senders=2))
    assert rank.holds.take_released({"request"}) == {"request"}


def test_a_repeated_request_id_is_not_freed_by_the_old_leases_notification(rank):
    new = Grant("new lease", GRANT.slot, b"another token...")
    rank.holds.follow(StepOrders(revoked=["request"], granted={"request": new}))
    rank.holds.on_done("reader", Done("lease", "D", 0, senders=1))
    assert rank.holds.take_released({"request"}) == set()
    assert (rank.passes(), rank.passes(new.token)) == (False, True)


def test_a_seal_made_for_a_cleared_slot_does_not_pass(rank):
    rank.holds.drop("request")
    assert not rank.passes(bytes(16))


@pytest.mark.parametrize("raw", [b"", b"request:1", b"HB:a,b", b"\x92\xa4done\x01", b"\xc1"])
def test_a_foreign_notification_is_ignored(raw):
    assert read_notification(raw) is None
