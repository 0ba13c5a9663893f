"""Tells a TLS refusal from a node that is down. gRPC reports both as UNAVAILABLE.

Only the dialling side can do this: gRPC tells a server nothing about a handshake that failed.
"""

import asyncio
import re
import ssl

from kvlink_proto.address import Address
from kvlink_sidecar.tls.credentials import Credentials

PROBE_TIMEOUT = 1.0


async def diagnose(details: str, peer: Address, credentials: Credentials | None) -> str | None:
    """The TLS fault behind a failure to connect, if there is one."""
    if "WRONG_VERSION_NUMBER" in details:
        return "it does not use TLS, and this node does"
    if match := re.search(r"CERTIFICATE_VERIFY_FAILED(: [^:]+)?", details):
        hint = "" if "expired" in match[0] else "; do both nodes have the same ca.crt?"
        return f"its certificate is not trusted here{match[1] or ''}{hint}"
    if re.search(r"Tls handshake failed|[Hh]ostname|Peer name", details):
        return details
    # A server that rejects a client just hangs up.
    hung_up = re.search(r"Socket closed|reset by peer|Broken pipe|End of TCP", details)
    if not (hung_up and "failed to connect" in details and await _speaks_tls(peer)):
        return None
    if credentials is None:
        return "it uses TLS, and this node has no --tls-dir"
    return credentials.expired or "it rejects this node's certificate, whose CA its ca.crt may lack"


async def _speaks_tls(peer: Address) -> bool:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Nothing is exchanged.
    context.set_alpn_protocols(["h2"])
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            _, writer = await asyncio.open_connection(peer.host, peer.port, ssl=context)
    except (OSError, UnicodeError):
        return False
    writer.transport.abort()
    return True
