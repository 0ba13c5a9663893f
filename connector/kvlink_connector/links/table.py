"""One worker's links, and the requests that wait for them. It has no clock, lock or NIXL.

It is told what has happened, and is asked what there is to load, probe, unload and say.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from kvlink_connector.links.bandwidth import Bandwidth, Moved
from kvlink_connector.tally import Tally
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.region import RemoteCache
from kvlink_connector.wire.source import Peer
from kvlink_proto import transports
from kvlink_proto.metrics import HANDSHAKE_DURATION, HANDSHAKES, READ_BYTES
from kvlink_proto.v1.engine_pb2 import (
    IPC_OBSTACLE_UNSPECIFIED,
    Event,
    IpcObstacle,
    LinkCause,
    LinkReport,
    LinkState,
    Measured,
    Path,
)

STALL_AFTER = 2.0
LONGEST_PATIENCE = 30.0
SLOWNESS_FADES = 0.9  # With each read.
# A slow load is not a lost engine, so a wait may run this much longer while its link is made.
LOAD_ALLOWANCE = 30.0
SAMPLES = 5  # Probes that try to name the transport, which other traffic can hide.

CONNECTING = LinkState.LINK_STATE_CONNECTING
READY = LinkState.LINK_STATE_READY
STALLED = LinkState.LINK_STATE_STALLED
FAILED = LinkState.LINK_STATE_FAILED
INCOMPATIBLE = LinkState.LINK_STATE_INCOMPATIBLE
CLOSING = LinkState.LINK_STATE_CLOSING
CLOSED = LinkState.LINK_STATE_CLOSED


class On(Enum):
    ANSWER = auto()  # To a probe.
    SILENCE = auto()
    ERROR = auto()
    WRONG_TRANSPORT = auto()
    RETRY = auto()
    CLOSE = auto()
    UNLOADED = auto()


_OPEN = {On.ERROR: FAILED, On.WRONG_TRANSPORT: INCOMPATIBLE, On.CLOSE: CLOSING}
# Whatever is not listed leaves a link as it is.
TRANSITIONS = {
    CONNECTING: {On.ANSWER: READY, On.SILENCE: STALLED, **_OPEN},
    READY: {On.SILENCE: STALLED, **_OPEN},
    STALLED: {On.ANSWER: READY, **_OPEN},
    FAILED: {On.RETRY: CONNECTING, On.CLOSE: CLOSING},
    INCOMPATIBLE: {On.CLOSE: CLOSING},  # Two agents keep their transport for life.
    # Its last reads go on, and need to know whether the prefiller is still there.
    CLOSING: {On.ANSWER: CLOSING, On.SILENCE: CLOSING, On.ERROR: CLOSING, On.UNLOADED: CLOSED},
}

_DOWN = FAILED, INCOMPATIBLE

RankPayloads = Mapping[tuple[int, int], bytes]


class LinkError(Exception):
    def __init__(self, cause: LinkCause.ValueType, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


@dataclass(frozen=True)
class Remote:
    """A prefiller's agents, once loaded."""

    tables: list[RemoteTable]  # One for each rank.
    senders: int  # How many ranks of this engine notify each of them.
    caches: Sequence[RemoteCache] = ()  # Of the ranks that hold KV.
    ipc_obstacle: IpcObstacle.ValueType = IPC_OBSTACLE_UNSPECIFIED


@dataclass(eq=False)
class Link:
    engine_id: str
    key: str
    payloads: RankPayloads  # Kept, to load again while the sidecar is away.
    family: str = ""  # NIXL can hold only one link of a family at a time.
    state: LinkState.ValueType = CONNECTING
    cause: LinkCause.ValueType = LinkCause.LINK_CAUSE_UNSPECIFIED  # Set while it does not work.
    reason: str = ""  # The same in words.
    trigger: str | None = None  # The handshake's label, until its result is counted.
    remote: Remote | None = None
    pins: int = 0
    used: bool = False
    retry_on_request_only: bool = False
    probe_wanted: bool = False
    probing_since: float | None = None
    silent_since: float | None = None
    has_answered: bool = False  # Since it was loaded.
    grace_ends: float = 0.0  # Until then its silence fails nothing.
    probe_seconds: float = 0.0
    has_new_figures: bool = False
    last_read: float = 0.0
    slowest_read: float = 0.0
    transport: str = transports.UNKNOWN
    transport_chosen: bool = False
    samples_left: int = 0
    bandwidth: Bandwidth = field(default_factory=Bandwidth)

    @property
    def wants_sample(self) -> bool:
        """Its own reads would hide a sample's transport."""
        return bool(self.samples_left) and not self.pins and self.state != CLOSING

    @property
    def patience(self) -> float:
        """How long a small READ may take. It queues behind the large ones.

        Off TCP no bytes can be counted, so a long first read shows it as stalled until that ends.
        """
        return min(max(STALL_AFTER, 2 * self.slowest_read), LONGEST_PATIENCE)

    def is_down(self, now: float) -> bool:
        return bool(self.cause) and now >= self.grace_ends

    def report(self) -> LinkReport:
        return LinkReport(
            engine_id=self.engine_id,
            incarnation=self.key,
            state=self.state,
            cause=self.cause,
            reason=self.reason,
            probe_seconds=self.probe_seconds,
            awaits_request=self.retry_on_request_only and self.state == FAILED,
            path=Path(
                transport=self.transport,
                chosen=self.transport_chosen,
                bytes_per_second=self.bandwidth.rate.bytes_per_second,
                firm=self.bandwidth.rate.firm,
                ipc_obstacle=self.remote.ipc_obstacle if self.remote else IPC_OBSTACLE_UNSPECIFIED,
            ),
        )


@dataclass(eq=False)
class Wait:
    peer: Peer
    deadline: float
    over: bool = False
    error: str = ""  # Empty if the link became ready.


@dataclass(frozen=True)
class LookUp:
    peer: Peer
    deadline: float


SidecarMessage = LinkReport | LookUp | Measured


class LinkTable:
    def __init__(
        self,
        timeout: float,
        tally: Tally,
        allowed: Collection[str] = (),
        retry_on_request_only: bool = False,
        grace: float = 0.0,
    ) -> None:
        """With no `allowed` transports, any will do.

        With `retry_on_request_only`, only a request retries a failed link, and through the sidecar.
        Requests wait for at least `grace` for a link that has worked and has fallen silent.
        """
        self._grace = grace
        self.outbox: list[SidecarMessage] = []
        self._allowed = set(allowed)
        self._retry_on_request_only = retry_on_request_only
        self.asleep = False
        self._timeout = timeout
        self._tally = tally
        self._links: dict[str, Link] = {}
        self._waits: dict[str, list[Wait]] = {}

    # From requests.

    def pin(self, key: str) -> Link | None:
        """A ready link, which stays loaded until it is unpinned."""
        if (link := self.find_ready(key)) is None:
            return None
        link.pins += 1
        link.used = True
        return link

    def unpin(self, link: Link) -> None:
        link.pins -= 1

    def on_read(self, link: Link, seconds: float, now: float) -> None:
        link.last_read = now
        link.slowest_read = max(seconds, link.slowest_read * SLOWNESS_FADES)

    def on_bytes(self, link: Link, at: float) -> None:
        """They show that the prefiller lives, though a probe may queue behind a long read."""
        link.last_read = max(link.last_read, at)
        if link.state == STALLED and link.has_answered and at > (link.silent_since or at):
            self._revive(link)

    def on_moved(self, link: Link, moved: Moved, now: float) -> None:
        self._tally.count(READ_BYTES, link.transport, amount=moved.bytes)
        link.has_new_figures |= link.bandwidth.on_read(moved, now)

    def wait_for(self, peer: Peer, since: float) -> Wait:
        wait = Wait(peer, since + self._timeout)
        link = self._links.get(peer.key)
        if link is not None and link.state == READY:
            wait.over = True
        elif link is not None and link.state == INCOMPATIBLE:
            wait.error, wait.over = link.reason, True
        elif link and link.is_down(since) and since >= (link.silent_since or since) + self._timeout:
            wait.error, wait.over = link.reason, True  # It has been stalled past the timeout.
        else:
            self._waits.setdefault(peer.key, []).append(wait)
            self._pursue(peer.key)
        return wait

    def is_awaited(self, key: str) -> bool:
        return key in self._waits

    # From the sidecar.

    def on_connect(self, offered: Link, trigger: str, lookup_seconds: float) -> None:
        if self.asleep:
            return
        link = self._links.setdefault(offered.key, offered)
        link.retry_on_request_only = self._retry_on_request_only
        may_retry = link.state == FAILED and (
            trigger == "request" or not self._retry_on_request_only
        )
        if link is not offered and (link.remote or not may_retry):
            self.outbox.append(link.report())
            return
        for relative in self._relatives(link):  # From before the prefiller slept.
            self._apply(relative, On.CLOSE)
        self._tally.observe(HANDSHAKE_DURATION, lookup_seconds, "lookup")
        link.trigger = trigger
        if link is offered:
            self.outbox.append(link.report())
        self._apply(link, On.RETRY)

    def want_probe(self, key: str) -> None:
        link = self._links.get(key)
        if link and link.remote and link.state not in _DOWN and link.probing_since is None:
            link.probe_wanted = True

    def on_close(self, key: str) -> None:
        link = self._links.setdefault(key, Link("", key, {}))  # The sidecar awaits a report.
        self._apply(link, On.CLOSE)

    def on_refusal(self, key: str, reason: str) -> None:
        link = self._links.get(key)
        if key in self._waits and (link is None or link.state == CLOSING):
            self._tally.count(HANDSHAKES, "request", "error")
            self._end_waits(key, reason)

    def sleep(self) -> None:
        """Closes every link, and takes no new one until `asleep` is cleared."""
        self.asleep = True
        for key in self._links:
            self.on_close(key)

    # The work, and its results.

    def next_load(self) -> Link | None:
        """One that a request waits for goes first."""
        unloaded = [k for k in self._links.values() if k.state == CONNECTING and not k.remote]
        if not unloaded:
            return None
        families = Counter(link.family for link in self._links.values() if link.family)
        free = (link for link in unloaded if families[link.family] <= 1)
        return max(free, key=lambda link: link.key in self._waits, default=None)

    def on_loaded(self, link: Link, remote: Remote, seconds: float) -> None:
        self._tally.observe(HANDSHAKE_DURATION, seconds, "load")
        link.remote, link.probe_wanted = remote, True
        link.transport, link.transport_chosen = transports.UNKNOWN, bool(self._allowed)
        link.samples_left = SAMPLES if remote.caches else 0

    def take_probes(self, now: float) -> list[Link]:
        wanted = [link for link in self._links.values() if link.probe_wanted]
        for link in wanted:
            link.probe_wanted, link.probing_since = False, now
        return wanted

    def on_sampled(
        self, link: Link, ranks: Sequence[Collection[str]], connections_known: bool = True
    ) -> None:
        """Takes the transports that each of the prefiller's ranks may be on."""
        names = [min(ways) if len(ways) == 1 else transports.UNKNOWN for ways in ranks]
        link.transport = transports.worst(names)
        in_doubt = transports.UNKNOWN in names or (
            transports.TCP in names and not connections_known
        )
        link.samples_left = link.samples_left - 1 if in_doubt else 0
        barred = [ways for ways in ranks if ways and self._allowed.isdisjoint(ways)]
        if self._allowed and barred:
            found, allowed = " or ".join(sorted(barred[0])), ", ".join(sorted(self._allowed))
            reason = f"its transport is {found}, and kvlink_transports allows only {allowed}"
            link.transport_chosen = False
            self._count_handshake(link, "error")
            self._apply(link, On.WRONG_TRANSPORT, LinkCause.LINK_CAUSE_TRANSPORT, reason)
            self._end_waits(link.key, reason)

    def on_measured(self, link: Link, bytes_per_second: float, now: float) -> None:
        link.bandwidth.on_measured(bytes_per_second, now)
        self.outbox.append(link.report())

    def find_ready(self, key: str) -> Link | None:
        link = self._links.get(key)
        return link if link is not None and link.state == READY else None

    def all(self) -> list[Link]:
        return list(self._links.values())

    def on_answer(self, link: Link, now: float) -> None:
        assert link.probing_since is not None
        link.probe_seconds, link.probing_since = now - link.probing_since, None
        link.has_new_figures, link.has_answered = link.state == READY, True
        self._revive(link)
        if link.state != READY:
            return
        if link.trigger:
            self._tally.observe(HANDSHAKE_DURATION, link.probe_seconds, "probe")
        self._count_handshake(link, "ok")

    def on_error(self, link: Link, cause: LinkCause.ValueType, reason: str) -> None:
        link.probing_since, link.grace_ends = None, 0.0
        self._count_handshake(link, "error")
        self._apply(link, On.ERROR, cause, reason)
        if link.state == FAILED:
            self._end_waits(link.key, reason)

    def to_watch(self) -> list[Link]:
        """Those whose reads may be stuck. A slow read gets its link probed."""
        return [
            link
            for link in self._links.values()
            if link.pins and (link.state != READY or link.probing_since is not None)
        ]

    def to_unload(self) -> list[Link]:
        return [
            link
            for link in self._links.values()
            if not link.pins and (link.state == CLOSING or (link.state in _DOWN and link.remote))
        ]

    def on_unloaded(self, link: Link) -> None:
        link.remote = link.probing_since = link.silent_since = None
        link.probe_wanted = link.has_answered = False
        self._apply(link, On.UNLOADED)
        if link.state == CLOSED:
            del self._links[link.key]
        if link.key in self._waits:
            self._pursue(link.key)

    def find_silent(self, now: float) -> None:
        for link in self._links.values():
            # A finished read shows that the prefiller answers, as a probe would.
            if link.probing_since is not None and (
                now >= max(link.probing_since, link.last_read) + link.patience
            ):
                if link.silent_since is None:
                    link.silent_since = now
                    link.grace_ends = now + self._grace if self._grace and link.has_answered else 0
                reason = "the prefiller does not answer a probe"
                self._apply(link, On.SILENCE, LinkCause.LINK_CAUSE_NIXL, reason)

    def expire_waits(self, now: float) -> None:
        for key in list(self._waits):
            link = self._links.get(key)
            if link and link.state == STALLED and not link.is_down(now):
                continue
            in_hand = link is not None and link.state == CONNECTING and not self._relatives(link)
            cutoff = now - LOAD_ALLOWANCE if in_hand else now
            reason = (link and link.reason) or (
                f"the {'link was not made' if link else 'engine was not found'} "
                f"within {self._timeout:g} s"
            )
            self._end_waits(key, reason, cutoff)
            if link is None and key not in self._waits:
                self._tally.count(HANDSHAKES, "request", "error")

    @property
    def has_waits(self) -> bool:
        return bool(self._waits)

    # For the sidecar.

    def whole_state(self) -> list[LinkReport]:
        """For a sidecar that knows nothing. Its lookups follow in the outbox."""
        for key in self._waits.keys() - self._links.keys():
            self._pursue(key)
        return [link.report() for link in self._links.values()]

    def take_updates(self) -> list[Event]:
        events = []
        for link in self._links.values():
            if link.used:
                events.append(Event(used=link.key))
            if link.has_new_figures:
                events.append(Event(link=link.report()))
            link.used = link.has_new_figures = False
        return events

    def _apply(
        self,
        link: Link,
        event: On,
        cause: LinkCause.ValueType = LinkCause.LINK_CAUSE_UNSPECIFIED,
        reason: str = "",
    ) -> None:
        state = TRANSITIONS[link.state].get(event)
        if event is On.CLOSE:  # Its last reads still need to know that the prefiller is away.
            cause, reason = link.cause, link.reason
        if state is not None and (state, reason) != (link.state, link.reason):
            link.state, link.cause, link.reason = state, cause, reason
            self.outbox.append(link.report())

    def _revive(self, link: Link) -> None:
        link.silent_since, link.grace_ends = None, 0.0
        self._apply(link, On.ANSWER)
        if link.state == READY:
            self._end_waits(link.key, "")

    def _pursue(self, key: str) -> None:
        """Does what can be done now to get a link that is awaited."""
        last = max(self._waits[key], key=lambda wait: wait.deadline)
        link = self._links.get(key)
        if link is None:
            self.outbox.append(LookUp(last.peer, last.deadline))
        elif link.state == FAILED and (self._retry_on_request_only or not last.peer.names_one_life):
            self._apply(link, On.CLOSE)
        elif link.state == FAILED and not link.remote:
            link.trigger = "request"
            self._apply(link, On.RETRY)

    def _end_waits(self, key: str, error: str, cutoff: float = float("inf")) -> None:
        for wait in self._waits.pop(key, ()):
            if wait.deadline <= cutoff:
                wait.error, wait.over = error, True
            else:
                self._waits.setdefault(key, []).append(wait)

    def _relatives(self, link: Link) -> list[Link]:
        links = self._links.values() if link.family else ()
        return [other for other in links if other.family == link.family and other is not link]

    def _count_handshake(self, link: Link, result: str) -> None:
        trigger, link.trigger = link.trigger, None
        if trigger:
            self._tally.count(HANDSHAKES, trigger, result)
