"""A decoder's rank on a real link table and fence. tests/weightless has it on vLLM and NIXL."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvlink_connector.decode import worker as module
from kvlink_connector.decode.worker import FENCE_SPIN, IDLE_SPIN, SLOW_READ, YOUNG, DecodeWorker
from kvlink_connector.links import thread
from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.table import CLOSING, STALL_AFTER, Link, LinkTable, Remote
from kvlink_connector.stock import Stock
from kvlink_connector.wire.fence import FenceTable, RemoteTable
from kvlink_connector.wire.messages import (
    Done,
    Renew,
    StepOrders,
    StepReport,
    Timing,
    read_notification,
)
from kvlink_connector.wire.source import Attempt
from kvlink_proto.metrics import REQUEST_WAIT
from kvlink_proto.v1.engine_pb2 import LINK_CAUSE_NIXL
from kvlink_proto.v1.lease_pb2 import Notice
from rig.cores import GRANT, STOCK_PARAMS, Counts, Outlet, OwnMemory, checked, issued

SOURCE = checked(issued())
STOCK = Stock(allowed=True).read_params(STOCK_PARAMS)
DONE = [(rank, Done(GRANT.lease_id, "D", 0, senders=3)) for rank in ("rank 0", "rank 1")]
GOOD, BAD, UNDECIDED = ({"r"}, set()), (set(), {"r"}), (set(), set())
TIMEOUT = 1.0
TICK = 0.0001


class IdleLinks(thread.Links):
    def _run(self):
        """The test does the thread's work."""


class Vllm:
    def __init__(self):
        self.calls = []
        self.rejects, self.bytes_read = False, {}

    def post_read(self, request_id):
        assert not self.rejects, "the block lists do not fit"
        self.calls.append(("post", request_id))

    def end_read(self, request_id):
        return self.bytes_read.pop(request_id, 0)

    def retry_read(self, request_id):
        self.calls.append(("retry", request_id))

    def fail_read(self, request_id):
        self.calls.append(("fail", request_id))

    def count_failed_notification(self):
        self.calls.append("failed notification")


class Rank(DecodeWorker):
    def __init__(self):
        self.now, self.vllm, self.memory = 100.0, Vllm(), OwnMemory()
        self.outlet, self.said, self.report = Outlet(), [], StepReport()
        self.counts = self.outlet.tally
        self.tokens = FenceTable(self.memory, GRANT.slot + 1)
        self.tokens.write(GRANT.slot, GRANT.token)
        self.table = LinkTable(TIMEOUT, Counts())
        links = IdleLinks(self.table, None, self.said.append)
        super().__init__(self.vllm, self.memory, links, self.outlet, self.report)

    def link(self, source=SOURCE):
        """Only the first rank has a table that can be read."""
        link = Link("P", source.peer.key, {})
        tables = [RemoteTable("rank 0", self.tokens.address, self.tokens.slots)]
        remote = Remote([*tables, RemoteTable("rank 1", 0, 0)], 3)
        self.table.on_connect(link, "request", 0)
        self.table.on_loaded(link, remote, 0)
        self.table.take_probes(self.now)
        self.table.on_answer(link, self.now)
        return link

    def step(self, after=0.0, **fields):
        self.now += after
        self.before_reads(orders := StepOrders(**fields))
        self.after_reads(orders)

    def read(self, source=SOURCE, request_id="r", shared=False, loads=True):
        self.step(attempts={request_id: Attempt(source, "D", 0, shared)})
        self.start(request_id, loads)

    def notified(self):
        return [(agent, read_notification(raw) or raw) for agent, raw in self.memory.sent]

    def waited(self, idle, landings=(), after=0.0, any_ended=False):
        """How long a step waits, if request number n lands at poll n."""
        self.step(after, only_loading=idle)
        started = self.now
        for poll in range(1000):
            self.confirm({str(poll)} if poll in landings else set())
            if not self.worth_waiting(any_ended):
                break
            self.now += TICK
        return pytest.approx(self.now - started, abs=1.1 * TICK)


POSTED, FAILED = [("post", "r")], [("fail", "r")]


@pytest.fixture
def rank(monkeypatch):
    rank = Rank()
    for user in module, thread:
        monkeypatch.setattr(user, "time", SimpleNamespace(monotonic=lambda: rank.now))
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
    assert (rank.vllm.calls, link.pins, rank.confirm(set())) == (POSTED, 1, UNDECIDED)
    rank.now += 0.5
    assert (rank.confirm({"r"}), rank.confirm(set())) == (GOOD, UNDECIDED)
    rank.finish("r", failed=False)
    assert (rank.outlet.urgent, rank.notified(), rank.report) == ([], DONE, StepReport())
    assert (link.pins, link.slowest_read, link.probe_wanted) == (0, 0.5, False)
    assert rank.counts.of(REQUEST_WAIT) == {"": (1, 0)}


@pytest.mark.parametrize(
    "error", ["", "NIXL's READ failed", "its lease had ended, or its params are forged"]
)
def test_a_traced_read_gives_its_phases_on_the_wall_clock(rank, error):
    module.time.time_ns = lambda: int((rank.now + 1000) * 1e9)
    rank.link()
    rank.step(attempts={"r": Attempt(SOURCE, "D", 0)}, traced=["r"])
    rank.now += 1
    rank.start("r", loads=True)
    rank.now += 2
    rank.vllm.bytes_read["r"] = 7
    if "lease" in error:
        rank.tokens.clear(GRANT.slot)
    if landed := "READ" not in error:
        rank.confirm({"r"})
    rank.now += 4
    rank.finish("r", failed=bool(error))
    phases = ("link_wait", 1100 * 10**9), ("read", 1101 * 10**9), ("fence", landed * 1103 * 10**9)
    assert rank.report.timings == {Timing("r", "P", phases, 1107 * 10**9, 7, error)}
    assert rank.vllm.bytes_read == {}


def test_a_read_whose_lease_has_ended_fails_and_frees_nothing(rank, caplog):
    link = rank.link()
    rank.read()
    rank.tokens.clear(GRANT.slot)
    rank.now += 0.5
    with failing(caplog, "its lease had ended"):
        assert (rank.confirm({"r"}), rank.report.stale) == (BAD, {"r"})
    rank.finish("r", failed=True)
    assert rank.notified() == []
    assert (link.pins, link.slowest_read, link.probe_wanted) == (0, 0, True)


@pytest.mark.parametrize("fault", ["post", "read"])
def test_a_fence_that_cannot_be_read_fails_the_read(rank, caplog, fault):
    rank.link()
    rank.read()
    rank.memory.fault = fault
    with failing(caplog, "cannot read the fence: the READ"):
        assert (rank.confirm({"r"}), rank.report) == (BAD, StepReport())
    assert all(read.abandoned for read in rank.memory.reads)


@pytest.mark.parametrize("closing", [False, True])
def test_a_fence_read_of_a_silent_rank_is_given_up(rank, caplog, closing):
    link = rank.link()
    rank.read()
    if closing:
        rank.table.on_close(link.key)
    rank.memory.fault = "silent"
    assert rank.confirm({"r"}) == UNDECIDED
    rank.now += 10
    assert rank.confirm(set()) == UNDECIDED
    assert rank.table.take_probes(rank.now) == [link]
    rank.table.find_silent(rank.now + STALL_AFTER)
    with failing(caplog, "does not answer a probe"):
        assert (rank.confirm(set()), link.state == CLOSING) == (BAD, closing)
    assert rank.memory.reads[0].abandoned


def test_data_that_comes_over_a_stalled_link_gives_its_fence_time_to_answer(rank):
    link = rank.link()
    for request_id in "r", "answered":
        rank.read(request_id=request_id)
    rank.memory.fault, link.cause = "silent", LINK_CAUSE_NIXL
    assert rank.confirm({"r", "answered"}) == UNDECIDED
    rank.now += STALL_AFTER - 0.25
    assert rank.confirm(set()) == UNDECIDED
    rank.now += 0.25
    answered = rank._checks["answered"].transfer
    answered.done = lambda: answered.land() is not None
    assert rank.confirm(set()) == ({"answered"}, {"r"})


def test_a_slow_read_has_its_link_probed_now_and_then(rank):
    def is_probed(after):
        rank.now += after
        link.probe_wanted = False
        rank.confirm(set())
        return link.probe_wanted

    link = rank.link()
    rank.read()
    rank.read(STOCK, "has no link")
    quarters = [is_probed(SLOW_READ / 4 * bool(number)) for number in range(7)]
    assert quarters == [False, False, False, False, True, False, True]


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
    assert rank.vllm.calls == FAILED


def test_a_read_waits_for_its_link(rank):
    rank.read()
    rank.step(after=0.25)
    assert (rank.vllm.calls, [lookup.peer for lookup in rank.said]) == ([], [SOURCE.peer])
    rank.link()
    rank.step(after=0.25)
    rank.step()
    rank.start("r", loads=True)
    assert rank.vllm.calls == [("retry", "r"), *POSTED]
    assert rank.counts.of(REQUEST_WAIT) == {"": (1, 0.5)}


def test_a_read_that_has_to_wait_again_keeps_its_deadline(rank, caplog):
    rank.read()
    link = rank.link()
    rank.step(after=TIMEOUT / 2)
    rank.table.on_close(link.key)
    rank.start("r", loads=True)
    with failing(caplog, "no link to 'P': 'the link was not made within 1 s'"):
        rank.step(after=TIMEOUT / 2)
    rank.finish("r", failed=True)
    assert rank.vllm.calls[1:] == FAILED
    assert rank.counts.of(REQUEST_WAIT) == {"": (1, TIMEOUT)}


def test_a_read_that_vllm_ends_leaves_no_wait_or_check_behind(rank):
    rank.read()
    rank.finish("r", failed=True)
    rank.link()
    rank.memory.fault = "silent"
    for request_id in "failed", "shut down":
        rank.read(request_id=request_id)
        rank.confirm({request_id})
    rank.finish("failed", failed=True)
    assert [read.abandoned for read in rank.memory.reads] == [True, False]
    rank.abandon()
    assert rank.memory.reads[1].abandoned
    assert [call[0] for call in rank.vllm.calls] == ["post"] * 2


def test_an_aborted_read_runs_to_its_end_and_frees_nothing(rank):
    link = rank.link()
    rank.read()
    rank.on_aborted(["unknown", "r"])
    assert (rank.vllm.calls, link.pins) == (POSTED, 1)
    rank.finish("r", failed=False)
    assert (rank.notified(), link.pins) == ([], 0)


@pytest.mark.parametrize("link_came", [False, True])
def test_an_abort_ends_a_wait_and_nothing_is_read(rank, link_came):
    rank.read()
    rank.link()
    if link_came:
        rank.step()
        rank.vllm.calls.clear()
    rank.on_aborted(["r"])
    if link_came:
        rank.start("r", loads=True)
    rank.step()
    assert rank.vllm.calls == FAILED


def test_new_weights_fail_the_reads_that_had_begun(rank, caplog):
    rank.read(request_id="waiting")
    rank.link()
    rank.read()
    rank.void_all()
    rank.start("waiting", loads=True)
    with failing(caplog, "weights were replaced"):
        assert rank.confirm({"r", "waiting"}) == ({"waiting"}, {"r"})


def test_a_prompt_that_was_cached_gives_its_lease_back_unread(rank):
    rank.read(loads=False)
    assert (rank.said, rank.counts.of(REQUEST_WAIT)) == ([], {})
    link = rank.link()
    rank.read(loads=False)
    assert (rank.notified(), rank.vllm.calls, link.pins, link.last_read) == (DONE, [], 0, 0)


def test_a_stock_lease_is_read_unfenced(rank):
    rank.link(STOCK)
    for request_id in "ab":
        rank.read(STOCK, request_id)
    assert (rank.confirm({"a", "b"}), rank.memory.reads) == (({"a", "b"}, set()), [])


@pytest.mark.parametrize("why", ["cached", "rejected"])
def test_a_stock_lease_that_is_not_read_is_given_back_once_there_is_a_link(rank, why):
    if why == "cached":
        rank.read(STOCK, loads=False)
    else:
        rank.step(rejected=[Attempt(STOCK, "D", 0)])
    rank.step()
    link = rank.link(STOCK)
    rank.step()
    rank.step()
    assert (rank.notified(), link.pins) == ([("rank 0", b"request:3"), ("rank 1", b"request:3")], 0)


def test_a_shared_lease_is_given_back_only_on_the_schedulers_word(rank):
    rank.read(STOCK, shared=True, loads=False)
    assert rank.said == []
    rank.link()
    for failed in False, True:
        rank.read(shared=True)
        rank.finish("r", failed)
    assert rank.notified() == []
    rank.step(shared=[Attempt(SOURCE, "D", 0)])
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
    assert (rank.vllm.calls, link.probe_wanted, link.pins) == (["failed notification"] * 2, True, 0)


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
        rank.step(after=TIMEOUT)
        for rank.vllm.rejects, rank.memory.fault in (True, None), (False, "post"), (False, "read"):
            rank.read()
            rank.confirm({"r"} if rank.memory.fault else set())
        rank.memory.fault = None
        rank.read()
        rank.void_all()
        rank.confirm({"r"})
        rank.read(replace(SOURCE, proof=replace(SOURCE.proof, digest="forged")))
        rank.confirm({"r"})
    causes = ["no link", "do not fit", "read the fence", "replaced", "had ended"]
    assert all(cause in line for cause, line in zip(causes, caplog.messages, strict=True))


@pytest.fixture
def waited(rank):
    """For a rank with many reads, whose fences never answer."""
    rank.link()
    rank.memory.fault = "silent"
    for number in range(100):
        rank.read(request_id=str(number))
    return rank.waited


def test_a_step_that_computes_never_waits_for_data(waited):
    assert waited(idle=False) == 0


def test_it_waits_for_fences_once_however_many_reads_land(waited):
    assert waited(idle=False, landings=range(100)) == FENCE_SPIN
    assert waited(idle=False) == 0


def test_an_idle_step_waits_for_young_reads_only(waited):
    assert waited(idle=True) == IDLE_SPIN
    assert waited(idle=False) == 0
    assert waited(idle=True, after=YOUNG) == 0


def test_an_idle_step_waits_once_more_for_the_fence(waited):
    assert waited(idle=True, landings=range(20, 100)) == 20 * TICK + IDLE_SPIN


def test_a_read_that_has_ended_is_not_held_up_for_the_others(waited):
    assert waited(idle=True, any_ended=True) == 0


def test_a_good_read_tells_its_link_its_size_and_how_long_it_was_seen_in_flight(rank):
    link, told = rank.link(), []
    rank.table.on_moved = lambda *said: told.append(said)
    rank.read()
    for landed in set(), {"r"}:
        rank.now += 1
        rank.confirm(landed)
    rank.now += 4
    rank.vllm.bytes_read["r"] = 7
    rank.finish("r", failed=False)
    assert told == [(link, Moved(bytes=7, seconds=2, at_least=1), 106)]


def test_the_sidecar_hears_why_loads_came_to_nothing(rank):
    rank.link()
    rank.read()
    rank.tokens.clear(GRANT.slot)
    rank.confirm({"r"})
    rank.vllm.rejects = True
    rank.read(request_id="other")
    causes = rank.counts.take().causes
    assert ("lease had ended" in causes["stale"], "do not fit" in causes["failed"]) == (True, True)
    assert not rank.counts.take().causes


def test_a_traced_read_from_a_stock_prefiller_has_no_fence_phase(rank):
    module.time.time_ns = lambda: int(rank.now * 1e9)
    rank.link(STOCK)
    rank.step(attempts={"r": Attempt(STOCK, "D", 0)}, traced=["r"])
    rank.start("r", loads=True)
    rank.confirm({"r"})
    rank.finish("r", failed=False)
    (timing,) = rank.report.timings
    assert dict(timing.phases)["fence"] == 0
