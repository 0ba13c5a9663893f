"""A decoder's rank: wait for the link, let vLLM move the data, check the fence, notify."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.table import Link, Wait
from kvlink_connector.links.thread import Links
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.fence import Check, FenceReader
from kvlink_connector.wire.messages import Renew, StepOrders, StepReport, Timing
from kvlink_connector.wire.source import Attempt
from kvlink_proto.metrics import REQUEST_WAIT
from kvlink_proto.v1.engine_pb2 import Event

# A verdict that comes within this time costs no extra engine step.
FENCE_SPIN = 0.0005
# An engine that has nothing else to do sleeps 1 ms between steps. It waits this long in the step
# instead, once for data and once for the fence, if that READ is young enough to end soon.
IDLE_SPIN = 0.003
YOUNG = 0.01
# A read that takes this long gets its link probed.
SLOW_READ = 1.0


class Reader(Protocol):
    """What moves the data: vLLM's worker, as `seam/pull/transfers.py` has it."""

    def post_read(self, request_id: str) -> None: ...
    def retry_read(self, request_id: str) -> None: ...
    def fail_read(self, request_id: str) -> None: ...
    def end_read(self, request_id: str) -> int: ...
    def count_failed_notification(self) -> None: ...


@dataclass
class _Read:
    attempt: Attempt
    waiting_since: float | None = None
    link: Link | None = None
    posted: float = 0.0
    landed: float = 0.0
    last_seen_in_flight: float = 0.0
    aborted: bool = False
    void: bool = False
    traced_since: float = 0.0
    error: str = ""


class DecodeWorker:
    def __init__(
        self, vllm: Reader, agent: Agent, links: Links, sidecar: Outlet, report: StepReport
    ) -> None:
        self._vllm = vllm
        self._agent = agent
        self._links = links
        self._sidecar = sidecar
        self._report = report
        self._fence = FenceReader(agent)
        self._reads: dict[str, _Read] = {}  # By request id, as are the next two.
        self._waits: dict[str, Wait] = {}
        self._checks: dict[str, Check] = {}
        self._giving_back: dict[Wait, Attempt] = {}
        self._next_look = self._looked = self._fence_spin_until = self._idle_spin_until = 0.0
        self._warnings = RateLimitedWarnings()

    def before_reads(self, orders: StepOrders) -> None:
        for request_id, attempt in orders.attempts.items():
            self._reads[request_id] = _Read(attempt)
        for request_id in orders.traced:
            self._reads[request_id].traced_since = time.monotonic()
        for peer in orders.needed:
            self._links.wait_for(peer, time.monotonic())
        for attempt in *orders.rejected, *orders.shared:
            self._give_back(attempt)
        # Before the READs, since over RDMA a claim would queue behind them.
        for key, renewal in orders.renewals.items():
            self._renew(key, renewal)
        if self._waits or self._giving_back:
            self._follow_waits()

    def after_reads(self, orders: StepOrders) -> None:
        if orders.only_loading:
            self._idle_spin_until = time.monotonic() + IDLE_SPIN

    def start(self, request_id: str, loads: bool) -> None:
        """Posts the read, fails it, or has it wait for its link."""
        read = self._reads[request_id]
        source, now = read.attempt.source, time.monotonic()
        if read.aborted:
            self._vllm.fail_read(request_id)
            return
        link = read.link = self._links.pin(source.peer.key)
        if not loads:  # The prompt was in the local cache.
            if link is None and not source.proof and not read.attempt.shared:
                self._give_back(read.attempt)
            self.finish(request_id, failed=False)
        elif link is None:
            read.waiting_since = read.waiting_since or now
            self._waits[request_id] = self._links.wait_for(source.peer, read.waiting_since)
        else:
            self._count_wait(read)
            read.posted = now
            try:
                assert link.remote is not None
                if source.proof and source.proof.slot >= link.remote.tables[0].slots:
                    raise ValueError(f"the prefiller has no fence slot {source.proof.slot}")
                self._vllm.post_read(request_id)
            except Exception as error:  # vLLM asserts on block lists that do not fit.
                self._warn("post", request_id, repr(error))
                self._vllm.fail_read(request_id)

    def confirm(self, landed: set[str]) -> tuple[set[str], set[str]]:
        """Takes the reads whose data is in, and returns those now proven good, and the bad."""
        good: set[str] = set()
        bad: set[str] = set()
        if not self._reads:
            return good, bad
        now = time.monotonic()
        looked, self._looked = self._looked, now
        for request_id in landed:
            read = self._reads[request_id]
            read.landed, read.last_seen_in_flight = now, looked
            if (proof := read.attempt.source.proof) is None:
                good.add(request_id)
                continue
            assert read.link is not None
            assert read.link.remote is not None
            try:
                self._checks[request_id] = self._fence.start(read.link.remote.tables[0], proof)
            except ConnectionError as error:
                self._warn("fence", request_id, f"cannot read the fence: {error}")
                bad.add(request_id)
        if landed and not self._fence_spin_until:
            self._fence_spin_until = time.monotonic() + FENCE_SPIN
            if self._idle_spin_until:
                self._idle_spin_until = time.monotonic() + IDLE_SPIN
        for request_id in list(self._checks):
            if (verdict := self._verdict(request_id, now)) is not None:
                del self._checks[request_id]
                (good if verdict else bad).add(request_id)
        self._probe_slow_links(now)
        void = {request_id for request_id in good if self._reads[request_id].void}
        for request_id in void:
            self._warn("void", request_id, "this engine's weights were replaced meanwhile")
        return good - void, bad | void

    def void_all(self) -> None:
        """The reads that have begun run to their end, and then fail."""
        for read in self._reads.values():
            read.void = read.link is not None

    def worth_waiting(self, any_ended: bool) -> bool:
        """Whether to look at the reads again, rather than leave them to the next step."""
        now = time.monotonic()
        if self._checks and now < self._fence_spin_until:
            return True
        young = (now - max(read.posted, read.landed) < YOUNG for read in self._reads.values())
        if now < self._idle_spin_until and not any_ended and any(young):
            return True
        self._fence_spin_until = self._idle_spin_until = 0.0
        return False

    def on_aborted(self, request_ids: Iterable[str]) -> None:
        """A READ runs to its end, but frees nothing: the router may retry."""
        for request_id in request_ids:
            if read := self._reads.get(request_id):
                read.aborted = True
                if self._waits.pop(request_id, None):
                    self._vllm.fail_read(request_id)

    def finish(self, request_id: str, failed: bool) -> None:
        read = self._reads.pop(request_id)
        self._waits.pop(request_id, None)
        if check := self._checks.pop(request_id, None):  # vLLM failed it before the verdict.
            self._fence.abandon(check)
        size = self._vllm.end_read(request_id)
        if read.traced_since:
            self._report.timings.add(self._timing(request_id, read, size, failed))
        attempt, link = read.attempt, read.link
        if link is None:
            if failed:
                self._count_wait(read)
            return
        if failed:
            self._links.probe(link.key)
        elif not (read.aborted or attempt.shared):
            assert link.remote is not None
            self._notify(link, attempt.done(link.remote.senders))
        if read.posted and not failed:
            moved = Moved(size, read.landed - read.posted, read.last_seen_in_flight - read.posted)
            self._links.on_read(link, read.posted, moved)
        self._links.unpin(link)

    def abandon(self) -> None:
        while self._checks:
            self._fence.abandon(self._checks.popitem()[1])

    def _renew(self, key: str, renewal: Renew) -> None:
        """Claims go over NIXL, and through the sidecars only where that will not do."""
        if link := self._links.pin(key):
            sent = self._notify(link, msgspec.msgpack.encode(renewal))
            self._links.unpin(link)
            if sent:
                return
        for claim in renewal.notices(key):
            self._sidecar.send(Event(notice=claim))

    def _give_back(self, attempt: Attempt) -> None:
        """Frees a lease with no read. Only a link can carry that, perhaps in a later step."""
        self._giving_back[self._links.wait_for(attempt.source.peer, time.monotonic())] = attempt

    def _follow_waits(self) -> None:
        self._links.expire_waits()
        for request_id in [each for each, wait in self._waits.items() if wait.over]:
            wait = self._waits.pop(request_id)
            if wait.error:
                self._warn(
                    "link", request_id, f"no link to {wait.peer.engine_id!r}: {wait.error!r}"
                )
                self._vllm.fail_read(request_id)
            else:
                self._vllm.retry_read(request_id)
        for wait in [wait for wait in self._giving_back if wait.over]:
            attempt = self._giving_back.pop(wait)
            if link := self._links.pin(wait.peer.key):
                assert link.remote is not None
                self._notify(link, attempt.done(link.remote.senders))
                self._links.unpin(link)

    def _notify(self, link: Link, notification: bytes) -> bool:
        assert link.remote is not None
        sent = True
        for table in link.remote.tables:
            try:
                self._agent.notify(table.agent, notification)
            except ConnectionError:
                self._vllm.count_failed_notification()
                self._links.probe(link.key)
                sent = False
        return sent

    def _count_wait(self, read: _Read) -> None:
        waited = time.monotonic() - read.waiting_since if read.waiting_since else 0.0
        self._sidecar.tally.observe(REQUEST_WAIT, waited)

    def _timing(self, request_id: str, read: _Read, size: int, failed: bool) -> Timing:
        ended, now = time.time_ns(), time.monotonic()
        fenced = read.landed if read.attempt.source.proof else 0
        starts = {"link_wait": read.traced_since, "read": read.posted, "fence": fenced}
        return Timing(
            request_id,
            read.attempt.source.peer.engine_id,
            tuple(
                (name, ended - int((now - at) * 1e9) if at else 0) for name, at in starts.items()
            ),
            ended,
            size,
            (read.error or "NIXL's READ failed") if failed else "",
        )

    def _verdict(self, request_id: str, now: float) -> bool | None:
        check, read = self._checks[request_id], self._reads[request_id]
        assert read.link is not None
        try:
            verdict = self._fence.verdict(check)
            # If the data has just landed, the prefiller may answer though its link is stalled.
            if verdict is None and read.link.cause and now >= read.landed + read.link.patience:
                raise ConnectionError(read.link.reason)
        except ConnectionError as error:
            self._fence.abandon(check)  # Its READ lands in scratch memory, not in a block.
            self._warn("fence", request_id, f"cannot read the fence: {error}")
            return False
        if verdict is False:
            self._report.stale.add(request_id)
            self._warn("stale", request_id, "its lease had ended, or its params are forged")
        return verdict

    def _probe_slow_links(self, now: float) -> None:
        if now < self._next_look:
            return
        self._next_look = now + SLOW_READ / 2
        for read in self._reads.values():
            if read.link is not None and now >= read.posted + SLOW_READ:
                self._links.probe(read.link.key)

    def _warn(self, kind: str, request_id: str, why: str) -> None:
        self._reads[request_id].error = why
        self._sidecar.tally.blame("stale" if kind == "stale" else "failed", why)
        self._warnings.warn(kind, "KVLink: the load for request %r failed: %s", request_id, why)
