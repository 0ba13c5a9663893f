"""HOST:PORT, as people type it and as gRPC wants it."""

import ipaddress
import re
import socket
from dataclasses import dataclass

_HOST_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]{2,45})\]|([A-Za-z0-9_.-]{1,254})):([0-9]{1,5})")
_API = re.compile(r"(?s)((?P<scheme>https|grpc)://)?(?P<address>.*?)(-(?P<last>[0-9]{1,5}))?/?")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _HOST_PORT.fullmatch(text.strip())
        if match is None or int(match[3]) > 65535:
            raise ValueError("expected HOST:PORT, such as 10.0.0.5:7410 or [fd00::5]:7410")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def loopback(self) -> bool:
        return self.host == "localhost" or (self.ip is not None and self.ip.is_loopback)

    @property
    def wildcard(self) -> bool:
        return self.ip is not None and self.ip.is_unspecified

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET


def http_address(text: str) -> Address:
    """Of an API that others dial. People also give it as a URL."""
    bare = text.strip().lower().removeprefix("http://").removesuffix("/").removesuffix("/v1")
    try:
        address = Address.parse(bare)
    except ValueError:
        raise ValueError("expected the HOST:PORT of an API, such as 10.0.0.5:8000") from None
    if address.wildcard or not address.port:
        raise ValueError("expected an address that other machines can dial")
    return address


def api_ports(text: str) -> tuple[str, Address, int]:
    """The scheme unless it is `http`, the first address, and the number of ports."""
    match = _API.fullmatch(text.strip().lower())
    assert match is not None
    first = http_address(match["address"])
    if not first.port <= (last := int(match["last"] or first.port)) <= 65535:
        raise ValueError("expected a range of ports such as 10.0.0.5:8000-8003")
    return match["scheme"] or "", first, last - first.port + 1
