"""A decoder's rank does the work of each state of `table.py`. It is told the time.

It waits for the link, lets vLLM move the data, checks the fence and notifies the prefiller. Only
loads that have news or a READ in flight cost it anything.
"""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Protocol

from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.table import Link, Wait
from kvlink_connector.links.thread import Links
from kvlink_connector.load import fetching
from kvlink_connector.load.asks import Answer, Asks
from kvlink_connector.load.notices import Notices
from kvlink_connector.load.table import Load, On, State
from kvlink_connector.logs import RateLimitedWarnings
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.fence import Check, FenceReader
from kvlink_connector.wire.messages import Heard, StepOrders, Timing
from kvlink_connector.wire.params import CHECKSUMS, answered_source
from kvlink_connector.wire.prefixes import Fetched
from kvlink_connector.wire.push import Asked, Part
from kvlink_proto.loads import SLOW_SECONDS
from kvlink_proto.metrics import REQUEST_WAIT

# NIXL has no way to wait for a READ. One is polled often at first, and less often as it ages.
FIRST_POLL = 0.00005
LAST_POLL = 0.001
# A read that takes this long gets its link probed.
SLOW_READ = 1.0
RENEW_IN_PAUSE = 1.0
ABORTED = "its request was aborted"


class Reader(fetching.Reader, Protocol):
    """What moves the data: vLLM's worker, as `seam/pull/transfers.py` has it."""

    def post_read(self, request_id: str) -> None: ...
    def post_part(self, request_id: str, key: str, part: Part) -> None: ...
    def reads_in_parts(self, key: str) -> bool: ...
    def poll_reads(self) -> tuple[set[str], set[str]]: ...
    def count_failed_notification(self) -> None: ...


@dataclass
class Verdict:
    """The end of a load. No READ of it is in flight."""

    request_id: str
    failed: bool
    stale: bool = False
    link: Link | None = None  # Still pinned, as vLLM needs the prefiller's layout to finish.
    timing: Timing | None = None
    checksums: str = ""  # vLLM's own, where they came with an answer.
    fetched: Fetched | None = None  # For a fetch, which may be given up with a READ in flight.


class LoadWorker:
    """For one thread at a time, but any may use the attributes that have no underscore."""

    def __init__(
        self, vllm: Reader, agent: Agent, links: Links, sidecar: Outlet, asks: Asks
    ) -> None:
        self.verdicts: deque[Verdict] = deque()
        self.heard: deque[tuple[str, Heard]] = deque()  # For the scheduler, by request id.
        self.last_posted = 0.0  # A READ of KV or of a fence.
        self.engine_paused = False
        self.fetching = fetching.Fetching(vllm, agent, links, self._on_fetched)
        self._vllm, self._agent, self._links, self._sidecar = vllm, agent, links, sidecar
        self._asks = asks
        self._notices = Notices(agent, links, sidecar, vllm.count_failed_notification)
        self._fence = FenceReader(agent)
        self._loads: dict[str, Load] = {}  # By request id.
        self._flying: dict[Load, Link] = {}  # Those with a READ in flight, which pins the link.
        self._waits: dict[Load, Wait] = {}
        self._checks: dict[Load, Check] = {}
        self._batched: set[Link] = set()
        self._batches = ExitStack()
        self._probes_due = self._renewals_due = self._looked = 0.0
        self._warnings = RateLimitedWarnings()

    def follow(self, orders: StepOrders, now: float) -> None:
        self.fetching.ordered |= orders.fetches
        for request_id, attempt in orders.asks.items():
            self._loads[request_id] = Load(request_id, attempt, ask=attempt)
            self._asks.ask(request_id, attempt, now)
        for request_id, cause in orders.refused.items():
            if load := self._loads.get(request_id):
                self._give_up(load, cause, now)
        for request_id in orders.unwanted:
            self._take_back_ask(self._loads.pop(request_id))
        for request_id, attempt in orders.attempts.items():
            self._loads[request_id] = Load(request_id, attempt, peer=attempt.source.peer)
        for request_id in orders.traced:
            self._loads[request_id].traced = True
        for peer in orders.needed:
            self._links.wait_for(peer, now)
        for attempt in orders.given_back:
            if isinstance(attempt.source, Asked):
                self._asks.give_up_unasked(attempt, now)
            else:
                self._notices.give_back(attempt, now)
        # Before the READs, since over RDMA a claim would queue behind them.
        for key, renewal in orders.renewals.items():
            self._notices.renew(key, renewal)

    def start(self, request_id: str, loads: bool, now: float) -> None:
        """vLLM has named the blocks. It `loads` nothing if the prompt was in the local cache."""
        if request_id in self.fetching.ordered:
            self.fetching.start(request_id, now)
            return
        if loads:
            self._apply(self._loads[request_id], On.BLOCKS, now)
            return
        load = self._loads.pop(request_id)
        self._vllm.end_read(request_id)
        if isinstance(load.attempt.source, Asked):
            self._take_back_ask(load)
        elif not load.attempt.shared:
            self._notices.give_back(load.attempt, now)

    def advance(self, now: float) -> float | None:
        """Returns when to call again. None means that nothing is under way."""
        self._send_batches()
        if self._flying or self.fetching.jobs:
            self._poll_reads(now)
            self._poll_fences(now)
            self._probe_slow_links(now)
            self.fetching.advance(now)
            self.last_posted = max(self.last_posted, self.fetching.last_posted)
        for answer in self._asks.advance(now):
            # It may have ended since, also by an earlier answer of this batch.
            if (load := self._loads.get(answer.request_id)) and load.ask:
                self._on_answer(load, answer, now)
        if self._waits or self._notices.giving_back:
            self._follow_waits(now)
        if self.engine_paused and now >= self._renewals_due:
            self._renew_in_pause(now)
        self._send_batches()
        return self._due(now)

    def void_all(self, now: float) -> None:
        for load in [load for load in self._loads.values() if load.first_posted]:
            self._give_up(load, "this engine's weights were replaced meanwhile", now, "void")
        self.fetching.void_all()
        for verdict in self.verdicts:
            verdict.failed = True

    def on_aborted(self, request_ids: Iterable[str], now: float) -> None:
        """It frees no lease at once, since the router may retry."""
        for load in [*filter(None, map(self._loads.get, request_ids))]:
            self._give_up(load, ABORTED, now)

    def abandon(self) -> None:
        self._asks.stop()
        self.fetching.abandon()
        while self._checks:
            self._fence.abandon(self._checks.popitem()[1])

    def _due(self, now: float) -> float | None:
        times = [*self._asks.due()]
        if self._flying or self.fetching.jobs:
            times.append((self.last_posted, True))
        if self._waits or self._notices.giving_back or self._asks.polling:
            times.append((now + LAST_POLL, False))
        if self.engine_paused and self._loads:
            times.append((self._renewals_due, False))
        return (
            min(
                (now + min(max(FIRST_POLL, (now - at) / 8), LAST_POLL) if posted else at)
                for at, posted in times
            )
            if times
            else None
        )

    def _apply(self, load: Load, event: On, now: float) -> None:
        match load.on(event, now):
            case State.WAITING:
                if link := self._flying.pop(load, None):
                    self._links.unpin(link)
                self._post(load, now)
            case State.CHECKING:
                self._read_fence(load, now)
            case State.LOADED | State.FAILED:
                self._finish(load, now)

    def _give_up(self, load: Load, cause: str, now: float, kind: str = "") -> None:
        """A cause with a `kind` is logged."""
        if kind and not load.error:
            message = "KVLink: the load for request %r failed: %s"
            self._warnings.warn(kind, message, load.request_id, cause)
        load.error = load.error or cause
        self._take_back_ask(load)
        self._apply(load, On.GIVE_UP, now)

    def _take_back_ask(self, load: Load) -> None:
        if load.ask:
            self._asks.take_back(load.ask, load.peer)
            load.ask = None
            if load.error:
                self.heard.append((load.request_id, Heard(refusal=load.error)))

    def _on_answer(self, load: Load, answer: Answer, now: float) -> None:
        before, load.posting, load.peer = load.posting, answer.posting, answer.peer or load.peer
        try:
            if load.posting.refusal:
                self._give_up(load, load.posting.refusal, now, "refusal")
            elif load.posting.params:
                self._on_ticket(load, load.posting.params, now)
            elif load.posting.run and not (before and before.run):
                self.heard.append((load.request_id, Heard()))
            self._post(load, now)
        except Exception as error:
            self._give_up(load, f"cannot follow the prefiller's answer: {error!r}", now, "answer")

    def _on_ticket(self, load: Load, params: dict[str, object], now: float) -> None:
        assert load.peer is not None
        source = answered_source(params, load.peer.engine_id, load.attempt.source.tokens)
        # A ring and a fence outlast an incarnation, so a link that is out of date reads both.
        if source.peer != load.peer:
            self._give_up(load, "the prefiller has slept, or its weights have changed", now, "life")
        else:
            load.on_ticket(replace(load.attempt, source=source), now)
            self.heard.append((load.request_id, Heard(found=load.attempt)))

    def _post(self, load: Load, now: float) -> None:
        if not load.can_post or load in self._waits:
            return
        assert load.peer is not None
        if (link := self._flying.get(load) or self._links.pin(load.peer.key)) is None:
            load.waiting_since = load.waiting_since or now
            self._waits[load] = self._links.wait_for(load.peer, load.waiting_since)
            return
        self._flying[load] = link
        try:
            self._post_on(link, load, now)
        except Exception as error:  # vLLM asserts on block lists that do not fit.
            self._give_up(load, repr(error), now, "post")
        if load.state is State.WAITING:
            self._links.unpin(self._flying.pop(load))

    def _post_on(self, link: Link, load: Load, now: float) -> None:
        part = load.next_part(self._vllm.reads_in_parts(link.key)) if load.ask else None
        if load.ask and not part:
            return
        if not load.first_posted:
            self._count_wait(load, now)
        self.last_posted, load.waiting_since = now, 0.0
        load.on(On.PART if part and not part.is_last else On.LAST_PART, now)
        self._batch(link)
        if part:
            self._vllm.post_part(load.request_id, link.key, part)
        else:
            self._vllm.post_read(load.request_id)

    def _batch(self, link: Link) -> None:
        """What is sent on the link leaves together, before the thread next waits or polls."""
        assert link.remote is not None
        if link not in self._batched:
            self._batched.add(link)
            agents = (table.agent for table in link.remote.tables)
            self._batches.enter_context(self._agent.batching(agents))

    def _send_batches(self) -> None:
        if self._batched:
            self._batched.clear()
            self._batches.close()

    def _follow_waits(self, now: float) -> None:
        self._links.expire_waits(now)
        self._notices.advance()
        for load in [load for load, wait in self._waits.items() if wait.over]:
            if (wait := self._waits.pop(load)).error:
                self._give_up(
                    load, f"no link to {wait.peer.engine_id!r}: {wait.error!r}", now, "link"
                )
            else:
                self._post(load, now)

    def _poll_reads(self, now: float) -> None:
        landed, broken = self._vllm.poll_reads()
        self.fetching.on_polled(landed, broken, now)
        looked, self._looked = self._looked, now
        for request_id in broken:
            self._apply(self._loads[request_id], On.BROKEN, now)
        for load in [self._loads[request_id] for request_id in landed]:
            size = self._vllm.take_bytes(load.request_id)
            load.size += size
            moved = Moved(size, now - load.posted, looked - load.posted)
            self._links.on_read(self._flying[load], moved, now)
            if len(landed) > 1:
                self._batch(self._flying[load])
            self._apply(load, On.LANDED, now)

    def _read_fence(self, load: Load, now: float) -> None:
        remote, proof = self._flying[load].remote, load.attempt.source.proof
        assert remote is not None
        if proof is None:
            self._apply(load, On.PASSED, now)
        elif proof.slot >= remote.tables[0].slots:
            self._give_up(load, f"the prefiller has no fence slot {proof.slot}", now, "fence")
        else:
            try:
                self._checks[load] = self._fence.start(remote.tables[0], proof)
                self.last_posted = now
            except ConnectionError as error:
                self._give_up(load, f"cannot read the fence: {error}", now, "fence")

    def _poll_fences(self, now: float) -> None:
        for load, check in list(self._checks.items()):
            link = self._flying[load]
            try:
                held = self._fence.verdict(check)
                # If the data has just landed, the prefiller may answer though its link is stalled.
                if held is None and link.is_down(now) and now >= load.landed + link.patience:
                    raise ConnectionError(link.reason)
            except ConnectionError as error:
                self._give_up(load, f"cannot read the fence: {error}", now, "fence")
                continue
            if held is not None:
                del self._checks[load]
                if self._checks:
                    self._batch(link)
                load.stale = not held
                if held:
                    self._apply(load, On.PASSED, now)
                else:
                    self._give_up(
                        load, "its lease had ended, or its params are forged", now, "stale"
                    )

    def _finish(self, load: Load, now: float) -> None:
        request_id, failed = load.request_id, load.state is State.FAILED
        link = self._flying.pop(load, None)
        del self._loads[request_id]
        self._waits.pop(load, None)
        if check := self._checks.pop(load, None):
            self._fence.abandon(check)  # Its READ lands in scratch memory, not in a block.
        self._vllm.end_read(request_id)
        load.size += self._vllm.take_bytes(request_id)
        if failed:
            load.error = load.error or "NIXL's READ failed"
            self._take_back_ask(load)
        if not load.first_posted:
            self._count_wait(load, now)
        verdict = Verdict(request_id, failed, load.stale, link)
        if load.traced or failed or now - load.began >= SLOW_SECONDS:
            verdict.timing = load.timing(now, time.time_ns())
        if link and failed:
            self._links.probe(link.key)
        elif link and not load.attempt.shared:
            self._notices.done(load.attempt, link)
        if load.ask:
            verdict.checksums = load.attempt.source.terms.get(CHECKSUMS, "")
        self.verdicts.append(verdict)

    def _on_fetched(self, fetched: Fetched) -> None:
        self.verdicts.append(Verdict(fetched.fetch_id, failed=False, fetched=fetched))

    def _count_wait(self, load: Load, now: float) -> None:
        self._sidecar.tally.observe(REQUEST_WAIT, now - (load.waiting_since or now))

    def _probe_slow_links(self, now: float) -> None:
        if now >= self._probes_due:
            self._probes_due = now + SLOW_READ / 2
            for load, link in self._flying.items():
                if now >= load.posted + SLOW_READ:
                    self._links.probe(link.key)

    def _renew_in_pause(self, now: float) -> None:
        """A scheduler that makes no step does not hear of the tickets that come meanwhile."""
        self._renewals_due = now + RENEW_IN_PAUSE
        for load in self._loads.values():
            if load.ask and (claim := load.attempt.claim()):
                claim.notice.renews = True
                self._sidecar.send(claim)
