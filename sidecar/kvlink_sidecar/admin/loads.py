"""Gathers the loads that did not go well, from this node or from every node."""

import asyncio
import time

from kvlink_proto.v1.admin_pb2 import ListLoadsRequest, ListLoadsResponse, LoadInfo
from kvlink_proto.v1.peer_pb2 import ListLoadsHereRequest
from kvlink_sidecar.core.loads import MAX_LISTED
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor.survey import TIMEOUT, Survey
from kvlink_sidecar.rpc.peer_client import Unreachable

FEWEST_A_NODE = 20


async def gather(node: Node, survey: Survey, request: ListLoadsRequest) -> ListLoadsResponse:
    """Every member is asked, since a node keeps its loads after their engine has exited."""
    members = node.gossip.members
    others = {name: members.by_name[name].record.address for name in members.live if request.all}
    limit = max(FEWEST_A_NODE, MAX_LISTED // (len(others) + 1))
    loads, silent = node.loads.find(request.request_id, limit, time.monotonic()), {}
    for engine in node.directory.engines.values() if request.all else ():
        home, profile = engine.scheduler_node, engine.entry.profile
        if (profile.reads or profile.fetches) and home != node.name and home not in others:
            silent[home] = "it is dead, or has left"

    async def ask(name: str, address: str) -> list[LoadInfo]:
        sent = ListLoadsHereRequest(request_id=request.request_id, limit=limit, node=name)
        try:
            async with survey.connection(address) as peer:
                return list(await peer.list_loads(sent, TIMEOUT))
        except Unreachable as error:
            silent[name] = str(error)
        return []

    for answer in await asyncio.gather(*(ask(*other) for other in others.items())):
        loads += answer
    loads.sort(key=lambda load: -load.age_seconds)
    return ListLoadsResponse(loads=loads[-MAX_LISTED:], silent=silent)
