"""What KVLink adds to the traffic between a scheduler and its workers, and between workers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec

from kvlink_connector.wire.fence import Grant, RemoteTable
from kvlink_connector.wire.prefixes import Fetch, Fetched, TagChanges, Taken
from kvlink_connector.wire.push import Asks, Leg
from kvlink_connector.wire.region import GpuExport, Mark, Region, RemoteCache
from kvlink_connector.wire.source import Attempt, Peer
from kvlink_proto.v1.lease_pb2 import Notice

Claimant = tuple[str, int]  # A decoder's incarnation, and the number of its attempt.
UNFENCED = "unfenced"  # In place of the incarnation of a decoder that checks no fence.


@dataclass
class StepOrders:
    """From the scheduler to every rank, by request id, on vLLM's connector metadata."""

    revoked: list[str] = field(default_factory=list)
    granted: dict[str, Grant] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
    renewed: list[str] = field(default_factory=list)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    # The prefillers that queued requests will read from.
    needed: set[Peer] = field(default_factory=set)
    renewals: dict[str, "Renew"] = field(default_factory=dict)  # By the prefiller's key.
    # Leases that no load will give back: the API has rejected them, or siblings have shared them.
    given_back: list[Attempt] = field(default_factory=list)
    # The engine has nothing to do but wait for loads, so a worker may wait for them in the step.
    only_loading: bool = False
    traced: list[str] = field(default_factory=list)  # These get a Timing even if they go well.
    tags: TagChanges = field(default_factory=dict)
    fetches: dict[str, Fetch] = field(default_factory=dict)  # By ids of their own.
    # The rest is for push mode.
    legs: dict[str, Leg] = field(default_factory=dict)
    asks: dict[str, Attempt] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # One rank's cause, for the others.
    unwanted: list[str] = field(default_factory=list)  # Those that have ended with no blocks.
    paused: bool = False  # No step may follow for a while.

    @property
    def for_loads(self) -> bool:
        pulls = self.attempts, self.needed, self.renewals, self.given_back, self.fetches
        return any((*pulls, self.asks, self.refused, self.unwanted, self.traced, self.paused))

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass(frozen=True)
class Timing:
    """One rank's load of one request. Times are nanoseconds on the wall clock."""

    request_id: str
    prefiller: str
    phases: tuple[tuple[str, int], ...]  # Each one's name and start, which is 0 if it never began.
    ended: int
    bytes: int
    error: str

    @property
    def seconds(self) -> float:
        return (self.ended - self.phases[0][1]) / 1e9

    def spans(self) -> list[tuple[str, int, int]]:
        """The name, start and end of each phase that began."""
        begun = [(name, start) for name, start in self.phases if start]
        ends = [*(start for _, start in begun[1:]), self.ended]
        return [(*phase, end) for phase, end in zip(begun, ends, strict=True)]


@dataclass(frozen=True)
class Heard:
    """What has come of an ask. With neither a lease nor a refusal, the prefill has begun."""

    found: Attempt | None = None
    refusal: str = ""


@dataclass
class StepReport:
    """From ranks to their scheduler, by request id: what vLLM's own results do not say."""

    stale: set[str] = field(default_factory=set)
    expired: set[str] = field(default_factory=set)
    read_unfenced: set[str] = field(default_factory=set)
    claimed: set[tuple[str, Claimant]] = field(default_factory=set)  # These two go by lease id.
    given_up: set[tuple[str, Claimant]] = field(default_factory=set)
    timings: set[Timing] = field(default_factory=set)
    heard: list[tuple[str, Heard]] = field(default_factory=list)
    fetched: list[Fetched] = field(default_factory=list)
    drained: list[str] = field(default_factory=list)  # Fetches that were given up in flight.
    taken: list[int] = field(default_factory=list)  # Blocks that a peer has a copy of.
    unlisted: bool = False  # A rank has a payload that the scheduler has not taken.

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __or__(self, other: "StepReport") -> "StepReport":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return StepReport(*(a + b if isinstance(a, list) else a | b for a, b in pairs))

    def take(self) -> "StepReport":
        taken = replace(self)
        vars(self).update(vars(StepReport()))
        return taken


@dataclass
class Published:
    """What a rank tells its scheduler at start-up, after a sleep and after a change of weights."""

    payload_hash: bytes
    profile: bytes
    stock_payload: bytes
    ranks: tuple[int, int]  # vLLM's key for it: the PP rank and the TP rank.
    adapters: dict[int, str] = field(default_factory=dict)  # Those that it was handed as tensors.


class Payload(msgspec.Struct, frozen=True):
    """What a reader needs to link to one worker."""

    vllm: bytes
    dcp_size: int
    fence_address: int
    fence_slots: int
    # The same in all payloads of one set of agents. NIXL can hold only one of them at a time.
    family: str = ""
    registration: int = 0  # Grows with each publication, so that the hash changes.
    profile: bytes = b""  # Empty for a stock prefiller, which also has no mark and no machine.
    sample: Region | None = None  # None for a rank that holds no KV.
    mark: Mark | None = None
    machine: str = ""
    rings: int = 0
    tags: int = 0
    may_unmap: bool = False
    gpu: GpuExport | None = None  # None for KV in host memory.
    # The rest is for stock prefillers: where `fence_address` lies, and their clock minus ours.
    memory: str = "DRAM"
    device: int = 0
    clock_offset: float | None = None

    def table(self, agent: str) -> RemoteTable:
        fence = self.fence_address, self.fence_slots, self.memory, self.device
        return RemoteTable(agent, *fence, self.rings, self.tags, self.may_unmap)

    def cache(self, agent: str, own_machine: str) -> RemoteCache | None:
        same = self.machine == own_machine if self.machine and own_machine else None
        return RemoteCache(agent, self.sample, self.mark, same) if self.sample else None


class Done(msgspec.Struct, frozen=True, tag="done", array_like=True):
    """A NIXL notification: this sender has read a lease, and the fence has passed."""

    lease_id: str
    decoder: str
    attempt: int
    senders: int


class Renew(msgspec.Struct, frozen=True, tag="renew", array_like=True):
    """A NIXL notification: requests still wait for these leases."""

    lease_ids: list[str]
    claimants: list[Claimant]  # One for each lease.
    node: str = ""  # The prefiller's, for when sidecars have to carry the claims.

    def notices(self, prefiller: str) -> Iterator[Notice]:
        for lease_id, claimant in zip(self.lease_ids, self.claimants, strict=True):
            notice = Notice(prefiller=prefiller, node_hint=self.node, lease_id=lease_id)
            (notice.decoder, notice.attempt), notice.renews = claimant, True
            yield notice


_NOTIFICATIONS = msgspec.msgpack.Decoder(Done | Renew | Asks | Taken)


def read_notification(raw: bytes) -> Done | Renew | Asks | Taken | None:
    try:
        notification: Done | Renew | Asks | Taken = _NOTIFICATIONS.decode(raw)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return notification
