"""The link table's rules, one by one. test_link_table_at_random.py has its promises."""

import pytest

from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.table import (
    CLOSED,
    CLOSING,
    CONNECTING,
    FAILED,
    INCOMPATIBLE,
    LOAD_ALLOWANCE,
    LONGEST_PATIENCE,
    READY,
    STALL_AFTER,
    STALLED,
    Link,
    LinkError,
    LinkTable,
    LookUp,
    Remote,
)
from kvlink_connector.stock.params import StockPeer
from kvlink_connector.wire.source import Peer
from kvlink_proto.metrics import HANDSHAKE_DURATION, HANDSHAKES, READ_BYTES
from kvlink_proto.v1.engine_pb2 import (
    IPC_OBSTACLE_SLEEP_MODE,
    LINK_CAUSE_NIXL,
    LINK_CAUSE_TRANSPORT,
    Event,
    LinkReport,
    Path,
)
from rig.cores import Counts

TIMEOUT = 1.0
P = Peer("engine p", "p")
SILENT = "the prefiller does not answer a probe"


class Table(LinkTable):
    def __init__(self, **options):
        self.counts = Counts()
        super().__init__(TIMEOUT, self.counts, **options)

    def said(self):
        """Lookups as they are, and reports as their states."""
        outbox, self.outbox = self.outbox, []
        return [each if isinstance(each, LookUp) else each.state for each in outbox]

    def offer(self, key="p", family="", trigger="preconnect"):
        link = Link(f"engine {key}", key, {}, family)
        self.on_connect(link, trigger, 0.25)
        return link

    def finish(self, link, now=0.0):
        assert self.next_load() is link
        self.on_loaded(link, Remote([], 1), 0.5)
        assert self.take_probes(now) == [link]
        self.on_answer(link, now + 0.125)
        assert link.state == READY
        return link

    def ready(self, key="p", family=""):
        link = self.finish(self.offer(key, family))
        assert self.said() == [CONNECTING, READY]
        return link

    def sample(self, link, *ranks):
        """A probe that reads KV, with the transports that each rank may be on."""
        if not link.remote:
            self.on_loaded(link, Remote([], 1, caches=ranks), 0.5)
        self.want_probe(link.key)
        assert (self.take_probes(0), link.wants_sample) == ([link], True)
        self.on_sampled(link, ranks)
        self.on_answer(link, 0)
        return link.report().path

    def probe(self, link, now):
        self.want_probe(link.key)
        assert self.take_probes(now) == [link]

    def unload(self, link):
        assert self.to_unload() == [link]
        self.on_unloaded(link)

    def ends_at(self, wait, moment):
        self.expire_waits(moment - 0.001)
        assert not wait.over
        self.expire_waits(moment)
        assert wait.over
        return wait.error


@pytest.fixture
def table():
    return Table()


def test_a_request_has_its_link_looked_up_loaded_and_probed(table):
    wait = table.wait_for(P, 10)
    assert table.said() == [LookUp(P, 11)]
    link = table.offer(trigger="request")
    assert (table.pin("p"), table.has_waits, table.is_awaited("p")) == (None, True, True)
    table.finish(link)
    assert (wait.over, wait.error, table.has_waits) == (True, "", False)
    assert table.outbox[-1] == LinkReport(
        engine_id="engine p",
        incarnation="p",
        state=READY,
        probe_seconds=0.125,
        path=Path(transport="unknown"),
    )
    assert table.counts.of(HANDSHAKES) == {"request ok": 1}
    stages = {"lookup": (1, 0.25), "load": (1, 0.5), "probe": (1, 0.125)}
    assert table.counts.of(HANDSHAKE_DURATION) == stages
    assert (table.next_load(), table.take_probes(0), table.to_unload()) == (None, [], [])
    assert table.wait_for(P, 20).over


def test_an_awaited_link_loads_first(table):
    links = [table.offer(key) for key in "opq"]
    table.wait_for(P, 0)
    assert table.next_load() is links[1]


def test_a_repeated_order_is_answered_and_loads_nothing(table):
    link = table.ready()
    table.offer()
    assert (table.said(), table.next_load(), table.pin("p")) == ([READY], None, link)
    assert table.counts.of(HANDSHAKE_DURATION)["lookup"] == (1, 0.25)


def test_a_request_that_joins_a_wait_has_its_own_deadline(table):
    first, second = table.wait_for(P, 0), table.wait_for(P, 0.9375)
    assert table.said() == [LookUp(P, 1), LookUp(P, 1.9375)]
    assert table.ends_at(first, 1) == "the engine was not found within 1 s"
    assert table.counts.of(HANDSHAKES) == {}
    assert table.ends_at(second, 1.9375)
    assert table.counts.of(HANDSHAKES) == {"request error": 1}


def test_a_lookup_lasts_for_the_latest_deadline(table):
    table.wait_for(P, 5)
    table.wait_for(P, 4)
    assert table.said() == [LookUp(P, 6)] * 2


def test_a_wait_ends_though_a_stuck_read_pins_the_failed_link(table):
    link = table.ready()
    table.pin("p")
    table.probe(link, 0)
    table.on_error(link, LINK_CAUSE_NIXL, "the probe failed")
    wait = table.wait_for(P, 5)
    assert (table.to_unload(), table.next_load()) == ([], None)
    assert table.ends_at(wait, 5 + TIMEOUT) == "the probe failed"
    assert table.counts.of(HANDSHAKES) == {"preconnect ok": 1}


def test_a_failed_link_is_made_anew_for_a_request_once_its_reads_have_ended(table):
    link = table.ready()
    table.pin("p")
    table.pin("p")
    table.on_error(link, LINK_CAUSE_NIXL, "broken")
    wait = table.wait_for(P, 0)
    table.offer()
    table.want_probe("p")
    table.unpin(link)
    assert (table.to_unload(), table.take_probes(0), table.said()) == ([], [], [FAILED] * 2)
    table.unpin(link)
    table.unload(link)
    table.finish(link)
    assert (wait.over, wait.error, table.said()) == (True, "", [CONNECTING, READY])
    assert table.counts.of(HANDSHAKES) == {"preconnect ok": 1, "request ok": 1}


def test_a_failed_load_ends_its_waits_and_is_tried_again_on_an_order(table):
    link, wait = table.offer(), table.wait_for(P, 0)
    table.on_error(link, LINK_CAUSE_NIXL, "other weights")
    assert (wait.over, wait.error, table.to_unload()) == (True, "other weights", [])
    assert table.outbox[-1].reason == "other weights"
    table.offer(trigger="request")
    table.finish(link)
    assert table.said() == [CONNECTING, FAILED, CONNECTING, READY]
    assert table.counts.of(HANDSHAKES) == {"preconnect error": 1, "request ok": 1}


def test_a_stock_engine_is_asked_again_after_a_failure_since_it_may_have_restarted(table):
    peer, link = StockPeer("engine p", "p", "host", 1, 1, 1, 1), table.ready()
    table.wait_for(peer, 0)
    table.on_error(link, LINK_CAUSE_NIXL, "broken")
    table.wait_for(peer, 0)
    assert link.reason == "broken"
    table.unload(link)
    assert table.said() == [FAILED, CLOSING, CLOSED, LookUp(peer, 1)]


def test_a_wait_runs_longer_only_while_its_own_link_is_being_made(table):
    table.offer("other")
    table.offer()
    error = table.ends_at(table.wait_for(P, 0), TIMEOUT + LOAD_ALLOWANCE)
    assert error == "the link was not made within 1 s"


def test_a_new_incarnation_waits_for_the_old_one_of_its_agents_to_unload(table):
    old, other = table.ready("old", "agents"), table.ready("other", "others")
    table.pin("old")
    new = table.offer("p", "agents")
    assert (old.state, other.state, table.next_load()) == (CLOSING, READY, None)
    assert table.ends_at(table.wait_for(P, 0), TIMEOUT)
    table.unpin(old)
    table.unload(old)
    table.finish(new)


def test_a_link_that_is_replaced_remembers_that_its_peer_is_away(table):
    old = table.ready("old", "agents")
    table.on_error(old, LINK_CAUSE_NIXL, "broken")
    table.offer("p", "agents")
    assert (old.state, old.reason) == (CLOSING, "broken")


def test_a_refusal_ends_only_the_waits_that_have_no_link_to_hope_for(table):
    table.on_refusal("p", "nobody waits")
    wait = table.wait_for(P, 0)
    table.on_refusal("p", "retired")
    assert (wait.over, wait.error) == (True, "retired")
    table.offer()
    wait = table.wait_for(P, 0)
    table.on_refusal("p", "late")
    assert not wait.over
    table.on_close("p")
    table.on_refusal("p", "draining")
    assert (wait.error, table.counts.of(HANDSHAKES)) == ("draining", {"request error": 2})


def test_an_unanswered_probe_stalls_a_link_until_its_answer_comes(table):
    link = table.ready()
    table.probe(link, 10)
    table.want_probe("p")
    table.find_silent(10 + STALL_AFTER - 0.001)
    assert (table.said(), table.take_probes(11)) == ([], [])
    for _ in range(2):
        table.find_silent(10 + STALL_AFTER)
    assert (table.said(), table.pin("p")) == ([STALLED], None)
    assert table.ends_at(table.wait_for(P, 12.5), 12.5 + TIMEOUT) == SILENT
    wait = table.wait_for(P, 12.5)
    table.on_answer(link, 30)
    assert (wait.over, link.reason, table.said(), table.take_updates()) == (True, "", [READY], [])
    table.find_silent(100)
    assert table.said() == []


@pytest.mark.parametrize("end", ["answer", "error"])
def test_no_request_waits_for_a_link_that_has_been_stalled_for_a_whole_timeout(table, end):
    link = table.ready()
    table.probe(link, 10)
    for now in 12, 12.5:
        table.find_silent(now)
    assert not table.wait_for(P, 12 + TIMEOUT - 0.001).over
    wait = table.wait_for(P, 12 + TIMEOUT)
    assert (wait.over, wait.error) == (True, SILENT)
    if end == "answer":
        table.on_answer(link, 20)
        table.on_close("p")
    else:
        table.on_error(link, LINK_CAUSE_NIXL, "broken")
        assert table.wait_for(P, 20).error == "broken"
        table.unload(link)
    assert not table.wait_for(P, 20).over


def test_a_link_whose_transfers_are_slow_is_not_taken_for_stalled(table):
    link = table.ready()
    table.on_read(link, 4, now=10)
    table.probe(link, 11)
    table.on_read(link, 5, now=18)
    table.find_silent(27.9)
    assert link.state == READY
    table.find_silent(28)
    assert link.state == STALLED


def test_patience_has_a_limit_and_fades(table):
    link = table.ready()
    table.on_read(link, 100, now=0)
    assert link.patience == LONGEST_PATIENCE
    for _ in range(50):
        table.on_read(link, 0.01, now=0)
    assert link.patience == STALL_AFTER


def test_a_closing_link_still_learns_whether_its_peer_is_there(table):
    link = table.ready()
    table.pin("p")
    table.on_close("p")
    wait = table.wait_for(P, 0)
    table.probe(link, 1)
    table.find_silent(1 + STALL_AFTER)
    table.on_close("p")
    assert table.outbox[-1].reason == SILENT
    assert (link.state, link.reason, table.to_unload()) == (CLOSING, SILENT, [])
    table.on_answer(link, 5)
    assert (link.state, link.reason) == (CLOSING, "")
    table.on_error(link, LINK_CAUSE_NIXL, "broken")
    assert (link.state, link.reason, wait.over) == (CLOSING, "broken", False)


def test_a_link_that_closes_remembers_that_its_peer_is_away(table):
    link = table.ready()
    table.on_error(link, LINK_CAUSE_NIXL, "broken")
    table.on_close("p")
    assert (link.state, link.reason) == (CLOSING, "broken")


def test_a_link_that_is_not_there_is_reported_closed(table):
    table.want_probe("p")
    table.on_close("p")
    table.on_unloaded(*table.to_unload())
    assert (table.outbox[-1], table.whole_state()) == (
        LinkReport(incarnation="p", state=CLOSED, path=Path(transport="unknown")),
        [],
    )


def test_an_unloaded_link_keeps_no_probe(table):
    for in_flight in False, True:
        table.offer()
        link = table.next_load()
        table.on_loaded(link, Remote([], 1), 0)
        table.on_error(link, LINK_CAUSE_NIXL, "broken")
        if in_flight:
            table.take_probes(0)
        table.unload(link)
        table.want_probe("p")
        assert (table.take_probes(0), link.probing_since) == ([], None)


def test_sleep_closes_every_link_and_takes_no_new_one(table):
    links = [table.ready(key) for key in "pq"]
    table.sleep()
    table.offer("r")
    assert (table.to_unload(), table.next_load()) == (links, None)


def test_use_and_probe_times_are_told_once(table):
    link = table.ready()
    assert table.take_updates() == []
    table.unpin(table.pin("p"))
    table.probe(link, 1)
    table.on_answer(link, 1.5)
    assert (table.said(), link.report().probe_seconds) == ([], 0.5)
    assert table.take_updates() == [Event(used="p"), Event(link=link.report())]
    assert table.take_updates() == []
    assert table.counts.of(HANDSHAKE_DURATION)["probe"] == (1, 0.125)


def test_a_new_sidecar_hears_of_every_link_and_open_lookup(table):
    link = table.offer("q")
    table.wait_for(Peer("engine q", "q"), 0)
    table.wait_for(P, 0)
    table.said()
    assert (table.whole_state(), table.said()) == ([link.report()], [LookUp(P, 1)])


@pytest.mark.parametrize(
    ("ranks", "name"),
    [([{"rdma"}], "rdma"), ([{"rdma"}, {"tcp"}], "tcp"), ([{"rdma"}, {"rdma", "shm"}], "unknown")],
)
def test_a_link_is_named_by_its_worst_rank_and_only_on_proof(table, ranks, name):
    assert table.sample(link := table.offer(), *ranks) == Path(transport=name)
    assert (table.said(), link.wants_sample) == ([CONNECTING, READY], name == "unknown")


def test_an_unknown_transport_is_sampled_five_times_and_only_while_the_link_is_idle(table):
    link = table.offer()
    for _ in range(4):
        table.sample(link, set())
    table.pin("p")
    assert not link.wants_sample
    table.unpin(link)
    table.sample(link, {"tcp", "shm"})
    assert not link.wants_sample


def test_a_link_that_closes_or_offers_no_cache_is_not_sampled(table):
    assert not table.ready("older").wants_sample
    table.sample(link := table.offer(), set())
    table.on_close("p")
    assert not link.wants_sample


def test_a_link_outside_the_allowed_transports_is_never_ready_and_is_not_tried_again():
    table = Table(allowed={"shm", "rdma"})
    wait, link = table.wait_for(P, 0), table.offer()
    assert table.sample(link, {"rdma"}, {"tcp", "nvlink"}) == Path(transport="unknown")
    reason = "its transport is nvlink or tcp, and kvlink_transports allows only rdma, shm"
    assert (table.said()[1:], link.reason, wait.error) == (
        [CONNECTING, INCOMPATIBLE],
        reason,
        reason,
    )
    assert table.counts.of(HANDSHAKES) == {"preconnect error": 1}
    table.want_probe("p")
    assert (table.take_probes(1), table.to_unload()) == ([], [link])
    table.on_unloaded(link)
    table.offer(trigger="request")
    later = table.wait_for(P, 1)
    assert (later.over, later.error) == (True, reason)
    assert (table.said(), table.next_load(), table.to_unload()) == ([INCOMPATIBLE], None, [])
    table.on_close("p")
    assert table.said() == [CLOSING]


@pytest.mark.parametrize("doubt", [set(), {"rdma", "tcp"}])
def test_a_transport_in_doubt_is_let_through_until_it_is_known(doubt):
    table = Table(allowed={"rdma"})
    assert table.sample(link := table.offer(), doubt) == Path(transport="unknown", chosen=True)
    assert table.sample(link, {"tcp"}) == Path(transport="tcp")
    assert (table.said(), link.transport_chosen) == ([CONNECTING, READY, INCOMPATIBLE], False)


def test_a_link_that_is_loaded_anew_is_sampled_anew(table):
    table.sample(link := table.offer(), {"tcp"})
    table.on_error(link, LINK_CAUSE_NIXL, "broken")
    table.on_unloaded(link)
    table.offer()
    table.on_loaded(link, Remote([], 1, caches=[None]), 0)
    assert (link.transport, link.wants_sample) == ("unknown", True)


def test_where_a_retry_could_stop_the_engine_only_a_request_makes_one():
    table = Table(retry_on_request_only=True)
    table.on_error(table.offer(), LINK_CAUSE_NIXL, "broken")
    table.offer()
    assert [report.awaits_request for report in table.outbox] == [False, True, True]
    assert table.said() == [CONNECTING, FAILED, FAILED]
    table.offer(trigger="request")
    assert table.said() == [CONNECTING]
    table.on_error(link := table.next_load(), LINK_CAUSE_NIXL, "broken")
    table.wait_for(P, 0)
    table.on_unloaded(link)
    assert table.said() == [FAILED, CLOSING, CLOSED, LookUp(P, TIMEOUT)]


def test_reads_count_by_transport_and_only_a_new_bandwidth_is_news(table):
    table.sample(link := table.offer(), {"shm"})
    table.said()
    for seconds in 2, 4:
        table.on_moved(link, Moved(100, seconds, 0), now=0)
    (news,) = table.take_updates()
    assert news.link.path == Path(transport="shm", bytes_per_second=50)
    table.on_moved(link, Moved(100, 4, 0), now=0)
    assert (table.take_updates(), table.counts.of(READ_BYTES)) == ([], {"shm": 300})
    table.on_measured(link, 7, now=1)
    assert table.outbox[0].path == Path(transport="shm", bytes_per_second=7, firm=True)


def stall(table, link, now=10):
    table.want_probe(link.key)
    table.take_probes(now - STALL_AFTER)
    table.find_silent(now)
    assert link.state == STALLED


def test_a_silence_of_a_link_that_has_worked_is_waited_out_for_the_grace():
    table = Table(grace=20)
    stall(table, link := table.ready())
    table.find_silent(15)
    waits = [table.wait_for(P, 10), table.wait_for(P, 29)]
    table.expire_waits(29.5)
    assert ([wait.over for wait in waits], link.is_down(29.5)) == ([False, False], False)
    table.expire_waits(30)
    assert [wait.error for wait in (*waits, table.wait_for(P, 30))] == [SILENT] * 3


@pytest.mark.parametrize("history", ["new", "loaded again", "error"])
def test_a_link_that_has_not_worked_or_has_broken_gets_no_grace(history):
    table = Table(grace=20)
    link = table.offer() if history == "new" else table.ready()
    if history == "loaded again":
        table.on_error(link, LINK_CAUSE_NIXL, "broken")
        table.on_unloaded(link)
        table.offer()
    if history != "error":
        table.on_loaded(link, Remote([], 1), 0)
    stall(table, link)
    if history == "error":
        table.on_error(link, LINK_CAUSE_NIXL, "broken")
    table.on_bytes(link, 11)
    assert (link.is_down(0), link.state) == (True, FAILED if history == "error" else STALLED)


def test_bytes_that_arrive_keep_a_link_ready_and_bring_it_back():
    table = Table(grace=20)
    link = table.ready()
    table.want_probe(link.key)
    table.take_probes(5)
    for at in 9, 0:
        table.on_bytes(link, at)
    table.find_silent(10)
    assert link.state == READY
    table.find_silent(11)
    wait = table.wait_for(P, 11)
    table.on_bytes(link, 11)
    assert (link.state, wait.over) == (STALLED, False)
    table.on_bytes(link, 12)
    assert (link.state, wait.over, wait.error, link.silent_since) == (READY, True, "", None)


def test_by_default_a_silence_is_down_at_once_and_one_that_is_waited_out_holds_up_no_other():
    stall(table := Table(), link := table.ready())
    assert link.is_down(10)
    stall(table := Table(grace=20), table.ready())
    waits = [table.wait_for(peer, 10) for peer in (P, Peer("engine q", "q"))]
    table.expire_waits(15)
    assert [wait.over for wait in waits] == [False, True]


def test_only_pinned_links_that_are_probed_or_not_ready_are_watched():
    table = Table()
    link = table.ready()
    table.pin(link.key)
    assert table.to_watch() == []
    table.want_probe(link.key)
    table.take_probes(1)
    assert table.to_watch() == [link]
    table.on_answer(link, 1)
    table.on_close(link.key)
    assert table.to_watch() == [link]


@pytest.mark.parametrize(("transport", "again"), [("tcp", True), ("shm", False)])
def test_only_a_link_on_tcp_is_sampled_again_for_its_connections(transport, again):
    link = (table := Table()).ready()
    link.samples_left = 3
    table.on_sampled(link, [{transport}], connections_known=False)
    assert link.wants_sample == again


def test_a_report_and_an_error_give_their_causes():
    link = (table := Table(allowed=["shm"])).ready()
    link.remote = Remote([], 1, ipc_obstacle=IPC_OBSTACLE_SLEEP_MODE)
    table.on_sampled(link, [{"tcp"}])
    report, error = link.report(), LinkError(LINK_CAUSE_NIXL, "why")
    assert (report.cause, report.path.ipc_obstacle) == (
        LINK_CAUSE_TRANSPORT,
        IPC_OBSTACLE_SLEEP_MODE,
    )
    assert (error.cause, str(error)) == (LINK_CAUSE_NIXL, "why")
