"""Which sequences of an API request hold leases. tests/weightless has them in vLLM's core."""

import itertools
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlink_connector.hold.sequences import LIST_GAP, RENEW_EVERY, Sequences
from kvlink_connector.identity.place import Place, read_place
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.params import CACHED_TOKENS
from rig.cores import issued


class Prefiller(Sequences):
    """A request's id is its list's letter and its prompt's digit, after `1_` for a sample."""

    def __init__(self, **options):
        super().__init__(self, **options)
        self.withdrawn, self.passed = [], {}
        self.withdraw = self.withdrawn.append

    def arrive(self, *request_ids, one_answer=True, scattered=False):
        for request_id in request_ids:
            sample, _, own = request_id.rpartition("_")
            of_prompt = (own, int(sample)) if sample else ("", 0)
            place = Place(own[0], int(own[1]), *of_prompt, one_answer, scattered)
            self.on_arrival(request_id, place)

    def finish(self, *request_ids, cached=0, failed=False, media=False):
        """Returns those that hold a lease."""
        holders = []
        for request_id in request_ids:
            holds = not failed and self.may_hold(request_id, media)
            self.on_finished(request_id, holds, failed)
            if holds:
                holders.append(request_id)
                params = issued() | {"remote_request_id": request_id, CACHED_TOKENS: cached}
                if not self.holds_back(request_id, params):
                    self.passed[request_id] = params
        return holders

    def due(self):
        return {request_id: named(params) for request_id, params in self.take_due()}

    def is_empty(self):
        ours = vars(Sequences(None)).keys() - {"_leases", "_most_leases", "_renewal_due"}
        return not any(vars(self)[name] for name in ours)


def named(params):
    """The requests whose leases a router learns of from these params."""
    every = [params, *(kv_params.of_prompt(params or {}, str(at)) for at in range(10))]
    return [each["remote_request_id"] for each in every if each]


@pytest.fixture
def prefiller():
    return Prefiller()


@pytest.mark.parametrize(
    ("request_id", "external_id", "place"),
    [
        ("cmpl-a-1-2-0123abcd", "cmpl-a-1-2", Place("cmpl-a-1", 2)),
        ("cmpl-a\n-0", "cmpl-a\n-0", Place("cmpl-a\n", 0)),
        ("12_cmpl-a-3-01234567", "cmpl-a-3", Place("cmpl-a", 3, "cmpl-a-3-01234567", 12)),
        ("0_chatcmpl-a-1", "chatcmpl-a-1", Place(parent="chatcmpl-a-1")),
        ("1_a-0123abcd", "1_a", Place()),
        ("cmpl-123456-0123abcd", "cmpl-a-123456", Place()),
        ("1_cmpl-a-1", "", Place()),
    ],
)
def test_a_requests_place_follows_from_its_ids(request_id, external_id, place):
    assert read_place(request_id, external_id, one_answer=False, scattered=False) == place


def test_one_prompt_does_not_wait(prefiller):
    prefiller.arrive("a0", "b0")
    assert prefiller.finish("a0", "unplaced") == [*prefiller.passed] == ["a0", "unplaced"]
    assert (prefiller.due(), prefiller.on_step(0, stalled=True)) == ({}, [])
    assert prefiller.withdrawn == []


def test_a_lists_first_prompt_waits_for_the_others_and_carries_their_params(prefiller):
    prefiller.arrive("a0", "a1", "a2")
    prefiller.finish("a2", "a0")
    assert (prefiller.due(), [*prefiller.passed]) == ({}, ["a2"])
    steps = [prefiller.on_step(now) for now in (1, 1.1, 1 + RENEW_EVERY)]
    assert steps == [["a2", "a0"], [], ["a2", "a0"]]
    prefiller.finish("a1")
    assert prefiller.due() == {"a0": ["a0", "a1", "a2"]}
    assert (prefiller.on_step(9, stalled=True), prefiller.withdrawn) == ([], [])


def test_it_waits_for_prompts_that_are_on_their_way_but_not_for_ever(prefiller):
    prefiller.arrive("a0")
    prefiller.on_sighted(Place("a", 1, one_answer=True), 5)
    prefiller.finish("a0")
    prefiller.on_step(5 + LIST_GAP / 2)
    assert (prefiller.due(), prefiller.passed) == ({}, {})
    prefiller.on_step(5 + LIST_GAP)
    assert prefiller.due() == {"a0": ["a0"]}


def test_a_prompt_whose_params_nothing_can_carry_holds_no_lease():
    prefiller = Prefiller(most_leases=2)
    prefiller.arrive("a0", "b1", "c0", "c1", "c2")  # The first of b is on another engine.
    prefiller.finish("a0")
    prefiller.arrive("a1")
    assert prefiller.finish("a1", "b1", "c2", "c1", "c0") == ["c2", "c0"]


def test_each_sequence_of_a_stream_has_params_of_its_own(prefiller):
    prefiller.arrive("0_a0", "1_a0", "a1", one_answer=False)
    assert len(prefiller.finish("0_a0", "1_a0", "a1")) == len(prefiller.passed) == 3


def test_a_full_cache_takes_one_lease_at_a_time_and_a_first_prompts_last(prefiller):
    prefiller.arrive("a0", "a1", "a2", "a3")
    prefiller.finish("a0", "a1", "a2")
    for expected in ["a2"], ["a2", "a1"], ["a2", "a1", "a0"]:
        assert prefiller.due() == {}
        for _ in range(2):
            prefiller.on_step(0, stalled=True)
        assert prefiller.withdrawn == expected
        prefiller.on_freed(expected[-1])
    assert (prefiller.due(), prefiller.finish("a3"), prefiller.is_empty()) == ({"a0": []}, [], True)


def test_a_first_prompt_keeps_its_lease_while_other_requests_run(prefiller):
    prefiller.arrive("a0", "a1", "a2")
    prefiller.finish("a0")
    prefiller.on_step(0, full=True)
    prefiller.finish("a1")
    prefiller.on_step(0, full=True)
    prefiller.finish("a2")
    assert (prefiller.withdrawn, prefiller.due()) == (["a1"], {"a0": ["a0", "a2"]})


@pytest.mark.parametrize("sighted", [True, False])
def test_a_list_outlasts_a_first_sample_that_ran_alone(prefiller, sighted):
    prefiller.arrive("0_a0")
    prefiller.on_sighted(Place("a", 1, one_answer=sighted), 0)
    prefiller.finish("0_a0")
    prefiller.arrive("1_a0", "0_a1", "1_a1")
    assert prefiller.due() == ({"0_a0": []} if sighted else {})
    prefiller.on_step(LIST_GAP)
    prefiller.finish("1_a0", "0_a1", "1_a1")
    assert (prefiller.withdrawn, prefiller.due()) == (["0_a0"], {"1_a0": ["1_a0", "0_a1"]})


@pytest.mark.parametrize("end", ["abort", "error", "expiry"])
def test_a_list_whose_params_will_not_arrive_gives_up_all_its_leases(prefiller, end):
    prefiller.arrive("a0", "a1", "a2", "b0", "b1")
    prefiller.finish("a0", "a1", "b0")
    prefiller.on_aborted(["a1", "b1"])  # As after a stop string.
    assert prefiller.withdrawn == []
    if end == "error":
        prefiller.finish("a2", failed=True)
    else:
        prefiller.on_aborted(["a0"]) if end == "abort" else prefiller.on_freed("a0")
    assert (prefiller.due(), prefiller.withdrawn) == ({"a0": []}, ["a0", "a1"])


@pytest.mark.parametrize(("lost", "cached"), [(False, 16), (True, 0)])
def test_a_list_claims_no_more_cached_tokens_than_each_prompt_had(prefiller, lost, cached):
    prefiller.arrive("a0", "a1", "a2")
    prefiller.finish("a0", "a2", cached=512)
    prefiller.on_step(0, full=lost)
    prefiller.finish("a1", cached=16)
    assert [params[CACHED_TOKENS] for _, params in prefiller.take_due()] == [cached]


def test_only_the_last_sample_holds_a_lease_also_if_it_comes_late(prefiller):
    prefiller.arrive("0_a0", "1_a0")
    assert prefiller.finish("1_a0", "0_a0") == ["0_a0"]
    prefiller.arrive("2_a0")
    assert (prefiller.withdrawn, prefiller.finish("2_a0")) == (["0_a0"], ["2_a0"])
    prefiller.on_freed("0_a0")
    prefiller.arrive("0_a0")  # Another API request, under the same id.
    assert prefiller.withdrawn == ["0_a0"]


@pytest.mark.parametrize("media", [True, False])
def test_samples_on_several_engines_hold_leases_only_for_media(prefiller, media):
    prefiller.arrive("1_a0", "b0", scattered=True)
    assert prefiller.finish("1_a0", "b0", media=media) == ["1_a0"] * media + ["b0"]


@given(st.integers(1, 4), st.integers(1, 3), st.randoms(use_true_random=False))
def test_in_any_order_the_router_hears_of_exactly_the_leases_that_stay(prompts, samples, random):
    prefiller, running, held, answers = Prefiller(), [], [], []
    prefixes = [f"{sample}_" for sample in range(samples)] if samples > 1 else [""]
    coming = [f"{prefix}a{prompt}" for prompt in range(prompts) for prefix in prefixes]
    while coming or running:
        action = random.choice(["arrive", "arrive", "finish", "full", "free"])
        if coming and (action == "arrive" or not running):
            running.append(coming.pop(0))
            prefiller.arrive(running[-1])
        elif action == "full":
            prefiller.on_step(0, full=True, stalled=random.random() < 0.5)
        elif action == "free" and prefiller.withdrawn:
            held.remove(freed := prefiller.withdrawn.pop())
            prefiller.on_freed(freed)
        else:
            held += prefiller.finish(request_id := running.pop(random.randrange(len(running))))
            waits = request_id in held and request_id not in prefiller.passed
            if request_id.endswith("a0") and not waits:
                answers.append(named(prefiller.passed.get(request_id)))
        answers += prefiller.due().values()
    assert len(answers) == samples  # The API takes the last one's params.
    assert sorted(answers[-1] + prefiller.withdrawn) == sorted(held)
    for request_id in held:
        prefiller.on_freed(request_id)
    assert prefiller.is_empty()


@pytest.mark.parametrize("same_parents", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_any_requests_under_one_id_are_each_answered_once_and_leave_nothing(seed, same_parents):
    random, prefiller = Random(seed), Prefiller()
    clients, running, held, held_back = [], [], [], []
    for client in range(5):
        samples = random.choice([1, 4])
        parents = [f"{at} {same_parents or client}" * (samples > 1) for at in range(3)]
        places = [
            Place("a", at, parents[at], sample, one_answer=True)
            for at in range(random.choice([1, 1, 3]))
            for sample in range(samples)
        ]
        clients.append([(f"{client} {place}", place) for place in places])
    for now in itertools.count():
        action = random.choice(["arrive", "arrive", "finish", "finish", "full", "free", "abort"])
        if action == "arrive" and any(clients):
            request_id, place = random.choice([*filter(None, clients)]).pop(0)
            prefiller.on_sighted(place, now * LIST_GAP / 5)
            prefiller.on_arrival(request_id, place)
            running.append(request_id)
        elif action == "finish" and running:
            request_id = running.pop(random.randrange(len(running)))
            held += (holds := prefiller.finish(request_id, failed=random.random() < 0.05))
            held_back += (each for each in holds if each not in prefiller.passed)
        elif action == "free" and held and random.random() < 0.3:
            prefiller.on_freed(held.pop(random.randrange(len(held))))
        elif action == "abort" and held_back and random.random() < 0.2:
            prefiller.on_aborted([random.choice(held_back)])
        prefiller.on_step(now * LIST_GAP / 5, full=action == "full" and random.random() < 0.2)
        for request_id in prefiller.due():
            held_back.remove(request_id)
        if not (any(clients) or running or held or held_back or prefiller._sighted):
            break
        assert now < 10_000
    assert prefiller.is_empty()
