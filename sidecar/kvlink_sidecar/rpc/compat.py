"""How the sidecar of commit bc00627 spells `no_links` and `for_drain` in an InspectRequest."""

from kvlink_proto.v1.peer_pb2 import InspectRequest

_NO_ENGINE = "\0"


def to_wire(request: InspectRequest) -> InspectRequest:
    if request.for_drain:
        # That release compares the whole request, so even a field that it does not know must go.
        return InspectRequest(engine_id=_NO_ENGINE)
    if request.no_links:
        return InspectRequest(engine_id=_NO_ENGINE, call_back=request.call_back, no_links=True)
    return request


def from_wire(request: InspectRequest) -> InspectRequest:
    if request.engine_id != _NO_ENGINE:
        return request
    for_drain = not (request.no_links or request.call_back)
    return InspectRequest(call_back=request.call_back, no_links=True, for_drain=for_drain)
