"""What KVLink adds to the traffic between a scheduler and its workers, and between workers."""

import re
from dataclasses import dataclass, field

import msgspec

from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.params import Grant, Ticket
from kvlink_proto.v1.lease_pb2 import Notice, Outcome, Report


@dataclass(frozen=True)
class Attempt:
    """One decoder's try at loading one lease."""

    ticket: Ticket
    engine_id: str  # The prefiller's.
    decoder: str  # The decoder's incarnation.
    number: int
    adapter_by_name: bool = False  # Its ticket does not say which adapter has that name.
    shared: bool = False  # After a good read it is for the scheduler to give the lease back.

    def claim(self) -> Notice:
        return Notice(
            prefiller=self.ticket.incarnation,
            node_hint=self.ticket.node,
            lease_id=self.ticket.lease,
            decoder=self.decoder,
            attempt=self.number,
        )

    def report(self, outcome: Outcome.ValueType, rank: int = 0, readers: int = 1) -> Notice:
        notice = self.claim()
        notice.report.CopyFrom(Report(outcome=outcome, rank=rank, readers=readers))
        return notice

    def done(self, senders: int) -> bytes:
        """The NIXL notification, in the form that the prefiller reads."""
        if not self.ticket.fenced:
            return f"{self.ticket.lease}:{senders}".encode()
        return msgspec.msgpack.encode(Done(self.ticket.lease, self.decoder, self.number, senders))


@dataclass
class StepOrders:
    """From the scheduler to every rank, by request id, on vLLM's connector metadata."""

    revoked: list[str] = field(default_factory=list)
    granted: dict[str, Grant] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    # The prefillers that waiting requests will read from: engine ids by incarnation.
    needed: dict[str, str] = field(default_factory=dict)
    # Stock prefillers' leases that nobody will read. Only a worker can tell them so.
    rejected: list[Attempt] = field(default_factory=list)
    # Shared leases that every sibling has read.
    shared: list[Attempt] = field(default_factory=list)
    # The engine has nothing to do but wait for loads, so a worker may wait for them in the step.
    only_loading: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Payload(msgspec.Struct, frozen=True):
    """What a reader needs to link to one worker."""

    vllm: bytes
    dcp_size: int
    fence_address: int
    fence_slots: int
    # The same in all payloads of one set of agents. NIXL can hold only one of them at a time.
    family: str = ""
    registration: int = 0  # Grows with each publication, so that the hash changes.
    profile: bytes = b""  # Empty from a connector that takes no fingerprint.
    # The rest is for stock prefillers: where `fence_address` lies, and their clock minus ours.
    memory: str = "DRAM"
    device: int = 0
    clock_offset: float | None = None

    def table(self, agent: str) -> RemoteTable:
        return RemoteTable(agent, self.fence_address, self.fence_slots, self.memory, self.device)


class Done(msgspec.Struct, frozen=True, tag="done", array_like=True):
    """A NIXL notification: this sender has read a lease, and the fence has passed."""

    lease_id: str
    decoder: str
    attempt: int
    senders: int


class Renew(msgspec.Struct, frozen=True, tag="renew", array_like=True):
    """A NIXL notification: requests still wait for these leases."""

    lease_ids: list[str]


@dataclass(frozen=True)
class StockDone:
    """A stock decoder's notification: this sender has read a request's blocks."""

    request_id: str
    senders: int


@dataclass(frozen=True)
class StockRenew:
    request_ids: list[str]


_NOTIFICATIONS = msgspec.msgpack.Decoder(Done | Renew)


def read_notification(raw: bytes) -> Done | Renew | None:
    try:
        notification: Done | Renew = _NOTIFICATIONS.decode(raw)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return notification


def read_stock_notification(raw: bytes) -> StockDone | StockRenew | None:
    text = raw.decode(errors="replace")
    if text.startswith("HB:"):
        return StockRenew(text[3:].split(","))
    match = re.fullmatch(r"(.*):([1-9][0-9]{0,5})", text, re.DOTALL)
    return StockDone(match[1], int(match[2])) if match else None
