"""Checks of links that do not work. Sans-IO."""

from collections.abc import Iterable, Iterator

from kvlink_proto.v1.admin_pb2 import Finding, LinkInfo
from kvlink_proto.v1.engine_pb2 import LinkCause, LinkState
from kvlink_sidecar.doctor.findings import about, fault, pair_of

TO_RDMA = (
    "give both workers the RDMA device and unlimited locked memory, "
    "check UCX_TLS and UCX_NET_DEVICES"
)
_NETWORK = "open the network between the workers, and check UCX_NET_DEVICES and UCX_TLS on both"
_HANGS = f"see whether the prefiller hangs, and restart it if so; else {_NETWORK}"
# By cause: the check, what is said between the pair and the reason, and the remedy.
_BY_CAUSE = {
    LinkCause.LINK_CAUSE_PROFILE: (
        "incompatible",
        "",
        "make the two agree, or keep them apart with kvlink_pool and in the router",
    ),
    LinkCause.LINK_CAUSE_TRANSPORT: ("incompatible", "", f"{TO_RDMA}, and restart them"),
    LinkCause.LINK_CAUSE_LAYOUT: (
        "load",
        "",
        "vLLM does not support this pair's sizes or layouts; see the decoder's log",
    ),
    LinkCause.LINK_CAUSE_NIXL: ("nixl", ": the sidecars talk but NIXL does not", _NETWORK),
    LinkCause.LINK_CAUSE_FETCH: (
        "fetch",
        " has no payloads",
        "run `kvlink doctor` on the prefiller's node",
    ),
}


def of_links(links: Iterable[LinkInfo]) -> Iterator[Finding]:
    for link in links:
        if link.state == LinkState.LINK_STATE_STALLED and link.probe_seconds:
            yield _fault(link, "stalled", " has stalled", _HANGS)
        elif link.state == LinkState.LINK_STATE_CLOSING:
            continue
        elif link.cause in _BY_CAUSE:
            yield _fault(link, *_BY_CAUSE[link.cause])
        elif link.reason:
            # The previous release names no cause, and the next one may name a new one.
            check = "incompatible" if link.state == LinkState.LINK_STATE_INCOMPATIBLE else "load"
            yield _fault(link, check, "", "act on that reason; the decoder's log has more")


def _fault(link: LinkInfo, check: str, detail: str, remedy: str) -> Finding:
    pair = pair_of(link.decoder, link.prefiller)
    return about(link, fault(check, f"{pair}{detail}: {link.reason}", remedy))
