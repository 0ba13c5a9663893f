"""Engines that are up and do no good, as a node with no I/O sees them."""

import pytest

from kvlink_proto.metrics import LEASE_RELEASES, READS, WITHOUT_PARAMS
from kvlink_proto.v1.admin_pb2 import SEVERITY_FAULT
from kvlink_proto.v1.engine_pb2 import Activity, Series, Totals
from kvlink_proto.v1.serving_pb2 import FeedReport, Snag, Standing
from kvlink_sidecar.doctor import usefulness
from kvlink_sidecar.feeds.serving.terms import NO_PREFILLER
from rig.nodes import Host
from rig.records import BOTH, CONSUMER, PRODUCER

OTHER_MODEL, EAST = {"model": "other"}, {"pool": "east"}


def said(host, now=0):
    host.node.advance(now)
    kinds = usefulness.of_engines, usefulness.of_loads, usefulness.of_feeds
    found = (finding for kind in kinds for finding in kind(host.node, now))
    return [(f.check, f.severity == SEVERITY_FAULT, f.cause) for f in found]


def faults(host, now=0):
    return [check for check, is_fault, _ in said(host, now) if is_fault]


def fleet(*roles):
    host = Host()
    for number, role in enumerate(roles):
        host.start(f"E{number}", role)
    return host


def count(host, now=0, causes=None, bare=0, **reads):
    series = [Series(metric=READS.name, labels=[result], values=[n]) for result, n in reads.items()]
    series.append(Series(metric=WITHOUT_PARAMS.name, values=[bare]))
    host.tell("E0 scheduler", now, totals=Totals(series=series, causes=causes))


@pytest.mark.parametrize(
    ("prefiller", "why"),
    [
        (PRODUCER | EAST, "pool differs"),
        (PRODUCER | OTHER_MODEL, "model differs, and so do the weights"),
    ],
)
def test_a_decoder_and_a_prefiller_that_are_both_left_over(prefiller, why):
    host = fleet(CONSUMER, prefiller)
    (_, _, decoders), (_, _, prefillers) = said(host)
    assert faults(host) == ["unpaired"] * 2
    assert decoders.startswith(
        f"the decoder 'E0' has no link, although the prefiller 'E1' is up: {why}"
    )
    assert prefillers.startswith("the prefiller 'E1' has no link, although the decoder 'E0' is up")

    host.attach_worker("starting")  # It may be the mate of one.
    assert faults(host) == []


@pytest.mark.parametrize(
    "roles",
    [
        [CONSUMER],
        [PRODUCER],
        [PRODUCER, PRODUCER | OTHER_MODEL],
        [CONSUMER | OTHER_MODEL, CONSUMER, PRODUCER],
    ],
)
def test_an_engine_that_may_only_be_early_is_a_fault_after_ten_minutes(roles):
    host = fleet(*roles)
    assert faults(host, 600) == []
    assert set(faults(host, 601)) == {"unpaired"}


def test_or_as_soon_as_it_is_asked_to_load():
    count(host := fleet(CONSUMER), failed=1)
    assert said(host) == [
        ("unpaired", True, "the decoder 'E0' has no link, as no prefiller is known here")
    ]


@pytest.mark.parametrize(
    "roles",
    [
        [CONSUMER, PRODUCER, CONSUMER | OTHER_MODEL, PRODUCER | OTHER_MODEL],
        [CONSUMER, PRODUCER, CONSUMER | EAST, PRODUCER | EAST],
        [BOTH, BOTH],
    ],
)
def test_whole_fleets_have_nothing_to_hear(roles):
    assert said(fleet(*roles), 10_000) == []


def test_an_engine_with_stock_peers_needs_no_mate_in_the_cluster():
    host = fleet(CONSUMER)
    host.node.agents.schedulers["E0 scheduler"].stock_peers = True
    assert said(host, 10_000) == []


def test_failed_loads_count_when_they_are_more_than_two_and_than_one_in_twenty():
    count(host := fleet(CONSUMER, PRODUCER), ok=0)
    count(host, stale=2)
    assert faults(host) == []
    count(host, stale=3, refused=1, causes={"stale": "it was late", "refused": "other"})
    ((_, _, cause),) = said(host)
    assert cause.startswith("4 of 4 loads came to nothing in the last 10 minutes")
    assert cause.endswith("counted as stale: it was late")
    assert faults(host, 600) == []
    count(host, stale=3, refused=1, ok=76)
    assert faults(host) == []


def test_a_decoder_that_is_never_given_params():
    count(host := fleet(CONSUMER, PRODUCER), bare=20)
    assert faults(host) == []
    count(host, bare=21)
    assert faults(host) == ["bypassed"]
    count(host, bare=1000, ok=1)  # A router may send short prompts straight to it.
    assert faults(host) == []


def test_a_hung_engine_shows_with_no_feed_and_a_long_step_does_not():
    host = fleet(CONSUMER, PRODUCER)
    asked = []
    for now in range(1, 13):
        assert faults(host, now) == []
        host.node.tick(now)
        asked += [(now, session) for session, _ in host.orders("pulse", now)]
        host.tell("E1 scheduler", now, activity=Activity())
        for name in "E0", "E1":
            host.tell(f"{name} worker", now, roll_call=1)
    assert asked == [(now, f"E{n} scheduler") for now in (3, 6, 9, 12) for n in (0, 1)]
    assert said(host, 12) == [("hung", True, "engine 'E0' hangs: its scheduler does not answer")]
    for still, expected in (60, []), (61, ["hung"]):
        host.tell("E0 scheduler", 41, activity=Activity(still_seconds=still))
        assert faults(host, 41) == expected


def test_a_frozen_worker_shows_within_fifteen_seconds_with_no_feed():
    host = fleet(CONSUMER)
    for now in range(15):
        host.node.tick(now)
        host.tell("E0 scheduler", now, activity=Activity())
        host.node.advance(now)
    assert said(host) == [("hung", True, "engine 'E0' hangs: one of its workers does not answer")]


@pytest.mark.parametrize(
    ("expired", "ended", "is_fault"), [(3, 303, False), (2, 2, False), (7, 303, True)]
)
def test_expired_leases_count_as_a_share(expired, ended, is_fault):
    host = fleet(PRODUCER, CONSUMER)
    for counts in {}, {"expired": expired, "read": ended - expired}:
        series = [
            Series(metric=LEASE_RELEASES.name, labels=[c], values=[n]) for c, n in counts.items()
        ]
        host.tell("E0 scheduler", totals=Totals(series=series))
    assert faults(host) == ["leases"] * is_fault


def test_the_loss_of_the_last_prefiller_is_one_fault():
    (host := Host()).start("E0", CONSUMER, entry={"http_address": "api:1"})
    report = FeedReport(router="smg", decided=True, engines={"api:1": Standing(role="decode")})
    report.snags.add(cause=NO_PREFILLER, urgent=True)
    host.node.feeds.on_report(report, 0)
    count(host, bare=100)
    cause = "the feed for smg offers no prefiller, so the decoders prefill too"
    assert said(host, 700) == [("serving", True, cause)]


def test_a_feeds_report_is_advice_and_then_a_fault_as_is_the_last_feeds_end():
    host = fleet(CONSUMER, PRODUCER)
    host.node.agents.schedulers["E0 scheduler"].http_address = "api:1"
    for seconds, is_fault in (59, False), (60, True):
        report = FeedReport(router="smg", snags=[Snag(cause="it is down", seconds=seconds)])
        host.node.feeds.on_report(report, 0)
        assert said(host) == [("feed", is_fault, "the feed for smg: it is down")]
    for now in 6, 9:
        host.node.tick(now)
        assert faults(host, now) == ["feed"] * (now == 9)
    assert faults(host, 609) == []


def test_a_connectors_warnings_last_as_long_as_it_does():
    host = Host()
    host.start("D", CONSUMER, now=5, warnings=["an earlier one"])
    host.attach_scheduler("D", CONSUMER, now=500, warnings=["a key is ignored"])
    assert said(host, 605) == [("settings", False, "engine 'D': a key is ignored")]
    assert faults(host, 606) == ["unpaired"]
    host.node.on_exit("D scheduler", 606)
    assert (said(host, 606), host.node.arrivals) == ([], {})
