"""A decoder's rank: wait for the link, let vLLM move the data, check the fence, notify."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import msgspec

from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.table import Link, Wait
from kvlink_connector.links.thread import Links
from kvlink_connector.load.searches import Search, Searches
from kvlink_connector.load.stream import Stream
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.digest import Proof
from kvlink_connector.wire.fence import Check, FenceReader
from kvlink_connector.wire.messages import Renew, StepOrders, Timing
from kvlink_connector.wire.push import Part
from kvlink_connector.wire.source import Attempt
from kvlink_proto.loads import SLOW_SECONDS
from kvlink_proto.metrics import REQUEST_WAIT
from kvlink_proto.v1.engine_pb2 import Event

# NIXL has no way to wait for a READ. One is polled often at first, and less often as it ages.
FIRST_POLL = 0.00005
LAST_POLL = 0.001
# A read that takes this long gets its link probed.
SLOW_READ = 1.0
_VOID = "this engine's weights were replaced meanwhile"


class Reader(Protocol):
    """What moves the data: vLLM's worker, as `seam/pull/transfers.py` has it."""

    def post_read(self, request_id: str) -> None: ...
    def post_part(self, request_id: str, key: str, part: Part) -> None: ...
    def reads_in_parts(self, key: str) -> bool: ...
    def poll_reads(self) -> tuple[set[str], set[str]]: ...
    def take_bytes(self, request_id: str) -> int: ...
    def end_read(self, request_id: str) -> None: ...
    def count_failed_notification(self) -> None: ...


@dataclass
class Verdict:
    """The end of a load. No READ of it is in flight."""

    request_id: str
    failed: bool
    stale: bool = False
    link: Link | None = None  # Still pinned, as vLLM needs the prefiller's layout to finish.
    timing: Timing | None = None


@dataclass
class _Read:
    attempt: Attempt
    began: float
    waiting_since: float | None = None
    link: Link | None = None  # Pinned. A push request has it only while READs are in flight.
    first_posted: float = 0.0
    posted: float = 0.0  # The oldest of the READs in flight.
    landed: float = 0.0
    size: int = 0
    stream: Stream | None = None  # In push mode, until the last part has been posted.
    aborted: bool = False
    void: bool = False
    stale: bool = False
    traced: bool = False
    error: str = ""


class LoadWorker:
    """For one thread at a time, but any thread may use `verdicts` and `last_posted`."""

    def __init__(
        self, vllm: Reader, agent: Agent, links: Links, sidecar: Outlet, searches: Searches
    ) -> None:
        self.searches = searches
        self.verdicts: deque[Verdict] = deque()
        self.last_posted = 0.0  # A READ of KV or of a fence.
        self._vllm = vllm
        self._agent = agent
        self._links = links
        self._sidecar = sidecar
        self._fence = FenceReader(agent)
        self._reads: dict[str, _Read] = {}  # By request id, as are the next three.
        self._searching: dict[str, Search] = {}  # Push requests that have no blocks yet.
        self._waits: dict[str, Wait] = {}
        self._checks: dict[str, Check] = {}
        self._giving_back: dict[Wait, Attempt] = {}
        self._next_look = self._looked = 0.0
        self._warnings = RateLimitedWarnings()

    def follow(self, orders: StepOrders) -> None:
        for request_id, attempt in orders.sought.items():
            self._searching[request_id] = self.searches.begin(request_id, attempt, time.monotonic())
        for request_id in orders.unwanted:
            self.searches.abandon(self._searching.pop(request_id))
        for request_id, attempt in orders.attempts.items():
            search = self._searching.pop(request_id, None)
            stream = Stream(search) if search else None
            self._reads[request_id] = _Read(attempt, time.monotonic(), stream=stream)
        for request_id in orders.traced:
            self._reads[request_id].traced = True
        for peer in orders.needed:
            self._links.wait_for(peer, time.monotonic())
        for attempt in *orders.rejected, *orders.shared:
            self._give_back(attempt)
        # Before the READs, since over RDMA a claim would queue behind them.
        for key, renewal in orders.renewals.items():
            self._renew(key, renewal)

    def start(self, request_id: str, loads: bool) -> None:
        """Posts the read, or has it wait for its link."""
        read = self._reads[request_id]
        if not loads:  # The prompt was in the local cache.
            self._skip(request_id)
        elif read.stream:
            self._follow_stream(request_id, read, read.stream)
        elif link := self._links.pin(read.attempt.source.peer.key):
            self._post(request_id, link, partial(self._vllm.post_read, request_id))
        else:
            peer, since = read.attempt.source.peer, read.waiting_since or time.monotonic()
            read.waiting_since, self._waits[request_id] = since, self._links.wait_for(peer, since)

    def advance(self) -> float | None:
        """Returns how soon to call again. None means that nothing is under way."""
        if self._waits or self._giving_back:
            self._follow_waits()
        next_round, newest_look = self.searches.advance(time.monotonic())
        if self._reads:
            self._poll_reads()
            for request_id, read in list(self._reads.items()):
                if read.stream and read.stream.started:
                    self._follow_stream(request_id, read, read.stream)
            self._poll_fences()
            self._probe_slow_links()
        now = time.monotonic()
        pauses = [] if next_round is None else [max(0, next_round - now)]
        polls = (read.link or not read.stream or read.stream.news for read in self._reads.values())
        if newest_look or self._giving_back or any(polls):
            age = now - max(self.last_posted, newest_look)
            pauses.append(min(max(FIRST_POLL, age / 8), LAST_POLL))
        return min(pauses, default=None)

    def void_all(self) -> None:
        """The reads that have begun run to their end, and then fail."""
        for read in self._reads.values():
            read.void = bool(read.first_posted)
        for verdict in self.verdicts:
            verdict.failed = True

    def on_aborted(self, request_ids: Iterable[str]) -> None:
        """A READ runs to its end, but frees nothing: the router may retry."""
        for request_id in request_ids:
            if read := self._reads.get(request_id):
                read.aborted = True
                if request_id in self._waits or (read.stream and not read.link):
                    self._finish(request_id, failed=True)

    def abandon(self) -> None:
        self.searches.stop()
        while self._checks:
            self._fence.abandon(self._checks.popitem()[1])

    def _skip(self, request_id: str) -> None:
        read = self._reads.pop(request_id)
        self._vllm.end_read(request_id)
        if read.stream:
            self.searches.abandon(read.stream.search)
        elif link := self._links.pin(read.attempt.source.peer.key):
            self._tell_done(read, link)
            self._links.unpin(link)
        elif not read.attempt.source.proof and not read.attempt.shared:
            self._give_back(read.attempt)

    def _post(self, request_id: str, link: Link, post: Callable[[], None]) -> None:
        read, now = self._reads[request_id], time.monotonic()
        if not read.first_posted:
            self._count_wait(read)
            read.first_posted = now
        if not read.link:
            read.link, read.posted = link, now
        assert link.remote is not None
        try:
            with self._agent.batching(table.agent for table in link.remote.tables):
                post()
        except Exception as error:  # vLLM asserts on block lists that do not fit.
            self._warn("post", request_id, repr(error))  # A poll will end it.
        self.last_posted = time.monotonic()

    def _follow_stream(self, request_id: str, read: _Read, stream: Stream) -> None:
        stream.started, search = True, stream.search
        if read.link is None and (search.error or read.void):
            self._fail("push", request_id, search.error or _VOID)
        elif stream.news and not (read.aborted or read.void or read.error):
            assert search.peer is not None
            if not (link := read.link or self._links.pin(search.peer.key)):
                self.searches.await_link(search, time.monotonic())
            elif part := stream.next_part(bool(read.link), self._vllm.reads_in_parts(link.key)):
                if search.found:
                    read.attempt, read.stream = search.found, None
                    read.began = time.monotonic()  # A long prefill is no slow load.
                    read.first_posted = read.first_posted and read.began
                self._post(
                    request_id, link, partial(self._vllm.post_part, request_id, link.key, part)
                )
            elif not read.link:
                self._links.unpin(link)

    def _poll_reads(self) -> None:
        landed, failed = self._vllm.poll_reads()
        looked, self._looked = self._looked, time.monotonic()
        for request_id in failed:
            self._finish(request_id, failed=True)
        for request_id in landed:
            read = self._reads[request_id]
            link, size = read.link, self._vllm.take_bytes(request_id)
            assert link is not None
            moved = Moved(size, self._looked - read.posted, looked - read.posted)
            self._links.on_read(link, read.posted, moved)
            read.size += size
            if not read.stream:
                read.landed = self._looked
                self._read_fence(request_id, link, read.attempt.source.proof)
            elif read.aborted:
                self._finish(request_id, failed=True)
            else:
                read.link = None
                self._links.unpin(link)

    def _read_fence(self, request_id: str, link: Link, proof: Proof | None) -> None:
        assert link.remote is not None
        if proof is None:
            self._pass(request_id)
        elif proof.slot >= link.remote.tables[0].slots:
            self._fail("fence", request_id, f"the prefiller has no fence slot {proof.slot}")
        else:
            try:
                self._checks[request_id] = self._fence.start(link.remote.tables[0], proof)
                self.last_posted = self._looked
            except ConnectionError as error:
                self._fail("fence", request_id, f"cannot read the fence: {error}")

    def _poll_fences(self) -> None:
        for request_id, check in list(self._checks.items()):
            read = self._reads[request_id]
            try:
                held = self._check(check, read)
            except ConnectionError as error:
                self._fence.abandon(check)  # Its READ lands in scratch memory, not in a block.
                self._fail("fence", request_id, f"cannot read the fence: {error}")
                continue
            if held:
                self._pass(request_id)
            elif held is False:
                read.stale = True
                self._fail("stale", request_id, "its lease had ended, or its params are forged")

    def _check(self, check: Check, read: _Read) -> bool | None:
        held, link = self._fence.verdict(check), read.link
        assert link is not None
        # If the data has just landed, the prefiller may answer though its link is stalled.
        now = time.monotonic()
        if held is None and link.is_down(now) and now >= read.landed + link.patience:
            raise ConnectionError(link.reason)
        return held

    def _pass(self, request_id: str) -> None:
        if self._reads[request_id].void:
            self._fail("void", request_id, _VOID)
        else:
            self._finish(request_id, failed=False)

    def _fail(self, kind: str, request_id: str, why: str) -> None:
        self._warn(kind, request_id, why)
        self._finish(request_id, failed=True)

    def _finish(self, request_id: str, failed: bool) -> None:
        read = self._reads.pop(request_id)
        self._waits.pop(request_id, None)
        self._checks.pop(request_id, None)
        self._vllm.end_read(request_id)
        size, link = read.size + self._vllm.take_bytes(request_id), read.link
        if read.stream:
            self.searches.abandon(read.stream.search)
        if not read.first_posted:
            self._count_wait(read)
        if link and failed:
            self._links.probe(link.key)
        elif link:
            self._tell_done(read, link)
        timed = read.traced or failed or time.monotonic() - read.began >= SLOW_SECONDS
        timing = self._timing(request_id, read, size, failed) if timed else None
        self.verdicts.append(Verdict(request_id, failed, read.stale, link, timing))

    def _tell_done(self, read: _Read, link: Link) -> None:
        assert link.remote is not None
        if not (read.aborted or read.attempt.shared):
            self._notify(link, read.attempt.done(link.remote.senders))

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
                why = f"no link to {wait.peer.engine_id!r}: {wait.error!r}"
                self._fail("link", request_id, why)
            else:
                self.start(request_id, loads=True)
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
        starts = {"link_wait": read.began, "read": read.first_posted, "fence": fenced}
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

    def _probe_slow_links(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + SLOW_READ / 2
        for read in self._reads.values():
            if read.link is not None and now >= read.posted + SLOW_READ:
                self._links.probe(read.link.key)

    def _warn(self, kind: str, request_id: str, why: str) -> None:
        self._reads[request_id].error = why
        self._warnings.warn(kind, "KVLink: the load for request %r failed: %s", request_id, why)
