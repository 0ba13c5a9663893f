"""What a decoder's rank decides. tests/weightless has it on vLLM and NIXL."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.table import CLOSING, STALL_AFTER
from kvlink_connector.load import worker
from kvlink_connector.load.worker import FIRST_POLL, LAST_POLL, SLOW_READ, Verdict
from kvlink_connector.stock import Stock
from kvlink_connector.wire.messages import Done, Renew, Timing
from kvlink_connector.wire.source import Attempt
from kvlink_proto.metrics import REQUEST_WAIT
from kvlink_proto.v1.engine_pb2 import LINK_CAUSE_NIXL
from kvlink_proto.v1.lease_pb2 import Notice
from rig.cores import GRANT, STOCK_PARAMS
from rig.reading import SOURCE, TIMEOUT, Rank

STOCK = Stock(allowed=True).read_params(STOCK_PARAMS)
DONE = [(rank, Done(GRANT.lease_id, "D", 0, senders=3)) for rank in ("rank 0", "rank 1")]
GOOD, BAD, UNDECIDED = {"r": True}, {"r": False}, {}


@pytest.fixture
def rank(monkeypatch):
    rank = Rank()
    monkeypatch.setattr(
        worker, "time", SimpleNamespace(time_ns=lambda: int((rank.now + 1000) * 1e9))
    )
    return rank


@contextlib.contextmanager
def failing(caplog, why):
    yield
    (message,) = caplog.messages
    assert message.startswith("KVLink: the load for request 'r' failed: ")
    assert why in message


def test_a_good_read_pins_its_link_and_notifies_each_rank(rank):
    link = rank.link()
    rank.read()
    assert (rank.vllm.posted, link.pins, rank.step()) == (["r"], 1, UNDECIDED)
    rank.step(0.5, landed="r")
    assert (rank.taken, rank.step()) == ([Verdict("r", failed=False, link=link)], UNDECIDED)
    assert (rank.outlet.urgent, rank.notified()) == ([], DONE)
    assert (link.pins, link.slowest_read, link.probe_wanted) == (1, 0.5, False)
    assert rank.counts.of(REQUEST_WAIT) == {"": (1, 0)}


@pytest.mark.parametrize(
    "error", ["", "NIXL's READ failed", "its lease had ended, or its params are forged"]
)
def test_a_traced_read_gives_its_phases_on_the_wall_clock(rank, error):
    rank.read(traced=True)
    rank.link()
    rank.step(1)
    rank.vllm.bytes_read["r"], rank.memory.fault, landed = 7, "silent", "READ" not in error
    if "lease" in error:
        rank.tokens.clear(GRANT.slot)
    rank.step(2, landed="r" * landed)
    rank.memory.fault = None
    rank.step(4, failed="r" * (not landed))
    phases = ("link_wait", 1100 * 10**9), ("read", 1101 * 10**9), ("fence", landed * 1103 * 10**9)
    assert [each.timing for each in rank.taken] == [
        Timing("r", "P", phases, 1107 * 10**9, 7, error)
    ]
    assert rank.vllm.bytes_read == {}


def test_a_read_whose_lease_has_ended_fails_and_frees_nothing(rank, caplog):
    link = rank.link()
    rank.read()
    rank.tokens.clear(GRANT.slot)
    with failing(caplog, "its lease had ended"):
        assert (rank.step(0.5, landed="r"), rank.taken[0].stale) == (BAD, True)
    assert (rank.notified(), link.probe_wanted) == ([], True)


@pytest.mark.parametrize("fault", ["post", "read"])
def test_a_fence_that_cannot_be_read_fails_the_read(rank, caplog, fault):
    rank.link()
    rank.read()
    rank.memory.fault = fault
    with failing(caplog, "cannot read the fence: the READ"):
        assert (rank.step(landed="r"), rank.taken[0].stale) == (BAD, False)
    assert all(read.abandoned for read in rank.memory.reads)


@pytest.mark.parametrize("closing", [False, True])
def test_a_fence_read_of_a_silent_rank_is_given_up(rank, caplog, closing):
    link = rank.link()
    rank.read()
    if closing:
        rank.table.on_close(link.key)
    rank.memory.fault = "silent"
    assert rank.step(landed="r") == rank.step(10) == UNDECIDED
    assert rank.table.take_probes(rank.now) == [link]
    rank.table.find_silent(rank.now + STALL_AFTER)
    with failing(caplog, "does not answer a probe"):
        assert (rank.step(), link.state == CLOSING) == (BAD, closing)
    assert rank.memory.reads[0].abandoned


def test_data_that_comes_over_a_stalled_link_gives_its_fence_time_to_answer(rank):
    link = rank.link()
    for request_id in "r", "answered":
        rank.read(request_id=request_id)
    rank.memory.fault, link.cause = "silent", LINK_CAUSE_NIXL
    assert rank.step(landed="r") == rank.step(landed=["answered"]) == UNDECIDED
    assert rank.step(STALL_AFTER - 0.25) == UNDECIDED
    answered = rank.memory.reads[1]
    answered.done = lambda: answered.land() is not None
    assert rank.step(0.25) == {"answered": True, "r": False}


def test_a_slow_read_has_its_link_probed_now_and_then(rank):
    def is_probed(after):
        link.probe_wanted = False
        rank.step(after)
        return link.probe_wanted

    link = rank.link()
    rank.read()
    rank.read(STOCK, "has no link")
    quarters = [is_probed(SLOW_READ / 4 * bool(number)) for number in range(7)]
    assert quarters == [False, False, False, False, True, False, True]


def test_a_read_is_polled_less_often_as_it_ages_and_its_fence_often_again(rank):
    def pause(*after, **news):
        rank.step(*after, **news)
        return rank.pause

    rank.link()
    assert pause() is None
    rank.read()
    rank.memory.fault = "silent"
    assert [pause(), pause(4 * LAST_POLL), pause(0.5), pause(landed="r")] == pytest.approx(
        [FIRST_POLL, LAST_POLL / 2, LAST_POLL, FIRST_POLL]
    )
    rank.memory.fault = None
    assert pause() is None


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"proof": replace(SOURCE.proof, slot=GRANT.slot + 1)}, "no fence slot 4"),
        ({}, "the block lists do not fit"),
    ],
)
def test_a_read_that_cannot_be_right_is_failed(rank, caplog, change, why):
    rank.link()
    rank.vllm.rejects = not change
    with failing(caplog, why):
        rank.read(replace(SOURCE, **change))
        assert (rank.step(landed=rank.vllm.posted), rank.memory.reads) == (BAD, [])


def test_a_read_waits_for_its_link(rank):
    rank.read()
    rank.step(0.25)
    assert (rank.vllm.posted, [lookup.peer for lookup in rank.said]) == ([], [SOURCE.peer])
    rank.link()
    rank.step(0.25)
    rank.step()
    assert (rank.vllm.posted, rank.counts.of(REQUEST_WAIT)) == (["r"], {"": (1, 0.5)})


def test_a_read_that_has_to_wait_again_keeps_its_deadline(rank, caplog):
    rank.read()
    rank.table.on_close(rank.link().key)
    rank.step(TIMEOUT / 2)
    with failing(caplog, "no link to 'P': 'the link was not made within 1 s'"):
        assert rank.step(TIMEOUT / 2) == BAD
    assert (rank.vllm.posted, rank.counts.of(REQUEST_WAIT)) == ([], {"": (1, TIMEOUT)})


def test_a_shutdown_leaves_no_check_behind(rank):
    rank.link()
    rank.memory.fault = "silent"
    rank.read()
    rank.step(landed="r")
    rank.abandon()
    assert [read.abandoned for read in rank.memory.reads] == [True]


def test_an_aborted_read_runs_to_its_end_and_frees_nothing(rank):
    rank.link()
    rank.read()
    rank.on_aborted(["unknown", "r"], rank.now)
    assert (rank.step(), rank.step(landed="r"), rank.notified()) == (UNDECIDED, BAD, [])


def test_an_abort_ends_a_wait_and_nothing_is_read(rank):
    rank.read()
    rank.link()
    rank.on_aborted(["r"], rank.now)
    assert (rank.step(), rank.vllm.posted) == (BAD, [])


def test_new_weights_fail_the_reads_that_had_begun(rank, caplog):
    rank.read(request_id="waiting")
    rank.link()
    rank.read()
    rank.void_all(rank.now)
    rank.step()
    with failing(caplog, "weights were replaced"):
        assert rank.step(landed=["r", "waiting"]) == {"waiting": True, "r": False}


def test_new_weights_fail_a_good_read_that_no_step_has_collected(rank):
    rank.link()
    rank.read()
    rank.vllm.landed.add("r")
    rank.advance(rank.now)
    rank.void_all(rank.now)
    assert rank.step() == BAD


def test_a_prompt_that_was_cached_gives_its_lease_back_unread(rank):
    rank.read(loads=False)
    assert (rank.said, rank.counts.of(REQUEST_WAIT)) == ([], {})
    link = rank.link()
    rank.read(loads=False)
    assert (rank.notified(), rank.vllm.posted, link.pins, link.last_read) == (DONE, [], 0, 0)
    assert (rank.step(), rank.pause) == (UNDECIDED, None)


def test_a_stock_lease_is_read_unfenced(rank):
    rank.link(STOCK)
    rank.read(STOCK, traced=True)
    assert (rank.step(landed="r"), rank.memory.reads) == (GOOD, [])
    assert dict(rank.taken[0].timing.phases)["fence"] == 0


@pytest.mark.parametrize("why", ["cached", "rejected"])
def test_a_stock_lease_that_is_not_read_is_given_back_once_there_is_a_link(rank, why):
    if why == "cached":
        rank.read(STOCK, loads=False)
    else:
        rank.step(given_back=[Attempt(STOCK, "D", 0)])
    rank.step()
    link = rank.link(STOCK)
    rank.step()
    rank.step()
    assert (rank.notified(), link.pins) == ([("rank 0", b"request:3"), ("rank 1", b"request:3")], 0)


def test_a_shared_lease_is_given_back_only_on_the_schedulers_word(rank):
    rank.read(STOCK, shared=True, loads=False)
    assert rank.said == []
    rank.link()
    for end in "landed", "failed":
        rank.read(shared=True)
        rank.step(**{end: "r"})
    assert rank.notified() == []
    rank.step(given_back=[Attempt(SOURCE, "D", 0)])
    assert rank.notified() == DONE


def test_requests_that_queue_get_a_link_and_have_their_leases_renewed(rank):
    renewals = {SOURCE.peer.key: Renew(["lease"], [("D", 0)])}
    rank.step(needed={SOURCE.peer}, renewals=renewals)
    assert ([lookup.peer for lookup in rank.said], rank.notified()) == ([SOURCE.peer], [])
    link = rank.link()
    rank.step(renewals=renewals)
    assert rank.notified() == [(name, *renewals.values()) for name in ("rank 0", "rank 1")]
    rank.memory.fault = "notify"
    rank.step(renewals=renewals)
    assert (rank.vllm.failed_notifications, link.probe_wanted, link.pins) == (2, True, 0)


@pytest.mark.parametrize("obstacle", [None, "no link", "notify"])
def test_a_claim_goes_through_the_sidecars_only_if_nixl_will_not_do(rank, obstacle):
    if obstacle != "no link":
        rank.link()
    rank.memory.fault = obstacle
    rank.step(renewals={SOURCE.peer.key: Renew(["lease"], [("D", 7)], "node")})
    claim = Notice(prefiller=SOURCE.peer.key, lease_id="lease", decoder="D", attempt=7)
    claim.node_hint, claim.renews = "node", True
    assert [event.notice for event in rank.outlet.urgent] == [claim] * bool(obstacle)


def test_each_kind_of_failure_is_logged_once_in_a_while(rank, caplog):
    rank.link()
    for _ in range(2):
        rank.read(STOCK)
        rank.step(TIMEOUT)
        for rank.vllm.rejects, rank.memory.fault in (True, None), (False, "post"), (False, "read"):
            rank.read()
            rank.step(landed="r" if rank.memory.fault else "")
        rank.memory.fault = None
        rank.read()
        rank.void_all(rank.now)
        rank.step(landed="r")
        rank.read(replace(SOURCE, proof=replace(SOURCE.proof, digest="forged")))
        rank.step(landed="r")
    causes = ["no link", "do not fit", "read the fence", "replaced", "had ended"]
    assert all(cause in line for cause, line in zip(causes, caplog.messages, strict=True))


def test_a_good_read_tells_its_link_its_size_and_how_long_it_was_seen_in_flight(rank):
    link, told = rank.link(), []
    rank.table.on_moved = lambda *said: told.append(said)
    rank.read()
    rank.vllm.bytes_read["r"] = 7
    rank.step(1)
    rank.step(1, landed="r")
    assert told == [(link, Moved(bytes=7, seconds=2, at_least=1), 102)]


def test_the_scheduler_hears_why_loads_came_to_nothing(rank):
    rank.link()
    rank.read()
    rank.tokens.clear(GRANT.slot)
    rank.step(landed="r")
    assert "lease had ended" in rank.taken[0].timing.error


@pytest.mark.parametrize(("seconds", "timed"), [(0.5, False), (1, True)])
def test_a_good_load_is_timed_only_if_it_is_slow(rank, seconds, timed):
    rank.link()
    rank.read()
    rank.step(seconds, landed="r")
    assert bool(rank.taken[0].timing) == timed


@pytest.mark.parametrize(("reads", "batches"), [("a", [0]), ("ab", [0, 4])])
def test_what_is_sent_in_one_turn_leaves_together(rank, reads, batches):
    rank.link()
    for request_id in reads:
        rank.read(request_id=request_id)
    rank.step()
    rank.memory.fault = "silent"
    rank.step(landed=reads)
    rank.memory.fault = None
    rank.step()
    sizes = [*batches[:1], *[len(reads)] * (len(reads) > 1), *batches[1:]]
    assert rank.memory.batches == [(["rank 0", "rank 1"], size) for size in sizes]
    assert rank.vllm.ended == [*sorted(reads, key=[each.request_id for each in rank.taken].index)]


@pytest.mark.parametrize("waits", ["to read", "to give back"])
def test_a_wait_for_a_link_is_looked_at_often_and_only_while_it_lasts(rank, caplog, waits):
    rank.read(STOCK, loads=waits == "to read")
    assert (rank.step(), rank.pause) == (UNDECIDED, pytest.approx(LAST_POLL))
    rank.on_aborted(["r"], rank.now)
    rank.step(TIMEOUT * (waits != "to read"))
    assert (rank.pause, rank.vllm.ended, caplog.messages) == (None, ["r"], [])
