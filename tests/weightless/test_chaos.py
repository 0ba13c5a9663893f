import pytest

from rig.chaos import PUSH_MISHAPS, Chaos
from rig.sharing_chaos import SharingChaos
from rig.traffic import WrongBytes


def test_a_short_chaos_run(weightless):
    counts = Chaos(weightless, seed=1).play(2000)
    assert counts["loaded"] > 1000
    assert counts["computed"] > 0
    assert counts["push: loaded"] > 100
    assert all(counts[f"push: {mishap}"] for mishap in PUSH_MISHAPS)
    assert counts["image: loaded"] > 0 < counts["absent_image: loaded"]
    assert counts["fault: weights changed"] >= 2
    assert counts["fault: overload"] >= 2
    assert counts["fault: connection broken"] >= 1
    assert sum(name.startswith("mishap") for name in counts) == 7


def test_with_the_fence_off_the_same_run_finds_wrong_bytes(weightless):
    with pytest.raises(WrongBytes):
        Chaos(weightless, seed=1, fence=False).play(20_000)


def test_a_short_chaos_run_with_shared_prefixes(weightless):
    counts = SharingChaos(weightless, seed=1).play(1000)
    assert counts["prefix tokens loaded"] > 0
    assert counts["fault: stampede"] >= 1


def test_with_no_second_look_at_the_tags_that_run_finds_wrong_bytes(weightless):
    with pytest.raises(WrongBytes):
        SharingChaos(weightless, seed=1, tags=False).play(20_000)
