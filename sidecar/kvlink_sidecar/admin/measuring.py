"""Has a link's workers measure it, one after another, so that none takes from another's figure."""

import asyncio
import secrets

from kvlink_proto.v1.admin_pb2 import MeasureRequest, MeasureResponse
from kvlink_proto.v1.engine_pb2 import AttachResponse, Measure
from kvlink_sidecar.core.planner import READY, PlannedLink
from kvlink_sidecar.doctor.survey import Survey
from kvlink_sidecar.observe import listings
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.rpc.runtime import Runtime

WORKER_TIMEOUT = 20.0
NODE_TIMEOUT = 240.0
_NO_LINK = "they have no link: `kvlink doctor DECODER PREFILLER` says why"


class Measuring:
    def __init__(self, runtime: Runtime, survey: Survey) -> None:
        self._runtime = runtime
        self._node = runtime.node
        self._survey = survey
        self._turn = asyncio.Lock()

    async def anywhere(self, request: MeasureRequest) -> MeasureResponse:
        directory, answers = self._node.directory, []
        for name in request.decoder, request.prefiller:
            if not directory.named(name):
                return MeasureResponse(failure=f"no engine {name!r} has started")
        for node in sorted(set(directory.named(request.decoder)[-1].homes.values())):
            answers.append(answer := await self._on(node, request))
            if answer.failure:
                return answer
        links = listings.worst_of_each_pair(answer.link for answer in answers)
        return MeasureResponse(link=links[0]) if links else MeasureResponse(failure=_NO_LINK)

    async def here(self, request: MeasureRequest) -> MeasureResponse:
        async with self._turn:
            workers = [
                (reader.session, incarnation, link)
                for reader in self._node.planner.readers.values()
                for incarnation, link in (reader.links | reader.incompatible).items()
                if (reader.engine_id, link.engine_id) == (request.decoder, request.prefiller)
            ]
            failure = "" if workers else _NO_LINK
            for worker in workers:
                failure = failure or await self._order(*worker)
        rows = listings.links(self._node, request.decoder)
        row = next((row for row in rows if row.prefiller == request.prefiller), None)
        return MeasureResponse(link=row, failure=failure)

    async def _on(self, node: str, request: MeasureRequest) -> MeasureResponse:
        if node == self._node.name:
            return await self.here(request)
        try:
            async with self._survey.connection(self._node.address_of(node) or "") as peer:
                return await peer.measure(request, NODE_TIMEOUT)
        except Unreachable as error:
            return MeasureResponse(failure=f"node {node!r} does not answer: {error}")

    async def _order(self, session: str, incarnation: str, link: PlannedLink) -> str:
        """Returns why it failed, if it did."""
        if link.state != READY or (orders := self._runtime.sessions.get(session)) is None:
            return f"the link is not ready: {link.reason or 'it is being made'}"
        order = Measure(incarnation=incarnation, id=secrets.token_hex(8))
        orders.put(AttachResponse(measure=order))
        try:
            ended = self._runtime.until(lambda: link.measured.id == order.id)
            await asyncio.wait_for(ended, WORKER_TIMEOUT)
        except TimeoutError:
            return "the reader's worker does not answer"
        return link.measured.failure
