"""Whether a request loads a prefix from a peer or computes it, and what its engine learns."""

import hashlib
from array import array

import pytest

from kvlink_connector.load.fetches import (
    LONGEST,
    MOST_AT_ONCE,
    OVERHEAD,
    QUICK_MISS,
    TRIAL,
    Fetches,
)
from kvlink_connector.load.speed import (
    FIRST_REST,
    LONG_PREFILL,
    LONGEST_REST,
    STEPS_REMEMBERED,
    Pace,
    StepTimes,
    Way,
)
from kvlink_connector.wire.prefixes import Fetched, Geometry, Group, Prefix
from kvlink_proto.metrics import PREFIX_TOKENS, PROMPT_TOKENS
from kvlink_proto.v1.engine_pb2 import Summary
from rig.cores import Counts

UNIT = 16
FULL = Geometry([Group(UNIT)], UNIT)
HYBRID = Geometry([Group(UNIT), Group(UNIT, lambda end: end - 1)], UNIT)
STRIDE = FULL.stride
LONG = 8 * STRIDE
PREFILL = TRIAL / (STRIDE + UNIT / 2)  # Seconds for a token, so that a trial has STRIDE tokens.
QUICK = min(PREFILL, LONGEST / LONG) / 100


def prefix(name="p", tokens=LONG, geometry=FULL):
    hashes = [hashlib.sha256(f"{name}/{n}".encode()).digest() for n in range(tokens // UNIT)]
    return Prefix(geometry, hashes, "origin")


P, Q = prefix("p"), prefix("q")


class Reader:
    """A scheduler whose links are not measured yet."""

    def __init__(self):
        self.counts, self.now = Counts(), 100.0
        self.fetches = Fetches(self.counts)

    def hears(self, holder, tokens, end=None, usable=None, prefill=PREFILL):
        """Of a prefix that is cached up to `end`, with its states at `usable` or at each anchor."""
        end = end or tokens.length
        strides = range(STRIDE, end + 1, STRIDE)
        anchors = [tokens.anchor(at, False) for at in strides]
        anchors += map(tokens.anchor, usable or [*strides, end])
        added = array("Q", anchors).tobytes()
        summary = Summary(incarnation=holder, added=added, seconds_per_token=prefill)
        self.fetches.holders.on_summary(summary)
        return self

    def measures(self, holder, pace):
        self.hears(holder, probe := prefix(f"probe of {holder}", STRIDE))
        assert self.asks("probe", probe)
        self.ends(self.begin(), pace)
        return self

    def asks(self, request, tokens=P, cached=0, beyond=0, busy=False, **options):
        self.fetches.on_arrival(request)
        return self.asks_again(request, tokens, cached, beyond, busy, **options)

    def asks_again(self, request, tokens=P, cached=0, beyond=0, busy=False, **options):
        if not self.fetches.may_fetch(request, cached):
            return 0
        wanted, beyond = range(cached, tokens.length), max(cached, beyond)
        return self.fetches.choose(request, tokens, wanted, beyond, busy, self.now, **options)

    def begin(self):
        assert self.fetches.has_room()
        return self.fetches.begin()[0]

    def ends(self, fetch_id, pace=QUICK, ranks=({},), silent=0):
        """Each of `ranks` says how its report differs from a good one."""
        plan = self.fetches.flying[fetch_id]
        good = {"end": plan.end, "seconds": pace * (plan.end - plan.start)}
        plan.reports += [Fetched(fetch_id, **good | rank) for rank in ranks]
        return self.fetches.on_ended(fetch_id, len(ranks) + silent, self.now)

    def fails(self, fetch_id, end=0, **how):
        return self.ends(fetch_id, 0, [{"end": end, "error": "broken"} | how])

    def offers(self, tokens, start=0, limit=None):
        ends = self.fetches.holders.having(tokens, start, limit or tokens.length)
        return {holder.incarnation: end for holder, end in ends.items()}


def test_a_pace_follows_large_and_recent_samples():
    pace = Pace()
    assert pace.seconds_per_token == 0
    pace.add(10_000, 10)
    pace.add(1, 0.01)
    assert pace.seconds_per_token == pytest.approx(0.001, rel=0.01)
    for _ in range(10 * STEPS_REMEMBERED):
        pace.add(100, 1)
    assert pace.seconds_per_token == pytest.approx(0.01, rel=0.01)


def test_a_prefill_is_timed_without_the_cost_of_any_step():
    times = StepTimes()
    times.on_step(0, 0, seconds=5)
    times.on_step(2 * LONG_PREFILL, 2 * LONG_PREFILL, seconds=1)
    assert (times.short_step, times.prefill.seconds_per_token) == (1, 0)
    times.on_step(LONG_PREFILL + 1, 1, seconds=4)
    assert times.prefill.seconds_per_token == pytest.approx(3 / (LONG_PREFILL + 1))


def test_a_prefill_that_is_quicker_than_other_steps_still_takes_time():
    times = StepTimes()
    times.on_step(1, 1, seconds=10)
    times.on_step(2 * LONG_PREFILL, 1, seconds=1)
    assert 0 < times.prefill.seconds_per_token <= 1 / (2 * LONG_PREFILL)


def test_a_link_rests_ever_longer_until_a_fetch_goes_well():
    way, now = Way(), 0
    for rest in [*(min(FIRST_REST * 2**n, LONGEST_REST) for n in range(12)), FIRST_REST]:
        if rest == FIRST_REST:
            way.on_good()
        way.on_bad(now)
        way.on_bad(now)  # Fetches that fail together count once.
        now += rest
        assert (way.is_open(now - rest / 100), way.is_open(now)) == (False, True)


def test_a_holder_offers_up_to_its_last_anchor_that_the_earlier_ones_lead_to():
    reader = Reader().hears("whole", P).hears("other", Q).hears("short", P, 2 * UNIT)
    reader.hears("part", P, 2 * STRIDE + UNIT).hears("holed", P)
    hole = array("Q", [P.anchor(2 * STRIDE)]).tobytes()
    reader.fetches.holders.on_summary(Summary(incarnation="holed", removed=hole))
    ends = {"whole": LONG, "part": 2 * STRIDE + UNIT}
    assert reader.offers(P) == ends | {"short": 2 * UNIT, "holed": STRIDE}
    assert reader.offers(P, start=2 * STRIDE) == ends | {"holed": LONG}
    assert reader.offers(P, STRIDE, limit=2 * STRIDE) == dict.fromkeys(ends, 2 * STRIDE)


@pytest.mark.parametrize("groups", [HYBRID.groups, HYBRID.groups[1:]])
def test_with_states_a_holder_offers_only_up_to_one_that_it_has(groups):
    tokens = prefix(geometry=Geometry(groups, UNIT))
    reader = Reader().hears("H", tokens, usable=[3 * STRIDE + UNIT])
    assert reader.offers(tokens) == {"H": 3 * STRIDE + UNIT}
    assert reader.offers(tokens, limit=3 * STRIDE) == {}


def test_only_a_request_that_has_yet_to_compute_fetches_and_only_with_a_holder():
    fetches = (reader := Reader()).fetches
    for request in "waits", "computes", "aborted":
        fetches.on_arrival(request)
    assert not fetches.may_fetch("waits", 0)
    reader.hears("H", P)
    fetches.on_computing("computes", 0, LONG)
    fetches.forget("aborted")
    assert [r for r in ("waits", "computes", "aborted") if fetches.may_fetch(r, 0)] == ["waits"]
    assert (reader.asks("new", Q), fetches.plan) == (0, None)


def test_a_trial_goes_alone_and_the_rest_follows_it():
    reader = Reader().hears("H", P).hears("H", Q)
    assert reader.asks("r") == STRIDE
    trial = reader.begin()
    assert (reader.asks("other", Q), reader.fetches.has_room()) == (STRIDE, False)
    assert reader.ends(trial).end == STRIDE
    assert reader.asks_again("r", cached=0) == 0  # What it has loaded was evicted at once.
    assert reader.asks_again("r", cached=STRIDE) == LONG - STRIDE


def test_an_engine_believes_its_own_prefills_before_those_of_the_holder():
    reader = Reader().hears("H", P, prefill=0)
    assert reader.asks("r") > 0
    reader.hears("H", P).fetches.times.prefill.add(1, PREFILL / 2)
    assert reader.asks("r") == 2 * STRIDE + UNIT


def test_a_long_prefix_comes_in_parts_that_each_end_in_time():
    pace, tokens = PREFILL / 2, prefix(tokens=int(5 * LONGEST / PREFILL))
    reader, cached, parts = Reader().measures("H", pace).hears("H", tokens), 0, []
    reader.fetches.on_arrival("r")
    while part := reader.asks_again("r", tokens, cached):
        cached = reader.ends(reader.begin(), pace).end
        parts.append(part)
    assert (sum(parts), len(parts)) == (tokens.length, 3)
    assert all(part * pace <= LONGEST and part % UNIT == 0 for part in parts)


def test_with_states_a_fetch_ends_on_the_last_one_that_can_come_in_time():
    pace = PREFILL / 2
    tokens = prefix(tokens=int(2 * LONGEST / pace), geometry=HYBRID)
    assert Reader().hears("H", tokens).asks("r", tokens) == tokens.length
    reader = Reader().measures("H", pace).hears("H", tokens, usable=[tokens.length])
    assert reader.asks("r", tokens) == 0
    assert reader.hears("H", tokens, usable=[STRIDE + UNIT]).asks("r", tokens) == STRIDE + UNIT


def test_a_prefix_is_computed_if_that_is_quicker_than_the_steps_that_a_fetch_waits_for():
    reader = Reader().measures("H", QUICK).hears("H", P)
    reader.fetches.times.on_step(1, 1, seconds=LONG * PREFILL)
    assert (reader.asks("r", busy=True), reader.asks("r", busy=False)) == (0, LONG)
    assert Reader().hears("H", P, prefill=OVERHEAD / LONG / 2).asks("r") == 0


def test_the_holder_that_saves_most_time_is_chosen():
    reader = Reader().measures("slow", 0.9 * PREFILL).measures("near", QUICK)
    reader.measures("short", QUICK).hears("short", P, STRIDE)
    assert reader.hears("slow", P).hears("near", P, LONG // 2).asks("r") == LONG // 2
    assert reader.fetches.plan.holder.incarnation == "near"


def test_readers_spread_over_equal_holders():
    reader, chosen = Reader().hears("A", P).hears("B", P), set()
    for _ in range(64):
        reader.asks("r")
        chosen.add(reader.fetches.plan.holder.incarnation)
    assert chosen == {"A", "B"}


def test_a_peer_must_have_more_than_another_connector_and_than_the_tokens_to_spare():
    reader = Reader().measures("H", QUICK).hears("H", P, 4 * STRIDE)
    assert reader.asks("r", beyond=4 * STRIDE) == 0
    assert reader.asks("r", beyond=STRIDE) == 4 * STRIDE
    assert reader.asks("r", spare=UNIT) == 4 * STRIDE - UNIT
    assert reader.asks("r", beyond=4 * STRIDE - UNIT, spare=UNIT) == 0


def test_a_prompt_that_ends_with_a_block_loads_all_before_that_one():
    tokens = prefix(tokens=STRIDE + 4 * UNIT)
    fetches = Reader().measures("H", QUICK).hears("H", tokens).fetches
    fetches.on_arrival("r")
    assert fetches.choose("r", tokens, range(tokens.length - 1), 0, False, 0) == STRIDE + 3 * UNIT


def test_only_what_a_peer_has_beyond_another_connector_counts_as_a_gain():
    reader = Reader().measures("H", PREFILL / 2).hears("H", P)
    assert (reader.asks("r", beyond=LONG - STRIDE), reader.asks("r", beyond=STRIDE) > 0) == (
        0,
        True,
    )

    tokens = prefix(tokens=int(8 * LONGEST / PREFILL) // UNIT * UNIT, geometry=HYBRID)
    reader = Reader().measures("H", PREFILL / 2)
    reader.hears("H", tokens, usable=[STRIDE, tokens.length])  # Only the first can come in time.
    assert (reader.asks("r", tokens), reader.asks("r", tokens, beyond=2 * STRIDE)) == (STRIDE, 0)


def test_a_read_that_breaks_at_once_does_not_make_its_link_seem_quick():
    reader = Reader().hears("H", P)
    reader.asks("r")
    reader.fails(reader.begin(), seconds=1e-6)
    reader.now += FIRST_REST
    assert reader.asks("r") == STRIDE


@pytest.mark.parametrize("how", ["slow", "broken"])
def test_a_bad_link_rests_and_then_gets_a_new_trial(how):
    reader = Reader().hears("H", P)
    for rest in FIRST_REST, 2 * FIRST_REST:
        assert reader.asks("r") == STRIDE
        fetch_id = reader.begin()
        reader.ends(fetch_id, 1.1 * PREFILL) if how == "slow" else reader.fails(fetch_id)
        reader.now += rest / 2
        assert reader.asks("r") == 0
        reader.now += rest / 2
    reader.measures("H", QUICK).asks("r")
    reader.fails(reader.begin())
    reader.now += FIRST_REST
    assert reader.asks("r") == STRIDE


def test_the_trials_of_a_slow_link_take_a_hundredth_of_the_time():
    reader = Reader().measures("H", 5 * PREFILL).hears("H", P)
    reader.now += 99 * (lost := 4 * PREFILL * STRIDE)
    assert reader.asks("r") == 0
    reader.now += 2 * lost
    assert reader.asks("r") == STRIDE


def test_while_one_holder_rests_another_is_used():
    reader = Reader().hears("broken", P)
    reader.asks("first")
    reader.fails(reader.begin())
    assert reader.hears("well", P, 2 * STRIDE).asks("second") == STRIDE
    assert reader.fetches.plan.holder.incarnation == "well"


def test_an_eviction_corrects_the_summary_and_does_not_rest_the_link():
    reader = Reader().measures("H", QUICK).hears("H", P).hears("H", Q)
    reader.asks("r")
    assert reader.fails(reader.begin(), 2 * STRIDE, evicted=True).end == 2 * STRIDE
    assert (reader.offers(P), reader.asks("other", Q)) == ({"H": 2 * STRIDE}, LONG)


@pytest.mark.parametrize(("seconds", "tries"), [(QUICK_MISS / 2, 2), (2 * QUICK_MISS, 1)])
def test_after_a_quick_miss_a_request_tries_one_more_holder(seconds, tries):
    reader, tried = Reader().hears("A", P).hears("B", P).hears("C", P), set()
    reader.fetches.on_arrival("r")
    while reader.asks_again("r"):
        reader.now += seconds
        tried.add(reader.fails(reader.begin(), evicted=True).plan.holder)
    assert len(tried) == tries


@pytest.mark.parametrize(
    ("report", "may_fetch"),
    [({}, True), ({"end": 0, "evicted": True}, True), ({"end": 0, "error": "broken"}, False)],
)
def test_requests_that_lack_one_prefix_wait_for_one_fetch_and_for_no_second_failure(
    report, may_fetch
):
    reader = Reader().measures("H", QUICK).hears("H", P).hears("H", Q)
    reader.asks("leader")
    fetch_id = reader.begin()
    asked = [reader.asks("a"), reader.asks("aborted"), reader.asks_again("a"), reader.asks("b", Q)]
    assert asked == [None, None, None, LONG]
    reader.fetches.forget("aborted")
    assert [*reader.ends(fetch_id, ranks=[report]).plan.followers] == ["a", "aborted"]
    assert reader.fetches.may_fetch("a", 0) == may_fetch
    assert reader.fetches.may_fetch("b", 0)


@pytest.mark.parametrize(("seconds", "room"), [(LONGEST / 2.5, 2), (LONGEST / 1e4, MOST_AT_ONCE)])
def test_only_so_many_fetches_and_so_much_of_a_link_s_time_are_in_flight(seconds, room):
    reader = Reader()
    reader.fetches.times.prefill.add(STRIDE, 10 * LONGEST)
    reader.measures("H", seconds / STRIDE)
    for number in range(room + 1):
        assert reader.hears("H", tokens := prefix(number, STRIDE)).asks(number, tokens) == STRIDE
        if number < room:
            last = reader.begin()
    assert not reader.fetches.has_room()
    reader.ends(last, seconds / STRIDE)
    assert reader.fetches.has_room()


@pytest.mark.parametrize(
    ("ranks", "silent", "end", "in_flight", "cause"),
    [
        ([{}, {}], 0, LONG, 0, None),
        ([{}, {"end": 2 * STRIDE, "error": "cut"}], 0, 2 * STRIDE, 0, "cut"),
        ([{"end": 0, "error": "late", "in_flight": True}] * 2, 0, STRIDE, 2, "late"),
        ([{}], 1, STRIDE, 0, "a rank did not say"),
        ([], 1, STRIDE, 0, "a rank did not say"),
    ],
)
def test_a_fetch_has_loaded_what_all_ranks_have(ranks, silent, end, in_flight, cause):
    reader = Reader().measures("H", QUICK).hears("H", P)
    reader.asks("r", cached=STRIDE)
    outcome = reader.ends(reader.begin(), QUICK, ranks, silent)
    assert (outcome.end, outcome.in_flight, reader.fetches.flying) == (end, in_flight, {})
    blamed = [(load.request_id, cause in load.cause) for load in reader.counts.take().loads]
    assert blamed == ([("r", True)] if cause else [])
    counts = reader.counts.of(PREFIX_TOKENS)  # With the trial's tokens.
    assert (counts["loaded"], counts.get("failed", 0)) == (end, LONG - end)


def test_each_token_of_a_prompt_is_counted_once_by_its_source():
    reader = Reader().hears("H", P)
    reader.asks("r", cached=UNIT)
    cached = reader.ends(reader.begin(), 2 * PREFILL).end
    assert [reader.asks_again("r", cached=cached) for _ in range(2)] == [0, 0]
    for _ in range(2):  # It is preempted.
        reader.fetches.on_computing("r", cached, LONG + 1)
    sources = {"cache": UNIT, "peer": STRIDE, "computed": LONG + 1 - cached}
    assert reader.counts.of(PROMPT_TOKENS) == sources
    assert reader.counts.of(PREFIX_TOKENS) == {"loaded": STRIDE, "skipped": LONG - cached}
