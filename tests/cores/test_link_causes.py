"""From a link's cause to the doctor's remedy, whatever the reason's text says."""

import pytest

from kvlink_proto.v1 import engine_pb2 as api
from kvlink_proto.v1.admin_pb2 import LinkInfo
from kvlink_sidecar.core.planner import FAILED, INCOMPATIBLE, READY, STALLED, Fetch
from kvlink_sidecar.doctor import engines
from kvlink_sidecar.doctor.links import of_fleet, of_links, of_transports
from kvlink_sidecar.observe import listings
from rig.nodes import Host
from rig.records import CONSUMER, PRODUCER

MISLEADING = "weights differ", "cannot fetch", "weights differ: 'id:probe-2'", "kvlink_transports"


def pair(prefiller=PRODUCER):
    host = Host()
    host.start("P", prefiller)
    host.start("D", CONSUMER)
    host.node.advance(0)
    return host


def report(host, state, reason="", **fields):
    link = api.LinkReport(incarnation="P", state=state, reason=reason, **fields)
    host.tell("D worker", link=link)


def found(host):
    return [(f.check, f.remedy) for f in of_links(listings.links(host.node))]


@pytest.mark.parametrize("reason", MISLEADING)
@pytest.mark.parametrize(
    ("state", "cause", "check", "remedy"),
    [
        (FAILED, api.LINK_CAUSE_PROFILE, "incompatible", "make the two agree"),
        (INCOMPATIBLE, api.LINK_CAUSE_TRANSPORT, "incompatible", "give both workers the RDMA"),
        (FAILED, api.LINK_CAUSE_LAYOUT, "load", "vLLM does not support this pair's sizes"),
        (FAILED, api.LINK_CAUSE_NIXL, "nixl", "open the network"),
        (STALLED, api.LINK_CAUSE_NIXL, "nixl", "open the network"),
        (FAILED, api.LINK_CAUSE_UNSPECIFIED, "load", "act on that reason"),
        (INCOMPATIBLE, api.LINK_CAUSE_UNSPECIFIED, "incompatible", "act on that reason"),
        (FAILED, 99, "load", "act on that reason"),
    ],
)
def test_the_remedy_follows_the_cause_and_not_the_text(state, cause, check, remedy, reason):
    report(host := pair(), state, reason, cause=cause)
    ((its_check, its_remedy),) = found(host)
    assert (its_check, its_remedy[: len(remedy)]) == (check, remedy)


def test_a_link_that_has_answered_before_is_stalled():
    report(host := pair(), STALLED, "silent", cause=api.LINK_CAUSE_NIXL, probe_seconds=0.001)
    assert [check for check, _ in found(host)] == ["stalled"]


def test_a_failed_fetch_keeps_its_cause_over_the_retries_until_one_succeeds():
    host = pair()
    host.node.planner.on_fetch_failed("P", "the probe failed", 0)
    assert [check for check, _ in found(host)] == ["fetch"]
    host.node.tick(5)
    assert (len(host.actions(Fetch, 5)), [check for check, _ in found(host)]) == (1, ["fetch"])
    report(host, READY)
    (row,) = listings.links(host.node)
    assert (row.reason, row.cause, found(host)) == ("", api.LINK_CAUSE_UNSPECIFIED, [])


def test_a_failed_link_that_is_closing_has_no_cause_and_is_no_fault():
    report(host := pair(), FAILED, "broken", cause=api.LINK_CAUSE_NIXL)
    host.node.on_exit("P scheduler", 0)
    host.node.advance(0)
    assert ([row.cause for row in listings.links(host.node)], found(host)) == ([0], [])


def test_the_sidecars_own_verdict_on_a_pair_is_the_same_for_the_node_and_for_the_pair():
    node = pair(PRODUCER | {"weights": "id:probe"}).node
    (finding,) = of_links(listings.links(node))
    assert (finding.decoder, finding.prefiller, finding.check) == ("D", "P", "incompatible")
    assert finding.remedy.startswith("make the two agree")
    assert [*engines.of_pairing(*map(node.directory.engines.get, "DP"))] == [finding]


def test_the_fleets_check_leaves_out_only_what_a_node_has_found_of_that_link():
    def link(prefiller, transport):
        return LinkInfo(decoder="D", prefiller=prefiller, state=READY, transport=transport)

    quoting = link("the pair 'D' <- 'Q'", "tcp")
    links = [quoting, link("Q", "tcp"), link("R", "rdma")]
    by_a_node = of_transports([quoting], [], rdma_device="mlx5_0")
    assert [finding.prefiller for finding in of_fleet(links, by_a_node)] == ["Q"]
