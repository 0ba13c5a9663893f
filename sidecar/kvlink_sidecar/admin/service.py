"""What the `kvlink` tool calls."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kvlink_proto.metrics import LEASE_RELEASES, PREFIX_TOKENS, PROMPT_TOKENS, READS
from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceServicer
from kvlink_sidecar.admin import loads
from kvlink_sidecar.admin.draining import Draining
from kvlink_sidecar.admin.measuring import Measuring
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.core.pulses import HUNG_AFTER
from kvlink_sidecar.doctor.examiner import Doctor
from kvlink_sidecar.doctor.survey import Survey
from kvlink_sidecar.feeds.reports import why_not_offered
from kvlink_sidecar.observe import listings


@dataclass(eq=False)
class AdminService(AdminServiceServicer):
    node: Node
    wake: Callable[[], None]
    survey: Survey
    doctor: Doctor
    measuring: Measuring
    draining: Draining
    about: admin.GetStatusResponse

    async def GetStatus(self, request: object, context: object) -> admin.GetStatusResponse:
        status = admin.GetStatusResponse(joined=self.node.gossip.joined)
        status.MergeFrom(self.about)
        for listing, counts in listings.census(self.node).items():
            getattr(status, listing).update(counts)
        status.reads.update(self.node.totals.by_label(READS.name))
        status.releases.update(self.node.totals.by_label(LEASE_RELEASES.name))
        status.prompt_tokens.update(self.node.totals.by_label(PROMPT_TOKENS.name))
        status.prefix_tokens.update(self.node.totals.by_label(PREFIX_TOKENS.name))
        status.feeds.extend(listings.feeds(self.node))
        status.feed_nodes.extend(sorted(self.node.feeds.hosts))
        return status

    async def ListNodes(self, request: object, context: object) -> admin.ListNodesResponse:
        return admin.ListNodesResponse(nodes=listings.nodes(self.node))

    async def ListEngines(
        self, request: admin.ListEnginesRequest, context: object
    ) -> admin.ListEnginesResponse:
        rows = listings.engines(self.node)
        if request.offers:
            _, feeds = await self.survey.ask_with_feeds(set())
            for row in rows:
                row.reason = why_not_offered(row, feeds)
                row.offered = not row.reason
        hung = {
            engine.engine_id: fault
            for session, engine in self.node.agents.schedulers.items()
            if (fault := self.node.pulses.fault(session, HUNG_AFTER))
        }
        entries = (e.entry for e in self.node.directory.engines.values() if e.vouched_for)
        halted = {entry.engine_id: entry.halt for entry in entries if entry.halt}
        return admin.ListEnginesResponse(engines=rows, hung=hung, halted=halted)

    async def ListAgents(self, request: object, context: object) -> admin.ListAgentsResponse:
        return admin.ListAgentsResponse(agents=listings.agents(self.node))

    async def ListLinks(
        self, request: admin.ListLinksRequest, context: object
    ) -> admin.ListLinksResponse:
        if request.all:
            return await self.survey.links(request.engine_id)
        return admin.ListLinksResponse(links=listings.links(self.node, request.engine_id))

    async def ListLeases(self, request: object, context: object) -> admin.ListLeasesResponse:
        return admin.ListLeasesResponse(leases=listings.leases(self.node))

    async def ListLoads(
        self, request: admin.ListLoadsRequest, context: object
    ) -> admin.ListLoadsResponse:
        return await loads.gather(self.node, self.survey, request)

    async def ListEvents(
        self, request: admin.ListEventsRequest, context: object
    ) -> admin.ListEventsResponse:
        to_wall_clock = time.time() - time.monotonic()
        rows = listings.events(self.node, request.all, to_wall_clock)
        return admin.ListEventsResponse(events=rows)

    async def Drain(self, request: admin.DrainRequest, context: object) -> admin.DrainResponse:
        return await self.draining.anywhere(request)

    async def Feed(self, request: admin.FeedRequest, context: object) -> admin.FeedResponse:
        node = self.node
        node.feeds.on_report(request.report, time.monotonic())
        if not node.gossip.record.has_feed:
            self.wake()
        if request.revision == node.revision or not node.gossip.joined:
            return admin.FeedResponse(revision=request.revision)
        return admin.FeedResponse(revision=node.revision, fleet=listings.fleet(node))

    async def Measure(
        self, request: admin.MeasureRequest, context: object
    ) -> admin.MeasureResponse:
        return await self.measuring.anywhere(request)

    async def Diagnose(
        self, request: admin.DiagnoseRequest, context: object
    ) -> admin.DiagnoseResponse:
        if request.decoder or request.prefiller:
            found = await self.doctor.check_pair(request.decoder, request.prefiller)
        elif request.all:
            found = await self.doctor.check_fleet(request.expiry_days)
        else:
            found = await self.doctor.check_node(request.expiry_days)
        return admin.DiagnoseResponse(findings=found)
