"""Decides when a prefiller may free a request's blocks. Sans-IO.

A lease is released when a decoder reports a good read. An attempt that ends in any other
way starts a grace, in which a router's retry can claim the lease. Suspicion releases nothing:
vLLM's own expiry is the last resort.

A decoder's retirement only suspends its attempts, since a broken stream retires a live process.
A lease stays here until its scheduler says that it is free, which may be long after a release.
"""

import itertools
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from kvlink_proto.v1.engine_pb2 import Lease
from kvlink_proto.v1.lease_pb2 import CAUSE_READ, Cause, Notice, Outcome

GRACE = 2.0
# A notice can arrive before the scheduler has listed its lease, or has replayed it after a restart.
EARLY_NOTICE_TTL = 30.0
MAX_EARLY_NOTICES = 20_000
# A good read's report arrives after its lease is freed, and must not be kept as an early notice.
MAX_FREED = 32_768
MAX_ATTEMPTS = 64

# By an attempt's outcome: the cause of the release, and the grace before it.
_ENDINGS = {
    Outcome.OUTCOME_DONE: (CAUSE_READ, 0.0),
    Outcome.OUTCOME_REJECTED: (Cause.CAUSE_ABORTED, 0.0),
    Outcome.OUTCOME_FAILED: (Cause.CAUSE_READ_FAILED, GRACE),
}

Key = tuple[str, str]  # The prefiller's incarnation, and the lease id.


@dataclass(frozen=True)
class DueRelease:
    key: Key
    cause: Cause.ValueType


@dataclass(slots=True)
class _Attempt:
    ended: bool = False  # Its decoder has reported how it ended.
    orphaned: bool = False  # Its decoder was retired, and has not come back.

    @property
    def live(self) -> bool:
        return not self.ended and not self.orphaned


@dataclass(slots=True)
class _Entry:
    created: float
    request_id: str = ""
    attempts: dict[tuple[str, int], _Attempt] = field(default_factory=dict)
    cause: Cause.ValueType = Cause.CAUSE_UNSPECIFIED
    release_at: float | None = None

    @property
    def claimed(self) -> bool:
        return any(attempt.live for attempt in self.attempts.values())

    def resume(self, attempt: _Attempt) -> None:
        """A live attempt ends any grace."""
        attempt.orphaned = False
        if attempt.live and self.cause != CAUSE_READ:
            self.release_at = None


class Ledger:
    def __init__(self) -> None:
        self._held: dict[Key, _Entry] = {}
        self._early: OrderedDict[Key, _Entry] = OrderedDict()
        self._freed: OrderedDict[Key, None] = OrderedDict()
        self._pending: set[Key] = set()  # Those that may have a release time.
        self._retired: dict[str, float] = {}  # Since when.
        self._renewed: set[Key] = set()

    def on_held(self, prefiller: str, lease: Lease, now: float) -> None:
        key = prefiller, lease.lease_id
        entry = self._held.get(key) or self._early.pop(key, None) or _Entry(now)
        entry.request_id = lease.request_id
        self._held[key] = entry
        self._end_orphans(key, entry)
        self._pending.add(key)  # Its notices may have come first.

    def on_freed(self, prefiller: str, lease_id: str) -> None:
        self._held.pop((prefiller, lease_id), None)
        self._early.pop((prefiller, lease_id), None)
        self._freed[prefiller, lease_id] = None
        if len(self._freed) > MAX_FREED:
            self._freed.popitem(last=False)

    def on_replay(self, prefiller: str, leases: Sequence[Lease], now: float) -> None:
        """Replaces a prefiller's leases. Releases that it may have missed are due again."""
        kept = {lease.lease_id for lease in leases}
        for key in [key for key in self._held if key[0] == prefiller and key[1] not in kept]:
            del self._held[key]  # Not as freed, since a later replay may bring it back.
        for lease in leases:
            self.on_held(prefiller, lease, now)

    def on_notice(self, notice: Notice, now: float) -> None:
        key = notice.prefiller, notice.lease_id
        if key in self._freed:
            return
        entry = self._held.get(key) or self._early_entry(key, now)
        name = notice.decoder, notice.attempt
        if name not in entry.attempts and len(entry.attempts) >= MAX_ATTEMPTS:
            return
        attempt = entry.attempts.setdefault(name, _Attempt())
        if attempt.ended or entry.cause == CAUSE_READ:
            return
        if notice.decoder not in self._retired:
            entry.resume(attempt)
            if notice.renews and key in self._held:
                self._renewed.add(key)
        if notice.HasField("report"):
            attempt.ended = True
            cause, grace = _ENDINGS.get(notice.report.outcome, (Cause.CAUSE_ABORTED, GRACE))
            self._release_unless_claimed(key, entry, cause, now + grace)
        self._end_orphans(key, entry)  # The decoder may have exited before this notice came.

    def on_retired(self, retired: frozenset[str], now: float) -> None:
        """Takes all the incarnations that are known to have exited."""
        news = retired - self._retired.keys()
        self._retired = {decoder: self._retired.get(decoder, now) for decoder in retired}
        for key, entry in self._held.items() if news else ():
            self._end_orphans(key, entry)

    def on_running(self, decoders: Container[str]) -> None:
        """Takes incarnations that are known to be whole, which may have been retired before."""
        for entry in itertools.chain(self._held.values(), self._early.values()):
            for (decoder, _), attempt in entry.attempts.items():
                if decoder in decoders:
                    entry.resume(attempt)

    def take_due(self, now: float) -> list[DueRelease]:
        while self._early and now - next(iter(self._early.values())).created >= EARLY_NOTICE_TTL:
            self._early.popitem(last=False)
        releases = []
        for key in list(self._pending):
            entry = self._held.get(key) or self._given_up(key)
            if entry is None or entry.release_at is None:
                self._pending.remove(key)
            elif now >= entry.release_at:
                self._pending.remove(key)
                releases.append(DueRelease(key, entry.cause))
        return releases

    def take_renewed(self) -> set[Key]:
        renewed, self._renewed = self._renewed, set()
        return renewed

    def attempts(self, key: Key) -> list[tuple[str, int]]:
        """The decoder and number of every attempt on a lease, also of those that ended."""
        return list((self._held.get(key) or self._early[key]).attempts)

    def leases(self) -> Iterator[tuple[str, str, bool]]:
        """Each lease's prefiller and request id, and whether it is claimed."""
        for (prefiller, _), entry in self._held.items():
            yield prefiller, entry.request_id, entry.claimed

    def count(self) -> tuple[int, int]:
        """All leases, and those that are claimed."""
        return len(self._held), sum([e.claimed for e in self._held.values() if e.attempts])

    def _given_up(self, key: Key) -> _Entry | None:
        """A lease that its scheduler has not listed yet, unless it was read.

        NIXL's notification has already freed a successful read.
        """
        entry = self._early.get(key)
        return entry if entry and entry.cause != CAUSE_READ else None

    def _end_orphans(self, key: Key, entry: _Entry) -> None:
        """The grace runs from the exit, however late the claim or the lease became known."""
        for (decoder, _), attempt in entry.attempts.items():
            if decoder in self._retired and attempt.live and entry.cause != CAUSE_READ:
                attempt.orphaned = True
                at = self._retired[decoder] + GRACE
                self._release_unless_claimed(key, entry, Cause.CAUSE_DECODER_GONE, at)

    def _release_unless_claimed(
        self, key: Key, entry: _Entry, cause: Cause.ValueType, at: float
    ) -> None:
        if cause == CAUSE_READ or not entry.claimed:
            entry.cause, entry.release_at = cause, at
            self._pending.add(key)

    def _early_entry(self, key: Key, now: float) -> _Entry:
        if key not in self._early:
            if len(self._early) >= MAX_EARLY_NOTICES:
                self._early.popitem(last=False)
            self._early[key] = _Entry(now)
        return self._early[key]
