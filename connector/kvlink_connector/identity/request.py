"""A request as KVLink sees it. `seam/request.py` reads one from vLLM's."""

import enum
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvlink_connector.identity.place import Place
from kvlink_connector.wire.digest import Content


class Form(enum.Enum):
    """How an engine was given one of a request's media."""

    RAW = enum.auto()  # The image, video or sound itself.
    EMBEDDINGS = enum.auto()  # A router may make these up for a decoder, and count on the load.
    UNSEEN = enum.auto()  # The scheduler does not have its data.


class Media(NamedTuple):
    identifier: str
    offset: int
    length: int
    form: Form = Form.RAW


@dataclass(frozen=True)
class Adapter:
    number: int
    name: str
    path: str
    in_place: bool = False  # vLLM reads its files again, even if it has that number loaded.
    is_3d: bool = False


@dataclass(frozen=True)
class Request:
    id: str
    token_ids: Sequence[int]  # With those generated so far.
    prompt_length: int  # 0 for a prompt that is all embeddings.
    params: Mapping[str, Any] = field(default_factory=dict)
    adapter: Adapter | None = None
    cache_salt: str | None = None
    media: tuple[Media, ...] = ()
    embeddings: Any = None  # An array with a row of bytes for each token.
    is_token_id: Sequence[bool] = ()  # Where a prompt mixes embeddings and tokens.
    position_delta: int = 0
    turned_down: bool = False  # The API has rejected it, and only wants its lease freed.
    place: Place = field(default_factory=Place)
    alias_of: str = ""  # The id that it came with, if that was in use.

    def content(self, count: int, adapter: str) -> Content:
        """Of the first `count` tokens. `adapter` is the identity of the request's adapter."""
        embeddings = b""
        if self.embeddings is not None:
            hashed = hashlib.sha256(self.embeddings[:count].data)
            hashed.update(bytes(self.is_token_id[:count]))
            embeddings = hashed.digest()
        # With the form, since a router may give a stand-in the identifier of the real image.
        media = [(*m[:3], m.form is Form.EMBEDDINGS) for m in self.media if m.offset < count]
        return Content(
            token_ids=self.token_ids[:count],
            adapter=adapter,
            cache_salt=self.cache_salt,
            embeddings=embeddings,
            position_delta=self.position_delta,
            media_digest=hashlib.sha256(ascii(media).encode()).hexdigest() if media else "",
            media_end=max((item.offset + item.length for item in self.media), default=0),
        )
