"""Where routers reach an engine's API."""

import socket
from collections.abc import Callable, Mapping

from kvlink_proto.address import Address, http_address
from kvlink_proto.command import LOCAL_RANKS, MULTI_PORT, TRANSFER, BadCommand

VLLM_PORT = "8000"
_OR_SET = f"or --{TRANSFER}.kv_connector_extra_config.kvlink_http_address"


def api_address(flags: Mapping[str, str], sidecar: Callable[[], Address]) -> str:
    """`sidecar` gives the address that this node has in the fleet."""
    if "uds" in flags:
        raise BadCommand(f"no router can dial --uds: give --port, {_OR_SET}")
    host, port = flags.get("host") or "0.0.0.0", flags.get("port", VLLM_PORT)
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise BadCommand(f"--port {port!r} is not a port from 1 to 65535")
    if (bound := Address(host, int(port))).wildcard:
        host = _own_host(sidecar(), bound.family)
    try:
        address = str(http_address(str(Address(host, bound.port))))
    except ValueError:
        raise BadCommand(f"--host {host!r} is not a host name or an IP address") from None
    if MULTI_PORT in flags:
        if not (ranks := flags.get(LOCAL_RANKS, "")).isdecimal():
            raise BadCommand(f"--{MULTI_PORT} needs a number for --{LOCAL_RANKS}")
        address += f"-{bound.port + int(ranks) - 1}"
    scheme = "grpc://" if "grpc" in flags else "https://" if flags.get("ssl-certfile") else ""
    return scheme + address


def _own_host(sidecar: Address, bound: socket.AddressFamily) -> str:
    """This process's address on the way to the sidecar: the machine's, or else its pod's."""
    families = socket.AF_UNSPEC if bound == socket.AF_INET6 else bound  # `::` takes IPv4 too.
    try:
        family, kind, _, _, target = socket.getaddrinfo(
            sidecar.host, sidecar.port, families, socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # It only looks up the route, and sends nothing.
            own = Address(probe.getsockname()[0], 0)
    except OSError as error:
        cause = f"the API would not listen on the network of the sidecar, {sidecar} ({error})"
        raise BadCommand(f"{cause}: give --host, {_OR_SET}") from None
    # A machine's own name often resolves to loopback there, and to its real address elsewhere.
    return sidecar.host if own.loopback and not sidecar.loopback else own.host
