"""Requests that bring an expanded prompt without its media, so that only a load can serve them.

vLLM would embed the placeholders as text. It would also take two such prompts for the same, and
give the second one the first one's KV from its prefix cache.
"""

import secrets
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvlink_connector.seam.profile import media_spans
from kvlink_connector.wire.digest import Content

# The fields in which most models' configs give their placeholders.
_PLACEHOLDERS = [
    f"{kind}_token_{n}" for kind in ("image", "video", "audio") for n in ("id", "index")
]
_UNKNOWN_MEDIA = "0" * 64


@dataclass(frozen=True)
class _Absent:
    end: int
    digest: str
    cache_salt: str | None  # The client's own.


class AbsentMedia:
    def __init__(self, model_config: Any) -> None:
        fields = _PLACEHOLDERS if model_config.is_multimodal_model else ()
        found = (getattr(model_config.hf_config, field, None) for field in fields)
        self._placeholders = [token for token in found if isinstance(token, int)]
        self._requests: dict[str, _Absent] = {}

    def note(self, request: Any, lease: str = "", stated_end: int = 0, digest: str = "") -> None:
        """Looks for absent media, where a ticket states them or else by their placeholders.

        Such a request shares cached blocks only with others of the same `lease`.
        """
        end = max(0 if request.mm_features else stated_end, self._placeholders_end(request))
        if end:
            self._requests[request.request_id] = _Absent(
                end, digest or _UNKNOWN_MEDIA, request.cache_salt
            )
            request.cache_salt = (
                f"{request.cache_salt or ''}/kvlink/{lease or secrets.token_hex(16)}"
            )
            request.block_hashes.clear()
            request.update_block_hashes()

    def end_of(self, request_id: str) -> int:
        """This engine can compute the request's tokens only from here on."""
        return absent.end if (absent := self._requests.get(request_id)) else 0

    def restore(self, request_id: str, content: Content) -> Content:
        """As an engine that has the media would describe the request."""
        if (absent := self._requests.get(request_id)) is None:
            return content
        return replace(
            content, cache_salt=absent.cache_salt, media_end=absent.end, absent_media=absent.digest
        )

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def _placeholders_end(self, request: Any) -> int:
        if not self._placeholders or not request.prompt_token_ids:
            return 0
        bare = np.isin(request.prompt_token_ids, self._placeholders)
        for start, end in media_spans(request):
            bare[start:end] = False
        # Media expand to runs. One placeholder alone is what somebody typed.
        return int(np.flatnonzero(bare[:-1] & bare[1:]).max(initial=-2)) + 2
