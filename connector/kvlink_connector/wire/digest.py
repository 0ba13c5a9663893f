"""The digest binds params to one prompt. The seal binds the digest to the lease's token, which only
a reader of the prefiller's memory can learn.
"""

import hashlib
import hmac
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec


@dataclass(frozen=True)
class Content:
    """All that decides the KV of a request's first tokens."""

    token_ids: Sequence[int]
    adapter: str = ""
    cache_salt: str | None = None
    embeddings: bytes = b""
    position_delta: int = 0
    # One hash for all the media, so that a decoder which lacks them can check the rest.
    media_digest: str = ""
    media_end: int = 0  # Also of media that lie past these tokens.


@dataclass(frozen=True)
class Proof:
    """What the fence checks: the token in this slot must turn the digest into the seal."""

    slot: int
    digest: str
    seal: str


def seal(token: bytes, digest: str) -> str:
    return hmac.digest(token, digest.encode(), "sha256").hex()


def digest(content: Content, *place: object) -> str:
    """`place` is all that says where the content's KV is held."""
    tokens: bytes | str
    try:
        tokens = array("i", content.token_ids).tobytes()
    except OverflowError:  # With no tokenizer, 0.32 lets any number through.
        tokens = ascii(list(content.token_ids))
    # `ascii` takes any text that a client can send, also lone surrogates.
    rest = ascii([value for name, value in vars(content).items() if name != "token_ids"])
    return hashlib.sha256(msgspec.msgpack.encode((place, tokens, rest))).hexdigest()
