"""What a decoder's scheduler tells its sidecar of the loads that did not go well."""

from dataclasses import replace

import pytest

from kvlink_connector.load.claims import Claims
from kvlink_connector.tally import MAX_UNSENT_LOADS, Tally
from kvlink_connector.wire.messages import Timing
from kvlink_proto import word
from kvlink_proto.v1.engine_pb2 import LoadResult
from rig.cores import Outlet, checked, issued

SECOND = 10**9
PHASES = ("link_wait", SECOND), ("read", SECOND * 3 // 2), ("fence", 0)
SLOW = Timing("r", "P", PHASES, 2 * SECOND, 2_000_000, "")
QUICK = replace(SLOW, ended=2 * SECOND - 1)
BROKEN = replace(QUICK, error="why")
SPENT = "1.00 s for 2.0 MB: 0.50 s waiting for the link, 0.50 s reading"


@pytest.mark.parametrize(
    ("ranks", "failed", "aborted", "told"),
    [
        ([], False, False, None),
        ([QUICK], False, False, None),
        ([QUICK, SLOW, QUICK], False, False, ("slow", SPENT)),
        ([SLOW, BROKEN, SLOW], True, False, ("failed", "why")),
        ([BROKEN], True, True, None),
        ([SLOW], True, True, ("slow", f"{SPENT}; its request was aborted")),
    ],
)
def test_a_load_is_told_once_by_the_rank_that_fared_worst(ranks, failed, aborted, told):
    claims = Claims(outlet := Outlet())
    claims.on_timing(SLOW)  # Of no claim.
    claims.claim("r", checked(issued()))
    claims.commit("r")
    for timing in ranks:
        claims.on_timing(timing)
    if aborted:
        claims.on_finished("r", aborted)
    claims.on_loaded("r", failed)
    loads = outlet.tally.take().loads
    assert [
        (each.request_id, each.prefiller, word(LoadResult.DESCRIPTOR, each.result), each.cause)
        for each in loads
    ] == ([("r", "P", *told)] if told else [])


def test_only_the_newest_wait_for_a_sidecar_that_is_away_and_each_is_sent_once():
    tally = Tally()
    for number in range(2 * MAX_UNSENT_LOADS):
        tally.blame("refused", str(number), {"not": "\ud800"}, "why")
    loads = tally.take().loads
    assert [int(each.request_id) for each in loads] == [*range(1000, 2 * MAX_UNSENT_LOADS)]
    assert loads[0].age_seconds > 0
    assert not tally.take().loads
