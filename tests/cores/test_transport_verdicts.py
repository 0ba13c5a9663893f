"""From counters to a transport's name, from reads to a bandwidth, and from those to a fault."""

import socket

import pytest

from kvlink_connector.links.bandwidth import Bandwidth, Moved, Rate
from kvlink_connector.nixl.evidence import Fabric, Sample, Witness, carriers
from kvlink_proto.v1.admin_pb2 import SEVERITY_ADVICE, SEVERITY_FAULT, LinkInfo
from kvlink_proto.v1.engine_pb2 import LINK_STATE_READY, LINK_STATE_STALLED
from kvlink_sidecar.doctor.links import of_transports
from kvlink_sidecar.observe import listings

MB = 1 << 20


@pytest.mark.parametrize(
    ("fabric", "on_gpu", "same_machine", "ways"),
    [
        (Fabric("", False), False, True, {"tcp", "shm"}),
        (Fabric("", False), False, False, {"tcp"}),
        (Fabric("rdma", False), True, False, {"tcp", "rdma"}),
        (Fabric("rdma", False), True, None, {"tcp", "rdma", "nvlink"}),
        (Fabric("efa", True), True, False, {"tcp", "efa", "nvlink"}),
        (Fabric("rdma", True), False, False, {"tcp", "rdma"}),
    ],
)
def test_the_ways_that_a_read_could_take(fabric, on_gpu, same_machine, ways):
    assert fabric.ways(on_gpu, same_machine) == ways


@pytest.mark.parametrize(
    ("gains", "found"),
    [
        ([{"a": 100}], None),
        ([{}], None),
        ([{}, {}], set()),
        ([{"a": 100}, {"a": 50}], {"a"}),
        ([{"a": 100}, {"a": 0}], set()),
        ([{"a": 100}, {"b": 50}], set()),
        ([{"a": 100}, {"a": 100}], None),
        ([{"a": 40, "b": 59}, {"a": 20, "b": 30}], set()),
        ([{"a": 50, "b": 55}, {"a": 25, "b": 25}], {"a", "b"}),
        ([{"a": 105, "b": 900}, {"a": 55, "b": 900}], {"a"}),
        ([{"a": 900}, {"a": 900}], None),
        ([{"a": 900}, {"a": 50}, {"a": 70}], {"a"}),
        ([{"a": 100}, {"a": 50}, {"a": 69}], set()),
    ],
)
def test_other_traffic_leaves_doubt_and_never_a_wrong_name(gains, found):
    sizes = zip(gains, (100, 50, 70), strict=False)
    assert carriers([Sample(each, size, size + 10) for each, size in sizes]) == found


@pytest.mark.parametrize(
    ("sent", "ways"),
    [([100, 100], {"shm"}), ([20_000, 100], {"shm"}), ([20_000, 10_000], {"tcp"})],
)
def test_a_witness_sees_what_this_process_receives_by_tcp(sent, ways):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
    ):
        witness = Witness({"tcp", "shm"})
        for size, count in zip((20_000, 10_000), sent, strict=True):
            assert (witness.ways, witness.satisfied) == ({"tcp", "shm"}, False)
            with witness.watching(size, pieces=1):
                accepted.sendall(bytes(40))
                client.sendall(bytes(count))
                accepted.recv(count, socket.MSG_WAITALL)
        assert (witness.ways, witness.satisfied) == (ways, True)
        found = [each.descriptor for each in witness.connection or ()]
        assert found == [accepted.fileno()] * 2 * ("tcp" in ways)


def test_the_bandwidth_is_the_best_recent_read_and_an_idle_link_keeps_it():
    bandwidth = Bandwidth()
    assert not bandwidth.on_read(Moved(0, 1, 1), 0)
    rates = []
    for now, size in (0, 100), (1, 10), (1000, 20), (1059, 10), (1060, 10):
        bandwidth.on_read(Moved(size, 1, 1), now)
        rates.append(bandwidth.rate.bytes_per_second)
    assert rates == [100, 100, 100, 100, 20]
    bandwidth.on_measured(5, 1061)
    assert bandwidth.rate == Rate(5, firm=True)


@pytest.mark.parametrize(
    ("moved", "firm"),
    [
        (Moved(MB, 1, 0.5), True),
        (Moved(MB - 1, 1, 1), False),
        (Moved(MB, 1, 0.4), False),
        (Moved(MB, 0.004, 0.004), False),
    ],
    ids=["timed", "small", "seen late by a busy engine", "quick"],
)
def test_a_figure_is_firm_only_after_three_reads_that_the_link_has_limited(moved, firm):
    bandwidth = Bandwidth()
    for expected in False, False, firm:
        bandwidth.on_read(moved, 0)
        assert bandwidth.rate.firm == expected


def link(prefiller, transport, rate=None, state=LINK_STATE_READY, **fields):
    named = {"decoder": "D", "prefiller": prefiller, "transport": transport}
    return LinkInfo(**named, state=state, bytes_per_second=rate, **fields)


def causes(*links, device=""):
    found = of_transports(links, links, device)
    return [finding.cause for finding in found if finding.severity == SEVERITY_FAULT]


def test_tcp_is_a_fault_only_where_something_better_is_known():
    tcp = link("P", "tcp")
    assert causes(tcp, link("Q", "unknown"), link("R", "rdma", state=LINK_STATE_STALLED)) == []
    assert causes(link("P", "tcp", transport_chosen=True), link("Q", "rdma"), device="mlx5_0") == []
    (cause,) = causes(tcp, device="mlx5_0")
    assert cause == "the pair 'D' <- 'P' is on TCP, although its node has the RDMA device mlx5_0"
    (advice,) = of_transports([link("P", "unknown", transport_chosen=True)], [])
    assert "may be outside kvlink_transports" in advice.cause


def test_a_link_is_slow_only_by_a_firm_figure_and_beside_its_like():
    slow = link("P", "rdma", 1e9, bandwidth_is_firm=True)
    assert causes(slow, link("Q", "rdma", 5e9), link("R", "nvlink", 100e9)) == []
    assert causes(link("P", "rdma", 1e9), link("Q", "rdma", 20e9)) == []
    (cause,) = causes(slow, link("Q", "rdma", 20e9))
    assert cause.endswith("'P' reads at 1.0 GB/s, and other links on rdma at about 20.0 GB/s")


def test_a_pair_shows_the_worst_of_its_workers():
    workers = link("P", "rdma", 9), link("P", "tcp", 1, bandwidth_is_firm=True), link("P", "rdma")
    assert listings.worst_of_each_pair(workers) == [link("P", "tcp", 1, bandwidth_is_firm=True)]


@pytest.mark.parametrize(
    ("transport", "obstacle", "chosen", "severities"),
    [
        ("tcp", "NONE_KNOWN", False, [SEVERITY_FAULT]),
        ("tcp", "SLEEP_MODE", True, []),
        ("tcp", "UNSPECIFIED", False, []),
        ("rdma", "PID_NAMESPACE", False, [SEVERITY_ADVICE]),
        ("rdma", "NONE_KNOWN", False, []),
        ("nvlink", "PID_NAMESPACE", False, []),  # As with an IMEX channel.
    ],
)
def test_gpus_of_one_machine_without_cuda_ipc(transport, obstacle, chosen, severities):
    pair = link("P", transport, transport_chosen=chosen, ipc_obstacle=f"IPC_OBSTACLE_{obstacle}")
    assert [finding.severity for finding in of_transports([pair], [pair])] == severities
