"""A prefiller's leases, as its scheduler sees them."""

import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.fence import TOKEN_BYTES, Grant
from kvlink_connector.wire.messages import Claimant, StepOrders, StepReport
from kvlink_proto import word
from kvlink_proto.metrics import LEASE_RELEASES, UNFENCED_READS
from kvlink_proto.v1.engine_pb2 import Event, Lease, Release
from kvlink_proto.v1.lease_pb2 import Cause, Notice, Outcome


@dataclass
class _Held:
    request_id: str
    blocks: Sequence[Sequence[int]]  # By cache group.
    cause: Cause.ValueType = Cause.CAUSE_UNSPECIFIED
    unfenced: bool = False
    for_next_turn: bool = False  # Which does not come if the chat has ended.
    # Claimants that NIXL has reported. True if one has claimed again since the ledger was told.
    claimants: dict[Claimant, bool] = field(default_factory=dict)

    def outlives(self, release: Release) -> bool:
        """A ledger hears of claims up to a second late, so it may not know of a retry."""
        heard = {(name.decoder, name.attempt) for name in release.heard}
        return release.cause != Cause.CAUSE_READ and bool(heard and self.claimants.keys() - heard)


class Leases:
    """The client's threads call `on_release`, `on_renewal`, `held`, `held_share`, `take_claims`."""

    def __init__(self, slots: int, sidecar: Outlet) -> None:
        self._defer, self._send = sidecar.defer, sidecar.send
        self._tally = sidecar.tally
        self._cache_blocks = slots  # There is a slot for each block.
        self._free_slots = list(range(slots))
        self._grants: dict[str, Grant | None] = {}  # By request id. None where no slot was free.
        self._held: dict[str, _Held] = {}  # By lease id.
        self._revoked: list[str] = []
        self._void: set[str] = set()  # Request ids, as is the next.
        self._begun_anew: list[str] = []
        self._releases: deque[Release] = deque()
        self._renewals: deque[str] = deque()  # Lease ids.

    @property
    def count(self) -> int:
        return len(self._held)

    def grant_of(self, request_id: str) -> Grant | None:
        return self._grants.get(request_id)

    def hold(self, request_id: str, grant: Grant, blocks: Sequence[Sequence[int]] = ()) -> None:
        self._held[lease_id := grant.lease_id] = _Held(request_id, blocks)
        self._defer(
            lambda: Event(held=_lease(lease_id, request_id)) if lease_id in self._held else None
        )

    def mark_for_next_turn(self, request_id: str) -> None:
        for held in self._held_for([request_id]):
            held.for_next_turn = True

    def revoke(self, request_id: str) -> None:
        """The request has ended, and holds no blocks."""
        if request_id in self._grants:
            if grant := self._take_back(request_id):
                self._held.pop(grant.lease_id, None)  # If its offer has failed half way.
            self._revoked.append(request_id)

    def void(self, request_ids: Iterable[str] | None = None) -> None:
        """What these requests, or all, have computed so far must not be read."""
        self._void.update(
            self._grants if request_ids is None else self._grants.keys() & request_ids
        )

    def is_void(self, request_id: str) -> bool:
        return request_id in self._void

    def begin_anew(self, request_id: str) -> None:
        """The request has no KV yet, so a token that a sleep has cleared can be written again."""
        if request_id in self._void:
            self._void.remove(request_id)
            self._begun_anew.append(request_id)

    def release_all(self) -> None:
        for held in self._held.values():
            self.withdraw(held.request_id)

    def withdraw(self, request_id: str) -> None:
        if grant := self.grant_of(request_id):
            self.on_release(Release(lease_id=grant.lease_id, cause=Cause.CAUSE_ABORTED))

    def on_release(self, release: Release) -> None:
        self._releases.append(release)

    def on_renewal(self, lease_id: str) -> None:
        if lease_id in self._held:
            self._renewals.append(lease_id)

    def on_report(self, report: StepReport) -> None:
        for held in self._held_for(report.expired):
            held.cause = held.cause or Cause.CAUSE_EXPIRED
        for held in self._held_for(report.read_unfenced):
            held.unfenced = True
        for lease_id, claimant in report.claimed:
            if lease_id in self._held:
                self._held[lease_id].claimants[claimant] = True

    def on_given_up(self, attempts: Iterable[tuple[str, Claimant]], prefiller: str) -> None:
        """Asks that were taken back. The ledger keeps each lease a while for the router's retry."""
        for lease_id, (decoder, attempt) in attempts:
            notice = Notice(
                prefiller=prefiller, lease_id=lease_id, decoder=decoder, attempt=attempt
            )
            notice.report.outcome = Outcome.OUTCOME_ABORTED
            self._send(Event(notice=notice))

    def on_freed(self, request_id: str) -> None:
        """Every rank has cleared the token and reported."""
        if (grant := self._take_back(request_id)) and (
            held := self._held.pop(grant.lease_id, None)
        ):
            # With no release from the ledger, the decoder's NIXL notification has freed it.
            cause = word(Cause.DESCRIPTOR, held.cause or Cause.CAUSE_READ)
            unused = held.for_next_turn and held.cause == Cause.CAUSE_EXPIRED
            self._tally.count(LEASE_RELEASES, "unused" if unused else cause)
            if held.unfenced:
                self._tally.count(UNFENCED_READS, "prefiller")
            self._defer(lambda: Event(freed=grant.lease_id))

    def fill(self, orders: StepOrders, scheduled: Iterable[str], stalled: bool = False) -> None:
        """Tokens go out with a request's first step, as a decoder may read right after its last.

        An engine that is `stalled` for lack of blocks ignores the renewals that sidecars bring.
        Otherwise one paused decoder could fill its cache and stop it for all the others.
        """
        orders.revoked, self._revoked = self._revoked, []
        for request_id in scheduled:
            if self.grant_of(request_id) is None:
                self._grants[request_id] = None
                if self._free_slots:
                    token = secrets.token_bytes(TOKEN_BYTES)
                    grant = Grant(secrets.token_hex(16), self._free_slots.pop(), token)
                    self._grants[request_id] = orders.granted[request_id] = grant
        while self._begun_anew:
            if again := self.grant_of(request_id := self._begun_anew.pop()):
                orders.granted[request_id] = again
        while self._releases:
            release = self._releases.popleft()
            if (held := self._held.get(release.lease_id)) and not held.outlives(release):
                held.cause = held.cause or release.cause
                orders.released.append(held.request_id)
        while self._renewals:
            if (held := self._held.get(self._renewals.popleft())) and not stalled:
                orders.renewed.append(held.request_id)

    def held(self) -> list[Lease]:
        return [_lease(lease_id, held.request_id) for lease_id, held in self._held.copy().items()]

    def held_share(self) -> float:
        """Of the cache. A block of a prefix that several leases share counts once."""
        groups = (group for held in self._held.copy().values() for group in held.blocks)
        return len(set[int]().union(*groups)) / self._cache_blocks

    def take_claims(self, prefiller: str) -> list[Event]:
        """A claim is repeated for as long as its request waits, so a new ledger hears of it too."""
        events = []
        for lease_id, held in self._held.copy().items():
            for (decoder, attempt), is_news in held.claimants.copy().items():
                if is_news:
                    held.claimants[decoder, attempt] = False
                    name = Notice(
                        prefiller=prefiller, lease_id=lease_id, decoder=decoder, attempt=attempt
                    )
                    events.append(Event(notice=name))
        return events

    def _held_for(self, request_ids: Iterable[str]) -> list[_Held]:
        grants = filter(None, map(self.grant_of, request_ids))
        return [self._held[grant.lease_id] for grant in grants if grant.lease_id in self._held]

    def _take_back(self, request_id: str) -> Grant | None:
        self._void.discard(request_id)
        if grant := self._grants.pop(request_id, None):
            self._free_slots.append(grant.slot)
        return grant


def _lease(lease_id: str, request_id: str) -> Lease:
    return Lease(lease_id=lease_id, request_id=request_id.encode(errors="replace").decode())
