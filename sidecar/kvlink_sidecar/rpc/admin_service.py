"""What the `kvlink` tool calls."""

from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceServicer
from kvlink_sidecar import listings
from kvlink_sidecar.node import Node


class AdminService(AdminServiceServicer):
    def __init__(self, node: Node, about: admin.GetStatusResponse) -> None:
        self._node = node
        self._about = about

    async def GetStatus(self, request: object, context: object) -> admin.GetStatusResponse:
        status = admin.GetStatusResponse(joined=self._node.gossip.joined)
        status.MergeFrom(self._about)
        for listing, counts in listings.census(self._node).items():
            getattr(status, listing).update(counts)
        return status

    async def ListNodes(self, request: object, context: object) -> admin.ListNodesResponse:
        return admin.ListNodesResponse(nodes=listings.nodes(self._node))

    async def ListEngines(self, request: object, context: object) -> admin.ListEnginesResponse:
        return admin.ListEnginesResponse(engines=listings.engines(self._node))

    async def ListAgents(self, request: object, context: object) -> admin.ListAgentsResponse:
        return admin.ListAgentsResponse(agents=listings.agents(self._node))

    async def ListLinks(self, request: object, context: object) -> admin.ListLinksResponse:
        return admin.ListLinksResponse(links=listings.links(self._node))

    async def ListLeases(self, request: object, context: object) -> admin.ListLeasesResponse:
        return admin.ListLeasesResponse(leases=listings.leases(self._node))
