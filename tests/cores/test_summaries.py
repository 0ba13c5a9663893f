"""A cache's summary, from the engine that writes it through two sidecars to one that reads it."""

import hashlib
import random
from array import array

import pytest

from kvlink_connector.hold.prefixes import Hashed, HeldPrefixes
from kvlink_connector.load.holders import Holders
from kvlink_connector.sidecar.summary import FEWEST_CHANGES, SummaryWriter
from kvlink_connector.wire.prefixes import ANCHOR_EVERY, Geometry, Group, Prefix
from kvlink_proto.summaries import ANCHOR_BYTES, MAX_ANCHORS
from kvlink_proto.v1.engine_pb2 import Summary
from kvlink_sidecar.core.limits import MAX_PEER_MESSAGE_BYTES
from kvlink_sidecar.core.summaries import MAX_LOG_BYTES, PAGE_BYTES, SummaryLogs

GEOMETRY = Geometry([Group(ANCHOR_EVERY)], ANCHOR_EVERY)
LARGEST = bytes(MAX_ANCHORS * ANCHOR_BYTES)


class Engine:
    """A writer, and the client whose queue it uses."""

    def __init__(self, name="H"):
        self.name, self.queue, self.anchors = name, [], set()
        self.writer = SummaryWriter(self, lambda: Summary(incarnation=name, seconds_per_token=0.5))

    def send_by(self, build, due):
        self.queue.append(build)

    def toggle(self, *anchors):
        for anchor in anchors:
            (self.writer.remove if anchor in self.anchors else self.writer.add)(anchor)
            self.anchors ^= {anchor}
        self.writer.send_soon()

    def sent(self):
        queue, self.queue = self.queue, []
        return [build().summary for build in queue]

    def whole(self):
        return self.writer.whole().summary


def known(holders):
    return {name: each.anchors for name, each in holders._holders.items() if each.anchors}


def unpacked(packed):
    return set(array("Q", packed))


def size(summaries):
    return sum(summary.ByteSize() for summary in summaries)


def test_changes_share_a_message_and_an_idle_engine_sends_none():
    engine = Engine()
    engine.toggle(1, 2)
    engine.toggle(3, 2)
    (news,) = engine.sent()
    assert (news.incarnation, news.seconds_per_token, news.whole) == ("H", 0.5, False)
    assert (unpacked(news.added), unpacked(news.removed)) == ({1, 3}, {2})
    engine.toggle()
    assert engine.sent() == []


def test_news_goes_on_after_the_client_has_dropped_some():
    engine = Engine()
    engine.toggle(1)
    engine.queue.clear()
    assert unpacked(engine.whole().added) == {1}
    engine.toggle(2)
    assert [unpacked(news.added) for news in engine.sent()] == [{2}]


def test_of_a_cache_that_is_too_large_the_newest_anchors_are_listed():
    engine = Engine()
    engine.toggle(*range(MAX_ANCHORS + 10))
    (news,) = engine.sent()
    assert (news.whole, unpacked(news.added)) == (True, set(range(10, MAX_ANCHORS + 10)))


@pytest.mark.parametrize(("cached", "changes"), [(1, 1), (4 * MAX_ANCHORS, MAX_ANCHORS // 8)])
def test_a_whole_summary_is_rare_but_comes_before_a_sidecar_s_log_is_full(cached, changes):
    engine, logs, places, wholes = Engine(), SummaryLogs(), {}, []
    engine.toggle(*range(cached))
    engine.sent()
    logs.add(engine.whole())
    logs.news(places, ["H"])
    while sum(wholes) < 2 and len(wholes) < MAX_ANCHORS:
        engine.toggle(*range(changes))
        (news,) = engine.sent()
        logs.add(news)
        assert logs.news(places, ["H"]) == [news]
        wholes.append(news.whole)
    assert sum(wholes) == 2
    assert len(wholes) > 10


def test_a_reader_finds_a_prefix_by_a_summary_that_has_no_tokens_and_no_hash_of_them():
    hashes = [hashlib.sha256(bytes([number])).digest() for number in range(4)]
    prefix, engine, holders = Prefix(GEOMETRY, hashes, "origin"), Engine(), Holders()
    held = HeldPrefixes(engine.writer, lambda block_hash, _: hashes.index(block_hash))
    keys = dict(enumerate(prefix.keys(0, range(4))))
    held.on_hashed(Hashed("request", prefix, keys, 0, prefix.length, True, computed=True))
    held.on_scheduled("step", lambda _: 0)
    summary = engine.whole()
    assert len(summary.added) == 4 * ANCHOR_BYTES
    fields = {"incarnation", "seconds_per_token", "whole", "added"}
    assert {field.name for field, _ in summary.ListFields()} == fields
    starts = [name[:ANCHOR_BYTES] for name in (*hashes, *keys.values())]
    assert not any(start in summary.added or start[::-1] in summary.added for start in starts)

    holders.on_summary(summary)
    ((holder, end),) = holders.having(prefix, 0, prefix.length).items()
    assert (holder.incarnation, holder.seconds_per_token, end) == ("H", 0.5, prefix.length)
    assert holders.having(Prefix(GEOMETRY, hashes, "another"), 0, prefix.length) == {}


@pytest.mark.parametrize("why", ["unwanted", "gone"])
def test_an_engine_is_withdrawn_once_and_leaves_nothing_behind(why):
    logs, places, holders = SummaryLogs(), {}, Holders()
    logs.add(Summary(incarnation="H", whole=True, added=bytes(ANCHOR_BYTES + 1)))
    holders.on_summary(*logs.news(places, ["H"]))
    assert known(holders) == {"H": {0}}
    logs.keep_only([] if why == "gone" else ["H"])
    wanted = ["H"] if why == "gone" else []
    holders.on_summary(*logs.news(places, wanted))
    assert (bool(holders), places, logs.news(places, wanted)) == (False, {}, [])


def test_changes_are_kept_only_after_a_whole_summary_and_only_so_many():
    logs, whole = SummaryLogs(), Summary(incarnation="H", whole=True, added=LARGEST)
    logs.add(Summary(incarnation="H", added=LARGEST))
    assert logs.news({}, ["H"]) == []
    few = MAX_LOG_BYTES // PAGE_BYTES + 1
    for count, changes in (few, {"added": LARGEST}), (few, {"removed": LARGEST}), (MAX_ANCHORS, {}):
        logs.add(whole)
        assert logs.news({}, ["H"]) == [whole]
        flood = Summary(incarnation="H", **changes)
        for _ in range(count):
            logs.add(flood)
        kept = logs.news({}, ["H"])
        assert 1 < len(kept) < count
        assert size(kept) <= MAX_LOG_BYTES


def test_a_reader_of_many_large_caches_gets_them_all_in_pages():
    logs, places, names, heard = SummaryLogs(), {}, [str(n) for n in range(40)], []
    for name in names:
        logs.add(Summary(incarnation=name, whole=True, added=LARGEST[: PAGE_BYTES // 3]))
    while page := logs.news(places, names):
        assert size(page) < 2 * PAGE_BYTES
        heard += [summary.incarnation for summary in page]
    assert sorted(heard) == sorted(names)
    assert PAGE_BYTES + MAX_LOG_BYTES < MAX_PEER_MESSAGE_BYTES


def test_a_busy_engine_does_not_starve_the_others():
    logs, places, heard = SummaryLogs(), {}, []
    for _ in range(4):
        for name in "AB":
            logs.add(Summary(incarnation=name, whole=True, added=LARGEST))
        heard += [summary.incarnation for summary in logs.news(places, ["A", "B"])]
    assert heard == [*"ABAB"]


class Route:
    """Engines, their sidecar, the reader's sidecar and the reader."""

    def __init__(self, seed):
        self.draw, self.engines = random.Random(seed), [Engine(name) for name in "ABC"]
        self.wanted, self.holders = {"A", "B", "C"}, Holders()
        self.restart_theirs()
        self.restart_ours()

    def restart_theirs(self):
        self.theirs, self.stream = SummaryLogs(), {}
        for engine in self.engines:
            self.theirs.add(engine.whole())

    def restart_ours(self):
        self.ours, self.stream, self.places = SummaryLogs(), {}, {}
        self.relay()
        self.read()

    def change(self):
        count = self.draw.choice([1, 5, FEWEST_CHANGES // 4])
        self.draw.choice(self.engines).toggle(*self.draw.choices(range(600), k=count))

    def send(self):
        for summary in (summary for engine in self.engines for summary in engine.sent()):
            self.theirs.add(summary)

    def drop(self):
        (engine := self.draw.choice(self.engines)).queue.clear()
        self.theirs.add(engine.whole())

    def relink(self):
        self.wanted, self.stream = self.wanted ^ {self.draw.choice("ABC")}, {}
        self.ours.keep_only(self.wanted)
        self.read()

    def relay(self):
        for summary in self.theirs.news(self.stream, sorted(self.wanted)):
            self.ours.add(summary)

    def read(self):
        for summary in self.ours.news(self.places, sorted(self.wanted)):
            self.holders.on_summary(summary)

    def catch_up(self):
        self.send()
        self.relay()
        self.read()
        linked = (engine for engine in self.engines if engine.name in self.wanted)
        return known(self.holders), {e.name: e.anchors for e in linked if e.anchors}


@pytest.mark.parametrize("seed", range(10))
def test_a_reader_catches_up_after_any_delays_and_restarts(seed):
    route = Route(seed)
    usual = [route.change, route.change, route.send, route.relay, route.read]
    rare = [route.restart_theirs, route.restart_ours, route.drop, route.relink]
    for _ in range(10):
        for event in route.draw.choices(usual * 6 + rare, k=40):
            event()
        heard, cached = route.catch_up()
        assert heard == cached
