"""Drains engines, on whichever nodes they are, and gathers how far they have come."""

import asyncio
import time
from collections.abc import Callable, Mapping

from kvlink_proto import whole_id
from kvlink_proto.v1.admin_pb2 import ENGINE_STATE_READY, DrainProgress, DrainRequest, DrainResponse
from kvlink_proto.v1.engine_pb2 import Activity
from kvlink_proto.v1.record_pb2 import AGENT_STATE_DRAINING, EngineEntry, Role
from kvlink_sidecar.admin.vanished import Vanished
from kvlink_sidecar.core.directory import Engine
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor.survey import FOR_DRAIN, Survey
from kvlink_sidecar.feeds.reports import FeedReports, hangs
from kvlink_sidecar.rpc.peer_client import Unreachable

# A feed that has lost its sidecar calls again within this time.
FEEDS_RETURN = 1.0
NODE_TIMEOUT = 10.0  # That node asks others in its turn.
_ROLES = {
    Role.ROLE_KV_PRODUCER: "prefiller",
    Role.ROLE_KV_CONSUMER: "decoder",
    Role.ROLE_REPLICA: "replica",
}


class Draining:
    def __init__(self, node: Node, wake: Callable[[], None], survey: Survey) -> None:
        self._node = node
        self._wake = wake
        self._survey = survey
        self._vanished = Vanished()
        self._started = time.monotonic()

    async def anywhere(self, request: DrainRequest) -> DrainResponse:
        await asyncio.sleep(self._started + FEEDS_RETURN - time.monotonic())
        here, engines = self._node.name, self._named(request)
        if request.preview:
            return DrainResponse(last=self._last_of_their_roles(engines))
        nodes = {here}
        if not any(here in engine.nodes for engine in engines):
            nodes |= {engine.scheduler_node for engine in engines}
            if len({engine.entry.engine_id for engine in engines}) < len(engines):
                cause = f"several engines have the id {request.engine_id!r}"
                return DrainResponse(failure=f"{cause}: run this on the node of one of them")
        if request.undo and request.engine_id:  # Any one of its processes keeps an engine draining.
            nodes |= {node for e in engines for node in e.nodes if self._drains_on(node, e)}
        whole = DrainResponse()
        for answer in await asyncio.gather(*(self._on(node, request) for node in sorted(nodes))):
            whole.MergeFrom(answer)
        # Two nodes may answer for one engine, and one that has not taken the order counts.
        rows = {row.engine_id: row for row in sorted(whole.engines, key=lambda r: not r.marked)}
        return DrainResponse(engines=rows.values(), silent=whole.silent, failure=whole.failure)

    async def here(self, request: DrainRequest) -> DrainResponse:
        await asyncio.sleep(self._started + FEEDS_RETURN - time.monotonic())
        marked = self._node.drain(request.engine_id, not request.undo, request.run)
        self._wake()
        return DrainResponse(engines=await self._progress(marked, request.run) if marked else ())

    async def _on(self, node: str, request: DrainRequest) -> DrainResponse:
        if node == self._node.name:
            return await self.here(request)
        try:
            async with self._survey.connection(self._node.address_of(node) or "") as peer:
                return await peer.drain(request, node, NODE_TIMEOUT)
        except Unreachable as error:
            return DrainResponse(silent={node: str(error)})

    def _named(self, request: DrainRequest) -> list[Engine]:
        """Those with a process here. If there is none, those elsewhere."""
        directory = self._node.directory
        ids = {engine.entry.engine_id for engine in directory.engines.values()}
        meant = (id_ for id_ in ids if request.engine_id in ("", id_, whole_id(id_)))
        engines = [engine for id_ in meant for engine in directory.named(id_)]
        local = [engine for engine in engines if self._node.name in engine.nodes]
        return engines if request.anywhere and request.engine_id and not local else local

    def _drains_on(self, node: str, engine: Engine) -> bool:
        member = self._node.gossip.members.by_name.get(node)
        return (node == engine.scheduler_node and engine.entry.draining) or any(
            worker.state == AGENT_STATE_DRAINING and worker.payload_hash in engine.homes
            for worker in (member.record.workers if member else ())
        )

    def _last_of_their_roles(self, leaving: list[Engine]) -> dict[str, str]:
        apis = {engine.entry.http_address for engine in leaving} - {""}
        staying = {
            _service(engine.entry)
            for engine in self._node.directory.engines.values()
            if engine.state == ENGINE_STATE_READY
            and engine.entry.http_address not in apis
            and engine not in leaving
        }
        return {
            entry.engine_id: _ROLES.get(entry.profile.role, "engine")
            for entry in (e.entry for e in leaving if e.state == ENGINE_STATE_READY)
            if _service(entry) not in staying
        }

    async def _progress(self, marked: Mapping[str, bool], run: str) -> list[DrainProgress]:
        homes = {engine_id: self._node.schedulers_of(engine_id, run) for engine_id in marked}
        entries = {engine_id: self._entry(lives) for engine_id, lives in homes.items()}
        behind = {engine_id: self._behind(entry) for engine_id, entry in entries.items()}
        nodes = {n for lives in (*homes.values(), *behind.values()) for n in (lives or {}).values()}
        answers, feeds = await self._survey.ask_with_feeds(nodes)
        gone = self._vanished.among(feeds.silent, self._node.gossip.members.by_name)
        feeds = FeedReports(feeds.reports, [node for node in feeds.silent if node not in gone])
        counts = {key: count for answer in answers.values() for key, count in answer.leases.items()}
        activity = {key: a for answer in answers.values() for key, a in answer.activity.items()}
        rows = []
        prefillers: dict[tuple[str, str, int], dict[str, Activity | None]] = {}
        for engine_id, lives in sorted(homes.items()):
            entry = entries[engine_id]
            address, role = entry.http_address, entry.profile.role
            rows.append(row := DrainProgress(engine_id=engine_id, marked=marked[engine_id]))
            if lives is None:
                continue
            row.fed = role != Role.ROLE_KV_BOTH and feeds.answer_for(address)
            if row.fed:
                lives |= behind[engine_id]
            ranks = [activity.get(life) for life in lives]
            routers = feeds if row.fed else FeedReports((), ())
            row.hung = any(rank is not None and hangs(rank) for rank in ranks)
            row.waits_for = routers.own_traffic(address, ranks) if ranks else ""
            if not row.waits_for and role == Role.ROLE_KV_CONSUMER:
                if (service := _service(entry, Role.ROLE_KV_PRODUCER)) not in prefillers:
                    prefillers[service] = await self._prefillers(service, feeds)
                row.waits_for = routers.coming_traffic(address, ranks, prefillers[service])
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

    async def _prefillers(
        self, service: tuple[str, str, int], feeds: FeedReports
    ) -> dict[str, Activity | None]:
        """Those that answer, and with None those that do not but may be serving a router."""
        engines = {
            life: engine
            for life, engine in self._node.directory.engines.items()
            if _service(engine.entry, Role.ROLE_KV_PRODUCER) == service
            and engine.entry.profile.role != Role.ROLE_REPLICA
        }
        serving = {life: engine for life, engine in engines.items() if engine.entry.profile.serves}
        # Once the last prefiller is out, feeds offer the decoders in its place.
        if any(e.state == ENGINE_STATE_READY and not e.entry.halt for e in serving.values()):
            engines = serving
        answers, _ = await self._survey.ask({e.scheduler_node for e in engines.values()}, FOR_DRAIN)
        heard = {life: a for answer in answers.values() for life, a in answer.activity.items()}
        return {
            engine.entry.engine_id: heard.get(life)
            for life, engine in sorted(engines.items(), key=lambda item: item[0] in heard)
            if life in heard or feeds.used_lately(engine.entry.http_address)
        }


def _service(entry: EngineEntry, role: int = 0) -> tuple[str, str, int]:
    """Equal for engines that can stand in for each other behind a router."""
    return entry.served_model, entry.profile.pool, role or entry.profile.role
