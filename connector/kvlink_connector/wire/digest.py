"""The digest binds params to one prompt. The seal binds the digest to the lease's token, which only
a reader of the prefiller's memory can learn.

A prompt with media or an adapter gets a second, *text* digest and seal. That one knows the adapter
by its fingerprint, and holds the media as one hash, so a decoder without them can check the rest.
The first pair stays for decoders that know no other.
"""

import hashlib
import hmac
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

Lease = tuple[object, str, str, str]  # The offer, the incarnation, the lease's id and its slot.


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
class Proof:
    """What the fence checks: the token in this slot must turn the digest into the seal."""

    slot: int
    digest: str
    seal: str


def seal(token: bytes, digest: str) -> str:
    return hmac.digest(token, digest.encode(), "sha256").hex()


def whole_digest(lease: Lease, content: Content) -> str:
    return _hash(lease, content, (content.lora, content.cache_salt, content.media))


def text_digest(lease: Lease, content: Content, media: str, media_end: str) -> str:
    stated = media, media_end, content.position_delta
    return _hash(lease, content, ("text", content.adapter, content.cache_salt, stated))


def media_digest(content: Content) -> str:
    return content.absent_media or hashlib.sha256(ascii(content.media).encode()).hexdigest()


def _hash(lease: Lease, content: Content, extras: tuple[object, ...]) -> str:
    tokens: bytes | str
    try:
        tokens = array("i", content.token_ids).tobytes()
    except OverflowError:  # With no tokenizer, 0.32 lets any number through.
        tokens = ascii(list(content.token_ids))
    # `ascii` takes any text that a client can send, also lone surrogates.
    covered = (*lease, tokens, ascii(extras), content.embeddings)
    return hashlib.sha256(msgspec.msgpack.encode(covered)).hexdigest()
