import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlink_proto.v1.record_pb2 import EngineEntry, Trouble
from kvlink_proto.v1.serving_pb2 import Candidate
from kvlink_sidecar.feeds.serving.choice import GONE_SHOWN_FOR, NO_ROLE, WELL_FOR, ServingSet
from kvlink_sidecar.feeds.serving.pairs import fewest_to_leave_out
from kvlink_sidecar.feeds.serving.scope import Ambiguous, Scope
from kvlink_sidecar.feeds.serving.terms import Exclusion, Health
from rig.records import BOTH, CONSUMER, PRODUCER, profile

SILENT, REFUSED = Health("silent"), Health("refused", dead=True)


def candidate(name, address=None, vouched_for=True, draining=False, model="m", **fields):
    """Its role is by its first letter, and its address is its name unless one is given."""
    role = {"P": PRODUCER, "D": CONSUMER, "B": BOTH}[name[0]]
    entry = EngineEntry(
        engine_id=name.rstrip("'"),
        incarnation=name,
        profile=profile(role, **{"weights": "old"} | fields),
        http_address=name if address is None else address,
        served_model=model,
        draining=draining,
    )
    return Candidate(entry=entry, vouched_for=vouched_for)


class Fleet(ServingSet):
    def __init__(self, *engines, groups=False):
        super().__init__(groups)
        self.now = 0
        self.lists(*engines)

    def lists(self, *engines, retired=(), troubles=()):
        known = self.addresses()
        listed = [candidate(e) if isinstance(e, str) else e for e in engines]
        faults = [
            Trouble(incarnation=t[0], prefiller="".join(t[1:]), reason="ill") for t in troubles
        ]
        self.on_fleet(listed, retired, faults)
        for address in self.addresses() - known:
            self.on_health(address, Health())
        return self.offered()

    def offered(self, after=0):
        self.now += after
        self.verdicts = self.decide(self.now)
        return {address for address, verdict in self.verdicts.items() if not verdict.exclusion}

    def why(self, address):
        self.offered()
        return self.verdicts[address].reason


FOUR = "P1", "P2", "D1", "D2"


def test_an_engine_needs_its_api_and_a_partner():
    fleet = Fleet("P1")
    assert fleet.why("P1") == "no decoder is up"
    fleet.on_fleet(map(candidate, ["P1", "D1"]), (), ())
    assert (fleet.offered(), "D1" in fleet.verdicts) == (set(), False)
    fleet.on_health("D1", SILENT)
    assert (fleet.offered(), fleet.why("D1")) == (set(), "silent")
    fleet.on_health("D1", Health())  # A slow start is no fault, to be recovered from.
    assert fleet.offered() == {"P1", "D1"}
    assert [fleet.verdicts[name].role for name in ("P1", "D1")] == ["prefill", "decode"]


def test_an_engine_with_no_clear_role_or_no_match_is_told_why():
    odd = candidate("D2", weights="new")
    fleet = Fleet("P1", "D1", "B1", odd, candidate("P3", "X"), candidate("D3", "X"))
    assert (fleet.offered(), fleet.why("B1")) == ({"P1", "D1"}, NO_ROLE)
    assert fleet.why("D2").startswith("no prefiller that is up can pair with it: weights differ")
    assert fleet.why("X") == "engines of different roles give this address"


def test_an_engine_that_exits_is_shown_as_gone_for_a_while():
    fleet = Fleet(*FOUR)
    assert fleet.lists(*FOUR[1:], retired=["P1"]) == set(FOUR[1:])
    assert fleet.why("P1") == "it has exited"
    fleet.offered(after=GONE_SHOWN_FOR)
    assert "P1" not in fleet.verdicts


def test_each_exclusion_has_its_cause():
    fleet = Fleet("P1", "P2", "B1")
    fleet.lists("P1", candidate("D1", draining=True), "B1", retired=["P2"])
    assert {address: verdict.exclusion for address, verdict in fleet.verdicts.items()} == {
        "P1": Exclusion.ALONE,
        "P2": Exclusion.EXITED,
        "D1": Exclusion.DRAINING,
        "B1": Exclusion.FAULT,
    }


def test_data_parallel_ranks_stand_and_fall_together():
    first, second = (candidate(f"D_dp{rank}", "D") for rank in (0, 1))
    fleet = Fleet("P1", "D2", first, second)
    assert (fleet.offered(), fleet.verdicts["D"].name) == ({"P1", "D2", "D"}, "D_dp0, D_dp1")
    fleet.lists("P1", "D2", first, troubles=[("D_dp1", "P1")])  # The second's sidecar is away.
    assert fleet.why("D") == "no link with P1: ill"
    fleet.lists("P1", "D2", first, candidate("D_dp1", "D", draining=True))
    assert (fleet.why("D"), fleet.verdicts["D"].draining) == ("it is draining", True)


@pytest.mark.parametrize("listed", [[], [candidate("P1", vouched_for=False)]])
def test_an_engine_whose_sidecar_is_away_stays_while_its_api_answers(listed):
    fleet = Fleet(*FOUR)
    assert fleet.lists(*FOUR[1:], *listed) == set(FOUR)
    fleet.on_health("P1", REFUSED)
    assert fleet.lists(*FOUR[1:], *listed) == set(FOUR[1:])
    assert "P1" not in fleet.addresses()  # What answers there next may be anything.
    assert fleet.lists(*FOUR) == set(FOUR)


def test_a_feed_whose_sidecar_is_away_keeps_its_set():
    fleet = Fleet(*FOUR)
    fleet.on_sidecar_away()
    fleet.on_health("D1", SILENT)
    fleet.offered()
    fleet.on_health("D1", Health())
    assert fleet.offered(after=3600) == set(FOUR)


@pytest.mark.parametrize("successor", ["P1'", "P9"])
def test_an_engine_at_the_address_of_one_that_nobody_saw_exit_replaces_it(successor):
    stale = candidate("P1", vouched_for=False, draining=True)
    assert Fleet(stale, candidate(successor, "P1"), "D1").offered() == {"P1", "D1"}


@pytest.mark.parametrize(
    ("troubles", "out"),
    [
        ([("D1",)], "D1"),
        ([("D1", "P1")], "P1"),
        ([("D1", "P1"), ("D1", "P2")], "D1"),
        ([("D1", "P1"), ("D2", "P1")], "P1"),
    ],
)
def test_a_fault_costs_the_fewest_engines_until_it_has_been_over_for_a_while(troubles, out):
    fleet = Fleet(*FOUR)
    assert fleet.lists(*FOUR, troubles=troubles) == set(FOUR) - {out}
    assert fleet.why(out).endswith("ill")
    fleet.lists(*FOUR)
    assert fleet.offered(after=WELL_FOR - 1) == set(FOUR) - {out}
    assert "(over, " in fleet.why(out)
    assert fleet.offered(after=1) == set(FOUR)


def test_only_death_and_draining_empty_a_role():
    fleet = Fleet(*FOUR)
    every_link = [*itertools.product(FOUR[2:], FOUR[:2])]
    assert fleet.lists(*FOUR, troubles=[*every_link, ("P1",), ("P2",)]) == set(FOUR)
    for health, left in (SILENT, set(FOUR)), (REFUSED, set()):
        fleet.on_health("D1", health)
        fleet.on_health("D2", health)
        assert fleet.offered() == left


@pytest.mark.parametrize(
    "change",
    [{"weights": "new"}, {"wire_version": 2, "layout_hash": "h/2", "lenient": True}],
    ids=["weights", "wire"],
)
def test_versions_serve_side_by_side_or_the_larger_does(change):
    new = [candidate(name, model=name, **change) for name in ("P3", "D3")]
    both = Fleet(*FOUR, *new, groups=True)
    assert both.offered() == {*FOUR, "P3", "D3"}
    names = {address: verdict.group for address, verdict in both.verdicts.items()}
    assert names["P1"] == names["D2"] != names["P3"] == names["D3"]
    both.lists(*FOUR[1:], *new, retired=["P1"])
    assert both.verdicts["D2"].group == names["D2"]

    one = Fleet(*FOUR, *new)
    assert (one.offered(), "knows no groups" in one.why("P3")) == (set(FOUR), True)
    for fleet in one, both:
        assert fleet.lists(*FOUR, *new, troubles=[("D1",), ("D2",)]) == {"P3", "D3"}


def test_a_group_has_the_name_that_a_feed_of_the_previous_release_gives_it():
    fleet = Fleet(*(candidate(name, wire_version=2) for name in FOUR), groups=True)
    assert fleet.verdicts["P1"].group == "38b1749ea8fa8653"


def test_two_feeds_break_a_tie_alike_whatever_they_saw_before():
    old, new = ["P1", "D1"], [candidate(name, weights="new") for name in ("P3", "D3")]
    assert Fleet(*old).lists(*old, *new) == Fleet(*new).lists(*new, *old)


def test_a_lenient_decoder_does_not_make_strict_ones_cross():
    engines = "P1", "D1", candidate("P2", weights="new"), candidate("D2", lenient=True)
    assert Fleet(*engines, groups=True).offered() == {"P1", "D1", "D2"}


DECODERS, PREFILLERS = frozenset("abcd"), frozenset("xyz")


@given(st.frozensets(st.sampled_from(sorted(itertools.product(DECODERS, PREFILLERS)))))
def test_no_smaller_choice_leaves_only_working_pairs(broken):
    def works(out):
        both_left = DECODERS - out and PREFILLERS - out
        return both_left and all(out & set(pair) for pair in broken)

    everyone = DECODERS | PREFILLERS
    choices = [
        set(c) for n in range(6) for c in itertools.combinations(everyone, n) if works(set(c))
    ]
    out = fewest_to_leave_out(broken, DECODERS, PREFILLERS)
    if not choices:
        assert out is None
    else:
        assert works(out)
        costs = [(len(choice), len(choice & DECODERS)) for choice in (out, *choices)]
        assert costs[0] == min(costs)


def test_a_feed_keeps_to_the_first_model_and_names_what_it_leaves():
    scope, ours, other = Scope("", ""), candidate("P1", "a:1"), candidate("P2", "b:1", model="n")
    assert scope.select([]) == ([], {})
    assert scope.select([ours]) == ([ours], {})
    chosen, warnings = scope.select([ours, other, candidate("P3", ""), candidate("P4", "x/y:1")])
    assert (chosen, sorted(warnings.values())) == ([ours], [False, True, True])
    with pytest.raises(Ambiguous, match="--model 'm' --pool 'default' or --model 'n'"):
        Scope("", "default").select([ours, other])
    assert Scope("n", "").select([ours, other]) == ([other], {})
