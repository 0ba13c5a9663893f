"""Checks of links that do not work. Sans-IO."""

from collections.abc import Iterable, Iterator

from kvlink_proto.v1.admin_pb2 import Finding, LinkInfo
from kvlink_proto.v1.engine_pb2 import LinkState
from kvlink_sidecar.doctor.findings import fault, pair_of

TO_RDMA = (
    "give both workers the RDMA device and unlimited locked memory, "
    "check UCX_TLS and UCX_NET_DEVICES"
)
_NETWORK = "open the network between the workers, and check UCX_NET_DEVICES and UCX_TLS on both"


def of_links(links: Iterable[LinkInfo]) -> Iterator[Finding]:
    for link in links:
        pair = pair_of(link.decoder, link.prefiller)
        if link.state == LinkState.LINK_STATE_INCOMPATIBLE and "kvlink_transports" in link.reason:
            yield fault("incompatible", f"{pair}: {link.reason}", f"{TO_RDMA}, and restart them")
        elif link.state == LinkState.LINK_STATE_INCOMPATIBLE:
            yield incompatible(pair, link.reason)
        elif link.state == LinkState.LINK_STATE_STALLED and link.probe_seconds:
            remedy = f"see whether the prefiller hangs, and restart it if so; else {_NETWORK}"
            yield fault("stalled", f"{pair} has stalled: {link.reason}", remedy)
        elif link.reason and link.state != LinkState.LINK_STATE_CLOSING:
            yield _unlinked(pair, link)


def _unlinked(pair: str, link: LinkInfo) -> Finding:
    if link.reason.startswith(("cannot fetch", "node ")):
        remedy = "run `kvlink doctor` on the prefiller's node"
        return fault("fetch", f"{pair} has no payloads: {link.reason}", remedy)
    if "probe" in link.reason or "NIXL_ERR" in link.reason:
        return fault(
            "nixl", f"{pair}: the sidecars talk but NIXL does not: {link.reason}", _NETWORK
        )
    remedy = "vLLM does not support this pair's sizes or layouts; see the decoder's log"
    return fault("load", f"{pair}: {link.reason}", remedy)


def incompatible(pair: str, reason: str) -> Finding:
    remedy = "make the two agree, or keep them apart with kvlink_pool and in the router"
    return fault("incompatible", f"{pair}: {reason}", remedy)
