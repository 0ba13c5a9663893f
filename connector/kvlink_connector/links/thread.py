"""Carries out the link table's work on a thread, one load at a time.

The lock guards only the table and is never held across a call into NIXL, so the engine's step does
not wait for a load.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.measurer import Measurer
from kvlink_connector.links.pacing import Pacing
from kvlink_connector.links.table import (
    READY,
    STALLED,
    Link,
    LinkError,
    LinkTable,
    LookUp,
    SidecarMessage,
    Wait,
)
from kvlink_connector.links.transport import Transport
from kvlink_connector.logs import RateLimitedWarnings, log
from kvlink_connector.nixl.sampler import Steps
from kvlink_connector.wire.fence import Transfer
from kvlink_connector.wire.source import Peer
from kvlink_proto.v1.engine_pb2 import Connect, LinkCause, Measure

PROBE_POLL = 0.0005
SLOW_POLL = 0.05


class Links:
    def __init__(
        self, table: LinkTable, transport: Transport, say: Callable[[SidecarMessage], None]
    ) -> None:
        self.pacing = Pacing()
        self._table = table
        self._transport = transport
        self._say = say
        self._probes: dict[Link, list[Transfer]] = {}
        self._samples: dict[Link, Steps[list[set[str]]]] = {}  # Each is one of its link's probes.
        self._measurer = Measurer(self.table, transport)
        self._warnings = RateLimitedWarnings()
        self._lock = threading.Lock()
        self._turn = threading.RLock()  # Held by whoever loads, probes or unloads.
        self._work = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kvlink-links", daemon=True)
        self._thread.start()

    @contextmanager
    def table(self, wake: bool = True) -> Iterator[LinkTable]:
        """For any thread. What the table has to say goes out under the lock, and so in order."""
        with self._lock:
            yield self._table
            while self._table.outbox:
                self._say(self._table.outbox.pop(0))
        if wake:
            self._work.set()

    def pin(self, key: str) -> Link | None:
        with self._lock:
            return self._table.pin(key)

    def all(self) -> list[Link]:
        with self._lock:
            return self._table.all()

    def usable(self, now: float) -> list[Link]:
        """Those that are ready, or whose silence is to be waited out."""
        return [k for k in self.all() if k.state in (READY, STALLED) and not k.is_down(now)]

    def look_up(self, peer: Peer, deadline: float) -> None:
        """Asks for a link to an engine that is known only by its id."""
        with self.table(wake=False) as table:
            table.outbox.append(LookUp(peer, deadline))

    def unpin(self, link: Link) -> None:
        with self._lock:
            self._table.unpin(link)
            if link.state != READY:
                self._work.set()

    def on_read(self, link: Link, moved: Moved, now: float) -> None:
        with self._lock:
            self._table.on_read(link, moved.seconds, now)
            self._table.on_moved(link, moved, now)

    def measure(self, order: Measure) -> None:
        self._measurer.orders.append(order)
        self._work.set()

    def wait_for(self, peer: Peer, since: float) -> Wait:
        with self.table() as table:
            return table.wait_for(peer, since)

    def expire_waits(self, now: float) -> None:
        """For the reading thread too, so that a load that hangs holds up no deadline."""
        with self._lock:
            self._table.expire_waits(now)

    def probe(self, *keys: str) -> None:
        with self.table() as table:
            for key in keys:
                table.want_probe(key)

    def on_connect(self, order: Connect) -> None:
        payloads = {(rank.pp_rank, rank.tp_rank): rank.payload for rank in order.payloads}
        link = Link(order.engine_id, order.incarnation, payloads, self._transport.family(payloads))
        trigger = "request" if order.on_request else "preconnect"
        with self.table() as table:
            table.on_connect(link, trigger, order.lookup_seconds)

    def on_refusal(self, key: str, reason: str) -> None:
        with self.table() as table:
            table.on_refusal(key, reason)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile the thread calls no NIXL, and none of its READs of KV is in flight."""
        with self._turn:
            self._transport.settle()
            yield

    def sleep(self) -> None:
        """Returns with every link unloaded, but for those that reads have pinned."""
        with self._turn:
            with self.table() as table:
                table.sleep()
            self._transport.settle()
            self._unload()

    def on_slept(self) -> None:
        """At the wake, to close an old connection could break the new one that a peer makes."""
        with self._turn:
            self._transport.keeper.follow_sleep()

    def stop(self) -> None:
        """A load that has begun is waited for."""
        self._stopping = True
        self._work.set()
        self._thread.join()
        self._transport.settle()
        for link in list(self._probes):
            self._abandon_probes(link)
        self._measurer.drop()
        self._transport.watchdog.look((), time.monotonic())  # Abandons its probes.
        self._transport.keeper.stop()
        self._transport.ipc.stop()

    def _run(self) -> None:
        while not self._stopping:
            self._work.clear()
            try:
                with self._turn:
                    pause = self._advance()
            except Exception as error:
                self._warnings.warn("thread", "KVLink: the link thread goes on after %r", error)
                pause = SLOW_POLL
            self._work.wait(pause)

    def _advance(self) -> float | None:
        """Returns how long to wait for more work."""
        watching = self._watch()
        self._unload()
        self._probe()
        self._measurer.advance()
        with self.table(wake=False) as table:
            table.find_silent(time.monotonic())
            table.expire_waits(time.monotonic())
            due = table.next_load()
            rest = 0.0 if due and table.is_awaited(due.key) else self.pacing.rest_left()
            busy = watching or table.has_waits or bool(table.to_unload() or table.to_watch())
        if due and not rest:
            with self.pacing.working():
                self._load(due)
        waits = [rest] if due else []
        for rounds in self._transport.keeper, self._transport.ipc:
            if (until_round := rounds.advance()) is not None:
                waits.append(until_round)
        if self._measurer.orders:
            waits.append(PROBE_POLL)
        if self._probes:
            # Poll a probe often at first, and less often the longer its peer is silent. A first
            # probe is several READs that take turns with others', and each of them is new.
            began = max(link.probing_since or 0 for link in self._probes)
            age = time.monotonic() - max(began, self._transport.sampler.last_posted)
            waits.append(min(max(PROBE_POLL, age / 8), SLOW_POLL))
        return min([*waits, SLOW_POLL] if busy else waits, default=None)

    def _watch(self) -> bool:
        with self._lock:
            links = self._table.to_watch()
        watchdog = self._transport.watchdog
        for link, reason in watchdog.look(links, time.monotonic()).items():
            self._fail(link, LinkCause.LINK_CAUSE_NIXL, f"its reads were ended: {reason}")
        with self.table(wake=False) as table:
            for link in links:
                table.on_bytes(link, watchdog.last_heard(link))
        return bool(links)

    def _load(self, link: Link) -> None:
        started = time.monotonic()
        with self._failing(link, "cannot load the prefiller's agents"):
            remote = self._transport.load(link.key, link.payloads)
            with self.table(wake=False) as table:
                table.on_loaded(link, remote, time.monotonic() - started)

    def _probe(self) -> None:
        with self._lock:
            self._probes.update((link, []) for link in self._table.take_probes(time.monotonic()))
        for link, probes in list(self._probes.items()):
            with self._failing(link, "the probe failed"):
                assert link.remote is not None
                if not probes and link.wants_sample:
                    self._samples[link] = self._transport.sampler.identify(
                        link.key, link.remote.caches
                    )
                    probes.append(self._samples[link])
                elif not probes:
                    probes.extend(map(self._transport.probe, link.remote.tables))
                probes[:] = [probe for probe in probes if not probe.done()]
                if not probes:
                    del self._probes[link]
                    with self.table(wake=False) as table:
                        if sample := self._samples.pop(link, None):
                            known = self._transport.knows_connections(link.remote)
                            table.on_sampled(link, sample.result, known)
                        table.on_answer(link, time.monotonic())

    def _unload(self) -> None:
        with self._lock:
            links = self._table.to_unload()  # None is ready, so none can be pinned meanwhile.
        for link in links:
            if not self._transport.may_unload(link.key):
                continue
            self._abandon_probes(link)
            self._measurer.drop(link)
            try:
                if link.remote is not None:
                    self._transport.unload(link.key)
            except Exception:
                log.exception("KVLink: could not unload engine %r", link.engine_id)
            with self.table() as table:
                table.on_unloaded(link)

    @contextmanager
    def _failing(self, link: Link, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error.cause if isinstance(error, LinkError) else LinkCause.LINK_CAUSE_NIXL
            detail = str(error) if isinstance(error, ConnectionError | LinkError) else repr(error)
            self._fail(link, cause, f"{what}: {detail}")

    def _fail(self, link: Link, cause: LinkCause.ValueType, reason: str) -> None:
        self._abandon_probes(link)
        with self.table() as table:
            table.on_error(link, cause, reason)

    def _abandon_probes(self, link: Link) -> None:
        self._samples.pop(link, None)
        for probe in self._probes.pop(link, ()):
            probe.abandon()
