"""What KVLink adds to the traffic between a scheduler and its workers, and between workers."""

from dataclasses import dataclass, field

import msgspec

from kvlink_connector.params import Grant, Ticket
from kvlink_proto.v1.lease_pb2 import Notice, Outcome, Report


@dataclass(frozen=True)
class Attempt:
    """One decoder's try at loading one lease."""

    ticket: Ticket
    engine_id: str  # The prefiller's.
    decoder: str  # The decoder's incarnation.
    number: int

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


@dataclass
class StepOrders:
    """From the scheduler to every rank, by request id, on vLLM's connector metadata."""

    revoked: list[str] = field(default_factory=list)
    granted: dict[str, Grant] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    # The prefillers that waiting requests will read from: engine ids by incarnation.
    needed: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Payload(msgspec.Struct, frozen=True):
    """What a reader needs to link to one worker."""

    vllm: bytes
    dcp_size: int
    fence_address: int
    fence_slots: int


class Done(msgspec.Struct, frozen=True, tag="done", array_like=True):
    """A NIXL notification: this sender has read a lease, and the fence has passed."""

    lease_id: str
    decoder: str
    attempt: int
    senders: int


class Renew(msgspec.Struct, frozen=True, tag="renew", array_like=True):
    """A NIXL notification: requests still wait for these leases."""

    lease_ids: list[str]


_NOTIFICATIONS = msgspec.msgpack.Decoder(Done | Renew)


def read_notification(raw: bytes) -> Done | Renew | None:
    try:
        notification: Done | Renew = _NOTIFICATIONS.decode(raw)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return notification
