"""Checks of links that do not work, take a slower transport than they could, or are slow."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from kvlink_proto.transports import EFA, NO_CUDA_IPC, RDMA, TCP, UNKNOWN
from kvlink_proto.v1.admin_pb2 import Finding, LinkInfo
from kvlink_proto.v1.engine_pb2 import IpcObstacle, LinkCause, LinkState
from kvlink_sidecar.doctor import prefixes
from kvlink_sidecar.doctor.findings import advice, fault, pair_of
from kvlink_sidecar.observe.listings import ready, typical_rates
from kvlink_sidecar.text import rate

FAR_SLOWER = 5  # As in the alert.
_AGREE = "make the two agree, or keep them apart with kvlink_pool and in the router"
_RDMA = (
    "give both workers the RDMA device and unlimited locked memory, "
    "check UCX_TLS and UCX_NET_DEVICES"
)
_TO_RDMA = f"{_RDMA}; if TCP is meant, name it in the reader's kvlink_transports"
_LAYOUT = "vLLM does not support this pair's sizes or layouts; see the decoder's log"
_NETWORK = "open the network between the workers, and check UCX_NET_DEVICES and UCX_TLS on both"
_HANGS = f"see whether the prefiller hangs, and restart it if so; else {_NETWORK}"
_FETCH = "run `kvlink doctor` on the prefiller's node"
_MEASURE = "run `kvlink measure` on it; if that agrees, check the ports, cables and switches"
# By cause: the check, what is said between the pair and the reason, and the remedy.
_BY_CAUSE = {
    LinkCause.LINK_CAUSE_PROFILE: ("incompatible", "", _AGREE),
    LinkCause.LINK_CAUSE_TRANSPORT: ("incompatible", "", f"{_RDMA}, and restart them"),
    LinkCause.LINK_CAUSE_LAYOUT: ("load", "", _LAYOUT),
    LinkCause.LINK_CAUSE_NIXL: ("nixl", ": the sidecars talk but NIXL does not", _NETWORK),
    LinkCause.LINK_CAUSE_FETCH: ("fetch", " has no payloads", _FETCH),
}
# For a link that carries only prefixes: how much it matters, and the remedy. An engine's settings
# may rule out a link that nobody asked for.
_FOR_PREFIXES = {
    LinkCause.LINK_CAUSE_PROFILE: (advice, prefixes.AGREE),
    LinkCause.LINK_CAUSE_TRANSPORT: (advice, f"widen kvlink_transports, or {_RDMA}"),
    LinkCause.LINK_CAUSE_LAYOUT: (advice, "to share prefixes, give both the same parallelism"),
    LinkCause.LINK_CAUSE_FETCH: (fault, "run `kvlink doctor` on the second engine's node"),
}
_HOLDER_HANGS = f"see whether the second engine hangs, and restart it if so; else {_NETWORK}"


def of_links(links: Iterable[LinkInfo], apart_from: Collection[str] = ()) -> Iterator[Finding]:
    """`apart_from` has the ids of prefillers whose broken links harm no request."""
    for link in (link for link in links if link.prefiller not in apart_from):
        if link.state == LinkState.LINK_STATE_STALLED and link.probe_seconds:
            check, detail, remedy = "stalled", " has stalled", _HANGS
        elif link.state == LinkState.LINK_STATE_CLOSING or not (link.cause or link.reason):
            continue
        elif link.cause in _BY_CAUSE:
            check, detail, remedy = _BY_CAUSE[link.cause]
        else:  # The next release may name a new cause.
            check = "incompatible" if link.state == LinkState.LINK_STATE_INCOMPATIBLE else "load"
            detail, remedy = "", "act on that reason; the decoder's log has more"
        judge = fault
        if link.for_prefixes:
            check, detail = prefixes.CHECK, " shares no prefixes"
            judge, remedy = _FOR_PREFIXES.get(link.cause, (fault, _HOLDER_HANGS))
        pair = pair_of(link.decoder, link.prefiller)
        yield _about(link, judge(check, f"{pair}{detail}: {link.reason}", remedy))


def of_transports(
    links: Iterable[LinkInfo], like: Sequence[LinkInfo], rdma_device: str = ""
) -> Iterator[Finding]:
    """`like` are the links to compare with. `rdma_device` is one on the node of `links`."""
    typical = typical_rates(like)
    faster = sorted({link.transport for link in ready(like)} - {TCP, UNKNOWN})
    for link in ready(links):
        pair = pair_of(link.decoder, link.prefiller)
        if without_ipc := _without_cuda_ipc(link):
            yield _about(link, without_ipc)
        elif link.transport == TCP and not link.transport_chosen:
            if faster:
                cause = f"{pair} is on TCP, while other links are on {' and '.join(faster)}"
                yield _about(link, fault("transport", cause, _TO_RDMA))
            elif rdma_device:
                cause = f"{pair} is on TCP, although its node has the RDMA device {rdma_device}"
                yield _about(link, fault("transport", cause, _TO_RDMA))
        if link.transport == UNKNOWN and link.transport_chosen:
            cause = f"the transport of {pair} is unknown, so it may be outside kvlink_transports"
            yield _about(link, advice("transport", cause, "judge by `kvlink measure`"))
        usual = typical.get(link.transport, 0) if link.transport != UNKNOWN else 0
        if link.bandwidth_is_firm and link.bytes_per_second * FAR_SLOWER < usual:
            cause = (
                f"{pair} reads at {rate(link.bytes_per_second)}, "
                f"and other links on {link.transport} at about {rate(usual)}"
            )
            yield _about(link, fault("bandwidth", cause, _MEASURE))


def of_fleet(links: Sequence[LinkInfo], found: Iterable[Finding]) -> Iterator[Finding]:
    """Compares each link with the whole fleet's, and leaves out what a node has already found."""
    known = {(f.check, f.decoder, f.prefiller) for f in found}
    return (
        f for f in of_transports(links, links) if (f.check, f.decoder, f.prefiller) not in known
    )


def _without_cuda_ipc(link: LinkInfo) -> Finding | None:
    if link.ipc_obstacle not in NO_CUDA_IPC or link.transport_chosen:
        return None
    why, remedy = NO_CUDA_IPC[link.ipc_obstacle]
    pair = pair_of(link.decoder, link.prefiller)
    cause = f"{pair} shares a machine, but is on {link.transport} and not on CUDA IPC: {why}"
    if link.transport == TCP:
        return fault("transport", cause, remedy)
    # With nothing in its way, RDMA was chosen as the faster.
    if link.transport in (RDMA, EFA) and link.ipc_obstacle != IpcObstacle.IPC_OBSTACLE_NONE_KNOWN:
        return advice("transport", cause, remedy)
    return None


def _about(link: LinkInfo, finding: Finding) -> Finding:
    finding.decoder, finding.prefiller = link.decoder, link.prefiller
    return finding
