"""The brakes on suspicion."""

import itertools
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlink_sidecar.feeds.serving.outliers import budget
from kvlink_sidecar.feeds.serving.terms import Alarm
from rig.serving import SILENT, Fleet, candidate, names


def left_out(prefillers, decoders, troubles, silent=()):
    """Also whether the alarm is raised."""
    everyone = {*names("P", prefillers), *names("D", decoders)}
    fleet = Fleet(*everyone)
    fleet.lists(*everyone, troubles=troubles)
    return everyone - fleet.answer(SILENT, *silent), Alarm.TOO_MANY_SUSPECTS in fleet.alarms


def links(decoders, prefillers):
    return list(itertools.product(decoders, prefillers))


def test_the_budget_is_a_quarter_or_one_engine_if_another_stays():
    assert [budget(count) for count in (1, 2, 7, 8, 11, 64)] == [0, 1, 1, 2, 2, 16]


@pytest.mark.parametrize(("size", "share"), [(32, 0.15), (64, 0.05), (500, 0.05)])
def test_stalls_all_over_the_fleet_raise_the_alarm_and_cost_no_engine(size, share):
    every = links(names("D", size), names("P", size))
    stalled = Random(0).sample(every, int(share * len(every)))
    assert left_out(size, size, stalled) == (set(), True)

    # One engine that is frozen, or cut off, is still told from the noise.
    assert left_out(size, size, [*stalled, ("D3",)]) == ({"D3"}, True)
    assert left_out(size, size, [*stalled, *links(names("D", size), ["P3"])]) == ({"P3"}, True)


@pytest.mark.parametrize(
    ("size", "troubles", "out"),
    [
        ((8, 8), [("P1",), ("P2",), ("D1",), ("D2",)], {"P1", "P2", "D1", "D2"}),
        ((8, 8), [("D5", "P5")], {"P5"}),
        ((2, 8), [("D5", "P1")], {"D5"}),  # It is the smaller part of its role.
        ((8, 8), links(["D1"], names("P", 2)), {"D1"}),
        ((8, 8), [*links(["D1"], names("P", 8)), ("D2", "P2")], {"D1", "P2"}),
        ((8, 8), [(f"D{n}", f"P{n}") for n in range(1, 5)], {"P1", "P2", "D3", "D4"}),
        ((4, 4), [("P1",), *links(names("D", 4), ["P1"]), ("D2", "P2")], {"P1", "D2"}),
        ((1, 2), [("D1", "P1")], {"D1"}),
    ],
)
def test_a_fault_within_the_budget_is_cured(size, troubles, out):
    assert left_out(*size, troubles) == (out, False)


@pytest.mark.parametrize(
    ("size", "troubles", "silent", "out"),
    [
        ((8, 8), [("P1",), ("P2",), ("P3",)], [], set()),
        ((8, 8), [("P1",), ("P2",), ("P3",), ("D1",)], [], {"D1"}),
        ((8, 8), [("P1",), ("P2",), ("P3",), ("D1", "P4")], ["P5"], set()),
        ((8, 8), [("P1",)], names("P", 7), {"P1"}),
        ((8, 8), [(f"D{n}", f"P{n}") for n in range(1, 6)], [], set()),
        ((1, 1), [("D1", "P1")], [], set()),
        ((1, 2), [("D2", "P1")], ["D1"], set()),  # The silent one may only be slow.
    ],
)
def test_a_fault_past_the_budget_is_left_alone(size, troubles, silent, out):
    assert left_out(*size, troubles, silent) == (out, True)


@pytest.mark.parametrize("groups", [False, True])
def test_a_large_version_that_stalls_does_not_give_way_to_a_small_one(groups):
    old = [*names("P", 8), *names("D", 8)]
    new = [candidate(name, weights="new") for name in ("P9", "D9")]
    fleet, every = Fleet(*old, *new, groups=groups), links(old[8:], old[:8])
    for stalled in every[::3], every:
        assert fleet.lists(*old, *new, troubles=stalled) >= set(old)


@pytest.mark.parametrize(
    ("barred", "kept"),
    [
        (links(["D1"], ["P1"]), "P2 P3 P4 D1 D2 D3 D4"),
        (links(["D1", "D2"], ["P3", "P4"]) + links(["D3", "D4"], ["P1", "P2"]), "P1 P2 D1 D2"),
        (links(names("D", 4), ["P1", "P2", "P3"]), "P4 D1 D2 D3 D4"),
        (links(names("D", 4), names("P", 4)), "P1 P2 P3 P4 D1 D2 D3 D4"),
    ],
    ids=["one pair", "two racks", "three prefillers", "all"],
)
def test_incompatible_pairs_need_no_budget_and_empty_no_role(barred, kept):
    everyone = [*names("P", 4), *names("D", 4)]
    troubles = [(*pair, True) for pair in barred]
    assert Fleet(*everyone).lists(*everyone, troubles=troubles) == set(kept.split())


PREFILLERS, DECODERS = names("P", 5), names("D", 8)
EVERY = links(DECODERS, PREFILLERS)


@given(
    st.sets(st.sampled_from(EVERY)) | st.sets(st.sampled_from(EVERY)).map(set(EVERY).difference),
    st.sets(st.sampled_from(PREFILLERS + DECODERS), max_size=4),
)
def test_those_that_stay_are_enough_and_have_no_larger_share_of_broken_pairs(down, hung):
    def broken(pairs):
        return sum(pair in down or not hung.isdisjoint(pair) for pair in pairs) / len(pairs)

    troubles = [*sorted(down), *((name,) for name in hung)]
    out, alarm = left_out(5, 8, troubles)
    assert len(out & {*PREFILLERS}) <= 1
    assert len(out & {*DECODERS}) <= 2
    share = broken([pair for pair in EVERY if out.isdisjoint(pair)])
    assert share <= broken(EVERY)
    assert alarm == (share > 0)
    assert left_out(5, 8, troubles[::-1]) == (out, alarm)  # Two feeds choose alike.
