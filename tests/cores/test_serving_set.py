import itertools

import pytest

from kvlink_proto.v1.record_pb2 import HALT_KEEPING, HALT_PAUSED, HALT_SHUTTING_DOWN
from kvlink_sidecar.feeds.serving.choice import GONE_SHOWN_FOR, NO_ROLE, ServingSet
from kvlink_sidecar.feeds.serving.evidence import LONG_SILENCE, PAUSE_OUTLASTS_WITNESS, WELL_FOR
from kvlink_sidecar.feeds.serving.roster import RESTART_TAKES
from kvlink_sidecar.feeds.serving.scope import Ambiguous, Scope
from kvlink_sidecar.feeds.serving.terms import Alarm, Exclusion, Health
from rig.serving import REFUSED, SAME_MODEL, SILENT, WELL, Fleet, candidate, names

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


def test_an_engine_that_vanishes_with_its_sidecar_is_no_fault_but_one_that_is_only_silent_is():
    fleet = Fleet(*FOUR, "P3")
    fleet.lists("P1", "P2", "D1", "D2", candidate("P3", vouched_for=False))
    fleet.answer(SILENT, "P2", "P3")
    assert fleet.offered(after=LONG_SILENCE) == {"P1", "D1", "D2"}
    exclusions = [fleet.verdicts[name].exclusion for name in ("P2", "P3")]
    assert exclusions == [Exclusion.FAULT, Exclusion.EXITED]


def test_data_parallel_ranks_stand_and_fall_together():
    first, second = (candidate(f"D_dp{rank}", "D") for rank in (0, 1))
    fleet = Fleet("P1", "D2", first, second)
    assert (fleet.offered(), fleet.verdicts["D"].name) == ({"P1", "D2", "D"}, "D_dp0, D_dp1")
    fleet.lists("P1", "D2", first, second, troubles=[("D_dp1", "P1")])
    assert fleet.why("D") == "no link with P1: ill"
    fleet.lists("P1", "D2", first, candidate("D_dp1", "D", draining=True))
    assert (fleet.why("D"), fleet.verdicts["D"].draining) == ("it is draining", True)


@pytest.mark.parametrize("listed", [[], [candidate("P1", vouched_for=False)]])
def test_an_engine_whose_sidecar_is_away_stays_while_its_api_answers(listed):
    fleet = Fleet(*FOUR)
    assert fleet.lists(*FOUR[1:], *listed) == set(FOUR)
    fleet.on_health("P1", REFUSED)
    assert fleet.lists(*FOUR[1:], *listed) == set(FOUR[1:])
    assert "P1" not in fleet.apis()  # What answers there next may be anything.
    assert fleet.lists(*FOUR) == set(FOUR)


def test_a_feed_whose_sidecar_is_away_keeps_its_set():
    fleet = Fleet(*FOUR)
    fleet.on_sidecar_away()
    fleet.on_health("D1", SILENT)
    fleet.offered()
    fleet.answer(WELL, "D1")
    assert fleet.offered(after=3600) == set(FOUR)


@pytest.mark.parametrize("retired", [[], ["P1"]])
def test_an_engine_that_restarts_while_the_feeds_sidecar_is_away_is_offered_again(retired):
    fleet = Fleet(candidate("P1", draining=True, halt=HALT_SHUTTING_DOWN), *FOUR[1:])
    fleet.lists(*FOUR[1:], retired=retired)
    fleet.on_sidecar_away()
    assert fleet.answer(SAME_MODEL, "P1") == set(FOUR[1:])  # It may be asleep, and not restarted.
    assert fleet.answer(REFUSED, "P1") == set(FOUR[1:])
    assert (fleet.has_restarted("P1"), fleet.has_restarted("P2")) == (True, False)
    fleet.answer(WELL, "P1")
    assert fleet.offered(after=WELL_FOR) == set(FOUR[1:])
    fleet.answer(SAME_MODEL, "P1")
    assert fleet.offered(after=WELL_FOR) == set(FOUR)
    assert fleet.lists(*FOUR[1:]) == set(FOUR[1:])  # The sidecar knows better.


def test_a_vacated_address_is_watched_only_without_the_sidecar_and_not_for_ever():
    fleet = Fleet(*FOUR)
    fleet.lists(*FOUR[1:], retired=["P1"])
    assert (fleet.answer(REFUSED, "P1"), set(fleet.apis())) == (set(FOUR[1:]),) * 2
    fleet.on_sidecar_away()
    fleet.offered(after=RESTART_TAKES - 1)
    assert set(fleet.apis()) == set(FOUR)
    fleet.offered(after=1)
    assert set(fleet.apis()) == set(FOUR[1:])


def test_what_restarts_unseen_and_does_not_name_the_model_is_a_last_resort():
    fleet = Fleet(*FOUR)
    fleet.on_sidecar_away()
    for address, offered in ("D1", {"D2"}), ("D2", {"D1", "D2"}):
        fleet.answer(REFUSED, address)
        fleet.answer(WELL, address)
        assert fleet.offered(after=WELL_FOR) == {"P1", "P2", *offered}
    assert fleet.lists("P1", "P2", candidate("D1'", "D1")) == {"P1", "P2", "D1"}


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


def test_engines_that_have_vanished_are_never_offered_again():
    prefillers, live = names("P", 8), ["P7", "P8"]
    listed = [candidate(name, vouched_for=name in live) for name in prefillers]
    fleet = Fleet(*prefillers, "D1")
    fleet.lists(*listed, "D1")
    assert fleet.answer(SILENT, *prefillers[:6]) == {*live, "D1"}  # The budget does not apply.
    assert fleet.lists(*listed, "D1", troubles=[("P7",), ("P8",)]) == {*live, "D1"}
    assert fleet.answer(SILENT, *live) == {*live, "D1"}
    assert fleet.answer(REFUSED, *live) == {"D1"}
    assert fleet.answer(WELL, "P1") == {"P1", "D1"}


def test_the_last_decoder_stays_through_a_silence_unless_its_node_has_long_been_gone():
    away = [candidate(name, vouched_for=False) for name in ("D1", "D2")]
    fleet = Fleet(*FOUR)
    fleet.lists("P1", "P2", *away)
    assert fleet.answer(SILENT, "D1") == {"P1", "P2", "D2"}
    assert fleet.answer(SILENT, "D2") == {"P1", "P2", "D2"}
    assert fleet.offered(after=LONG_SILENCE - 1) == {"P1", "P2", "D2"}
    assert fleet.offered(after=1) == set()


def test_a_long_silence_is_past_the_budget_and_still_empties_no_role():
    everyone = {"P1", *names("D", 4)}
    fleet = Fleet(*everyone)
    assert fleet.answer(SILENT, "D1", "D2", "D3") == everyone
    assert fleet.offered(after=LONG_SILENCE) == {"P1", "D4"}
    fleet.answer(SILENT, "D4")
    assert fleet.offered(after=3600) == {"P1", "D4"}


def test_an_engine_that_no_sidecar_lists_is_forgotten_only_after_a_long_silence():
    fleet = Fleet(*FOUR)
    fleet.lists(*FOUR[1:])
    fleet.answer(SILENT, "P1")
    fleet.offered(after=LONG_SILENCE - 1)
    assert "P1" in fleet.apis()
    fleet.offered(after=1)
    assert "P1" not in fleet.apis()


def test_a_feed_without_its_sidecar_does_not_take_slow_engines_for_vanished():
    everyone = {"P1", *names("D", 8)}
    fleet = Fleet(*everyone)
    fleet.on_sidecar_away()
    assert fleet.answer(SILENT, *names("D", 7)) == everyone


@pytest.mark.parametrize("decoders", [["D1"], ["D1", "D2"]])
def test_a_feed_that_starts_offers_a_silent_decoder_only_if_it_has_no_other(decoders):
    feed = ServingSet(False)
    feed.on_fleet(map(candidate, ["P1", *decoders]), (), ())
    for address in feed.apis():
        feed.on_health(address, SILENT if address == "D1" else WELL)
    assert {a for a, v in feed.decide(0).items() if not v.exclusion} == {"P1", decoders[-1]}


@pytest.mark.parametrize("witness", ["the decoder's sidecar", "the feed's sidecar"])
def test_a_complaint_lapses_with_its_witness(witness):
    fleet, troubles = Fleet(*FOUR), [("D1", "P1")]
    assert "P1" not in fleet.lists(*FOUR, troubles=troubles)
    if witness == "the feed's sidecar":
        fleet.on_sidecar_away()
    else:  # A sidecar of the previous release goes on listing it.
        fleet.lists("P1", "P2", candidate("D1", vouched_for=False), "D2", troubles=troubles)
    assert "P1" not in fleet.offered()
    assert fleet.offered(after=WELL_FOR) == set(FOUR)


@pytest.mark.parametrize(
    ("halt", "reason"),
    [(HALT_PAUSED, "paused"), (HALT_KEEPING, "paused"), (HALT_SHUTTING_DOWN, "shutting down")],
)
def test_halted_engines_are_out_whatever_their_number_and_back_at_once(halt, reason):
    fleet, halted = Fleet(), [candidate(name, halt=halt) for name in names("D", 3)]
    assert fleet.lists("P1", "D4", *halted) == {"P1", "D4"}
    assert fleet.why("D1") == f"it is {reason}"
    assert fleet.verdicts["D1"].exclusion is Exclusion.HALTED
    assert fleet.lists("P1", *names("D", 4)) == {"P1", *names("D", 4)}


@pytest.mark.parametrize(("halt", "left"), [(HALT_PAUSED, set()), (HALT_KEEPING, set(FOUR))])
def test_a_fleet_that_is_paused_whole_stays_only_if_it_keeps_requests(halt, left):
    assert Fleet(*FOUR).lists(*(candidate(name, halt=halt) for name in FOUR)) == left


@pytest.mark.parametrize(("halt", "returns"), [(HALT_PAUSED, True), (HALT_SHUTTING_DOWN, False)])
def test_a_pause_lapses_when_no_resume_could_be_heard_of(halt, returns):
    fleet = Fleet(candidate("P1", halt=halt), *FOUR[1:])
    assert "P1" not in fleet.offered(after=3600)
    fleet.on_sidecar_away()
    fleet.offered()
    assert "P1" not in fleet.offered(after=PAUSE_OUTLASTS_WITNESS - 1)
    assert ("P1" in fleet.offered(after=1)) == returns


def test_the_last_decoder_may_have_resumed_as_soon_as_its_sidecar_is_away():
    fleet = Fleet("P1", candidate("D1", halt=HALT_PAUSED))
    assert fleet.offered() == set()
    assert fleet.lists("P1", candidate("D1", vouched_for=False)) == {"P1", "D1"}


def test_decoders_prefill_too_while_the_last_prefiller_is_gone():
    def roles():
        return {a: v.roles for a, v in fleet.verdicts.items() if not v.exclusion}

    fleet = Fleet()
    assert (fleet.lists("D1", "D2"), fleet.alarms) == (set(), {})  # The fleet is starting.
    fleet.lists("P1", "D1", "D2")
    group = fleet.verdicts["D1"].group
    fleet.lists("D1", "D2", retired=["P1"])
    assert roles() == dict.fromkeys(["D1", "D2"], ("prefill", "decode"))
    assert (fleet.verdicts["D1"].group, [*fleet.alarms]) == (group, [Alarm.NO_PREFILLER])
    assert Fleet("D1", "D2").offered() == {"D1", "D2"}  # Another feed starts meanwhile.
    assert fleet.lists("D1", "D2", troubles=[("D1",)]) == {"D2"}
    fleet.lists("P2", "D2", retired=["D1"])
    assert (roles(), fleet.alarms) == ({"P2": ("prefill",), "D2": ("decode",)}, {})


def test_an_engine_whose_scheme_the_router_lacks_is_told_so():
    fleet = Fleet("P1", "D1", candidate("D2", scheme="grpc"))
    assert fleet.why("D2") == "the router cannot use a grpc:// engine"


def test_a_feed_keeps_to_the_first_model_and_names_what_it_leaves():
    scope, ours, other = Scope("", ""), candidate("P1", "a:1"), candidate("P2", "b:1", model="n")
    assert scope.select([]) == ([], {})
    assert scope.select([ours]) == ([ours], {})
    chosen, warnings = scope.select([ours, other, candidate("P3", ""), candidate("P4", "x/y:1")])
    assert (chosen, sorted(warnings.values())) == ([ours], [False, True, True])
    with pytest.raises(Ambiguous, match="--model 'm' --pool 'default' or --model 'n'"):
        Scope("", "default").select([ours, other])
    assert Scope("n", "").select([ours, other]) == ([other], {})


def test_a_feed_follows_its_models_replacement_within_its_pool_and_returns():
    def chosen(*engines, serving=False):
        return [c.entry.engine_id for c in scope.select(engines, serving)[0]]

    old, new = candidate("D1", "a:1"), candidate("D2", "b:1", model="n")
    elsewhere = candidate("D3", "c:1", model="a", pool="east")
    scope = Scope("", "")
    assert chosen(old) == chosen(old, new) == ["D1"]
    assert chosen(new, serving=True) == []  # Only the old one's sidecar is away.
    assert chosen(elsewhere) == []
    assert chosen(candidate("D1", "a:1", draining=True), new, elsewhere) == ["D2"]
    assert chosen(old, new, serving=True) == ["D1"]

    scope = Scope("m", "")
    assert (chosen(old, new), chosen(new)) == (["D1"], [])
