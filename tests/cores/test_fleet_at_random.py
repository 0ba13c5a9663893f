"""Any mix of requests, through engines with small caches. Each ends, and every block comes free."""

import itertools
import math
import os
from collections import Counter
from random import Random

import pytest

from kvlink_connector.identity.place import read_place
from kvlink_connector.identity.request import Request
from kvlink_connector.load.scheduler import LoadScheduler
from kvlink_connector.wire import ring
from kvlink_sidecar.core.ledger import Ledger
from rig.connector_config import push_legs
from rig.modelled import LONGEST, Sequence, World, blocks_for
from rig.traffic import advance

TICK, PATIENCE = 0.1, 200
SEEDS = int(os.environ.get("SEEDS", "24"))

pytestmark = pytest.mark.slow


class Stuck(AssertionError):
    pass


class RoomByArrival(LoadScheduler):
    """The rule of 0.1.0: room is counted in tokens, and is given whether a prefill has begun."""

    tokens_left = LONGEST // 2
    early = None

    def waits(self, request_id):
        if not self._claims.waits_for_answer(request_id):
            return super().waits(request_id)
        self.early = {id_: n for id_, n in (self.early or {}).items() if self._is_early(id_)}
        tokens = self._claims.attempt_of(request_id).source.tokens
        if tokens + sum(self.early.values()) <= self.tokens_left:
            self.early[request_id] = tokens
        return request_id not in self.early

    def _is_early(self, request_id):
        return self._claims.waits_for_answer(request_id)


class Clients:
    def __init__(self, seed, push, kind=LoadScheduler):
        self.random = random = Random(seed)
        self.world, self.push = World(random, Ledger()), push
        self.counts, self.ids, self._numbers = Counter(), Counter(), itertools.count()
        self.sent = []
        old = kind is not LoadScheduler
        engines = [
            self.world.start(
                name,
                push,
                int(blocks_for(LONGEST) * (1.5 if old else random.choice([1, 1.5, 1.5, 3]))),
                most_loads=math.inf if old else random.choice([1, 4, math.inf]),
                caches_prefixes=old or random.random() < 0.7,
                kind=kind,
            )
            for name in "ABC"[: random.choice([2, 3])]
        ]
        self.pairs = list(itertools.permutations(engines, 2))
        if old or random.random() < 0.6:  # Each engine has one role.
            self.pairs = [(engines[0], decoder) for decoder in engines[1:]]

    def play(self, requests):
        clients = [self._client() for _ in range(requests)]
        engines, deadline = self.world.engines.values(), self.world.now + PATIENCE
        while clients or not all(engine.at_rest for engine in engines):
            left = [client for client in clients if advance(client)]
            if len(left) < len(clients):
                deadline = self.world.now + PATIENCE
            if self.world.now > deadline:
                raise Stuck(f"{len(left)} requests are left")
            clients = left
            self.world.tick(TICK)
        expired = {request_id for engine in engines for request_id in engine.expired}
        for name, aborted, sequences in self.sent:
            if not aborted and self.ids[name] == 1:
                assert {each.finish for each in sequences} == {"length"}
                assert expired.isdisjoint(each.id for each in sequences)
            self.counts.update("loaded" if each.loaded else each.finish for each in sequences)
        return self.counts

    def _prompt(self):
        length = self.random.choice([1, 5, 5, 5, 13, 30, LONGEST - 1, LONGEST - 1])
        shared = self.random.choice([0, 0, length // 2, length])
        return [*[7] * shared, *self.random.choices(range(100), k=length - shared)]

    def _sleep(self, seconds):
        end = self.world.now + seconds
        while self.world.now < end:
            yield

    def _client(self):
        random, sequences = self.random, []
        yield from self._sleep(random.choice([0, 0, 0, 8 * random.random()]))
        name = "repeated" if random.random() < 0.15 else f"id{next(self._numbers)}"
        self.ids[name] += 1
        prompts = [self._prompt() for _ in range(random.choice([1, 1, 1, 3]))]
        prefiller, decoder = random.choice(self.pairs)
        shape = name, prompts, random.choice([1, 1, 1, 3])
        legs = push_legs(None, remote_engine_id=prefiller.name)

        def leg(engine, params, delay=0):
            yield from self._sleep(delay)
            own = self._sequences(*shape, params)
            for sequence in own:
                sequences.append((engine, sequence))
                engine.add(sequence)
            answers = []
            while len(answers) < len(own):
                answers += [each for each in own if each.answered and each not in answers]
                yield
            return [each.answer for each in answers if not each.request.place.prompt][-1]

        def in_sequence():
            yield from leg(decoder, (yield from leg(prefiller, legs[0])) or {})

        late = random.choice([(0, 0)] * 6 + [(0, 3), (3, 0), (40, 0)])
        at_once = [*map(leg, (prefiller, decoder), legs, late)]
        running = at_once if self.push else [in_sequence()]
        hangs_up = self.world.now + (5 * random.random() if random.random() < 0.15 else math.inf)
        while (
            running := [each for each in running if advance(each)]
        ) and self.world.now < hangs_up:
            yield
        for engine, sequence in sequences if running else ():
            engine.abort(sequence)
        self.sent.append((name, bool(running), [sequence for _, sequence in sequences]))

    def _sequences(self, name, prompts, samples, params):
        sequences = []
        for at, tokens in enumerate(prompts):
            external_id = f"cmpl-{name}-{at}"
            parent = f"{external_id}-{next(self._numbers):08x}"
            for sample in range(samples):
                request_id = f"{sample}_{parent}" if samples > 1 else parent
                place = read_place(request_id, external_id, one_answer=True, scattered=False)
                request = Request(request_id, tokens, len(tokens), params, place=place)
                steps = 0 if params.get("do_remote_decode") else self.random.randrange(4)
                sequences.append(Sequence(request, steps))
        return sequences


@pytest.fixture(autouse=True)
def few_rings(monkeypatch):
    monkeypatch.setattr(ring, "RINGS", 4)


@pytest.mark.parametrize("push", [True, False], ids=["push", "pull"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_request_ends_and_every_block_comes_free(seed, push):
    assert Clients(seed, push).play(30)["loaded"]


def test_it_finds_the_deadlock_of_room_that_is_given_by_arrival():
    with pytest.raises(Stuck):
        [Clients(seed, True, RoomByArrival).play(30) for seed in range(SEEDS)]
