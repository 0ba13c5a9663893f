"""Which loads a sidecar keeps, and how it finds one by the id that a client saw."""

import pytest

from kvlink_proto.loads import MAX_TEXT_BYTES, clip
from kvlink_proto.v1.engine_pb2 import LOAD_RESULT_FAILED, LOAD_RESULT_SLOW, LoadReport
from kvlink_proto.v1.peer_pb2 import ListLoadsHereResponse
from kvlink_sidecar.core.limits import MAX_NAME_BYTES, MAX_PEER_MESSAGE_BYTES
from kvlink_sidecar.core.loads import MAX_KEPT, MAX_LISTED, LoadBook

# What vllm-router sends as X-Request-Id, whatever the client sent.
ROUTED = (
    "___prefill_addr_10.0.0.1:8100___decode_addr_10.0.0.2:8200_19bb87f42a4747be95d5567237bff002"
)


def finds(wanted, internal_id):
    book = LoadBook("node")
    book.on_report("D", LoadReport(request_id=internal_id), 0)
    return bool(book.find(clip(wanted), 1, 0))


@pytest.mark.parametrize(
    ("wanted", "internal_id", "found"),
    [
        ("cmpl-mine", "cmpl-mine-0-8f3a21bc", True),
        ("mine", "2_chatcmpl-mine-8f3a21bc", True),
        ("resp_ab12", "resp_ab12_1-8f3a21bc", True),
        (f"cmpl-{ROUTED}", f"cmpl-{ROUTED}-0-8f3a21bc", True),
        (ROUTED[-32:], f"cmpl-{ROUTED}-0-8f3a21bc", True),
        ("é" * 5000, f"cmpl-{'é' * 5000}-0", True),
        ("a(b[", "cmpl-a(b[-0", True),
        ("req-1", "cmpl-req-12-0-8f3a21bc", False),
        ("ine", "cmpl-mine-0-8f3a21bc", False),
        (".*", "cmpl-mine-0-8f3a21bc", False),
    ],
)
def test_a_load_is_found_by_the_id_that_its_client_saw(wanted, internal_id, found):
    assert finds(wanted, internal_id) == found


def test_slow_loads_push_out_only_slow_ones_and_the_newest_are_listed_in_order():
    book = LoadBook("node")
    book.on_report("D", LoadReport(request_id="early", result=LOAD_RESULT_FAILED), 0)
    for at in range(1, 3 * MAX_KEPT):
        book.on_report("D", LoadReport(request_id=f"r{at}", result=LOAD_RESULT_SLOW), at)
    book.on_report("D", LoadReport(request_id="newer release", result=99), now := 3 * MAX_KEPT)
    assert [load.age_seconds for load in book.find("early", 9, now)] == [now]
    assert [len(book.find(f"r{2 * MAX_KEPT + n}", 9, now)) for n in (-1, 0)] == [0, 1]
    assert [load.age_seconds for load in book.find("", 3, now)] == [2, 1, 0]


def test_the_longest_listing_fits_in_a_message():
    book, long = LoadBook("n" * MAX_NAME_BYTES), "😀" * 10_000
    for number in range(2 * MAX_LISTED):
        report = LoadReport(request_id=long, prefiller=long, cause=long, result=number % 4)
        book.on_report(long, report, 0)
    answer = ListLoadsHereResponse(loads=book.find("", 1 << 31, 1))
    assert (len(answer.loads), len(answer.loads[0].cause.encode())) == (MAX_LISTED, MAX_TEXT_BYTES)
    assert answer.ByteSize() < MAX_PEER_MESSAGE_BYTES


def test_half_a_surrogate_pair_becomes_text():
    assert clip("a\ud800") == r"a\ud800"
