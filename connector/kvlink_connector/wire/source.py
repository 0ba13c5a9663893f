"""Where a request's KV is, whichever kind of engine holds it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import msgspec

from kvlink_connector.wire.digest import Content, Proof
from kvlink_proto.v1.engine_pb2 import Event
from kvlink_proto.v1.lease_pb2 import Outcome, Report

MAX_NAME = 1024
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME, pattern=r"\A[^\ud800-\udfff]*\Z")]
Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Size = Annotated[int, msgspec.Meta(ge=1, le=4096)]
BlockList = Annotated[list[Index], msgspec.Meta(max_length=1 << 20)]


class Offer(msgspec.Struct, frozen=True):
    """The keys of vLLM's that say which KV is held, and where."""

    remote_engine_id: Name
    remote_block_ids: Annotated[list[BlockList], msgspec.Meta(min_length=1, max_length=1024)]
    remote_num_tokens: Index
    tp_size: Size
    dcp_size: Size = 1
    pp_size: Size = 1


@dataclass(frozen=True)
class Peer:
    """A prefiller. The key of a KVLink engine is its incarnation."""

    engine_id: str
    key: str
    # False where an engine can restart under its key, so that kept payloads go out of date.
    names_one_life: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """A lease, as a request's params describe it."""

    peer: Peer
    lease: str
    node: str = ""  # Of the prefiller's scheduler.
    proof: Proof | None = None  # With none, no fence can show that a read was in time.
    media_end: int | None = None  # None where the params cannot say.
    media_digest: str = ""
    origin: str = ""
    tokens: int | None = None  # How many to load. None leaves the count to vLLM.
    terms: Mapping[str, Any] = field(default_factory=dict)  # More params for vLLM.

    @abstractmethod
    def checked(self, offer: Offer, content: Content) -> "Source":
        """Adds what the params have proven. Raises Refused if they were made for other content."""

    @abstractmethod
    def claim(self, decoder: str, attempt: int) -> Event | None:
        """For sidecars to carry. None if no ledger keeps the lease."""

    @abstractmethod
    def done(self, decoder: str, attempt: int, senders: int) -> bytes:
        """The NIXL notification that gives the lease back."""


@dataclass(frozen=True)
class Attempt:
    """One decoder's try at loading one lease."""

    source: Source
    decoder: str  # Its incarnation.
    number: int
    shared: bool = False  # Siblings read it too, so the scheduler gives the lease back.

    def claim(self) -> Event | None:
        return self.source.claim(self.decoder, self.number)

    def report(self, outcome: Outcome.ValueType) -> Event | None:
        """For all the ranks."""
        if event := self.claim():
            event.notice.report.CopyFrom(Report(outcome=outcome))
        return event

    def done(self, senders: int) -> bytes:
        return self.source.done(self.decoder, self.number, senders)
