"""Turns the fleet's engines, their health and their links into a verdict on each API. Sans-IO."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kvlink_proto.v1.record_pb2 import Trouble
from kvlink_proto.v1.serving_pb2 import Candidate
from kvlink_sidecar.feeds.serving.pairs import Pair, fewest_to_leave_out, groups, kind_obstacle
from kvlink_sidecar.feeds.serving.roster import Roster
from kvlink_sidecar.feeds.serving.terms import (
    DECODE,
    PREFILL,
    Exclusion,
    Health,
    RosterEngine,
    Verdict,
)

# What has been at fault must be well for this long before it is used again.
WELL_FOR = 5.0
GONE_SHOWN_FOR = 60.0
NO_ROLE = "kv_both does not say whether it prefills or decodes: use kv_producer or kv_consumer"

_Apis = Mapping[str, list[RosterEngine]]  # By address.


@dataclass(frozen=True)
class _Group:
    name: str
    members: set[str]
    left_out: dict[str, str]  # With the reasons.
    degraded: bool  # It keeps a faulty engine or link, as a role would otherwise be empty.

    @property
    def rank(self) -> tuple[bool, int, str]:
        return not self.degraded, len(self.members) - len(self.left_out), self.name


class ServingSet:
    def __init__(self, router_knows_groups: bool) -> None:
        self._many_groups = router_knows_groups
        self._roster = Roster()
        self._gossiped_faults: list[Trouble] = []
        self._health: dict[str, Health] = {}
        self._has_been_up: set[str] = set()  # Incarnations.
        # By incarnation and, for a link, the prefiller's: the cause, and when it was last seen.
        self._faults: dict[Pair, tuple[str, float]] = {}
        self._judged: dict[str, tuple[Verdict, float]] = {}

    def addresses(self) -> set[str]:
        return set(self._roster.by_address())

    def on_fleet(
        self, candidates: Iterable[Candidate], retired: Iterable[str], faults: Iterable[Trouble]
    ) -> None:
        self._roster.on_fleet(candidates, retired)
        self._gossiped_faults = list(faults)

    def on_sidecar_away(self) -> None:
        self._roster.on_sidecar_away()

    def on_health(self, address: str, health: Health) -> None:
        self._health[address] = health
        self._roster.on_health(address, health)

    def decide(self, now: float) -> dict[str, Verdict]:
        """By address. An API whose health is not known yet has no verdict."""
        known = self._roster.by_address()
        self._health = {address: h for address, h in self._health.items() if address in known}
        apis = {address: known[address] for address in self._health}
        self._note_faults(apis, now)
        verdicts = {address: self._alone(address, engines) for address, engines in apis.items()}
        fit = {address: apis[address] for address, v in verdicts.items() if not v.exclusion}
        verdicts |= self._together(fit, verdicts, now)
        self._judged = {a: j for a, j in self._judged.items() if now - j[1] < GONE_SHOWN_FOR}
        self._judged |= {address: (verdict, now) for address, verdict in verdicts.items()}
        gone = (item for item in self._judged.items() if item[0] not in known)
        return verdicts | {a: v.excluded("it has exited", Exclusion.EXITED) for a, (v, _) in gone}

    def _note_faults(self, apis: _Apis, now: float) -> None:
        self._faults = {key: f for key, f in self._faults.items() if now - f[1] < WELL_FOR}
        self._faults |= {
            (t.incarnation, t.prefiller): (t.reason, now) for t in self._gossiped_faults
        }
        lives = {e.life: self._health[a].fault for a, engines in apis.items() for e in engines}
        self._has_been_up &= lives.keys()
        for life, fault in lives.items():
            if not fault:
                self._has_been_up.add(life)
            elif life in self._has_been_up:
                self._faults[life, ""] = fault, now

    def _alone(self, address: str, engines: list[RosterEngine]) -> Verdict:
        """The reasons that hold even if they leave a role empty."""
        name, health = ", ".join(e.entry.engine_id for e in engines), self._health[address]
        verdict = Verdict(name, engines[0].role, draining=any(e.entry.draining for e in engines))
        if len({engine.role for engine in engines}) > 1:
            return verdict.excluded("engines of different roles give this address")
        if not verdict.role:
            return verdict.excluded(NO_ROLE)
        if verdict.draining:
            return verdict.excluded("it is draining", Exclusion.DRAINING)
        if health.dead or any(engine.life not in self._has_been_up for engine in engines):
            return verdict.excluded(health.fault)
        return verdict

    def _together(
        self, apis: _Apis, alone: Mapping[str, Verdict], now: float
    ) -> dict[str, Verdict]:
        """Gives each API its group, and excludes those that a router must not pair."""
        kinds = {r: {e.kind for api in apis.values() for e in api if e.role == r} for r in _OTHER}
        found = [
            self._group(name, {a: api for a, api in apis.items() if api[0].kind in its_kinds}, now)
            for name, its_kinds in groups(kinds[DECODE], kinds[PREFILL])
        ]
        best = max(found, key=lambda group: group.rank, default=None)
        lonely = apis.keys() - {address for group in found for address in group.members}
        result = {address: _lonely(alone[address], apis[address][0], kinds) for address in lonely}
        for group in found:
            assert best is not None
            reason = None
            if group.degraded and not best.degraded:
                reason = "its group has a fault, and another has none"
            elif group is not best and not self._many_groups:
                reason = "the router knows no groups, and it cannot pair with the one that serves"
            for address in group.members:
                result[address] = replace(alone[address], group=group.name)
                if (why := group.left_out.get(address, reason)) is not None:
                    result[address] = result[address].excluded(why)
        return result

    def _group(self, name: str, apis: _Apis, now: float) -> _Group:
        """Faults never empty a role, since a slow answer is better than none."""
        address_of = {e.life: address for address, api in apis.items() for e in api}
        faults = {
            (address_of[life], address_of.get(other, "")): _worded(*fault, now)
            for (life, other), fault in sorted(self._faults.items())
            if life in address_of and (other in address_of or not other)
        }
        left_out: dict[str, str] = {}
        degraded, sides = False, {}
        for role in _OTHER:
            everyone = frozenset(a for a, api in apis.items() if api[0].role == role)
            well = frozenset(a for a in everyone if (a, "") not in faults)
            sides[role], degraded = well or everyone, degraded or not well
            left_out |= {address: faults[address, ""] for address in everyone - sides[role]}
        unfit = _unfit_pairs(apis, sides[DECODE], sides[PREFILL])
        down = {
            p: why for p, why in faults.items() if p[0] in sides[DECODE] and p[1] in sides[PREFILL]
        }
        broken = down | unfit
        if (out := fewest_to_leave_out(frozenset(broken), sides[DECODE], sides[PREFILL])) is None:
            broken, degraded = unfit, True
            out = fewest_to_leave_out(frozenset(unfit), sides[DECODE], sides[PREFILL])
        for pair, why in sorted(broken.items()):
            for ours, theirs in pair, pair[::-1]:
                if out and ours in out and theirs not in out:
                    left_out[ours] = f"no link with {apis[theirs][0].entry.engine_id}: {why}"
        return _Group(name, set(apis), left_out, degraded)


_OTHER = {PREFILL: DECODE, DECODE: PREFILL}


def _worded(cause: str, last_seen: float, now: float) -> str:
    return cause if last_seen == now else f"{cause} (over, but for less than {WELL_FOR:g} s)"


def _unfit_pairs(
    apis: _Apis, decoders: Iterable[str], prefillers: Iterable[str]
) -> dict[Pair, str]:
    """A lenient decoder joins kinds into one group that others cannot both read from."""
    by_kind: dict[bytes, list[str]] = {}
    for prefiller in prefillers:
        for kind in {engine.kind for engine in apis[prefiller]}:
            by_kind.setdefault(kind, []).append(prefiller)
    return {
        (decoder, prefiller): why
        for decoder in decoders
        for engine in apis[decoder]
        for kind, of_that_kind in by_kind.items()
        if (why := kind_obstacle(engine.kind, kind))
        for prefiller in of_that_kind
    }


def _lonely(verdict: Verdict, engine: RosterEngine, kinds: Mapping[str, set[bytes]]) -> Verdict:
    other = "decoder" if engine.role == PREFILL else "prefiller"
    if (theirs := min(kinds[_OTHER[engine.role]], default=None)) is None:
        return verdict.excluded(f"no {other} is up", Exclusion.ALONE)
    pair = (theirs, engine.kind) if engine.role == PREFILL else (engine.kind, theirs)
    return verdict.excluded(f"no {other} that is up can pair with it: {kind_obstacle(*pair)}")
