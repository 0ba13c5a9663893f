"""Turns the fleet's engines, their health and their links into a verdict on each API. Sans-IO.

Certain evidence leaves out an API by itself. The rest form groups that can pair, and suspicion
then leaves out a few of each group. Replicas pair with nobody, so they are all one group.
"""

from collections.abc import Collection, Iterable, Mapping

from kvlink_proto.v1.record_pb2 import Halt, Trouble
from kvlink_proto.v1.serving_pb2 import Candidate
from kvlink_sidecar.feeds.serving import pairs
from kvlink_sidecar.feeds.serving.evidence import Evidence, Silence
from kvlink_sidecar.feeds.serving.outliers import Outliers
from kvlink_sidecar.feeds.serving.pairs import ByKinds, Group, Kinds
from kvlink_sidecar.feeds.serving.roster import Roster
from kvlink_sidecar.feeds.serving.terms import (
    DECODE,
    NO_PREFILLER,
    PREFILL,
    REPLICA,
    Alarm,
    Exclusion,
    Health,
    Verdict,
)

GONE_SHOWN_FOR = 60.0
LONGEST_REST = 1.0  # Between two decisions, while there is no news.
NO_ROLE = (
    "kv_both does not say whether it prefills or decodes: "
    "use kv_producer, kv_consumer or kvlink_replica"
)
TOO_MANY = "too many engines hang, are silent or have a broken link to leave them out"
NOT_THE_SAME = "it has restarted while the feed's sidecar was away, and does not name the model"


class ServingSet:
    def __init__(
        self,
        router_knows_groups: bool,
        schemes: Collection[str] = ("http",),
        unusable_roles: Mapping[str, str] | None = None,
    ) -> None:
        self.alarms: dict[Alarm, str] = {}
        self._many_groups = router_knows_groups
        self._schemes = schemes
        self._unusable_roles = unusable_roles or {}
        self._roster = Roster()
        self._evidence = Evidence(self._roster)
        self._verdicts: dict[str, Verdict] = {}
        self._gone_since: dict[str, float] = {}
        self._written_off: set[str] = set()  # Left out as likely gone, and silent ever since.
        # In a fleet that starts, decoders wait for the first prefiller.
        self._may_do_without_prefillers = False
        self._due = 0.0

    def apis(self) -> dict[str, str]:
        """The scheme of each API whose health counts, by address."""
        vacated = self._roster.vacated if self._roster.outdated else {}
        apis = {address: engines[0].scheme for address, engines in self._roster.apis.items()}
        return apis | {address: engine.scheme for address, engine in vacated.items()}

    def has_restarted(self, address: str) -> bool:
        """Unseen by the feed's sidecar, so that only the API can say which model it has now."""
        return any(e.life in self._roster.restarted for e in self._roster.apis.get(address, ()))

    def on_fleet(
        self, candidates: Iterable[Candidate], retired: Iterable[str], faults: Iterable[Trouble]
    ) -> None:
        self._roster.on_fleet(candidates, retired)
        self._evidence.on_troubles(faults)
        if self._evidence.inherited is None:
            engines = [engine for api in self._roster.apis.values() for engine in api]
            self._evidence.inherited = {engine.life for engine in engines}
            self._may_do_without_prefillers = any(engine.role != REPLICA for engine in engines)
        self._due = 0.0

    def on_other_model(self) -> None:
        self._roster.clear()

    def on_sidecar_away(self) -> None:
        self._roster.outdated, self._due = True, 0.0

    def on_health(self, address: str, health: Health) -> None:
        if health.dead and address in self._roster.vacated:
            self._roster.on_dead(address)
        if address in self._roster.apis and self._evidence.health.get(address) != health:
            self._evidence.health[address], self._due = health, 0.0

    def decide(self, now: float) -> Mapping[str, Verdict]:
        """By address. An API whose health is not known yet has no verdict."""
        if now < self._due:
            return self._verdicts
        self._evidence.update(now)
        self._due = min(now + LONGEST_REST, self._evidence.next_lapse)
        verdicts = self._judge(now)
        gone = self._verdicts.keys() - self._roster.apis.keys()
        self._gone_since = {address: self._gone_since.get(address, now) for address in gone}
        for address, since in self._gone_since.items():
            if now - since < GONE_SHOWN_FOR:
                last = self._verdicts[address]
                verdicts[address] = last.excluded("it has exited", Exclusion.EXITED)
        self._verdicts = verdicts
        return verdicts

    def _judge(self, now: float) -> dict[str, Verdict]:
        verdicts, spare = {}, {}
        for address in self._evidence.health:
            verdict, reservation = self._alone(address, now)
            verdicts[address] = reservation or verdict
            if reservation:
                spare[address] = verdict
        roles = {verdict.role for verdict in verdicts.values() if not verdict.exclusion}
        needed = ({REPLICA} if DECODE in roles else {REPLICA, PREFILL, DECODE}) - roles
        # A late answer is better than none.
        verdicts |= {address: v for address, v in spare.items() if v.role in needed}
        self._may_do_without_prefillers |= PREFILL in roles
        fit = {address: v for address, v in verdicts.items() if not v.exclusion}
        verdicts |= self._together({a: v for a, v in fit.items() if v.role != REPLICA})
        verdicts |= self._suspect_replicas({a: v for a, v in fit.items() if v.role == REPLICA})
        self._written_off = {
            address
            for address, verdict in verdicts.items()
            if verdict.exclusion and self._evidence.silence(address, now) is Silence.LIKELY_GONE
        }
        return verdicts

    def _alone(self, address: str, now: float) -> tuple[Verdict, Verdict | None]:
        """The verdict by certain evidence, and one that holds unless none would answer."""
        engines, health = self._roster.apis[address], self._evidence.health[address]
        name, first = ", ".join(engine.engine_id for engine in engines), engines[0]
        verdict = Verdict(name, first.role, first.scheme, any(e.draining for e in engines))
        halts = {self._evidence.halt(e, now) for e in engines if e.halt} - {Halt.HALT_UNSPECIFIED}
        silence = self._evidence.silence(address, now)
        if any(engine.role != first.role for engine in engines):
            return verdict.excluded("engines of different roles give this address"), None
        if not first.role:
            return verdict.excluded(NO_ROLE), None
        if why := self._unusable_roles.get(first.role):
            return verdict.excluded(why, Exclusion.OTHER_MODE), None
        if first.scheme not in self._schemes:
            return verdict.excluded(f"the router cannot use a {first.scheme}:// engine"), None
        if first.life in self._roster.restarted and health.dead:
            return verdict.excluded(health.fault, Exclusion.EXITED), None
        if first.life in self._roster.restarted and not (health.fault or health.same_model):
            return verdict, verdict.excluded(NOT_THE_SAME)
        if verdict.draining:
            return verdict.excluded("it is draining", Exclusion.DRAINING), None
        if Halt.HALT_SHUTTING_DOWN in halts:
            return verdict.excluded("it is shutting down", Exclusion.HALTED), None
        if health.dead or silence is Silence.GONE or (silence and address in self._written_off):
            # If its sidecar is away too, the whole pod or machine has gone, as in a scale-down.
            vanished = all(self._roster.is_unreachable(engine.life) for engine in engines)
            exclusion = Exclusion.EXITED if vanished else Exclusion.FAULT
            return verdict.excluded(health.fault, exclusion), None
        if halts:
            paused = verdict.excluded("it is paused", Exclusion.HALTED)
            may_answer = halts == {Halt.HALT_KEEPING} or not self._roster.has_witness(first.life)
            return (verdict, paused) if may_answer else (paused, None)
        return verdict, verdict.excluded(health.fault) if silence is Silence.LIKELY_GONE else None

    def _together(self, fit: Mapping[str, Verdict]) -> dict[str, Verdict]:
        """Gives each API its group, and excludes those that a router must not pair."""
        kinds = {a: frozenset(engine.kind for engine in self._roster.apis[a]) for a in fit}
        sides: dict[str, dict[Kinds, list[str]]] = {PREFILL: {}, DECODE: {}}
        for address, verdict in fit.items():
            sides[verdict.role].setdefault(kinds[address], []).append(address)
        groups, self.alarms = list(pairs.groups(sides[PREFILL], sides[DECODE])), {}
        if not groups and sides[DECODE] and self._may_do_without_prefillers:
            groups = [Group(pairs.name_of(k), [], apis) for k, apis in sides[DECODE].items()]
            self.alarms[Alarm.NO_PREFILLER] = NO_PREFILLER
        result = self._serve(groups, fit) if groups else {}
        return result | {a: _lonely(v, kinds[a], sides) for a, v in fit.items() if a not in result}

    def _suspect_replicas(self, fit: Mapping[str, Verdict]) -> dict[str, Verdict]:
        """They are judged as decoders with no prefiller, so their links do not count."""
        if not fit:
            return {}
        outliers = Outliers(Group("", [], list(fit)), self._evidence.suspicions())
        if not outliers.cured:
            self.alarms[Alarm.TOO_MANY_SUSPECTS] = TOO_MANY
        return {address: fit[address].excluded(why) for address, why in outliers.left_out.items()}

    def _serve(self, groups: list[Group], fit: Mapping[str, Verdict]) -> dict[str, Verdict]:
        suspicions, result = self._evidence.suspicions(), {}
        judged = [(group, Outliers(group, suspicions)) for group in groups]
        best, of_best = max(judged, key=lambda pair: _rank(*pair))
        for group, outliers in judged:
            reason = ""
            if of_best.has_working_pair and not outliers.has_working_pair:
                reason = "no pair of its group works, and another group serves"
            elif group is not best and not self._many_groups:
                reason = "the router knows no groups, and it cannot pair with the one that serves"
            elif not outliers.cured:
                self.alarms[Alarm.TOO_MANY_SUSPECTS] = TOO_MANY
            for address in *group.prefillers, *group.decoders:
                verdict = fit[address]._replace(group=group.name, prefills_too=not group.prefillers)
                why = outliers.left_out.get(address, reason or None)
                result[address] = verdict if why is None else verdict.excluded(why)
        return result


def _rank(group: Group, outliers: Outliers) -> tuple[int, bool, str]:
    """A group with no working pair gives way, but not to one of less than half its size."""
    works = outliers.has_working_pair
    return group.size * (2 if works else 1), works, group.name


def _lonely(verdict: Verdict, ours: Kinds, sides: Mapping[str, ByKinds]) -> Verdict:
    if verdict.role == PREFILL:
        other, found = "decoder", [pairs.obstacle_between(k, ours) for k in sides[DECODE]]
    else:
        other, found = "prefiller", [pairs.obstacle_between(ours, k) for k in sides[PREFILL]]
    if not found:
        return verdict.excluded(f"no {other} is up", Exclusion.ALONE)
    why = min(filter(None, found), default="those that could are in another group")
    return verdict.excluded(f"no {other} that is up can pair with it: {why}")
