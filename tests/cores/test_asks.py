"""A decoder's rank in push mode: whom it asks, what it reads of each answer, when it gives up."""

import itertools
from dataclasses import replace

import msgspec
import pytest

from kvlink_connector.hold.answers import GIVEN_UP, Answers
from kvlink_connector.links.table import CLOSING, CONNECTING, READY, STALL_AFTER
from kvlink_connector.load.asks import LINES_AT_FULL_RATE, LOOK_UP_AFTER, ROUTE_EVERY
from kvlink_connector.load.line import EARLIER, HEARTBEAT, LAST_CHUNK, SLOW_POLL
from kvlink_connector.load.worker import ABORTED, FIRST_POLL, LAST_POLL, RENEW_IN_PAUSE
from kvlink_connector.wire import ring
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.messages import Done, Heard, read_notification
from kvlink_connector.wire.push import Asked, Asks, Leg, Part, Posting, Verb, keys_of
from kvlink_connector.wire.source import Attempt, Peer
from kvlink_proto.metrics import REQUEST_WAIT
from kvlink_proto.v1.engine_pb2 import LINK_CAUSE_NIXL
from rig.cores import CONTENT, GRANT, PREFILLER, issued
from rig.reading import LEG_TIMEOUT, SOURCE, TIMEOUT, Rank

SIZES = (4,)
GRACE = 20
FINISHED = Posting(1, params=issued() | {"kv_checksums": "sums"})
ASK, DROP, GIVE_UP = Verb
GOOD, BAD = {"r": True}, {"r": False}


def attempt(number=0, name="P"):
    keys = keys_of(f"transfer {number}", {}, CONTENT)
    asked = Asked(peer=Peer(name, ""), lease="", tokens=14, keys=keys, block_sizes=SIZES)
    return Attempt(asked, "D", number)


def running(tokens, run=1, **fields):
    blocks = [[10 * run + block for block in range(tokens // 4)]]
    return Posting(run, **{"block_sizes": SIZES} | fields, tokens=tokens, blocks=blocks)


class Prefiller(Answers):
    def __init__(self, rank, engine_id, key):
        super().__init__(rings := ring.Rings(rank.memory))
        table = RemoteTable(engine_id, rank.tokens.address, rank.tokens.slots, rings=rings.address)
        self.link = rank.link(engine_id=engine_id, key=key, tables=[table])
        self.messages, self.deaf = [], False

    def post(self, posting, number=0):
        raw = msgspec.msgpack.encode(posting) if posting else b""
        lease = GRANT.lease_id if posting and posting.params else ""
        self.on_leg(str(number), Leg(attempt(number).source.keys, raw, lease), 100)

    @property
    def verbs(self):
        return [(ask.verb, ask.attempt) for message in self.messages for ask in message.asks]

    @property
    def sessions(self):
        return len({message.session for message in self.messages})


class Pushed(Rank):
    def __init__(self):
        super().__init__(grace=GRACE)
        self.prefillers, self.others = {}, []

    def start_prefiller(self, engine_id="P", key=None):
        self.prefillers[engine_id] = Prefiller(self, engine_id, key or f"key of {engine_id}")
        return self.prefillers[engine_id]

    def step(self, *arguments, **orders):
        verdicts = super().step(*arguments, **orders)
        for name, raw in self.memory.sent:
            if not isinstance(message := read_notification(raw), Asks):
                self.others.append(message)
            elif not (prefiller := self.prefillers[name]).deaf:
                prefiller.messages.append(message)
                prefiller.on_asks("D", message, self.now)
        self.memory.sent.clear()
        for prefiller in self.prefillers.values():
            prefiller.advance(self.now)
        return verdicts

    def settle(self, after=0.0, **news):
        """Long enough for a few polls."""
        verdicts, taken = self.step(after, **news), self.taken
        for _ in range(6):
            verdicts |= self.step(EARLIER * 1.5)
            taken += self.taken
        self.taken = taken
        return verdicts

    def ask(self, allocate=True, **naming):
        self.step(asks={"r": attempt(**naming)})
        if allocate:
            self.start("r", True, self.now)

    def sees(self, posting, **news):
        self.p.post(posting)
        return self.settle(**news)

    def fall_silent(self, link):
        self.settle()
        self.memory.fault = "silent"
        assert self.settle() == self.step(SLOW_POLL) == {}
        assert self.table.take_probes(self.now) == [link]
        self.now += STALL_AFTER
        self.table.find_silent(self.now)

    @property
    def error(self):
        return self.taken[0].timing.error

    @property
    def is_at_rest(self):
        self.settle(ROUTE_EVERY)
        return self.pause is None and not any(link.pins for link in self.table.all())


@pytest.fixture
def unlinked(monkeypatch):
    monkeypatch.setattr(ring, "RINGS", 2)
    return Pushed()


@pytest.fixture
def rank(unlinked):
    unlinked.p = unlinked.start_prefiller(key=PREFILLER)
    return unlinked


def test_each_part_is_read_once_and_one_fence_covers_them_all(rank):
    rank.ask()
    for posting in Posting(), Posting(1), running(5), running(9):
        assert rank.sees(posting) == {}
    assert (rank.settle(landed="r"), rank.sees(FINISHED)) == ({}, {})
    assert rank.vllm.posted == [(0, 5, [10]), (5, 9, [10, 11]), (9, 14, [4, 5])]
    assert (rank.step(landed="r"), rank.taken[0].checksums, rank.p.link.pins) == (GOOD, "sums", 1)
    assert (rank.p.verbs, rank.others) == ([(ASK, 0)], [Done(GRANT.lease_id, "D", 0, 1)])
    (_, begun), (name, ended) = rank.heard
    found = ended.found.source
    assert (name, begun, ended) == ("r", Heard(), Heard(replace(attempt(), source=found)))
    assert (found.peer, found.lease, found.tokens) == (SOURCE.peer, GRANT.lease_id, 14)
    assert (found.terms["remote_block_ids"], rank.settle(), rank.pause) == ([[4, 5]], {}, None)


def test_a_loads_figures_cover_all_its_parts(rank):
    told = []
    rank.table.on_moved = lambda link, moved, now: told.append(round(moved.seconds))
    rank.ask()
    rank.step(traced=["r"])
    rank.sees(running(4))
    rank.sees(running(8), after=2)
    rank.vllm.bytes_read["r"] = 5
    assert (rank.settle(1, landed="r"), rank.p.link.pins <= 1, told) == ({}, True, [3])
    rank.sees(Posting(1, params=issued()))
    rank.vllm.bytes_read["r"] = 2
    rank.step(landed="r")
    assert (rank.taken[0].timing.bytes, rank.taken[0].checksums, rank.p.link.pins) == (7, "", 1)
    assert rank.counts.of(REQUEST_WAIT) == {"": (1, 0)}


def test_each_part_may_wait_for_the_link_in_its_turn(rank):
    rank.ask()
    for tokens in 4, 8:
        rank.p.post(running(tokens))
        rank.step(10 * TIMEOUT, landed="r" * (tokens > 4))
        rank.p.link.state = CONNECTING
        assert rank.step() == rank.step(TIMEOUT / 2) == {}
        assert len(rank.vllm.posted) < tokens // 4
        rank.p.link.probing_since = rank.now
        rank.table.on_answer(rank.p.link, rank.now)
        rank.settle()
    assert len(rank.vllm.posted) == 2


def test_a_ticket_waits_for_blocks_at_no_cost(rank):
    rank.ask(allocate=False)
    assert (rank.sees(FINISHED), rank.is_at_rest, rank.vllm.posted) == ({}, True, [])
    rank.start("r", True, rank.now)
    assert (rank.vllm.posted, rank.step(landed="r")) == ([(0, 14, [4, 5])], GOOD)


@pytest.mark.parametrize("parts", [0, 1])
def test_a_long_prefill_is_no_slow_load(rank, parts):
    rank.ask()
    rank.step(traced=["r"])
    rank.sees(running(8 * parts))
    rank.settle(10, landed="r" * parts)
    rank.sees(FINISHED)
    rank.step(0.5, landed="r")
    (verdict,) = rank.taken
    assert [name for name, *_ in verdict.timing.spans()] == ["link_wait", "read", "fence"]
    assert all(0 <= end - start < 0.6e9 for _, start, end in verdict.timing.spans())


def test_a_lease_that_ended_before_the_last_part_had_landed_fails_the_whole(rank):
    rank.ask()
    rank.sees(running(8))
    rank.sees(FINISHED)
    rank.tokens.clear(GRANT.slot)
    assert (rank.settle(landed="r"), rank.taken[0].stale, rank.others) == (BAD, True, [])
    assert (rank.p.verbs[1:], rank.p.given_up) == ([(DROP, 0)], {(GRANT.lease_id, ("D", 0))})


@pytest.mark.parametrize("parts", [0, 1])
def test_a_link_to_former_weights_takes_no_lease_of_the_new_ones(unlinked, parts, caplog):
    unlinked.p = unlinked.start_prefiller(key="former")
    unlinked.ask()
    unlinked.sees(running(8 * parts))
    assert unlinked.sees(FINISHED, landed="r" * parts) == BAD
    assert (len(unlinked.vllm.posted), len(unlinked.p.given_up)) == (parts, 1)
    assert "weights have changed" in unlinked.error
    assert unlinked.error in caplog.text


def test_an_answer_that_makes_no_sense_fails_only_its_request(rank, caplog):
    rank.ask()
    assert rank.sees(Posting(1, params={"kvlink": 1})) == BAD
    assert "malformed" in rank.error
    assert rank.error in caplog.text


@pytest.mark.parametrize("then", [running(4, run=2), Posting(2, params=issued())])
def test_a_new_run_is_read_from_the_start_once_the_old_bytes_are_in(rank, then):
    rank.ask()
    rank.sees(running(8))
    rank.sees(then)
    assert len(rank.vllm.posted) == 1
    rank.step(landed="r")
    assert [start for start, *_ in rank.vllm.posted] == [0, 0]


@pytest.mark.parametrize("unlike", ["sizes", "kernel blocks", "nothing left"])
def test_between_unlike_blocks_all_is_read_at_the_end(rank, unlike):
    if unlike == "kernel blocks":
        rank.vllm.reads_in_parts = lambda _: False
    rank.ask()
    sizes = (8,) if unlike == "sizes" else SIZES
    rank.sees(running(14 if unlike == "nothing left" else 8, block_sizes=sizes))
    rank.sees(FINISHED)
    assert (rank.vllm.posted, rank.p.link.pins) == ([(0, 14, [4, 5])], 1)


@pytest.mark.parametrize(
    "cause", [GIVEN_UP, ABORTED, "another rank's", "replaced meanwhile", "NIXL's READ failed"]
)
def test_a_load_ends_only_when_its_parts_in_flight_have(rank, cause):
    rank.ask()
    rank.sees(running(8))
    if cause == ABORTED:
        rank.on_aborted("r", rank.now)
    elif "replaced" in cause:
        rank.void_all(rank.now)
    elif "rank" in cause:
        rank.step(refused={"unknown": "", "r": cause})
    breaks = "READ" in cause
    assert rank.sees(None if cause == GIVEN_UP else running(8 if breaks else 12)) == {}
    assert (rank.settle(**{"failed" if breaks else "landed": "r"}), len(rank.vllm.posted)) == (
        BAD,
        1,
    )
    assert cause in rank.error
    assert (rank.p.verbs[1:], [*rank.heard][1:]) == (
        [(DROP, 0)],
        [("r", Heard(refusal=rank.error))],
    )


def test_a_refused_request_fails_when_it_gets_its_blocks(rank, caplog):
    rank.ask(allocate=False)
    rank.sees(Posting())
    assert (rank.sees(None), [*rank.heard]) == ({}, [("r", Heard(refusal=GIVEN_UP))])
    rank.start("r", True, rank.now)
    assert (rank.step(), rank.error, rank.taken[0].timing.prefiller) == (BAD, GIVEN_UP, "P")
    assert caplog.messages == [f"KVLink: the load for request 'r' failed: {GIVEN_UP}"]


@pytest.mark.parametrize("end", ["aborted", "cached"])
@pytest.mark.parametrize(("heard", "verb"), [(None, GIVE_UP), (running(8), DROP)])
def test_a_request_that_reads_nothing_takes_its_ask_back(rank, end, heard, verb):
    rank.ask(allocate=False)
    if heard:
        rank.sees(heard)
    rank.start("r", False, rank.now) if end == "cached" else rank.step(unwanted=["r"])
    assert (rank.is_at_rest, rank.p.verbs) == (True, [(ASK, 0), (verb, 0)])
    assert (rank.sees(FINISHED, after=1), len(rank.p.given_up), len(rank.heard)) == (
        {},
        1,
        bool(heard),
    )


def test_a_cached_prompt_whose_ticket_has_come_gives_its_lease_back(rank):
    rank.ask(allocate=False)
    rank.sees(FINISHED)
    rank.start("r", False, rank.now)
    assert (rank.is_at_rest, rank.others) == (True, [Done(GRANT.lease_id, "D", 0, 1)])


@pytest.mark.parametrize(("name", "told"), [("P", [1, 0]), ("former", [1, 1])])
def test_a_request_that_the_api_turned_down_is_given_up_with_no_ask(rank, name, told):
    other = rank.start_prefiller("other")
    rank.link(engine_id="pulls", key="pulls")
    rank.step(given_back=[attempt(name=name)])
    assert [rank.p.verbs, other.verbs] == [[(GIVE_UP, 0)] * count for count in told]
    assert (rank.is_at_rest, rank.memory.reads) == (True, [])


def test_only_a_leg_that_is_not_there_times_out(rank):
    rank.ask()
    assert rank.settle(LEG_TIMEOUT - 1) == rank.sees(Posting()) == {}
    rank.step(asks={"absent": attempt(1)})
    rank.step(LEG_TIMEOUT - 1, asks={"later": attempt(2)})
    assert (rank.settle(1), [*rank.heard]) == (
        {},
        [("absent", Heard(refusal="the prefiller's leg did not come within 30 s"))],
    )
    assert rank.p.verbs[-1] == (GIVE_UP, 1)


def test_every_engine_of_the_named_api_is_asked_and_the_first_to_answer_is_kept(unlinked):
    first, second, other = map(unlinked.start_prefiller, ["P_dp0", "P_dp1", "Q"])
    unlinked.ask(name="P_dp0")
    unlinked.step(asks={"next": attempt(1, "P_dp0")})
    second.post(running(4))
    unlinked.settle()
    first.post(running(8, run=2))
    assert (unlinked.settle(), unlinked.vllm.posted) == ({}, [(0, 4, [10])])
    asked = [(ASK, 0), (ASK, 1)]
    assert [first.verbs, second.verbs, other.verbs] == [[*asked, (DROP, 0)], asked, []]


def test_an_api_is_looked_up_while_it_has_no_link_or_an_ask_is_overdue(unlinked):
    def looked_up(after):
        unlinked.said.clear()
        unlinked.step(after)
        return [(each.peer, each.deadline - unlinked.now) for each in unlinked.said]

    unlinked.ask()
    once = [(Peer("P", ""), TIMEOUT)]
    assert (len(unlinked.said), [*map(looked_up, [TIMEOUT / 4] * 2)]) == (1, [[], once])
    unlinked.start_prefiller()
    unlinked.table.outbox.clear()
    assert [*map(looked_up, [LOOK_UP_AFTER / 4] * 2)] == [[], once]
    unlinked.step(unwanted=["r"], asks={"young": attempt(1)})
    assert looked_up(LOOK_UP_AFTER * 0.75) == []


def test_all_prefillers_are_asked_while_the_named_one_has_no_link(unlinked):
    unlinked.link(engine_id="pulls", key="pulls")
    unlinked.ask()
    unlinked.step(asks={"nowhere": attempt(1)})
    unlinked.p = unlinked.start_prefiller("successor", PREFILLER)
    unlinked.settle(TIMEOUT / 2)
    unlinked.sees(running(4))
    assert (unlinked.vllm.posted, len(unlinked.heard)) == ([(0, 4, [10])], 1)
    unlinked.step(TIMEOUT / 2)
    assert (
        "no link to 'P', and no other has the request: it has exited"
        in unlinked.heard[1][1].refusal
    )


def test_a_named_prefiller_that_goes_has_time_to_come_back(rank):
    rank.ask()
    rank.settle(10 * TIMEOUT)
    rank.table.on_error(rank.p.link, LINK_CAUSE_NIXL, "broken")
    assert (rank.settle(TIMEOUT / 2), rank.settle(TIMEOUT / 2)) == ({}, BAD)
    assert rank.error.startswith("no link to 'P', and no other has the request: ")


def test_a_link_that_is_barred_gives_its_cause(rank):
    rank.table.on_error(rank.p.link, LINK_CAUSE_NIXL, "its cause")
    rank.ask()
    assert (rank.step(TIMEOUT), rank.error.endswith(": its cause")) == (BAD, True)


def test_a_prefiller_that_is_not_in_push_mode_fails_the_load_at_once(unlinked):
    unlinked.link()
    unlinked.ask()
    assert (unlinked.step(), unlinked.error) == (BAD, "the prefiller 'P' is not in push mode")


@pytest.mark.parametrize("state", ["answered", "asked", "not linked"])
def test_the_sidecars_word_on_an_engine_ends_its_waits_and_no_others(unlinked, state):
    other = unlinked.start_prefiller("Q")
    unlinked.step(asks={"other": attempt(1, "Q")})
    if state != "not linked":
        unlinked.p = unlinked.start_prefiller(key=PREFILLER)
    unlinked.ask()
    if state == "answered":
        unlinked.sees(Posting())
    unlinked.asks.on_unfit(SOURCE.peer, "it hangs", unlinked.now)
    assert (unlinked.step(), unlinked.error) == (BAD, "no answer from 'P': it hangs")
    assert ([name for name, _ in unlinked.heard], (ASK, 1) in other.verbs) == (["r"], True)


def test_an_api_is_waited_for_while_one_of_its_engines_is_fit(unlinked):
    engines = [*map(unlinked.start_prefiller, ["P_dp0", "P_dp1"])]
    unlinked.ask()
    ends = []
    for link in (engine.link for engine in engines):
        unlinked.asks.on_unfit(Peer(link.engine_id, link.key), "it hangs", unlinked.now)
        ends.append(unlinked.step())
    assert ends == [{}, BAD]


@pytest.mark.parametrize("answered", [False, True])
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_silence_is_waited_out_for_the_grace(rank, answered, comes_back):
    rank.ask()
    if answered:
        rank.sees(Posting())
    rank.fall_silent(rank.p.link)
    assert rank.settle() == rank.settle(GRACE - 1) == {}
    if comes_back:
        rank.memory.fault = None
        rank.table.on_answer(rank.p.link, rank.now)
        assert (rank.sees(FINISHED), rank.step(landed="r"), rank.p.sessions) == ({}, GOOD, 1)
    else:
        assert (rank.settle(1) or rank.settle(TIMEOUT)) == BAD
        assert "no link to 'P'" in rank.error
        assert "does not answer a probe" in rank.error
        assert (rank.is_at_rest, rank.memory.reads[-1].abandoned) == (True, True)


@pytest.mark.parametrize("fault", ["post", "read", "notify"])
def test_after_an_error_on_the_link_all_is_asked_again(rank, fault):
    rank.ask()
    rank.step(asks={"gone": attempt(1)})
    rank.sees(Posting())
    rank.memory.fault = fault
    rank.step(0 if fault == "read" else EARLIER * 2, unwanted=["gone"])
    assert (rank.p.link.probe_wanted, rank.p.link.pins) == (True, fault == "read")
    assert rank.pause > 0
    rank.memory.fault = None
    assert (rank.sees(FINISHED), rank.step(landed="r"), rank.p.sessions) == ({}, GOOD, 2)
    assert sorted(rank.p.verbs[2:]) == [(ASK, 0), (GIVE_UP, 1)]


def test_a_link_that_is_made_anew_begins_a_new_session(rank):
    rank.ask()
    rank.sees(Posting())
    rank.p.link.remote = replace(rank.p.link.remote)
    assert (rank.settle(), rank.p.verbs, rank.p.sessions) == ({}, [(ASK, 0)] * 2, 2)


def test_a_lost_ask_is_noticed_at_the_next_heartbeat(rank):
    rank.step(asks={"earlier": attempt(1)})
    rank.settle()
    rank.p.deaf = True
    rank.ask()
    rank.p.deaf = False
    assert (rank.sees(running(4)), rank.vllm.posted, len(rank.p.messages)) == ({}, [], 1)
    rank.settle(HEARTBEAT)
    assert (rank.settle(), rank.vllm.posted, rank.p.sessions) == ({}, [(0, 4, [10])], 2)


def test_a_prefiller_gets_a_heartbeat_and_a_slow_poll_a_probe_each_second(rank):
    def is_probed():
        rank.p.link.probe_wanted = False
        rank.step(SLOW_POLL / 2)
        return rank.p.link.probe_wanted

    rank.memory.fault = "silent"
    rank.ask()
    assert [is_probed()] == [False]
    rank.memory.fault = None
    rank.step()
    rank.memory.fault = "silent"
    assert [is_probed() for _ in range(4)] == [False, True, False, True]
    assert [message.serial for message in rank.p.messages] == [0, 1, 2]


@pytest.mark.parametrize("ends", ["lost", "closed"])
def test_a_prefiller_whose_link_comes_back_is_asked_again(rank, ends):
    rank.ask()
    rank.settle()
    if ends == "closed":
        rank.p.link.state = CLOSING
    else:
        rank.table.on_error(rank.p.link, LINK_CAUSE_NIXL, "broken")
    rank.settle()
    assert rank.pause > LAST_POLL / 2
    rank.table.on_refusal(PREFILLER, "gone")
    rank.table.on_error(rank.p.link, LINK_CAUSE_NIXL, "broken")
    rank.settle()
    rank.p.link.state, rank.p.link.cause = READY, 0
    rank.settle(ROUTE_EVERY)
    assert (rank.sees(FINISHED), rank.step(landed="r")) == ({}, GOOD)


def test_a_wait_that_has_ended_well_is_made_anew_if_the_link_goes_again(rank):
    rank.ask()
    rank.sees(Posting())
    rank.p.link.state = CONNECTING
    rank.settle()
    rank.p.link.probing_since = rank.now
    rank.table.on_answer(rank.p.link, rank.now)
    rank.table.on_close(PREFILLER)
    rank.settle(TIMEOUT / 2)
    assert (rank.settle(TIMEOUT), rank.error) == (
        BAD,
        "no link to 'P': 'the link was not made within 1 s'",
    )


def test_a_ring_that_is_not_opened_is_asked_for_less_and_less_often(rank):
    rank.p.on_asks = lambda *_: None
    rank.ask()
    sessions = [rank.step(HEARTBEAT) or rank.p.sessions for _ in range(8)]
    assert sessions == [2, 2, 3, 3, 3, 3, 4, 4]


def test_a_long_queue_is_answered_through_a_small_ring(rank):
    count = 10 * ring.CELLS
    rank.step(asks={str(number): attempt(number) for number in range(count)})
    for number in range(count):
        rank.p.post(Posting(1), number)
    rank.step(EARLIER * 2)
    while len(rank.heard) < count:
        rank.step(rank.pause)
        assert rank.now < 100 + HEARTBEAT / 4
    acknowledged = [message.cells_read for message in rank.p.messages]
    assert min(b - a for a, b in itertools.pairwise(acknowledged)) >= ring.CELLS // 2
    assert rank.now < 100 + 100 * LAST_POLL


@pytest.mark.parametrize("requests", [1, 1000])
def test_a_ring_gets_one_read_a_round_however_many_wait_and_more_rounds_at_the_end(rank, requests):
    rank.ask()
    rank.step(asks={str(n): attempt(n) for n in range(1, requests)})
    for posting, pause in (running(0), EARLIER), (running(0, last_chunk=True), LAST_CHUNK):
        rank.sees(posting)
        before, began = len(rank.memory.reads), rank.now
        assert rank.pause == pytest.approx(LAST_POLL if pause == EARLIER else FIRST_POLL)
        while rank.now < began + 20.5 * pause:
            rank.step(rank.pause + 1e-9)
        assert len(rank.memory.reads) - before in (20, 21)
    rank.sees(FINISHED)
    assert not rank.asks._lines[PREFILLER].hurried


def test_many_prefillers_share_the_polls(unlinked):
    for number in range(3 * LINES_AT_FULL_RATE):
        unlinked.start_prefiller(f"P_dp{number}")
    unlinked.ask()
    unlinked.settle()
    unlinked.step(3 * EARLIER)
    unlinked.step()
    assert unlinked.pause == pytest.approx(3 * EARLIER)


def test_the_buffer_of_a_link_that_has_gone_serves_the_next(unlinked):
    for number in range(3):
        prefiller = unlinked.start_prefiller(key=str(number))
        unlinked.step(asks={"r": attempt(number)})
        unlinked.settle(unwanted=["r"])
        unlinked.table.on_close(prefiller.link.key)
        unlinked.step(ROUTE_EVERY)
    assert sum(len(buffer) == ring.BUFFER_BYTES for buffer in unlinked.memory.buffers) == 1


def test_a_shutdown_leaves_no_poll_behind(rank):
    rank.ask()
    rank.abandon()
    assert ([read.abandoned for read in rank.memory.reads], rank.p.link.pins) == ([True], 0)


def test_a_rank_renews_the_tickets_that_it_has_only_in_a_pause(rank):
    rank.ask(allocate=False)
    rank.step(asks={"unanswered": attempt(1)})
    rank.read(request_id="pulled")
    rank.sees(FINISHED)
    assert rank.outlet.urgent == []
    rank.engine_paused = True
    for _ in range(3):
        rank.step(RENEW_IN_PAUSE / 2)
    notices = [event.notice for event in rank.outlet.urgent]
    assert [(each.lease_id, each.renews) for each in notices] == [(GRANT.lease_id, True)] * 2
    assert (rank.settle(unwanted=["unanswered"], landed=["pulled"]), rank.settle(0.1)) == (
        {"pulled": True},
        {},
    )
    assert RENEW_IN_PAUSE / 2 < rank.pause < RENEW_IN_PAUSE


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
    part = Part(replace(attempt().source, block_sizes=(4, 0)), start, end, [], is_last=end == 14)
    assert part.spans(lacking) == spans


@pytest.mark.parametrize("cause", [GIVEN_UP, "another rank's", "replaced meanwhile", "no part"])
def test_a_load_that_waits_between_parts_fails_at_once(rank, cause):
    rank.ask()
    rank.sees(running(4))
    rank.settle(landed="r")
    if "replaced" in cause:
        rank.void_all(rank.now)
    elif "part" in cause:
        rank.vllm.reads_in_parts = lambda _: {}[cause]
    rank.p.post(None if cause == GIVEN_UP else running(8 if "part" in cause else 4))
    assert rank.settle(refused={"r": cause} if "rank" in cause else {}) == BAD
    assert cause in rank.error
    assert "cannot follow" not in rank.error


def test_a_line_that_has_lost_its_link_is_asked_all_again_when_that_is_back(rank):
    rank.ask()
    rank.settle()
    rank.p.link.state = CONNECTING
    rank.step(EARLIER * 2)
    rank.table.on_error(rank.p.link, LINK_CAUSE_NIXL, "broken")
    rank.step(EARLIER * 2)
    assert not rank.asks._lines[PREFILLER].open
    rank.p.link.state, rank.p.link.cause = READY, 0
    assert (rank.settle(ROUTE_EVERY), rank.p.verbs) == ({}, [(ASK, 0)] * 2)


def test_an_ask_is_no_lease_that_could_be_given_back():
    with pytest.raises(AssertionError, match="only the lease"):
        attempt().done(1)


@pytest.mark.parametrize("allocate", [False, True])
def test_a_refusal_that_crosses_its_requests_end_is_dropped(rank, allocate):
    rank.ask(allocate)
    rank.sees(running(4))
    rank.asks.on_unfit(SOURCE.peer, "it hangs", rank.now)
    if allocate:
        rank.on_aborted("r", rank.now)
    assert rank.step(unwanted=["r"] * (not allocate)) == {}
    assert "it hangs" not in str(rank.heard)


def test_other_apis_are_asked_only_while_the_named_one_has_no_link(unlinked):
    other = unlinked.start_prefiller("Q")
    unlinked.ask()
    first, second = map(unlinked.start_prefiller, ["P_dp0", "P_dp1"])
    unlinked.settle(ROUTE_EVERY)
    for prefiller in first, other, second:  # Each keeps its asks while its link is made anew.
        prefiller.link.state = CONNECTING
        unlinked.settle(ROUTE_EVERY)
    for prefiller in first, second:
        prefiller.link.state = READY
    unlinked.settle(ROUTE_EVERY)
    assert [first.verbs, second.verbs, other.verbs] == [
        [(ASK, 0)],
        [(ASK, 0)],
        [(ASK, 0), (DROP, 0)],
    ]
