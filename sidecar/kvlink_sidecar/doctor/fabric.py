"""Links on a slower transport than they could have, or far slower than their like. Sans-IO."""

from collections.abc import Iterable, Iterator, Sequence

from kvlink_proto.transports import TCP, UNKNOWN
from kvlink_proto.v1.admin_pb2 import Finding, LinkInfo
from kvlink_sidecar.doctor.findings import about, advice, fault, pair_of
from kvlink_sidecar.doctor.links import TO_RDMA
from kvlink_sidecar.observe.listings import ready, typical_rates
from kvlink_sidecar.text import rate

FAR_SLOWER = 5  # As in the alert.
_MEASURE = "run `kvlink measure` on it; if that agrees, check the ports, cables and switches"
_TO_RDMA = f"{TO_RDMA}; if TCP is meant, name it in the decoder's kvlink_transports"


def of_links(
    links: Iterable[LinkInfo], like: Sequence[LinkInfo], rdma_device: str = ""
) -> Iterator[Finding]:
    """`like` are the links to compare with. `rdma_device` is one on the node of `links`."""
    typical = typical_rates(like)
    faster = sorted({link.transport for link in ready(like)} - {TCP, UNKNOWN})
    for link in ready(links):
        pair = pair_of(link.decoder, link.prefiller)
        if link.transport == TCP and not link.transport_chosen:
            if faster:
                cause = f"{pair} is on TCP, while other links are on {' and '.join(faster)}"
                yield about(link, fault("transport", cause, _TO_RDMA))
            elif rdma_device:
                cause = f"{pair} is on TCP, although its node has the RDMA device {rdma_device}"
                yield about(link, fault("transport", cause, _TO_RDMA))
        if link.transport == UNKNOWN and link.transport_chosen:
            cause = f"the transport of {pair} is unknown, so it may be outside kvlink_transports"
            yield about(link, advice("transport", cause, "judge by `kvlink measure`"))
        usual = typical.get(link.transport, 0) if link.transport != UNKNOWN else 0
        if link.bandwidth_is_firm and link.bytes_per_second * FAR_SLOWER < usual:
            cause = (
                f"{pair} reads at {rate(link.bytes_per_second)}, "
                f"and other links on {link.transport} at about {rate(usual)}"
            )
            yield about(link, fault("bandwidth", cause, _MEASURE))


def of_fleet(links: Sequence[LinkInfo], found: Iterable[Finding]) -> Iterator[Finding]:
    """Compares each link with the whole fleet's, and leaves out what a node has already found."""
    known = {(f.check, f.decoder, f.prefiller) for f in found}
    return (f for f in of_links(links, links) if (f.check, f.decoder, f.prefiller) not in known)
