"""How the sidecar of 0.1.0 spells `no_links` and `for_drain` in an InspectRequest."""

from kvlink_proto.v1.peer_pb2 import InspectRequest

_NO_ENGINE = "\0"


def from_wire(request: InspectRequest) -> InspectRequest:
    if request.engine_id != _NO_ENGINE:
        return request
    return InspectRequest(
        call_back=request.call_back, no_links=True, for_drain=not request.no_links
    )
