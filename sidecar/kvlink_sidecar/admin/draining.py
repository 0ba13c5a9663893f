"""Gathers how far the engines that drain are."""

import asyncio
import time
from collections.abc import Mapping

from kvlink_proto.v1.admin_pb2 import DrainProgress
from kvlink_proto.v1.engine_pb2 import Activity
from kvlink_proto.v1.record_pb2 import EngineEntry, Role
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor.survey import FOR_DRAIN, Survey

# A feed that has lost its sidecar calls again within this time.
FEEDS_RETURN = 1.0


class Draining:
    def __init__(self, node: Node, survey: Survey) -> None:
        self._node = node
        self._survey = survey
        self._started = time.monotonic()

    async def progress(self, marked: Mapping[str, bool]) -> list[DrainProgress]:
        await asyncio.sleep(self._started + FEEDS_RETURN - time.monotonic())
        homes = {engine_id: self._node.schedulers_of(engine_id) for engine_id in marked}
        entries = {engine_id: self._entry(lives) for engine_id, lives in homes.items()}
        behind = {engine_id: self._behind(entry) for engine_id, entry in entries.items()}
        nodes = {n for lives in (*homes.values(), *behind.values()) for n in (lives or {}).values()}
        answers, feeds = await self._survey.ask_with_feeds(nodes)
        counts = {key: count for answer in answers.values() for key, count in answer.leases.items()}
        activity = {key: a for answer in answers.values() for key, a in answer.activity.items()}
        rows = []
        prefillers: dict[str, dict[str, Activity]] = {}  # By the decoders' address.
        for engine_id, lives in sorted(homes.items()):
            address, role = entries[engine_id].http_address, entries[engine_id].profile.role
            rows.append(row := DrainProgress(engine_id=engine_id, marked=marked[engine_id]))
            if lives is None:
                continue
            if role != Role.ROLE_KV_BOTH and feeds.answer_for(address):
                row.fed, lives = True, lives | behind[engine_id]
                row.waits_for = feeds.own_traffic(address, [activity.get(life) for life in lives])
                if not row.waits_for and role == Role.ROLE_KV_CONSUMER:
                    if address not in prefillers:
                        prefillers[address] = await self._prefillers(entries[engine_id])
                    row.waits_for = feeds.coming_traffic(address, prefillers[address])
            if lives.keys() <= counts.keys():
                row.leases = sum(counts[life] for life in lives)
        return rows

    def _entry(self, lives: Mapping[str, str] | None) -> EngineEntry:
        engines = self._node.directory.engines
        return next((engines[life].entry for life in lives or () if life in engines), EngineEntry())

    def _behind(self, entry: EngineEntry) -> dict[str, str]:
        """The data-parallel ranks that share its API, each with the node of its scheduler."""
        return {
            life: engine.scheduler_node
            for life, engine in self._node.directory.engines.items()
            if engine.vouched_for and engine.entry.http_address == entry.http_address != ""
        }

    async def _prefillers(self, decoder: EngineEntry) -> dict[str, Activity]:
        """Those that its routers may use, and that answer."""
        engines = {
            life: engine
            for life, engine in self._node.directory.engines.items()
            if engine.entry.http_address
            and engine.entry.profile.role == Role.ROLE_KV_PRODUCER
            and engine.entry.profile.pool == decoder.profile.pool
            and engine.entry.served_model == decoder.served_model
        }
        answers, _ = await self._survey.ask({e.scheduler_node for e in engines.values()}, FOR_DRAIN)
        return {
            engines[life].entry.engine_id: activity
            for answer in answers.values()
            for life, activity in answer.activity.items()
            if life in engines
        }
