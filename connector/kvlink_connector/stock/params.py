"""The params and notifications of stock engines. They carry no ticket."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec

from kvlink_connector.wire.digest import Content
from kvlink_connector.wire.messages import UNFENCED, Done, Renew
from kvlink_connector.wire.params import convert, read_offer
from kvlink_connector.wire.source import Index, Name, Offer, Peer, Size, Source

KEY_PREFIX = "stock:"

# Only a name or an IP address may become part of a ZMQ endpoint.
Host = Annotated[str, msgspec.Meta(pattern=r"\A([A-Za-z0-9_.-]{1,253}|[0-9A-Fa-f:.]{2,45})\Z")]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


@dataclass(frozen=True)
class StockPeer(Peer):
    host: str
    port: int
    tp_size: int
    pp_size: int
    dcp_size: int
    names_one_life: ClassVar[bool] = False


class StockSource(Source):
    def checked(self, offer: Offer, content: Content) -> Source:
        return self

    def claim(self, decoder: str, attempt: int) -> None:
        return None

    def done(self, decoder: str, attempt: int, senders: int) -> bytes:
        return f"{self.lease}:{senders}".encode()


class _Params(msgspec.Struct, frozen=True):
    remote_request_id: Name
    remote_host: Host
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    remote_registration_generation: Index = 0
    # With these vLLM declines a read that is late, as far as clocks can tell.
    remote_blocks_expiry_time: Seconds | None = None
    remote_lease_extension: Seconds | None = None


def read_params(params: Mapping[str, Any]) -> Source:
    offer, given = read_offer(params), convert(params, _Params)
    convert(offer.tp_size * offer.pp_size, Size)
    place = given.remote_host, given.remote_port, offer.tp_size, offer.pp_size, offer.dcp_size
    life = offer.remote_engine_id, given.remote_registration_generation, place
    key = KEY_PREFIX + hashlib.sha256(ascii(life).encode()).hexdigest()[:26]
    terms = "remote_blocks_expiry_time", "remote_lease_extension"
    return StockSource(
        peer=StockPeer(offer.remote_engine_id, key, *place),
        lease=given.remote_request_id,
        terms={name: getattr(given, name) for name in terms},
    )


def read_notification(raw: bytes, lease_of: Callable[[str], str]) -> Done | Renew | None:
    """Stock names a lease by its request's id, and does not say which attempt it is."""
    text = raw.decode(errors="replace")
    if text.startswith("HB:"):
        lease_ids = [lease_of(request_id) for request_id in text[3:].split(",")]
        return Renew(lease_ids, [(UNFENCED, 0)] * len(lease_ids))
    if match := re.fullmatch(r"(.*):([1-9][0-9]{0,5})", text, re.DOTALL):
        return Done(lease_of(match[1]), UNFENCED, attempt=int(match[2]), senders=int(match[2]))
    return None
