"""Push mode, in which a router sends both legs of a request at once.

The decoder asks the prefiller once, by a NIXL notification. The prefiller answers through that
reader's ring, each time that the prefill has come further, and last with the ticket.
"""

import enum
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import msgspec

from kvlink_connector.wire.digest import Content, digest
from kvlink_connector.wire.source import Offer, Source

KEY_BYTES = 16
# vLLM wraps the id that both legs were given: in a sample's number, the API's name for the kind of
# request, a prompt's number and a random suffix.
_WRAPPED_ID = re.compile(
    r"(?:[0-9]+_)?(?:cmpl-(.*)-[0-9]{1,5}|(?:chatcmpl-)?(.*?))(?:-[0-9a-f]{8})?", re.DOTALL
)
# For vLLM, which wants to know of the prefiller before any has answered.
UNKNOWN_OFFER = Offer("", [[]], 0, 1)


class Keys(NamedTuple):
    own: bytes  # It covers the prompt, so legs with different prompts never meet.
    transfer: bytes  # The same for all the prompts of one API request.


def keys_of(request_id: str, params: Mapping[str, Any], content: Content | None) -> Keys:
    """With no content they are for all of a request that the API has turned down."""
    if content is None:  # vLLM has made up an id for it, and vllm-router repeats the given one.
        given = params.get("remote_request_id") or request_id
    else:
        wrapped = _WRAPPED_ID.fullmatch(request_id)
        assert wrapped is not None
        given = wrapped[1] or wrapped[2]
    named = params.get("transfer_id")
    name = named if named and isinstance(named, str) else given
    transfer = own = hashlib.sha256(ascii(name).encode()).digest()
    if content:  # A prefiller learns the delta only as it computes.
        own = bytes.fromhex(digest(replace(content, position_delta=0), transfer))
    return Keys(own[:KEY_BYTES], transfer[:KEY_BYTES])


class Verb(enum.IntEnum):
    ASK = 0  # It also claims the lease.
    DROP = 1  # It gives up the leg that it has, if any.
    GIVE_UP = 2  # The same, and also a leg that has yet to come.


class Ask(msgspec.Struct, frozen=True, array_like=True):
    verb: Verb
    decoder: str
    attempt: int
    keys: Keys


class Asks(msgspec.Struct, frozen=True, tag="asks", array_like=True):
    """A NIXL notification. If one is lost, the prefiller closes the ring and is asked again."""

    session: Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
    serial: int  # The first, which is 0, has all that the reader waits for.
    cells_read: int
    asks: list[Ask]


class Posting(msgspec.Struct, frozen=True, array_like=True):
    """A prefill's progress. Each answer to an ask is one, and replaces those before it."""

    run: int = 0  # 0 while it is queued. It changes when the blocks named before have been lost.
    last_chunk: bool = False
    tokens: int = 0  # The KV of these is final,
    block_sizes: tuple[int, ...] = ()  # in the cache groups that have a size here,
    blocks: Sequence[list[int]] = ()  # and in these blocks.
    params: dict[str, Any] | None = None  # With a ticket, once the prefill has ended.
    refusal: str = ""


class Leg(NamedTuple):
    """What a prefiller's scheduler tells its ranks of a request."""

    keys: Keys
    posting: bytes  # Empty once the request and its lease have ended.
    lease: str = ""  # Its id, with the ticket.


@dataclass(frozen=True, kw_only=True)
class Asked(Source):
    """A prefill that may not have begun. Its peer has the engine id that the router named."""

    keys: Keys
    # For each cache group whose blocks are final once they are full, their size. Otherwise 0.
    block_sizes: tuple[int, ...] = ()

    def checked(self, offer: Offer, content: Content) -> Source:
        return self

    def claim(self, decoder: str, attempt: int) -> None:
        return None

    def done(self, decoder: str, attempt: int, senders: int) -> bytes:
        raise AssertionError("only the lease that an answer has named can be given back")


@dataclass(frozen=True)
class Part:
    """The tokens from `start` to `end` of a prompt that is read as it is computed."""

    asked: Asked
    start: int
    end: int
    blocks: Sequence[list[int]]  # The prefiller's, from the first token on, for each cache group.
    is_last: bool = False  # It also has all of the groups that wait for the end.

    def spans(self, counts: Sequence[int]) -> list[range]:
        """Takes how many blocks the decoder lacks in each group, and returns those to read now."""
        spans, total = [], self.asked.tokens or 0
        for count, size in zip(counts, self.asked.block_sizes, strict=True):
            cached = size and -(-total // size) - count
            start, stop = (size and max(0, at // size - cached) for at in (self.start, self.end))
            spans.append(range(start, count if self.is_last else stop))
        return spans
