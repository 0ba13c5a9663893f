"""One rank's reads: wait for the link, let vLLM move the data, check the fence, report."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from kvlink_connector.links.thread import READY, STALL_AFTER, STALLED, Callback, Link, Links
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.sidecar.tally import Tally
from kvlink_connector.wire.fence import Check, FenceReader
from kvlink_connector.wire.messages import Attempt
from kvlink_proto.metrics import REQUEST_WAIT
from kvlink_proto.v1.lease_pb2 import Outcome

# A verdict that comes within this time costs no extra engine step.
FENCE_SPIN = 0.0005
# An engine that has nothing else to do sleeps 1 ms between steps. It waits this long in the step
# instead, once for data and once for the fence, if that READ is young enough to end soon.
IDLE_SPIN = 0.003
YOUNG = 0.01
# A read that takes this long gets its link probed.
SLOW_READ = 1.0


class DataPath(Protocol):
    def post_read(self, request_id: str, meta: Any) -> None: ...

    def retry_read(self, request_id: str, meta: Any) -> None: ...

    def fail_read(self, request_id: str) -> None: ...

    def notify_done(self, link: Link, attempt: Attempt) -> None: ...


@dataclass
class _Read:
    attempt: Attempt
    waiting_since: float | None = None
    resume: Callback | None = None
    link: Link | None = None
    posted: float = 0.0
    landed: float = 0.0
    aborted: bool = False
    void: bool = False


class Reads:
    def __init__(
        self,
        data_path: DataPath,
        links: Links,
        fence: FenceReader,
        report: Callable[[Attempt, Outcome.ValueType], None],
        tally: Tally,
    ) -> None:
        self._data_path = data_path
        self._links = links
        self._fence = fence
        self._report = report
        self._tally = tally
        self._reads: dict[str, _Read] = {}
        self._checks: dict[str, Check] = {}
        self._given_up: deque[Attempt] = deque()
        self._next_look = self._fence_spin_until = self._idle_spin_until = 0.0
        self._warnings = RateLimitedWarnings()
        self.stale: set[str] = set()  # Emptied by whoever tells the scheduler.

    def expect(self, request_id: str, attempt: Attempt) -> None:
        self._reads[request_id] = _Read(attempt)

    def start(self, request_id: str, meta: Any) -> None:
        read = self._reads[request_id]
        ticket = read.attempt.ticket
        if read.aborted:
            self._data_path.fail_read(request_id)
            return
        link = read.link = self._links.pin(ticket.incarnation)
        if not meta.awaiting_kvs:  # The prompt was in the local cache.
            if link is None and not ticket.fenced and not read.attempt.shared:
                self.give_up(read.attempt)
            self.finish(request_id, failed=False)
        elif link is None:
            self._wait_for_link(request_id, read, meta)
        else:
            self._end_wait(read)
            read.posted = time.monotonic()
            try:
                assert link.remote is not None
                if ticket.fenced and int(ticket.slot) >= link.remote.tables[0].slots:
                    raise ValueError(f"the prefiller has no fence slot {ticket.slot}")
                if read.attempt.adapter_by_name and link.remote.has_fingerprints:
                    raise ValueError("its params have lost the adapter's fingerprint")
                self._data_path.post_read(request_id, meta)
            except Exception as error:  # vLLM asserts on block lists that do not fit.
                self._warn("post", request_id, repr(error))
                self._data_path.fail_read(request_id)

    def give_up(self, attempt: Attempt) -> None:
        """Frees a lease with no read. Only a link can carry that, perhaps in a later step."""
        self._links.need(
            attempt.engine_id,
            attempt.ticket.incarnation,
            lambda error: None if error else self._given_up.append(attempt),
        )

    def confirm(self, landed: set[str]) -> tuple[set[str], set[str]]:
        good: set[str] = set()
        bad: set[str] = set()
        while self._given_up:
            attempt = self._given_up.popleft()
            if link := self._links.pin(attempt.ticket.incarnation):
                self._data_path.notify_done(link, attempt)
                self._links.unpin(link)
        if not self._reads:
            return good, bad
        for request_id in landed:
            read = self._reads[request_id]
            if not read.attempt.ticket.fenced:
                good.add(request_id)
                continue
            assert read.link is not None
            assert read.link.remote is not None
            try:
                check = self._fence.start(read.link.remote.tables[0], read.attempt.ticket)
                self._checks[request_id] = check
                read.landed = time.monotonic()
            except ConnectionError as error:
                self._warn("fence", request_id, f"cannot read the fence: {error}")
                bad.add(request_id)
        if landed and not self._fence_spin_until:
            now = time.monotonic()
            self._fence_spin_until = now + FENCE_SPIN
            if self._idle_spin_until:
                self._idle_spin_until = now + IDLE_SPIN
        for request_id in list(self._checks):
            if (verdict := self._verdict(request_id)) is not None:
                del self._checks[request_id]
                (good if verdict else bad).add(request_id)
        self._probe_slow_links()
        void = {request_id for request_id in good if self._reads[request_id].void}
        for request_id in void:
            self._warn("void", request_id, "this engine's weights were replaced meanwhile")
        return good - void, bad | void

    def void_all(self) -> None:
        """The reads that have begun run to their end, and then fail."""
        for read in self._reads.values():
            read.void = read.link is not None

    def allow_waiting(self) -> None:
        self._idle_spin_until = time.monotonic() + IDLE_SPIN

    def worth_waiting(self, any_ended: bool) -> bool:
        now = time.monotonic()
        if self._checks and now < self._fence_spin_until:
            return True
        young = (now - max(read.posted, read.landed) < YOUNG for read in self._reads.values())
        if now < self._idle_spin_until and not any_ended and any(young):
            return True
        self._fence_spin_until = self._idle_spin_until = 0.0
        return False

    def on_aborted(self, request_ids: Iterable[str]) -> None:
        """The lease is given up now, with a grace for a router's retry. A READ runs to its end."""
        for request_id in request_ids:
            if read := self._reads.get(request_id):
                read.aborted = True
                self._report(read.attempt, Outcome.OUTCOME_ABORTED)
                if read.resume and self._links.withdraw(
                    read.attempt.ticket.incarnation, read.resume
                ):
                    self._data_path.fail_read(request_id)

    def finish(self, request_id: str, failed: bool) -> None:
        read = self._reads.pop(request_id)
        if check := self._checks.pop(request_id, None):  # vLLM failed it before the verdict.
            check.transfer.abandon()
        attempt, link = read.attempt, read.link
        reports = not read.aborted and (failed or not attempt.shared)
        if reports:
            self._report(attempt, Outcome.OUTCOME_FAILED if failed else Outcome.OUTCOME_DONE)
        if link is None:
            if failed:
                self._end_wait(read)
            return
        if failed:
            self._links.on_probe(link.incarnation)
        elif reports:
            self._data_path.notify_done(link, attempt)
        self._links.unpin(link, answered=bool(read.posted) and not failed)

    def abandon(self) -> None:
        while self._checks:
            self._checks.popitem()[1].transfer.abandon()

    def _wait_for_link(self, request_id: str, read: _Read, meta: Any) -> None:
        def resume(error: str | None) -> None:
            if error is None:
                self._data_path.retry_read(request_id, meta)
            else:
                self._warn("link", request_id, f"no link to {read.attempt.engine_id!r}: {error!r}")
                self._data_path.fail_read(request_id)

        read.waiting_since, read.resume = read.waiting_since or time.monotonic(), resume
        self._links.need(read.attempt.engine_id, read.attempt.ticket.incarnation, resume)

    def _end_wait(self, read: _Read) -> None:
        waited = time.monotonic() - read.waiting_since if read.waiting_since else 0.0
        self._tally.observe(REQUEST_WAIT, waited)

    def _verdict(self, request_id: str) -> bool | None:
        check, read = self._checks[request_id], self._reads[request_id]
        try:
            verdict = self._fence.verdict(check)
        except ConnectionError as error:
            self._warn("fence", request_id, f"cannot read the fence: {error}")
            return False
        link = read.link
        if verdict is None and link is not None and link.state != READY and link.reason:
            if link.state == STALLED and time.monotonic() - read.landed < STALL_AFTER:
                return None  # The data has just come, so the peer is back before the link knows it.
            check.transfer.abandon()  # It writes to scratch memory only, so the request can go.
            self._warn("fence", request_id, f"cannot read the fence: {link.reason}")
            return False
        if verdict is False:
            self.stale.add(request_id)
            self._warn("stale", request_id, "its lease had ended, or its params are forged")
        return verdict

    def _probe_slow_links(self) -> None:
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + SLOW_READ / 2
        for read in self._reads.values():
            if read.link is not None and now - read.posted >= SLOW_READ:
                self._links.on_probe(read.link.incarnation)

    def _warn(self, kind: str, request_id: str, why: str) -> None:
        self._warnings.warn(kind, "KVLink: the load for request %r failed: %s", request_id, why)
