import itertools

import pytest

from kvlink_connector.wire.digest import Proof, seal
from kvlink_connector.wire.fence import FenceReader, FenceTable, RemoteTable
from rig.cores import OwnMemory

SLOTS = 4
PAGE = 256


def token_of(slot):
    return bytes([slot + 1]) * 16


class Fence:
    def __init__(self):
        self.memory = OwnMemory()
        self.table = FenceTable(self.memory, SLOTS)
        self.reader = FenceReader(self.memory)
        for slot in range(SLOTS):
            self.table.write(slot, token_of(slot))

    def start(self, slot=0, token=None, digest="digest"):
        remote = RemoteTable("agent", self.table.address, self.table.slots)
        proof = Proof(slot, digest, seal(token or token_of(slot), "digest"))
        return self.reader.start(remote, proof)

    def passes(self, *args, **kwargs):
        return self.reader.verdict(self.start(*args, **kwargs))


@pytest.fixture
def fence():
    return Fence()


def test_a_lease_passes_until_its_own_slot_is_cleared(fence):
    assert [fence.passes(slot) for slot in range(SLOTS)] == [True] * SLOTS
    fence.table.clear(2)
    assert [fence.passes(slot) for slot in range(SLOTS)] == [True, True, False, True]


def test_a_seal_passes_only_with_its_token_and_its_digest(fence):
    assert fence.passes(1, token=token_of(2)) is False
    assert fence.passes(1, digest="another") is False


def test_a_seal_made_for_a_cleared_slot_does_not_pass(fence):
    fence.table.clear(0)
    assert fence.passes(token=bytes(16)) is False


def test_the_token_that_a_cell_last_held_proves_nothing(fence):
    assert fence.passes()
    check = fence.start()
    check.transfer.land = lambda: None
    assert fence.reader.verdict(check) is False


def test_there_is_no_verdict_while_the_read_is_in_flight(fence):
    check, fence.memory.fault = fence.start(), "silent"
    assert fence.reader.verdict(check) is None
    fence.memory.fault = None
    assert fence.reader.verdict(check) is True


def test_any_number_of_checks_can_be_in_flight(fence):
    checks = [fence.start(number % SLOTS) for number in range(2 * PAGE + 1)]
    assert len({check.cell for check in checks}) == len(checks)
    assert all(fence.reader.verdict(check) for check in checks)


def test_the_cell_of_an_abandoned_read_rests_for_a_page_of_others(fence):
    def abandoned():
        fence.reader.abandon(check := fence.start())
        assert check.transfer.abandoned
        return check.cell

    cells = [abandoned() for _ in range(PAGE + 2)]
    assert cells.index(cells[0], 1) == PAGE + 1


@pytest.mark.parametrize("end", ["verdict", "abandoned", "not posted"])
def test_scratch_memory_does_not_grow_with_the_checks_that_have_ended(fence, end):
    for _ in range(4 * PAGE):
        if end == "not posted":
            fence.memory.fault = "post"
            with pytest.raises(ConnectionError):
                fence.start()
        else:
            (fence.reader.verdict if end == "verdict" else fence.reader.abandon)(fence.start())
    assert sum(map(len, fence.memory.buffers)) <= 16 * (SLOTS + 2 * PAGE)


def test_checks_in_flight_do_not_share_a_byte(fence):
    cells = sorted(fence.start().cell for _ in range(PAGE + 1))
    assert min(after - before for before, after in itertools.pairwise(cells)) >= len(token_of(0))
