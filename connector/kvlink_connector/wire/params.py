"""The one reader and writer of `kv_transfer_params`, with the digest and the seal.

Params pass through routers and can come from clients, so nothing in them is trusted. The digest
binds them to one prompt. The seal binds the digest to the lease's token, which only a reader of
the prefiller's memory can learn.

A prompt with media or an adapter gets a second, *text* digest and seal. That one knows the adapter
by its fingerprint, and holds the media as one hash, so a decoder without them can check the rest.
The first pair stays for decoders that know no other.
"""

import hashlib
import hmac
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

KEY = "kvlink"
# From 0.35: how far a prompt's M-RoPE positions trail its tokens, for a decoder with no media.
POSITION_DELTA = "mrope_position_delta"
# What vLLM's connector acts on, apart from do_remote_decode. Only checked values of these reach it.
LOAD_KEYS = frozenset(
    {
        KEY,
        "do_remote_prefill",
        "remote_block_ids",
        "remote_block_size",
        "remote_blocks_expiry_time",
        "remote_engine_id",
        "remote_host",
        "remote_lease_extension",
        "remote_num_tokens",
        "remote_port",
        "remote_registration_generation",
        "remote_request_id",
        "tp_size",
        "dcp_size",
        "pp_size",
        "_p_side_truncated",
        "_remote_blocks_processed",
    }
)

_T = TypeVar("_T")
Hex16 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Hex32 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Name = Annotated[str, msgspec.Meta(max_length=1024, pattern=r"\A[^\ud800-\udfff]*\Z")]
Digits = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,9}\Z")]
Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Size = Annotated[int, msgspec.Meta(ge=1, le=4096)]
BlockList = Annotated[list[Index], msgspec.Meta(max_length=1 << 20)]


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
    text_digest: Hex32 = ""
    text_seal: Hex32 = ""
    media_digest: Hex32 = ""
    media_end: Digits = "0"  # Where the last of the media ends, in tokens.

    @property
    def fenced(self) -> bool:
        """False for the stand-in that a stock prefiller's params get."""
        return bool(self.seal)


class Offer(msgspec.Struct, frozen=True):
    """The keys of vLLM's that say which KV is held, and where."""

    remote_engine_id: Name
    remote_block_ids: Annotated[list[BlockList], msgspec.Meta(min_length=1, max_length=1024)]
    remote_num_tokens: Index
    tp_size: Size
    dcp_size: Size = 1
    pp_size: Size = 1


@dataclass(frozen=True)
class Content:
    """All that decides the KV of a request's first tokens."""

    token_ids: Sequence[int]
    lora: str | None = None
    cache_salt: str | None = None
    media: tuple[tuple[str, int, int], ...] = ()  # Identifier, offset and length.
    embeddings: bytes = b""
    adapter: str = ""  # The fingerprint of `lora`.
    media_end: int = 0  # Also of media that lie past these tokens.
    absent_media: str = ""  # The digest of media that this engine was not given.
    position_delta: int = 0


@dataclass(frozen=True)
class Grant:
    """A request's place in the fence table."""

    lease_id: str
    slot: int
    token: bytes


def wants_load(params: dict[str, Any]) -> bool:
    """The second form is a later turn's prefill, under bidirectional transfer."""
    return bool(params.get("do_remote_prefill") or params.get("remote_block_ids"))


def without_load(params: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key not in LOAD_KEYS}


def issue(
    params: dict[str, Any], content: Content, grant: Grant, incarnation: str, node: str
) -> dict[str, Any]:
    """The prefiller's params, with a ticket added."""
    offer = Offer(**{name: params[name] for name in Offer.__struct_fields__})
    digest = _digest(offer, content, incarnation, grant.lease_id, str(grant.slot))
    ticket = Ticket(
        incarnation, node, grant.lease_id, str(grant.slot), digest, seal(grant.token, digest)
    )
    if content.lora is not None or content.media_end:
        media = {"media_digest": _media_digest(content), "media_end": str(content.media_end)}
        text = _text_digest(offer, replace(ticket, **media), content)
        ticket = replace(ticket, **media, text_digest=text, text_seal=seal(grant.token, text))
    return {**params, KEY: msgspec.to_builtins(ticket)}


def read_ticket(params: dict[str, Any]) -> Ticket:
    if KEY not in params:
        raise Refused(
            "foreign", f"they have no {KEY!r} key: for a stock prefiller, set kvlink_stock_peers"
        )
    return _convert(params[KEY], Ticket, f"their {KEY!r} key is", strict=True)


def read_offer(params: dict[str, Any]) -> Offer:
    return _convert(params, Offer, "they are")


def read_position_delta(params: dict[str, Any]) -> int:
    return _convert(params.get(POSITION_DELTA) or 0, int, f"their {POSITION_DELTA!r} is")


def check_digest(offer: Offer, ticket: Ticket, content: Content) -> Ticket:
    """Returns the ticket with the digest that was checked, and its seal, for the fence."""
    if not (ticket.text_digest and ticket.text_seal):
        if _digest(offer, content, ticket.incarnation, ticket.lease, ticket.slot) != ticket.digest:
            raise Refused("digest", "they were altered, or made for another prompt")
        return replace(ticket, text_digest="", media_end="0")  # Nothing vouches for those.
    if _text_digest(offer, ticket, content) != ticket.text_digest:
        raise Refused("digest", "they were altered, or made for another prompt or adapter")
    if content.media_end and _media_digest(content) != ticket.media_digest:
        raise Refused("media", "they were made for another prompt, with other media")
    return replace(ticket, digest=ticket.text_digest, seal=ticket.text_seal)


def for_vllm(params: dict[str, Any], offer: Offer, ticket: Ticket) -> dict[str, Any]:
    """Params that make vLLM load from this incarnation, rebuilt from checked values.

    vLLM knows the prefiller by its incarnation, so two lives of one engine id never share a link.
    It gets no expiry time, since the fence needs no clock, and no address that it could dial.
    """
    return {
        **without_load(params),
        **msgspec.structs.asdict(offer),
        "do_remote_prefill": bool(params.get("do_remote_prefill")),
        "remote_engine_id": ticket.incarnation,
        "remote_request_id": ticket.lease,
        "remote_host": "",
        "remote_port": 0,
    }


def seal(token: bytes, digest: str) -> str:
    return hmac.digest(token, digest.encode(), "sha256").hex()


def _convert(value: object, kind: type[_T], subject: str, strict: bool = False) -> _T:
    """Unless it is strict, it takes 7.0 for 7."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refused("malformed", f"{subject} malformed: {error}") from None


def _digest(offer: Offer, content: Content, incarnation: str, lease_id: str, slot: str) -> str:
    extras = (content.lora, content.cache_salt, content.media)
    return _hash((offer, incarnation, lease_id, slot), content, extras)


def _text_digest(offer: Offer, ticket: Ticket, content: Content) -> str:
    media = (ticket.media_digest, ticket.media_end, content.position_delta)
    extras = ("text", content.adapter, content.cache_salt, media)
    return _hash((offer, ticket.incarnation, ticket.lease, ticket.slot), content, extras)


def _media_digest(content: Content) -> str:
    return content.absent_media or hashlib.sha256(ascii(content.media).encode()).hexdigest()


def _hash(lease: tuple[object, ...], content: Content, extras: tuple[object, ...]) -> str:
    tokens: bytes | str
    try:
        tokens = array("i", content.token_ids).tobytes()
    except OverflowError:  # With no tokenizer, 0.32 lets any number through.
        tokens = ascii(list(content.token_ids))
    # `ascii` takes any text that a client can send, also lone surrogates.
    covered = (*lease, tokens, ascii(extras), content.embeddings)
    return hashlib.sha256(msgspec.msgpack.encode(covered)).hexdigest()
