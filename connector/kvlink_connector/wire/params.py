"""The one reader and writer of `kv_transfer_params`.

Params pass through routers and can come from clients, so nothing in them is trusted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import msgspec

from kvlink_connector.wire import WIRE_VERSION
from kvlink_connector.wire.digest import Content, Proof, digest, seal
from kvlink_connector.wire.fence import Grant
from kvlink_connector.wire.messages import Done
from kvlink_connector.wire.source import Name, Offer, Peer, Source
from kvlink_proto.v1.engine_pb2 import Event
from kvlink_proto.v1.lease_pb2 import Notice

KEY = "kvlink"
# From 0.35: how far a prompt's M-RoPE positions trail its tokens, for a decoder with no media.
POSITION_DELTA = "mrope_position_delta"
# vLLM's API reports this as the cached tokens of each prompt that comes with the params.
CACHED_TOKENS = "remote_prefill_cached_tokens"
CHECKSUMS = "kv_checksums"
# Each prompt of a list brings the params of all to its decoder, so their number has a bound.
MAX_PROMPTS = 256
_DIRECTIONS = "do_remote_prefill", "do_remote_decode"  # A router may set these.
# What vLLM's connector acts on, apart from do_remote_decode. Only checked values of these reach it.
LOAD_KEYS = frozenset(
    {
        KEY,
        "do_remote_prefill",
        "remote_block_size",
        "remote_blocks_expiry_time",
        "remote_host",
        "remote_lease_extension",
        "remote_port",
        "remote_registration_generation",
        "remote_request_id",
        *Offer.__struct_fields__,
    }
)
_ANOTHER_PROMPT = (
    "they were made for another prompt or adapter: the two engines' tokenizers, chat templates "
    "or adapters differ, or the request or the params were altered on the way"
)

_PACKER = msgspec.json.Encoder(enc_hook=str)  # Another connector may have added anything.
_T = TypeVar("_T")
Hex16 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Hex32 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Digits = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,9}\Z")]


class Refused(Exception):
    """Params that must not reach vLLM. `kind` is one of a few fixed words."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Ticket(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `kvlink` key. All strings, since routers pass numbers through doubles."""

    incarnation: Hex16
    node: Name
    lease: Hex16
    slot: Digits
    digest: Hex32
    seal: Hex32
    wire: Digits
    media_digest: Hex32 = ""
    # Where the last of the media ends, in tokens. Every wire version must keep this key, as a
    # decoder that refuses the ticket learns from it that the prompt has placeholders.
    media_end: Digits = "0"
    # Of the KV, if the prefiller vouches for it. A decoder of that origin offers it in its turn.
    origin: Hex16 = ""
    # The params of a list's other prompts as JSON, by their positions in the list.
    others: Annotated[dict[str, str], msgspec.Meta(max_length=MAX_PROMPTS)] = {}


@dataclass(frozen=True, kw_only=True)
class Ticketed(Source):
    """A KVLink prefiller's lease."""

    ticket: Ticket

    def checked(self, offer: Offer, content: Content) -> Source:
        ticket = self.ticket
        if ticket.wire != str(WIRE_VERSION):
            raise Refused("wire", f"they have wire version {ticket.wire}, and not {WIRE_VERSION}")
        stated = replace(content, media_digest=ticket.media_digest, media_end=int(ticket.media_end))
        place = ticket.incarnation, ticket.lease, ticket.slot, ticket.origin
        if digest(stated, offer, *place) != ticket.digest:
            raise Refused("digest", _ANOTHER_PROMPT)
        if content.media_end and content.media_digest != ticket.media_digest:
            raise Refused("media", "they were made for another prompt, with other media")
        peer = Peer(offer.remote_engine_id, ticket.incarnation)
        return replace(self, peer=peer, media_digest=ticket.media_digest)

    def claim(self, decoder: str, attempt: int) -> Event:
        notice = Notice(prefiller=self.peer.key, node_hint=self.node, lease_id=self.lease)
        notice.decoder, notice.attempt = decoder, attempt
        return Event(notice=notice)

    def done(self, decoder: str, attempt: int, senders: int) -> bytes:
        return msgspec.msgpack.encode(Done(self.lease, decoder, attempt, senders))


def wants_load(params: Mapping[str, Any]) -> bool:
    """Under bidirectional transfer, a later turn's prefill has blocks but no do_remote_prefill."""
    return bool(params.get("do_remote_prefill") or params.get("remote_block_ids"))


def without_load(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key not in LOAD_KEYS}


def without_transfer(params: object) -> dict[str, Any] | None:
    """What is left may be for another connector."""
    rest = without_load(params) if isinstance(params, dict) else {}
    return {key: value for key, value in rest.items() if key not in _DIRECTIONS} or None


def issue(
    params: dict[str, Any],
    content: Content,
    grant: Grant,
    incarnation: str,
    node: str,
    origin: str = "",
) -> dict[str, Any]:
    """The prefiller's params, with a ticket added."""
    offer = Offer(**{name: params[name] for name in Offer.__struct_fields__})
    hashed = digest(content, offer, incarnation, grant.lease_id, str(grant.slot), origin)
    ticket = Ticket(
        *(incarnation, node, grant.lease_id, str(grant.slot), hashed, seal(grant.token, hashed)),
        *(str(WIRE_VERSION), content.media_digest, str(content.media_end), origin),
    )
    return {**params, KEY: msgspec.to_builtins(ticket)}


def of_list(by_prompt: Mapping[int, dict[str, Any]], whole: bool) -> dict[str, Any]:
    """The first prompt's params, carrying the others. In a `whole` list, every prompt has some."""
    params = dict(by_prompt[0])
    others = {str(at): _PACKER.encode(each).decode() for at, each in by_prompt.items() if at}
    params[KEY] = params[KEY] | {"others": others}
    if CACHED_TOKENS in params:
        least = min(each.get(CACHED_TOKENS, 0) for each in by_prompt.values())
        params[CACHED_TOKENS] = least if whole else 0
    return params


def of_prompt(params: Mapping[str, Any], prompt: str) -> dict[str, Any] | None:
    """A list's params as they are for one of its other prompts, if they carry that one's."""
    packed = _others(params).get(prompt)
    if packed is None:
        return None
    directions = {key: params.get(key) for key in _DIRECTIONS}
    return without_load(params) | _unpack(packed) | directions


def other_tickets(params: Mapping[str, Any]) -> list[Ticketed]:
    return [read_ticket(_unpack(packed)) for packed in _others(params).values()]


def _others(params: Mapping[str, Any]) -> dict[str, str]:
    has_some = isinstance(params.get(KEY), dict) and "others" in params[KEY]
    return read_ticket(params).ticket.others if has_some else {}


def _unpack(packed: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(packed, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused("malformed", f"those of a list's prompt are malformed: {error}") from None


def read_ticket(params: Mapping[str, Any]) -> Ticketed:
    if KEY not in params:
        raise Refused(
            "foreign", f"they have no {KEY!r} key: for a stock prefiller, set kvlink_stock_peers"
        )
    ticket = convert(params[KEY], Ticket, f"their {KEY!r} key is")
    return Ticketed(
        ticket=ticket,
        peer=Peer("", ticket.incarnation),
        lease=ticket.lease,
        node=ticket.node,
        proof=Proof(int(ticket.slot), ticket.digest, ticket.seal),
        media_end=int(ticket.media_end),
        origin=ticket.origin,
    )


def answered_source(params: Mapping[str, Any], engine_id: str, tokens: int | None) -> Source:
    """For params that have come from the prefiller's memory, under a key that covers the prompt.

    Its terms say all that vLLM needs, so a sibling can load from it with no ask of its own.
    """
    source, terms = read_ticket(params), msgspec.structs.asdict(read_offer(params))
    if CHECKSUMS in params:
        terms[CHECKSUMS] = params[CHECKSUMS]
    return replace(source, peer=Peer(engine_id, source.peer.key), tokens=tokens, terms=terms)


def read_offer(params: Mapping[str, Any]) -> Offer:
    return convert(params, Offer)


def read_position_delta(params: Mapping[str, Any]) -> int:
    return convert(params.get(POSITION_DELTA) or 0, int, f"their {POSITION_DELTA!r} is")


def for_vllm(params: Mapping[str, Any], offer: Offer, source: Source) -> dict[str, Any]:
    """Params that make vLLM load from this source, rebuilt from checked values.

    vLLM knows the prefiller by its key, so two lives of one engine id never share a link. It gets
    no address that it could dial.
    """
    return {
        **without_load(params),
        **msgspec.structs.asdict(offer),
        **source.terms,
        "do_remote_prefill": bool(params.get("do_remote_prefill")),
        "remote_engine_id": source.peer.key,
        "remote_request_id": source.lease,
        "remote_host": "",
        "remote_port": 0,
    }


def convert(value: object, kind: type[_T], subject: str = "they are") -> _T:
    """Not strict, since routers turn 7 into 7.0."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refused("malformed", f"{subject} malformed: {error}") from None
