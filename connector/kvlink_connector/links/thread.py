"""One worker's links. It carries out the sidecar's orders on a thread, one load at a time.

Links are known by the prefiller's incarnation. The lock guards only this table and is never held
across a call into NIXL, so the engine's step does not wait for a load. A link that a read has
pinned is never unloaded.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from kvlink_connector.links.pacing import Pacing
from kvlink_connector.links.sweeper import Sweeper
from kvlink_connector.links.warmer import Warmer
from kvlink_connector.logs import log
from kvlink_connector.sidecar.tally import Tally
from kvlink_connector.stock.params import is_stock
from kvlink_connector.wire.fence import RemoteTable, Transfer
from kvlink_proto.metrics import HANDSHAKE_DURATION, HANDSHAKES
from kvlink_proto.v1.engine_pb2 import Connect, Event, LinkReport, LinkState, Lookup, ProbeTime

STALL_AFTER = 2.0
PROBE_POLL = 0.0005
SLOW_POLL = 0.05
NO_LINK = ""  # In place of an incarnation, for READs of our own memory.

CONNECTING = LinkState.LINK_STATE_CONNECTING
READY = LinkState.LINK_STATE_READY
STALLED = LinkState.LINK_STATE_STALLED
FAILED = LinkState.LINK_STATE_FAILED
CLOSING = LinkState.LINK_STATE_CLOSING

RankPayloads = Mapping[tuple[int, int], bytes]
# Called once, under the lock, with None when the link is ready or else with why it is not.
Callback = Callable[[str | None], None]


@dataclass(frozen=True)
class Remote:
    tables: list[RemoteTable]  # One for each loaded rank.
    senders: int  # How many ranks of this engine notify each of them.
    has_fingerprints: bool = False  # Of its weights, and of adapters in its tickets.


class Transport(Protocol):
    def family(self, payloads: RankPayloads) -> str: ...

    def load(self, incarnation: str, payloads: RankPayloads) -> Remote: ...

    def unload(self, incarnation: str) -> None: ...

    def probe(self, table: RemoteTable) -> Transfer: ...

    def warm_ups(self, remote: Remote) -> list[RemoteTable]: ...

    def warm(self, table: RemoteTable) -> Transfer: ...

    def sweep_reads(self) -> list[RemoteTable]: ...


@dataclass
class Link:
    engine_id: str
    incarnation: str
    payloads: RankPayloads  # Kept, to load again while the sidecar is away.
    family: str = ""
    state: LinkState.ValueType = CONNECTING
    reason: str = ""
    trigger: str | None = None  # Set until a handshake's result is counted.
    remote: Remote | None = None
    must_unload: bool = False
    pins: int = 0
    used: bool = False
    probe_wanted: bool = False
    probes: list[Transfer] = field(default_factory=list)
    probe_started: float = 0.0
    last_answer: float = 0.0
    probe_seconds: float = 0.0
    probe_is_news: bool = False

    def report(self) -> LinkReport:
        return LinkReport(
            engine_id=self.engine_id,
            incarnation=self.incarnation,
            state=self.state,
            reason=self.reason,
            probe_seconds=self.probe_seconds,
        )


@dataclass
class _Wait:
    """One lookup, shared by all the requests that need the link."""

    engine_id: str
    deadline: float
    callbacks: list[Callback] = field(default_factory=list)


class Links:
    def __init__(
        self, transport: Transport, send: Callable[[Event], None], tally: Tally, timeout: float
    ) -> None:
        self._transport = transport
        self._send = send
        self._tally = tally
        self._timeout = timeout
        self._warmer = Warmer(transport.warm)
        self._sweeper = Sweeper(lambda: self._warmer.add(NO_LINK, transport.sweep_reads()))
        self.pacing = Pacing()
        self._links: dict[str, Link] = {}
        self._waits: dict[str, _Wait] = {}
        self._lock = threading.Lock()
        self._turn = threading.Lock()  # Held by whoever loads, probes or unloads.
        self._work = threading.Event()
        self._stopping = self._asleep = False
        self._thread = threading.Thread(target=self._run, name="kvlink-links", daemon=True)
        self._thread.start()

    # For the engine's thread.

    def pin(self, incarnation: str) -> Link | None:
        with self._lock:
            link = self._links.get(incarnation)
            if link is None or link.state != READY:
                return None
            link.pins += 1
            link.used = True
            return link

    def unpin(self, link: Link, answered: bool = False) -> None:
        with self._lock:
            link.pins -= 1
            if answered:
                link.last_answer = time.monotonic()
            if link.must_unload:
                self._work.set()

    def need(self, engine_id: str, incarnation: str, callback: Callback | None = None) -> None:
        with self._lock:
            link = self._links.get(incarnation)
            if link is not None and link.state == READY:
                if callback:
                    callback(None)
                return
            if incarnation not in self._waits:
                self._waits[incarnation] = _Wait(engine_id, time.monotonic() + self._timeout)
                if link is None:
                    self._send(self._lookup(incarnation))
                elif link.state == FAILED and is_stock(incarnation):
                    _close(link)  # It may have restarted under this key, so it is asked anew.
                elif link.state == FAILED:
                    self._connect(link, "request")
                self._work.set()
            if callback:
                self._waits[incarnation].callbacks.append(callback)

    def withdraw(self, incarnation: str, callback: Callback) -> bool:
        """Returns whether the callback was still waiting. It will not be called now."""
        with self._lock:
            wait = self._waits.get(incarnation)
            if wait is None or callback not in wait.callbacks:
                return False
            wait.callbacks.remove(callback)
            return True

    def sleep(self) -> None:
        """Unloads every link, and takes no new one until `wake`."""
        with self._turn:
            with self._lock:
                self._asleep, links = True, list(self._links.values())
                for link in links:
                    _close(link)
            self._warmer.finish()
            for link in links:
                self._unload(link)

    def wake(self) -> None:
        self._asleep = False

    def stop(self) -> None:
        """Ends pending handshakes. A load that has begun is waited for."""
        self._stopping = True
        self._work.set()
        self._thread.join()
        self._warmer.finish()
        with self._lock:
            for link in self._links.values():
                _abandon_probes(link)
            for incarnation in list(self._waits):
                self._end_wait(incarnation, "the engine is shutting down")
            self._links.clear()

    # For any thread.

    def on_connect(self, order: Connect) -> None:
        payloads = {(rank.pp_rank, rank.tp_rank): rank.payload for rank in order.payloads}
        family = self._transport.family(payloads)
        with self._lock:
            if self._asleep:
                return
            link = self._links.get(order.incarnation)
            if link is not None and link.state != FAILED:
                self._send(Event(link=link.report()))
                return
            link = link or Link(order.engine_id, order.incarnation, payloads, family)
            for relative in self._relatives(link):  # From before the prefiller slept.
                _close(relative)
            self._links[order.incarnation] = link
            self._tally.observe(HANDSHAKE_DURATION, order.lookup_seconds, "lookup")
            self._connect(link, "request" if order.on_request else "preconnect")

    def on_probe(self, incarnation: str) -> None:
        with self._lock:
            if (link := self._links.get(incarnation)) and link.state == READY and not link.probes:
                link.probe_wanted = True
                self._work.set()

    def on_close(self, incarnation: str) -> None:
        with self._lock:
            _close(self._links.setdefault(incarnation, Link("", incarnation, {})))
            self._work.set()

    def on_refusal(self, incarnation: str, reason: str) -> None:
        with self._lock:
            link = self._links.get(incarnation)
            if incarnation in self._waits and (link is None or link.state == CLOSING):
                self._tally.count(HANDSHAKES, "request", "error")
                self._end_wait(incarnation, reason)

    def reports(self) -> list[LinkReport]:
        with self._lock:
            return [link.report() for link in self._links.values()]

    def lookups(self) -> list[Event]:
        with self._lock:
            return [self._lookup(target) for target in self._waits if target not in self._links]

    def take_news(self) -> list[Event]:
        news = []
        with self._lock:
            for target, link in self._links.items():
                if link.used:
                    news.append(Event(used=target))
                if link.probe_is_news:
                    probe_time = ProbeTime(incarnation=target, seconds=link.probe_seconds)
                    news.append(Event(probe_time=probe_time))
                link.used = link.probe_is_news = False
        return news

    # The link thread.

    def _run(self) -> None:
        while not self._stopping:
            self._work.clear()
            with self._turn:
                pause = self._advance()
            self._work.wait(pause)

    def _advance(self) -> float | None:
        """Returns how long to wait for more work."""
        with self._lock:
            links = list(self._links.values())
        for link in links:
            if link.must_unload:
                self._unload(link)
            elif link.probe_wanted or link.probes:
                self._probe(link)
        self._expire_waits()
        due, needed = self._next_load()
        rest = None if needed else self.pacing.rest_left()
        if due and not rest:
            with self.pacing.working():
                self._load(due)
            return 0
        next_sweep = self._sweeper.advance()
        if not rest:
            with self.pacing.working():
                rest = self._warmer.advance()
        waits = (rest, self._poll_interval(links), next_sweep)
        return min((wait for wait in waits if wait is not None), default=None)

    def _next_load(self) -> tuple[Link | None, bool]:
        """The link, and whether a request waits for it."""
        with self._lock:
            families = Counter(link.family for link in self._links.values() if link.family)
            unloaded = [
                link
                for link in self._links.values()
                if link.state == CONNECTING and link.remote is None and not link.must_unload
                if families[link.family] <= 1
            ]
            needed = [link for link in unloaded if link.incarnation in self._waits]
        return next(iter(needed or unloaded), None), bool(needed)

    def _poll_interval(self, links: list[Link]) -> float | None:
        if probes_started := [link.probe_started for link in links if link.probes]:
            # Look often at a young probe, and seldom at one that a silent peer keeps.
            return min(max(PROBE_POLL, (time.monotonic() - max(probes_started)) / 8), SLOW_POLL)
        return SLOW_POLL if self._waits else None

    def _load(self, link: Link) -> None:
        started = time.monotonic()
        try:
            link.remote = self._transport.load(link.incarnation, link.payloads)
        except Exception as error:  # vLLM rejects a peer with any kind, also with assertions.
            self._fail(link, f"cannot load the prefiller's agents: {error!r}")
            return
        self._tally.observe(HANDSHAKE_DURATION, time.monotonic() - started, "load")
        link.probe_wanted = True

    def _probe(self, link: Link) -> None:
        assert link.remote is not None
        try:
            if not link.probes:
                link.probe_started = time.monotonic()
                for table in link.remote.tables:
                    link.probes.append(self._transport.probe(table))
            link.probe_wanted = False
            link.probes = [probe for probe in link.probes if not probe.done()]
        except ConnectionError as error:
            self._fail(link, f"the probe failed: {error}")
            return
        now = time.monotonic()
        with self._lock:
            if link.must_unload:
                return
            if not link.probes:
                link.probe_seconds, link.probe_is_news = now - link.probe_started, True
            if not link.probes and link.state != READY:
                if link.trigger:
                    self._tally.observe(HANDSHAKE_DURATION, now - link.probe_started, "probe")
                    self._warmer.add(link.incarnation, self._transport.warm_ups(link.remote))
                self._count_handshake(link, "ok")
                self._move(link, READY)
                self._end_wait(link.incarnation, None)
            # A probe can queue behind large reads, so a read that ends is an answer too.
            elif link.probes and now - max(link.probe_started, link.last_answer) >= STALL_AFTER:
                self._move(link, STALLED, "the prefiller does not answer a probe")

    def _fail(self, link: Link, reason: str) -> None:
        with self._lock:
            link.must_unload = True
            self._count_handshake(link, "error")
            if link.state != CLOSING:
                self._move(link, FAILED, reason)
                self._end_wait(link.incarnation, reason)
            self._work.set()

    def _unload(self, link: Link) -> None:
        if not self._warmer.drop(link.incarnation) or link.pins:  # It is not ready, so these end.
            return
        _abandon_probes(link)
        if link.remote is not None:
            link.remote = None
            self._sweeper.on_unload()
            try:
                self._transport.unload(link.incarnation)
            except Exception:
                log.exception("KVLink: could not unload engine %r", link.engine_id)
        with self._lock:
            link.must_unload = link.probe_wanted = False
            if link.state == CLOSING:
                del self._links[link.incarnation]
                self._move(link, LinkState.LINK_STATE_CLOSED)
                if link.incarnation in self._waits:
                    self._send(self._lookup(link.incarnation))

    def _expire_waits(self) -> None:
        now = time.monotonic()
        with self._lock:
            for incarnation, wait in list(self._waits.items()):
                link = self._links.get(incarnation)
                if link is not None and link.state == CONNECTING and not self._relatives(link):
                    wait.deadline = now + self._timeout  # A slow load is not a lost engine.
                elif now >= wait.deadline:
                    if link is None:
                        self._tally.count(HANDSHAKES, "request", "error")
                    unknown = f"the engine was not found within {self._timeout:g} s"
                    self._end_wait(incarnation, (link and link.reason) or unknown)

    # Under the lock.

    def _relatives(self, link: Link) -> list[Link]:
        links = self._links.values() if link.family else ()
        return [other for other in links if other.family == link.family and other is not link]

    def _connect(self, link: Link, trigger: str) -> None:
        link.trigger = trigger
        self._move(link, CONNECTING)
        self._work.set()

    def _move(self, link: Link, state: LinkState.ValueType, reason: str = "") -> None:
        if reason and reason != link.reason:
            log.warning("KVLink: the link to engine %r is down: %s", link.engine_id, reason)
        if state == CONNECTING or (state, reason) != (link.state, link.reason):
            link.state, link.reason = state, reason
            self._send(Event(link=link.report()))

    def _count_handshake(self, link: Link, result: str) -> None:
        if link.trigger:
            self._tally.count(HANDSHAKES, link.trigger, result)
            link.trigger = None

    def _end_wait(self, incarnation: str, error: str | None) -> None:
        if wait := self._waits.pop(incarnation, None):
            for callback in wait.callbacks:
                callback(error)

    def _lookup(self, incarnation: str) -> Event:
        wait = self._waits[incarnation]
        left = wait.deadline - time.monotonic()
        return Event(
            lookup=Lookup(engine_id=wait.engine_id, incarnation=incarnation, timeout_seconds=left)
        )


def _close(link: Link) -> None:
    link.state, link.must_unload = CLOSING, True


def _abandon_probes(link: Link) -> None:
    while link.probes:
        link.probes.pop().abandon()
