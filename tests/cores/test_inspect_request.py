import pytest

from kvlink_proto.v1.peer_pb2 import InspectRequest
from kvlink_sidecar.doctor.survey import FOR_DRAIN, NO_LINKS
from kvlink_sidecar.rpc.compat import from_wire

CALL_BACK = InspectRequest(no_links=True, call_back="a")


@pytest.mark.parametrize("asked", [FOR_DRAIN, NO_LINKS, CALL_BACK, InspectRequest(engine_id="P")])
def test_a_request_keeps_its_meaning(asked):
    assert from_wire(asked) == asked


def test_the_previous_release_is_understood():
    assert from_wire(InspectRequest(engine_id="\0")) == FOR_DRAIN
    assert from_wire(InspectRequest(engine_id="\0", no_links=True)) == NO_LINKS
    assert from_wire(InspectRequest(engine_id="\0", no_links=True, call_back="a")) == CALL_BACK
