"""A fed router fails no more requests than a static list. A failure prints its story."""

import pytest

from rig.outages import BREAKING, DELAYS, FEED, HARMLESS, SECONDS, Fault, Story

pytestmark = pytest.mark.slow


def test_a_feed_fails_no_more_requests_than_a_static_list():
    saved = 0
    for seed in range(60):
        seconds = list((story := Story(seed, [*BREAKING, "cut", "away"])).play())
        static, fed = sum(s.static for s in seconds), sum(s.fed for s in seconds)
        assert fed <= static + 1e-9, story
        assert seconds[-1].offered == set(story.engines), story
        saved += static - fed
    assert saved > 300  # Seconds' worth of requests. To offer everything would save none.


def test_so_it_is_when_engines_restart_while_the_feeds_sidecar_is_away():
    for seed in range(20):
        story = Story(seed, ["exited"])
        story.faults.append(Fault("away", frozenset([FEED]), story.random.randint(5, 50), SECONDS))
        seconds = list(story.play())
        assert sum(s.fed for s in seconds) <= sum(s.static for s in seconds) + 1e-9, story
        assert seconds[-1].offered == set(story.engines), story


def test_false_evidence_and_lost_sidecars_fail_no_request():
    for seed in range(30):
        story = Story(seed, list(HARMLESS))
        assert not any(second.fed for second in story.play()), story


def test_false_accusations_cost_no_more_than_the_budget():
    for seed in range(15):
        for second in (story := Story(seed, ["blamed", "cut", "away"])).play():
            for role in story.prefillers, story.decoders:
                assert len(set(role) - second.offered) <= max(1, len(role) / 4), story


@pytest.mark.parametrize("kind", ["hung", "cut"])
def test_one_frozen_engine_or_one_cut_pair_is_avoided_as_soon_as_it_shows(kind):
    for seed in range(10):
        story = Story(seed)
        if min(len(story.prefillers), len(story.decoders)) > 1:
            pair = story.random.choice(story.decoders), story.random.choice(story.prefillers)
            subject = pair if kind == "cut" else story.random.choice(pair)
            story.faults, story.entry_life = [Fault(kind, frozenset([subject]), 10, 60)], 1
            failing = [now for now, second in enumerate(story.play()) if second.fed]
            assert failing == list(range(10, 10 + DELAYS[kind])), story
