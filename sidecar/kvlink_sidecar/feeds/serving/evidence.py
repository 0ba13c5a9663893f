"""What a feed holds against each API, and for how long. Sans-IO.

Evidence lapses with its witness: what a sidecar has said of an engine counts only while the feed
would also hear of the engine's recovery.
"""

import math
from collections.abc import Iterable
from enum import Enum, auto

from kvlink_proto.v1.record_pb2 import Halt, Trouble
from kvlink_sidecar.feeds.serving.outliers import Suspicions
from kvlink_sidecar.feeds.serving.roster import Roster
from kvlink_sidecar.feeds.serving.terms import Health, RosterEngine

# What has been at fault must be well for this long before it is used again.
WELL_FOR = 5.0
LONG_SILENCE = 30.0
PAUSE_OUTLASTS_WITNESS = 20.0  # Longer than a sidecar's restart.
_OVER = f" (over, but for less than {WELL_FOR:g} s)"


class Silence(Enum):
    """What it means that an API does not answer."""

    SUSPECT = auto()  # It may only be slow.
    LIKELY_GONE = auto()  # Its sidecar is away too, or it has lasted long, or it never answered.
    GONE = auto()


class _Lingering:
    """Reasons, each of which stays for a while after it was last given."""

    def __init__(self) -> None:
        self.reasons: dict[tuple[str, str], str] = {}  # By incarnation, and a link's other end.
        self.ends: dict[tuple[str, str], float] = {}

    def update(self, present: dict[tuple[str, str], str], now: float) -> None:
        absent = {k: self.ends.get(k, now + WELL_FOR) for k in self.reasons if k not in present}
        over = {key: self.reasons[key].removesuffix(_OVER) + _OVER for key in absent}
        self.ends = {key: end for key, end in absent.items() if now < end}
        self.reasons = present | {key: over[key] for key in self.ends}


class Evidence:
    def __init__(self, roster: Roster) -> None:
        self.health: dict[str, Health] = {}
        self.inherited: set[str] | None = None  # The incarnations that ran before the feed did.
        self._roster = roster
        self._troubles: dict[tuple[str, str], str] = {}
        self._incompatible: set[tuple[str, str]] = set()
        self._gossiped, self._unhealthy = _Lingering(), _Lingering()
        self._has_been_up: set[str] = set()  # Incarnations.
        self._silent_since: dict[str, float] = {}  # By address.
        self._unwitnessed_since: dict[str, float] = {}  # By incarnation.

    @property
    def next_lapse(self) -> float:
        return min([*self._gossiped.ends.values(), *self._unhealthy.ends.values(), math.inf])

    def on_troubles(self, troubles: Iterable[Trouble]) -> None:
        listed = {(trouble.incarnation, trouble.prefiller): trouble for trouble in troubles}
        self._troubles = {key: trouble.reason for key, trouble in listed.items()}
        self._incompatible &= self._gossiped.reasons.keys()
        self._incompatible |= {key for key, trouble in listed.items() if trouble.incompatible}

    def update(self, now: float) -> None:
        roster = self._roster
        roster.expire(now)
        silent = (a for a, health in self.health.items() if health.fault and not health.dead)
        self._silent_since = {address: self._silent_since.get(address, now) for address in silent}
        for address, health in self.health.items():
            if health.dead:
                roster.on_dead(address)
            elif now - self._silent_since.get(address, now) >= LONG_SILENCE:
                roster.on_long_silence(address)
        self.health = {a: health for a, health in self.health.items() if a in roster.apis}
        faults = {e.life: health.fault for a, health in self.health.items() for e in roster.apis[a]}
        self._has_been_up = {x for x in faults if not faults[x] or x in self._has_been_up}
        self._unhealthy.update({(x, ""): faults[x] for x in self._has_been_up if faults[x]}, now)
        heard = {key: why for key, why in self._troubles.items() if roster.has_witness(key[0])}
        self._gossiped.update(heard, now)
        unheard = (life for life in faults if not roster.has_witness(life))
        self._unwitnessed_since = {x: self._unwitnessed_since.get(x, now) for x in unheard}

    def halt(self, engine: RosterEngine, now: float) -> Halt.ValueType:
        lapsed = now - self._unwitnessed_since.get(engine.life, now) >= PAUSE_OUTLASTS_WITNESS
        if lapsed and engine.halt != Halt.HALT_SHUTTING_DOWN:
            return Halt.HALT_UNSPECIFIED
        return engine.halt

    def silence(self, address: str, now: float) -> Silence | None:
        if (since := self._silent_since.get(address)) is None:
            return None
        lives = {engine.life for engine in self._roster.apis[address]}
        unproven, long = lives - self._has_been_up, now - since >= LONG_SILENCE
        unreachable = any(map(self._roster.is_unreachable, lives))
        if not unproven <= (self.inherited or set()) or (unreachable and (long or unproven)):
            return Silence.GONE
        return Silence.LIKELY_GONE if unproven or unreachable or long else Silence.SUSPECT

    def suspicions(self) -> Suspicions:
        engines = {engine.life: engine for api in self._roster.apis.values() for engine in api}
        hung: dict[str, str] = {}
        links: dict[str, dict[str, str]] = {}
        barred: dict[str, dict[str, str]] = {}
        for (life, other), why in self._gossiped.reasons.items():
            if life in engines and not other:
                hung[engines[life].address] = why
            elif life in engines and other in engines:
                pair = engines[life], engines[other]
                for ours, theirs in pair, pair[::-1]:
                    reason = f"no link with {theirs.engine_id}: {why}"
                    links.setdefault(ours.address, {})[theirs.address] = reason
                    if (life, other) in self._incompatible:
                        barred.setdefault(ours.address, {})[theirs.address] = reason
        unhealthy = self._unhealthy.reasons.items()
        silent = {engines[life].address: why for (life, _), why in unhealthy if life in engines}
        return Suspicions(hung, silent, links, barred)
