"""Bare peers over verbs. They need no vLLM, which takes the emulator very long to import.

To run only these: `make test-rdma ARGS='--noconftest tests/rdma/test_bare.py'`.
"""

import os
import time
from functools import partial
from types import SimpleNamespace

import pytest

from rig import bare, soft_roce, waiting
from rig.waiting import wait_equal, wait_for


@pytest.fixture
def pair(monkeypatch):
    if not os.environ.get("KVLINK_GUEST"):
        pytest.skip("needs the guest: run `make test-rdma`")
    monkeypatch.setattr(waiting, "SLOWNESS", 3)
    with bare.peers() as start:
        start_source = partial(start, soft_roce.VERBS_ONLY, "rxe0:1")
        reader = start(soft_roce.VERBS_ONLY, "rxe1:1", allowed=["rdma"], keeper_interval=2)
        yield SimpleNamespace(reader=reader, source=start_source(), start_source=start_source)


def held(*peers):
    return [(peer.descriptors(), soft_roce.held_by(peer.process.pid)["qp"]) for peer in peers]


def link(reader, source, key="P"):
    assert reader.link(key, source.payload()) == "ready", reader.reason(key)


def test_a_link_is_one_queue_pair_whatever_becomes_of_it(pair):
    reader, source = pair.reader, pair.source
    assert reader.unprotected() == source.unprotected() == ""
    alone = held(reader, source)
    reader.add_traffic(samples=1)
    link(reader, source)
    assert (reader.transport("P"), reader.read("P")) == ("rdma", True)
    linked = held(reader, source)
    print("descriptors and queue pairs, alone and linked:", alone, linked)
    assert [now[1] - then[1] for then, now in zip(alone, linked, strict=True)] == [1, 1]
    for _ in range(500):
        reader.close("P")
        link(reader, source)
    assert held(reader, source) == linked
    for _ in range(10):
        reader.close("P")
        source.wake()
        link(reader, source)
    assert reader.read("P")
    slept = time.monotonic()
    wait_equal(lambda: held(reader, source), linked)
    print(f"as before, {time.monotonic() - slept:.0f} s after the last of ten sleeps")


def test_two_hundred_dead_prefillers_leave_nothing(pair):
    reader = pair.reader
    link(reader, pair.source, "lives")
    before, most = held(reader), 0
    coming = [pair.start_source()]
    for number in range(200):
        coming.append(pair.start_source())
        link(reader, source := coming.pop(0))
        if number % 2:  # It dies after its link has closed, or before.
            reader.close("P")
        source.kill()
        reader.close("P")
        most = max(most, reader.kept())
    last = time.monotonic()
    wait_equal(lambda: (reader.kept(), held(reader)), (0, before))
    print(f"{before} again after {time.monotonic() - last:.0f} s; at most {most} were kept")
    assert reader.read("lives")


def test_a_read_that_is_cut_off_fails_and_its_link_comes_back(pair):
    reader, source = pair.reader, pair.source
    link(reader, source)
    with soft_roce.wire("loss 100%"):
        cut = time.monotonic()
        reader.post("P")
        assert wait_for(partial(reader.outcome, "P")) == "failed"
        print(f"the read ends after {time.monotonic() - cut:.1f} s")
    reader.clear_blocks()
    wait_equal(lambda: reader.link("P", source.payload()), "ready")
    assert (reader.written(), reader.read("P")) == (0, True)
