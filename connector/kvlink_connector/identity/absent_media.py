"""Requests that bring an expanded prompt without its media, so that only a load can serve them.

vLLM would embed the placeholders as text. It would also take two such prompts for the same, and
give the second one the first one's KV from its prefix cache.

Embeddings count as absent too, unless a ticket shows that the prefiller had the same ones.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvlink_connector.identity.request import Form, Request
from kvlink_connector.wire.digest import Content

UNKNOWN_MEDIA = "0" * 64


@dataclass(frozen=True)
class _Absent:
    end: int
    digest: str
    cache_salt: str | None  # The client's own.


class AbsentMedia:
    def __init__(self, placeholders: Sequence[int]) -> None:
        self._placeholders = placeholders
        self._requests: dict[str, _Absent] = {}

    def note(self, request: Request, lease: str = "", stated_end: int = 0, digest: str = "") -> str:
        """Looks for absent media, where a ticket states them or else by their placeholders.

        If there are any it returns a cache salt, which only requests of the same `lease` share.
        """
        end = max(0 if request.media else stated_end, self._placeholders_end(request))
        if not request.params.get("do_remote_decode"):  # A prefill is given the real ones.
            end = max([end, *(m.offset + m.length for m in request.media if m.form != Form.RAW)])
        if not end:
            return ""
        self._requests[request.id] = _Absent(end, digest or UNKNOWN_MEDIA, request.cache_salt)
        return f"{request.cache_salt or ''}/kvlink/{lease or secrets.token_hex(16)}"

    def end_of(self, request_id: str) -> int:
        """This engine can compute the request's tokens only from here on."""
        return absent.end if (absent := self._requests.get(request_id)) else 0

    def restore(self, request_id: str, content: Content) -> Content:
        """As an engine that has the media would describe the request."""
        if (absent := self._requests.get(request_id)) is None:
            return content
        return replace(
            content, cache_salt=absent.cache_salt, media_end=absent.end, media_digest=absent.digest
        )

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def _placeholders_end(self, request: Request) -> int:
        if not self._placeholders:
            return 0
        bare = np.isin(request.token_ids[: request.prompt_length], self._placeholders)
        for _, offset, length, _ in request.media:
            bare[offset : offset + length] = False
        # Media expand to runs. One placeholder alone is what somebody typed.
        return int(np.flatnonzero(bare[:-1] & bare[1:]).max(initial=-2)) + 2
