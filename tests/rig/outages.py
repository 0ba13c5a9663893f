"""A random fleet with random faults, behind a fed router and behind a static list.

The feed's core is real. It learns of each fault as late as a real feed would, and the router keeps
an engine for as long as vllm-router does. Routers pair at random, so the failures of each second
are exactly the share of their pairs that do not work.

With false evidence on top of a real fault a feed can do a little worse (see `outliers.py`), so the
tests play the two apart.
"""

import functools
import itertools
from collections import deque
from dataclasses import dataclass, replace
from random import Random

from kvlink_proto.v1.record_pb2 import HALT_PAUSED
from kvlink_sidecar.feeds.serving.choice import ServingSet
from rig.serving import REFUSED, SAME_MODEL, SILENT, WELL, candidate, names, trouble

SECONDS = 100
FEED = "the feed"
BREAKING = {"exited": 1, "paused": 1, "vanished": 3, "hung": 4}  # Requests to the engine fail.
# An engine that is `slow` answers requests, but not its /health. One that is `away` has no sidecar.
# One that is `blamed` is reported by a sidecar, and is well.
HARMLESS = {"slow": 3, "away": 2, "blamed": 1}
# The seconds until a fault shows. Its end shows within the same second.
DELAYS = {**BREAKING, "cut": 4, **HARMLESS}
_candidate = functools.cache(candidate)


@dataclass(frozen=True)
class Fault:
    kind: str
    subjects: frozenset  # Engines, or pairs of them.
    start: int
    end: int


@dataclass
class Second:
    static: float  # The share of requests that fail.
    fed: float
    offered: set[str]


class Story:
    def __init__(self, seed, kinds=tuple(DELAYS)):
        self.random = random = Random(seed)
        sizes = 1, 2, 2, 3, 4, 8, 12
        self.prefillers, self.decoders = (names(r, random.choice(sizes)) for r in "PD")
        self.engines = self.prefillers + self.decoders
        self.faults = [self._fault(random.choice(kinds)) for _ in range(random.randint(1, 5))]
        self.faults = [self._with_sidecars(f) if f.kind == "exited" else f for f in self.faults]
        self.entry_life = random.choice([1, 5])

    def __repr__(self):
        return f"{len(self.prefillers)}+{len(self.decoders)} engines with {self.faults}"

    def _fault(self, kind):
        random = self.random
        among = {
            "cut": list(itertools.product(self.decoders, self.prefillers)),
            "away": [*self.engines, FEED],
        }.get(kind, random.choice([self.prefillers, self.decoders, self.engines]))
        count = max(1, round(len(among) * random.choice([0, 0, 0.15, 0.5, 1])))
        start, length = random.randint(5, 40), random.choice([3, 8, 20, 45])
        return Fault(kind, frozenset(random.sample(among, count)), start, start + length)

    def _with_sidecars(self, fault):
        """An engine needs its own sidecar to start."""
        while fault.subjects & self._with(fault.end, "away", "vanished"):
            fault = replace(fault, end=fault.end + 1)
        return fault

    def _with(self, now, *kinds, seen=False):
        return {
            subject
            for f in self.faults
            if f.kind in kinds and f.start + seen * DELAYS[f.kind] <= now < f.end
            for subject in f.subjects
        }

    def play(self):
        feed, told = ServingSet(False), deque(maxlen=self.entry_life)
        listed = {}
        for now in range(SECONDS):
            self._inform(feed, listed, now)
            offered = {a: v.roles for a, v in feed.decide(now).items() if not v.exclusion}
            told.append(offered)
            fed = (
                {a for each in told for a, roles in each.items() if role in roles}
                for role in ("prefill", "decode")
            )
            yield Second(
                self._failures(now, self.prefillers, self.decoders),
                self._failures(now, *fed),
                set(offered),
            )

    def _inform(self, feed, listed, now):
        """`listed` has the last record of each engine's node, which stays while it is away."""

        def seen(*kinds):
            return self._with(now, *kinds, seen=True)

        away, exited, paused = seen("away", "vanished"), seen("exited"), seen("paused")
        accused, cut = seen("hung", "blamed"), sorted(seen("cut"))
        for name in set(self.engines) - away:
            complaints = [pair for pair in cut if pair[0] == name] + [(name,)] * (name in accused)
            listed[name] = name in exited, name in paused, complaints
        if FEED in away:
            feed.on_sidecar_away()
        else:
            running = {name: record for name, record in listed.items() if not record[0]}
            feed.on_fleet(
                [
                    _candidate(name, vouched_for=name not in away, halt=HALT_PAUSED * record[1])
                    for name, record in running.items()
                ],
                listed.keys() - running.keys(),
                [trouble(*ends) for record in running.values() for ends in record[2]],
            )
        silent = seen("vanished", "slow")
        for name in feed.apis():
            well = SAME_MODEL if feed.has_restarted(name) else WELL
            feed.on_health(name, REFUSED if name in exited else SILENT if name in silent else well)

    def _failures(self, now, prefillers, decoders):
        broken, cut = self._with(now, *BREAKING), self._with(now, "cut")
        pairs = list(itertools.product(decoders, prefillers))
        failing = sum(pair in cut or not broken.isdisjoint(pair) for pair in pairs)
        return failing / len(pairs) if pairs else 1
