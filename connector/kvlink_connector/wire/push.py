"""How the two legs of a request find each other when a router sends both at once."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvlink_connector.wire.board import KEY_BYTES
from kvlink_connector.wire.digest import Content, digest
from kvlink_connector.wire.source import Offer, Source

# vLLM puts a sample's number before the id that both legs were given, and a random suffix after.
_REQUEST_ID = re.compile(r"(?:[0-9]+_)?(.*?)(?:-[0-9a-f]{8})?", re.DOTALL)
# For vLLM, which wants to know of the prefiller before a decoder's workers have found it.
UNKNOWN_OFFER = Offer("", [[]], 0, 1)


class Keys(NamedTuple):
    """On the board."""

    own: bytes  # It covers the prompt, so legs with different prompts never meet.
    transfer: bytes  # Any finished prefill of that transfer. It shows a leg with another prompt.


def keys_of(request_id: str, params: Mapping[str, Any], content: Content) -> Keys:
    transfer = params.get("transfer_id")
    if not (transfer and isinstance(transfer, str)):
        transfer = _REQUEST_ID.fullmatch(request_id)[1]  # type: ignore[index]
    hashed = hashlib.sha256(ascii(transfer).encode()).digest()
    # A prefiller learns the delta only as it computes, and each leg has its own media.
    own = bytes.fromhex(digest(replace(content, position_delta=0), hashed))
    return Keys(own[:KEY_BYTES], hashed[:KEY_BYTES])


@dataclass(frozen=True, kw_only=True)
class Sought(Source):
    """A prefill that may not have begun. Its peer has the engine id that the router named."""

    keys: Keys
    # For each cache group whose blocks are final once they are full, their size. Otherwise 0.
    block_sizes: tuple[int, ...] = ()

    def checked(self, offer: Offer, content: Content) -> Source:
        return self

    def claim(self, decoder: str, attempt: int) -> None:
        return None

    def done(self, decoder: str, attempt: int, senders: int) -> bytes:
        raise AssertionError("only the lease that was found can be given back")


@dataclass(frozen=True)
class Part:
    """The tokens from `start` to `end` of a prompt that is read as it is computed."""

    sought: Sought
    start: int
    end: int
    blocks: Sequence[list[int]]  # The prefiller's, from the first token on, for each cache group.
    is_last: bool = False  # It also has all of the groups that wait for the end.

    def spans(self, counts: Sequence[int]) -> list[range]:
        """Takes how many blocks the decoder lacks in each group, and returns those to read now."""
        spans, total = [], self.sought.tokens or 0
        for count, size in zip(counts, self.sought.block_sizes, strict=True):
            cached = size and -(-total // size) - count
            start, stop = (size and max(0, at // size - cached) for at in (self.start, self.end))
            spans.append(range(start, count if self.is_last else stop))
        return spans
