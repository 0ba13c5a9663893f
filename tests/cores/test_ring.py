"""The ring through which a prefiller answers one reader."""

import ctypes
from random import Random

import pytest

from kvlink_connector.wire import ring as module
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.ring import BUFFER_BYTES, CELLS, FEWEST_READ, RingReader, Rings
from rig.cores import OwnMemory

FULL = module._PAYLOAD


class Reader(RingReader):
    def __init__(self, memory, rings, session=7):
        buffer = memory.register_host(ctypes.create_string_buffer(BUFFER_BYTES))
        super().__init__(memory, RemoteTable("P", 0, 0, rings=rings.address), buffer, session)

    def look(self):
        self.poll()
        assert self.transfer.done()
        return self.take()


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(module, "RINGS", 3)
    return OwnMemory()


@pytest.fixture
def rings(memory):
    return Rings(memory)


@pytest.fixture
def ring(rings):
    return rings.open(7)


@pytest.fixture
def reader(memory, rings, ring):
    reader = Reader(memory, rings)
    assert (reader.look(), reader.slot, reader.behind) == ([], ring.slot, True)
    return reader


def send(ring, *messages):
    for message in messages:
        ring.write(message)
        assert ring.flush()


def test_a_reader_looks_for_its_ring_until_that_is_opened(memory, rings):
    reader = Reader(memory, rings, session=8)
    assert (reader.transfer, reader.lost, reader.behind) == (None, False, False)
    rings.open(7)
    assert (reader.look(), reader.slot, reader.behind, reader.transfer) == ([], None, False, None)
    send(ring := rings.open(8), b"first")
    assert (reader.look(), reader.look(), reader.slot) == ([], [b"first"], ring.slot)


@pytest.mark.parametrize("size", [0, 1, FULL - 1, FULL, FULL + 1, 3 * FULL])
def test_each_message_comes_once_and_whole(ring, reader, size):
    send(ring, message := Random(size).randbytes(size), b"next")
    assert (reader.look(), reader.look()) == ([message, b"next"], [])
    assert (reader.read, reader.lost, reader.behind) == (size // FULL + 2, False, False)


def test_a_reader_that_is_behind_reads_the_whole_ring_and_then_little_again(ring, reader):
    send(ring, *[b"x"] * CELLS)
    assert [(len(reader.look()), reader.behind) for _ in range(2)] == [
        (FEWEST_READ, True),
        (CELLS - FEWEST_READ, False),
    ]
    ring.read = reader.read
    send(ring, *[b"y"] * 20)
    assert len(reader.look()) == FEWEST_READ


def test_a_read_goes_round_the_rings_end(ring, reader):
    send(ring, *[b"x"] * (CELLS - 1))
    while reader.look():
        ring.read = reader.read
    send(ring, b"last", b"first", b"second")
    assert reader.look() == [b"last", b"first", b"second"]


def test_a_full_ring_waits_and_drops_nothing(memory, rings, ring, reader):
    random, neighbours = Random(1), [rings.open(session) for session in (8, 9)]
    for neighbour in neighbours:
        send(neighbour, *[b"kept"] * CELLS)
    unsent = [random.randbytes(random.choice([1, 300, 5000, 70_000])) for _ in range(60)]
    messages, received = list(unsent), []
    while len(received) < len(messages):
        while ring.flush() and unsent:
            ring.write(unsent.pop(0))
        received += reader.look()
        ring.read = random.choice([ring.read, reader.read])
    assert received == messages
    for neighbour in neighbours:
        other = Reader(memory, rings, neighbour.session)
        assert [each for _ in range(3) for each in other.look()] == [b"kept"] * CELLS


def test_a_cell_that_is_half_written_is_read_again(memory, ring, reader):
    send(ring, b"first", b"second", b"third")
    written = memoryview(memory.buffers[0]).cast("B")
    at = bytes(written).index(b"second")
    written[at] ^= 1
    assert reader.look() == [b"first"]
    written[at] ^= 1
    assert reader.look() == [b"second", b"third"]


@pytest.mark.parametrize("reopened", [False, True])
def test_a_closed_ring_shows_and_its_next_reader_takes_none_of_its_cells(
    memory, rings, ring, reader, reopened
):
    send(ring, b"old")
    rings.close(ring)
    stranger = Reader(memory, rings, session=1)
    assert (stranger.look(), stranger.slot) == ([], None)
    if reopened:
        assert rings.open(8).slot == ring.slot
        later = Reader(memory, rings, 8)
        assert later.look() == later.look() == []
    reader.look()
    assert reader.lost
