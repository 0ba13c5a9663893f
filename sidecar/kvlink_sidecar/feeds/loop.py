"""A feed's process: it asks its sidecar, lets the core decide, and tells its router."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping

import aiohttp
import grpc

from kvlink_proto.channels import CHANNEL_OPTIONS, socket_target
from kvlink_proto.v1.admin_pb2 import FeedRequest, FeedResponse
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_proto.v1.serving_pb2 import FeedReport, Fleet
from kvlink_sidecar.feeds.health import HealthWatch
from kvlink_sidecar.feeds.router import Router, RouterError, Turn
from kvlink_sidecar.feeds.serving.choice import ServingSet
from kvlink_sidecar.feeds.serving.roster import RESTART_TAKES
from kvlink_sidecar.feeds.serving.scope import Scope
from kvlink_sidecar.feeds.serving.terms import REPLICA, Alarm, Exclusion, Health, Verdict

log = logging.getLogger(__name__)

BEAT = 0.2
ENGINES_A_BEAT = 400  # After news of a larger fleet, the feed lets some beats pass.
SIDECAR_TIMEOUT = 2.0
# For the first health checks, where the router is about to forget what the last feed told it.
START_PATIENCE = 1.0
ROUTER_PATIENCE = 4.0  # For a router that restarts.
_ANY_REVISION = 1  # No sidecar's, so the next answer has the fleet.


class Feed:
    def __init__(self, socket: str, router: Router, scope: Scope) -> None:
        self._socket = socket
        self._router = router
        self._scope = scope
        self._set = ServingSet(router.knows_groups, router.schemes, router.unusable_roles)
        self._report = FeedReport(id=secrets.token_hex(6), router=router.name)
        self._revision = 0
        self._verdicts: Mapping[str, Verdict] = {}
        self._last_routed: dict[str, float] = {}
        self._warnings: dict[str, bool] = {}  # With whether each is a fault.
        self._alarms: dict[Alarm, str] = {}
        self._faulty_since: dict[str | Alarm, float] = {}
        self._unreachable: set[str] = set()
        self._serving = False
        self._young_until = time.monotonic() + RESTART_TAKES
        self._sidecar_away = False
        self._router_fault = ""

    async def run(self, session: aiohttp.ClientSession) -> None:
        async with asyncio.TaskGroup() as tasks:
            paths = self._router.health_paths
            health = HealthWatch(session, tasks, self._set.on_health, paths, self._model_to_confirm)
            tasks.create_task(self._follow_sidecar(health))
            await self._first_health(health)
            while True:
                self._watch(health)
                await self._take_turn(health)
                await _beat(BEAT / 2)

    async def _first_health(self, health: HealthWatch) -> None:
        """Telling the router before each API's health is known would remove healthy engines."""
        while not self._revision:
            await _beat(BEAT / 2)
        deadline = time.monotonic() + START_PATIENCE
        while unknown := self._set.apis().keys() - health.latest.keys():
            if self._router.forgets and time.monotonic() >= deadline:
                for address in unknown:
                    self._set.on_health(address, Health("its /health has not answered yet"))
                return
            await _beat(BEAT / 2)

    def _model_to_confirm(self, address: str) -> str:
        chosen = self._scope.chosen
        return chosen[0] if chosen and self._set.has_restarted(address) else ""

    def _watch(self, health: HealthWatch) -> None:
        health.watch({**self._router.strays(), **self._set.apis()})

    async def _follow_sidecar(self, health: HealthWatch) -> None:
        path = self._socket
        async with grpc.aio.insecure_channel(socket_target(path), CHANNEL_OPTIONS) as channel:
            call = AdminServiceStub(channel).Feed
            while True:
                request, away = FeedRequest(report=self._report, revision=self._revision), False
                try:
                    answer: FeedResponse = await call(request, timeout=SIDECAR_TIMEOUT)  # type: ignore[misc]
                except grpc.aio.AioRpcError:
                    away = True
                    self._set.on_sidecar_away()
                    self._watch(health)
                    self._revision = self._revision and _ANY_REVISION
                else:
                    if answer.HasField("fleet"):
                        self._revision = answer.revision
                        self._on_fleet(answer.fleet)
                        self._watch(health)
                        self._ask_the_unreachable(answer.fleet, health)
                if away and not self._sidecar_away:
                    log.warning("the sidecar at %s does not answer: keeping the last set", path)
                elif self._sidecar_away and not away:
                    log.info("the sidecar answers again")
                self._sidecar_away = away
                if not away:
                    await asyncio.sleep(len(answer.fleet.engines) // ENGINES_A_BEAT * BEAT)
                await _beat(0)

    def _ask_the_unreachable(self, fleet: Fleet, health: HealthWatch) -> None:
        """When a sidecar goes away, only the API can tell whether its node has gone too."""
        known = self._unreachable
        self._unreachable = {c.entry.http_address for c in fleet.engines if not c.vouched_for}
        health.ask_soon(self._unreachable - known)

    def _on_fleet(self, fleet: Fleet) -> None:
        chosen = self._scope.chosen
        candidates, warnings = self._scope.select(fleet.engines, self._serving)
        if self._scope.chosen and self._scope.chosen != chosen:
            log.info("serving model %r in pool %r", *self._scope.chosen)
            self._set.on_other_model()
        for warning in sorted(warnings.keys() - self._warnings.keys()):
            log.warning("%s", warning)
        self._warnings = warnings
        self._set.on_fleet(candidates, fleet.retired, fleet.troubles)

    async def _take_turn(self, health: HealthWatch) -> None:
        verdicts = self._set.decide(time.monotonic())
        self._log_changes(verdicts)
        self._verdicts, fault = verdicts, ""
        turn = Turn(verdicts, health.latest, repr(self._scope.chosen), self._sidecar_away)
        served, self._serving = self._serving, bool(turn.offered)
        if served and not self._serving:  # Another model may have taken this one's place.
            self._revision = _ANY_REVISION
        try:
            await self._router.tell(turn)
        except RouterError as error:
            fault = str(error)
        if fault and fault != self._router_fault:
            log.warning("cannot tell %s, and will keep trying: %s", self._router.name, fault)
        elif self._router_fault and not fault:
            log.info("%s has been told", self._router.name)
        self._router_fault = fault
        self._write_report(time.monotonic())

    def _log_changes(self, verdicts: Mapping[str, Verdict]) -> None:
        for address in sorted(a for a, v in verdicts.items() if v != self._verdicts.get(a)):
            verdict = verdicts[address]
            offered = "offered as a" if verdict.role == REPLICA else "offered to"
            state = "not offered:" if verdict.exclusion else offered
            detail = verdict.reason if verdict.exclusion else " and ".join(verdict.roles)
            log.info("%s at %s is %s %s", verdict.name, address, state, detail)
        for alarm in self._set.alarms.keys() - self._alarms.keys():
            log.warning("%s", self._set.alarms[alarm])
        self._alarms = self._set.alarms

    def _write_report(self, now: float) -> None:
        self._last_routed = {
            address: now if self._router.may_use(address) else self._last_routed.get(address, now)
            for address in self._verdicts
        }
        self._report.ClearField("engines")
        self._young_until *= not self._serving
        self._report.decided, self._report.young = True, now < self._young_until
        for address, verdict in self._verdicts.items():
            standing = self._report.engines[address]
            standing.reason, standing.draining = verdict.reason, verdict.draining
            standing.role = verdict.role
            standing.unrouted_seconds = now - self._last_routed[address]
        faults = self._faults()
        self._faulty_since = {subject: self._faulty_since.get(subject, now) for subject in faults}
        self._report.ClearField("snags")
        for subject, cause in faults.items():
            age = now - self._faulty_since[subject]
            urgent = subject is Alarm.NO_PREFILLER or (
                subject == "router" and age > ROUTER_PATIENCE
            )
            self._report.snags.add(cause=cause, seconds=age, urgent=urgent)

    def _faults(self) -> dict[str | Alarm, str]:
        """By subject, so that a fault keeps its age when its wording changes."""
        faults: dict[str | Alarm, str] = {}
        faults.update(self._alarms.items())
        faults.update((text, text) for text, is_fault in sorted(self._warnings.items()) if is_fault)
        if self._router_fault:
            faults["router"] = f"it cannot tell the router: {self._router_fault}"
        for address, verdict in self._verdicts.items():
            if verdict.exclusion is Exclusion.FAULT and not verdict.draining:
                faults[address] = f"{verdict.name} is not offered: {verdict.reason}"
        return faults


async def _beat(phase: float) -> None:
    """On the wall clock, so that two feeds for one router learn and act together."""
    await asyncio.sleep(BEAT - (time.time() - phase + 0.005) % BEAT + 0.005)
