"""The names of cached blocks, and which blocks an engine lets its peers read."""

import ctypes
import hashlib
import itertools
import random
from dataclasses import dataclass

import pytest

from kvlink_connector.hold.prefixes import Hashed, HeldPrefixes
from kvlink_connector.hold.tags import TagTable
from kvlink_connector.wire.prefixes import (
    ANCHOR_EVERY,
    KEY_BYTES,
    TAG_BYTES,
    Geometry,
    Group,
    Prefix,
)
from kvlink_proto.summaries import ANCHOR_BYTES
from rig.cores import OwnMemory

BLOCK = ANCHOR_EVERY // 4
WINDOW = Group(BLOCK, lambda end: max(0, end - 2 * BLOCK))
STATE = Group(2 * BLOCK, lambda end: end - 1)
FULL = Geometry([Group(BLOCK)], BLOCK)
GEOMETRIES = {
    "full": FULL,
    "window": Geometry([WINDOW], BLOCK),
    "full and window": Geometry([Group(BLOCK), WINDOW], BLOCK),
    "window and full": Geometry([WINDOW, Group(BLOCK)], BLOCK),
    "full and state": Geometry([Group(BLOCK), STATE], BLOCK),
}


def prefix(text, geometry=FULL, origin="origin"):
    """Each letter stands for a block of tokens."""
    hashes = [hashlib.sha256(text[: n + 1].encode()).digest() for n in range(len(text))]
    return Prefix(geometry, hashes, origin)


def test_a_prefix_ends_on_a_block_of_every_group_and_so_does_an_anchor():
    mixed = Geometry([Group(48), Group(32, lambda end: end - 1)], 16)
    assert (mixed.unit, mixed.full, mixed.divisible, FULL.divisible) == (96, [0], False, True)
    assert mixed.stride % mixed.unit == 0
    assert ANCHOR_EVERY <= mixed.stride < ANCHOR_EVERY + mixed.unit


def test_a_key_names_the_tokens_so_far_the_origin_the_group_and_the_block_size():
    two = Geometry([Group(BLOCK), Group(BLOCK)], BLOCK)
    large = Geometry([Group(2 * BLOCK)], BLOCK)
    assert prefix("ab").keys(0, [1, 0]) == prefix("abc").keys(0, [1, 0])
    keys = [
        *prefix("ab", two).keys(0, [0, 1]),
        *prefix("ab", two).keys(1, [1]),
        *prefix("xb", two).keys(0, [1]),
        *prefix("ab", two, "another").keys(0, [1]),
        *prefix("ab", large).keys(0, [0]),
        *prefix("ax", large).keys(0, [0]),
    ]
    assert len(set(keys)) == len(keys)
    assert set(map(len, keys)) == {KEY_BYTES}


def test_an_anchor_names_the_tokens_the_origin_and_whether_the_window_is_there():
    hybrid, end = prefix("ab", GEOMETRIES["full and window"]), 2 * BLOCK
    assert prefix("ab").anchor(end) == prefix("abc").anchor(end, usable=False)
    anchors = [hybrid.anchor(end), hybrid.anchor(end, usable=False), hybrid.anchor(BLOCK)]
    anchors += prefix("xb").anchor(end), prefix("ab", origin="another").anchor(end)
    assert len(set(anchors)) == len(anchors)
    assert all(0 <= anchor < 256**ANCHOR_BYTES for anchor in anchors)


def test_every_bit_of_a_hash_s_start_counts_in_its_key_and_its_anchor():
    hashes = [(1 << bit).to_bytes(KEY_BYTES) + bytes(20) for bit in range(8 * KEY_BYTES)]
    tokens = Prefix(FULL, hashes, "origin")
    assert len(set(tokens.keys(0, range(len(hashes))))) == len(hashes)
    anchors = [tokens.anchor(end) for end in range(tokens.length, 0, -BLOCK)]
    assert len(set(anchors[: 8 * ANCHOR_BYTES + 1])) == 8 * ANCHOR_BYTES + 1


def test_a_block_that_is_filled_again_with_the_same_tokens_has_another_tag():
    def tags():
        return [ctypes.string_at(table.address + n * TAG_BYTES, TAG_BYTES) for n in range(3)]

    table, key, cleared = TagTable(OwnMemory(), 3), b"k" * KEY_BYTES, bytes(TAG_BYTES)
    table.change({0: key, 2: key})
    first = tags()
    assert [tag[:KEY_BYTES] for tag in first] == [key, cleared[:KEY_BYTES], key]
    table.change({2: b""})
    assert tags() == [first[0], cleared, cleared]
    table.change({2: key})
    assert (tags()[2].startswith(key), tags()[2] == first[2]) == (True, False)
    table.clear()
    assert tags() == [cleared] * 3


@dataclass
class Block:
    name: tuple[bytes, int]  # Its hash and its group.
    key: bytes
    foreign: bool
    computed: bool
    voided: bool = False


class Cache:
    """Plays vLLM's scheduler and a rank, and keeps its own books of what each block has."""

    def __init__(self, geometry=FULL):
        self.geometry, self.anchors, self.tags = geometry, set(), {}
        self.held = HeldPrefixes(self, lambda *name: self.by_name.get(name))
        self.blocks, self.by_name, self.prefixes = {}, {}, {}
        self.steps, self._reach, self._due = [], {}, []

    def add(self, anchor):
        assert anchor not in self.anchors
        self.anchors.add(anchor)

    def remove(self, anchor):
        self.anchors.remove(anchor)

    def start(self, text, load=None, dropped=False):
        """A request computes what it lacks, or has an "own" or a "foreign" `load` of it."""
        request, tokens = object(), prefix(text, self.geometry)
        self.prefixes[text], unit = tokens, self.geometry.unit
        end, start = tokens.length - tokens.length % unit, 0
        while start < end and all(name in self.by_name for name in self._names(tokens, start)):
            start += unit
        hit = [self.by_name[n] for at in range(0, start, unit) for n in self._names(tokens, at)]
        self.held.on_start(request, hit, loads=bool(load))
        if load == "own":
            self.held.on_own_load(request)
        foreign = load == "foreign" or any(self.blocks[block].foreign for block in hit)
        if foreign:
            assert not self.held.vouches_for(request)
        for group, (size, _) in enumerate(self.geometry.groups):
            keys, indices = {}, range(start // size, end // size)
            for index, key in zip(indices, tokens.keys(group, indices), strict=True):
                name = tokens.hash((index + 1) * size), group
                if name in self.by_name:
                    self.evict(self.by_name[name])
                number = next(n for n in itertools.count() if n not in self.blocks)
                block = self.blocks[number] = Block(name, key, foreign, computed=False)
                self.by_name[name], keys[number] = number, key
                self._due += [] if dropped else [block]
            if load and keys:  # A step orders it, and vLLM hashes the blocks when it has ended.
                self.schedule()
                for number in keys:
                    self.blocks[number].computed = True
            if keys:
                self.held.on_hashed(Hashed(request, tokens, keys, start, end, True, bool(load)))
        self._reach[request] = start if dropped else end
        self.held.forget(request)

    def schedule(self):
        changes = self.held.on_scheduled(step := object(), self._reach.get)
        self.tags = {block: key for block, key in (self.tags | changes).items() if key}
        self.steps.append((step, self._due))
        self._reach, self._due = {}, []
        for number, key in self.tags.items():
            block = self.blocks[number]
            assert (block.key, block.computed) == (key, True)
            assert (block.foreign, block.voided) == (False, False)
        assert self.anchors <= self.allowed()

    def step_returns(self, skipping=0):
        if len(self.steps) > skipping:
            step, blocks = self.steps[skipping]
            del self.steps[: skipping + 1]
            for block in blocks:
                block.computed = True
            self.held.on_returned(step)

    def settle(self):
        self.schedule()
        while self.steps:
            self.step_returns()
        self.schedule()
        assert not self.held.needs_step

    def evict(self, number):
        del self.by_name[self.blocks.pop(number).name]
        self.held.on_evicted(number)

    def void(self):
        self.tags = {}
        for block in self.blocks.values():
            block.voided = True
        self.held.void()

    def reset(self):
        self.blocks, self.by_name = {}, {}
        self.held.on_reset()

    def allowed(self):
        """The anchors whose last block of full attention, window and state all have tags."""
        geometry, found = self.geometry, set()
        for tokens, usable in itertools.product(self.prefixes.values(), [True, False]):
            for end in range(geometry.unit, tokens.length + 1, geometry.unit):
                needed = [
                    self.by_name.get((tokens.hash(place), group))
                    for group, (size, skipped) in enumerate(geometry.groups)
                    if usable or not skipped
                    for place in range(end, skipped(end) if skipped else end - 1, -size)
                ]
                if needed and all(block in self.tags for block in needed):
                    found.add(tokens.anchor(end, usable))
        return found

    def expected(self, text):
        """The anchors of a prompt that is cached whole."""
        tokens, geometry = self.prefixes[text], self.geometry
        strides = range(geometry.stride, tokens.length + 1, geometry.stride)
        anchors = {tokens.anchor(end) for end in (*strides, tokens.length)}
        return anchors | {tokens.anchor(end, usable=False) for end in strides if geometry.full}

    def _names(self, tokens, start):
        for group, (size, _) in enumerate(self.geometry.groups):
            for end in range(start + size, start + self.geometry.unit + 1, size):
                yield tokens.hash(end), group


def test_a_block_gets_its_tag_only_when_its_own_step_has_returned():
    cache = Cache()
    cache.start("ab")
    assert cache.held.needs_step
    cache.schedule()
    cache.start("abc")
    cache.schedule()
    assert (cache.tags, cache.anchors, cache.held.needs_step) == ({}, set(), False)
    cache.step_returns()
    assert cache.held.needs_step
    cache.schedule()
    assert (set(cache.tags), cache.anchors) == ({0, 1}, cache.expected("ab"))


@pytest.mark.parametrize(("load", "tagged"), [("own", {0, 1, 2, 3}), ("foreign", {3})])
def test_foreign_kv_gets_no_tag_and_neither_does_what_is_computed_on_it(load, tagged):
    cache = Cache()
    for text, how in ("ab", load), ("abc", None), ("x", None):
        cache.start(text, how)
        cache.settle()
    assert set(cache.tags) == tagged


def test_what_is_computed_on_a_foreign_load_is_suspect_even_if_that_load_was_never_hashed():
    held = Cache().held
    held.on_start("loads", [], loads=True)
    held.on_computing("loads")
    held.on_start("hits", [7], loads=False)
    assert not held.vouches_for("hits")
    held.on_start("hits", [], loads=False)  # It was preempted, and its hit has gone.
    assert held.vouches_for("hits")


def test_foreign_kv_stays_suspect_after_a_sound_request():
    held = Cache().held
    held.on_start("first", [7], loads=False)
    assert held.vouches_for("first")
    for request in "loads", "sound":
        held.on_start(request, [], loads=request == "loads")
        held.on_computing(request)
    held.on_start("hits", [7], loads=False)
    assert not held.vouches_for("hits")


@pytest.mark.parametrize("then", [Cache.schedule, Cache.settle, lambda c: (c.settle(), c.void())])
def test_beside_foreign_kv_a_hit_on_this_engine_s_own_is_sound(then):
    cache = Cache()
    cache.start("x", "foreign")
    cache.start("ab")
    then(cache)
    cache.held.on_start("hits", [1, 2], loads=False)
    assert cache.held.vouches_for("hits")


@pytest.mark.parametrize(
    ("start", "end", "is_an_end", "anchored"),
    [
        (3 * BLOCK, 4 * BLOCK, False, [4]),
        (BLOCK, 4 * BLOCK - 1, False, []),
        (BLOCK, 3 * BLOCK - 1, True, [2]),
        (0, BLOCK, True, [1]),
    ],
)
def test_anchors_are_on_the_strides_that_a_step_reaches_and_on_ends(
    start, end, is_an_end, anchored
):
    cache = Cache()
    tokens = prefix("abcde")
    cache.by_name = {(block_hash, 0): block for block, block_hash in enumerate(tokens.hashes)}
    keys = dict(enumerate(tokens.keys(0, range(5))))
    cache.held.on_hashed(Hashed("request", tokens, keys, start, end, is_an_end, computed=True))
    cache.held.on_scheduled(object(), lambda _: 0)
    assert cache.anchors == {tokens.anchor(blocks * BLOCK) for blocks in anchored}


def test_the_end_of_an_answer_gets_an_anchor_on_its_last_whole_block():
    cache = Cache()
    cache.start("abc")
    cache.settle()
    tokens, end = cache.prefixes["abc"], 2 * BLOCK + 1
    cache.held.on_hashed(Hashed("request", tokens, {}, end, end, is_an_end=True, computed=True))
    cache.settle()
    assert cache.anchors == {tokens.anchor(2 * BLOCK), tokens.anchor(3 * BLOCK)}


def test_without_its_window_a_place_still_leads_on_to_later_ones():
    cache = Cache(GEOMETRIES["full and window"])
    cache.start("abcdef")
    cache.settle()
    tokens = cache.prefixes["abcdef"]
    cache.evict(cache.by_name[tokens.hash(3 * BLOCK), 1])
    assert cache.anchors == {tokens.anchor(4 * BLOCK, usable=False), tokens.anchor(6 * BLOCK)}


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("seed", range(6))
def test_tags_and_anchors_are_true_under_any_order_of_events(geometry, seed):
    draw, cache = random.Random(seed), Cache(GEOMETRIES[geometry])
    stems = ["".join(draw.choices("ab", k=10)) for _ in range(4)]

    def text():
        return draw.choice(stems)[: draw.randint(1, 10)]

    weights = {
        lambda: cache.start(text(), dropped=draw.random() < 0.15): 20,
        lambda: cache.start(text(), draw.choice(["own", "own", "foreign"])): 6,
        cache.schedule: 20,
        lambda: cache.step_returns(skipping=draw.random() < 0.15): 30,
        lambda: cache.blocks and cache.evict(draw.choice([*cache.blocks])): 30,
        cache.void: 1,
        cache.reset: 2,
    }
    for event in draw.choices([*weights], [*weights.values()], k=300):
        event()

    cache.settle()
    before, tagged = set(cache.anchors), len(cache.tags)
    cache.start("uvwxyzuvwx")
    cache.settle()
    assert cache.anchors - before == cache.expected("uvwxyzuvwx")
    assert len(cache.tags) - tagged == sum(10 * BLOCK // size for size, _ in cache.geometry.groups)

    for number in draw.sample([*cache.blocks], len(cache.blocks)):
        before = set(cache.anchors)
        cache.evict(number)
        cache.schedule()
        assert cache.anchors == before & cache.allowed()
    kept = {name: book for name, book in vars(cache.held).items() if hasattr(book, "__len__")}
    assert not any(kept.values()), kept
