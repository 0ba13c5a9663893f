"""Reads the params of a stock prefiller, under `kvlink_stock_peers`. They carry no ticket."""

from typing import Annotated, Any

import msgspec

from kvlink_connector.wire.params import Index, Name, Offer, Refused, Size, Ticket

_PREFIX = "stock:"

# Only a name or an IP address may become part of a ZMQ endpoint.
Host = Annotated[str, msgspec.Meta(pattern=r"\A([A-Za-z0-9_.-]{1,253}|[0-9A-Fa-f:.]{2,45})\Z")]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class StockPeer(msgspec.Struct, frozen=True, array_like=True):
    """All that it takes to link to a stock engine. Encoded, it stands in for an incarnation."""

    engine_id: str
    host: str
    port: int
    generation: int
    tp_size: int
    pp_size: int
    dcp_size: int

    @property
    def key(self) -> str:
        return _PREFIX + msgspec.json.encode(self).decode()

    @classmethod
    def of(cls, key: str) -> "StockPeer":
        return msgspec.json.decode(key.removeprefix(_PREFIX), type=cls)


class _Source(msgspec.Struct, frozen=True):
    remote_request_id: Name
    remote_host: Host
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    remote_registration_generation: Index = 0
    # With these vLLM declines a read that is late, as far as clocks can tell.
    remote_blocks_expiry_time: Seconds | None = None
    remote_lease_extension: Seconds | None = None


def is_stock(incarnation: str) -> bool:
    return incarnation.startswith(_PREFIX)


def read_stock(params: dict[str, Any], offer: Offer) -> tuple[Ticket, dict[str, Any]]:
    """A ticket with no seal, and the keys that vLLM needs to judge the lease by itself."""
    try:
        source = msgspec.convert(params, _Source, strict=False)
        msgspec.convert(offer.tp_size * offer.pp_size, Size)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refused("malformed", f"they are malformed: {error}") from None
    peer = StockPeer(
        engine_id=offer.remote_engine_id,
        host=source.remote_host,
        port=source.remote_port,
        generation=source.remote_registration_generation,
        tp_size=offer.tp_size,
        pp_size=offer.pp_size,
        dcp_size=offer.dcp_size,
    )
    ticket = Ticket(peer.key, "", source.remote_request_id, slot="", digest="", seal="")
    return ticket, {
        "remote_blocks_expiry_time": source.remote_blocks_expiry_time,
        "remote_lease_extension": source.remote_lease_extension,
    }
