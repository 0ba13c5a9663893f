"""One node's side of the gossip protocol.

A node dials its ring neighbours and watches them. News is pushed on every stream at once. Pings
carry a summary of what the sender knows, and digests repair a difference that lasts.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from kvlink_proto import PROTOCOL_VERSION
from kvlink_proto.v1.peer_pb2 import Accusation, Digest, Gossip, Hello, Ping, Update
from kvlink_proto.v1.record_pb2 import EngineEntry, Record, WorkerEntry
from kvlink_sidecar.gossip import rings
from kvlink_sidecar.gossip.members import Member, Members, age, fingerprint, stamp_of
from kvlink_sidecar.gossip.seeds import Seeds

TICK = 0.2
PING_INTERVAL = 1.0
SILENCE_LIMIT = 3.0
REDIAL_DELAY = 1.0
# A stream to a seed or a former neighbour stays this long, so that digests and refutations cross.
LINGER = 3.0
# A longer gap between ticks means that this node was paused, and its timers prove nothing.
PAUSE = 1.0
# Bounds the fight between two live nodes that share a name.
NAME_CLAIM_INTERVAL = 5.0
PAGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Dial:
    stream: int
    address: str


@dataclass(frozen=True)
class Send:
    stream: int
    message: Gossip


@dataclass(frozen=True)
class Close:
    stream: int


@dataclass(frozen=True)
class Complain:
    """Something that an operator has to put right."""

    text: str


Action = Dial | Send | Close | Complain


@dataclass
class _Stream:
    opened: float
    heard: float
    address: str | None = None  # Set on streams that this node dialled.
    expected: str | None = None  # The neighbour that was dialled.
    peer: str | None = None  # Set by the peer's hello.
    mismatches: int = 0


class Protocol:
    def __init__(self, record: Record, cluster: str, has_seeds: bool, random: Random) -> None:
        self.record = record
        self.members = Members()
        self._cluster = cluster
        self._seeds = Seeds(record.node, self.members, random, has_seeds)
        self._streams: dict[int, _Stream] = {}
        self._stream_ids = itertools.count()
        self._actions: list[Action] = []
        self._neighbours: list[str] = []
        self._neighbours_revision = 0
        self._redial_at: dict[str, float] = {}
        self._synced = False
        self._last_tick: float | None = None
        self._last_ping = self._last_name_claim = float("-inf")

    @property
    def joined(self) -> bool:
        """Whether this node has learnt the cluster, or has found that it is alone for now."""
        return self._synced or self._seeds.all_tried

    @property
    def revision(self) -> tuple[int, int, int]:
        """Changes whenever `everyone` does."""
        return self.members.revision, *age(self.record)

    def everyone(self) -> list[Member]:
        return [Member(self.record), *self.members.by_name.values()]

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def publish(self, workers: Sequence[WorkerEntry], engines: Sequence[EngineEntry]) -> None:
        if (list(self.record.workers), list(self.record.engines)) != (workers, engines):
            self._announce(Record(workers=workers, engines=engines), self.record.generation)

    def leave(self) -> None:
        self._reannounce(self.record.generation, left=True)

    def on_seeds(self, addresses: Sequence[str], now: float) -> None:
        self._seeds.replace(addresses)
        self._dial_missing(now)

    def on_inbound(self, now: float) -> int:
        """Returns the id of the stream that another node has opened."""
        return self._open(_Stream(now, now))

    def on_closed(self, stream_id: int, now: float) -> None:
        if stream_id in self._streams:
            self._lose(stream_id, now)
            self._dial_missing(now)

    def on_message(self, stream_id: int, message: Gossip, now: float) -> None:
        stream = self._streams.get(stream_id)
        if stream is None:
            return
        stream.heard = now
        kind = message.WhichOneof("kind")
        if stream.peer is None:
            self._on_hello(stream_id, message.hello, now)
        elif kind == "update":
            self._absorb(message.update.records, message.update.accusations, stream.peer, now)
        elif kind == "digest":
            self._on_digest(stream_id, message.digest)
        elif kind == "ping":
            self._on_ping(stream_id, message.ping)

    def tick(self, now: float) -> None:
        if self._last_tick is not None and now - self._last_tick > PAUSE:
            self.members.restart_suspicions(now)
            for stream in self._streams.values():
                stream.heard = now
        self._last_tick = now
        self.members.expire(now)
        neighbours = self._current_neighbours()
        for stream_id, stream in list(self._streams.items()):
            if now - stream.heard >= SILENCE_LIMIT:
                self._close(stream_id, now, silent=True)
            elif (
                stream.address
                and stream.peer not in (None, *neighbours)
                and now - stream.opened >= LINGER
            ):
                self._close(stream_id, now)
        self._dial_missing(now)
        if now - self._last_ping >= PING_INTERVAL:
            self._last_ping = now
            ping = Gossip(ping=Ping(summary=self._summary()))
            self._actions += [Send(id_, ping) for id_, s in self._streams.items() if s.peer]

    def _on_hello(self, stream_id: int, hello: Hello, now: float) -> None:
        stream, record = self._streams[stream_id], hello.record
        if stream.address:
            self._seeds.answered(stream.address, record.node)
        if objection := self._objection(hello):
            self._actions.append(
                Complain(f"refused {record.node} at {record.address}: {objection}")
            )
        if objection or record.node == self.record.node:
            self._close(stream_id, now)
            return
        stream.peer = record.node
        self._absorb([record], [], record.node, now)
        if stream.expected not in (None, record.node):
            self._close(stream_id, now, silent=True)  # Another node has taken the address.
        elif stream.address:
            self._send_digest(stream_id, reply=False)

    def _objection(self, hello: Hello) -> str | None:
        if hello.protocol_version != PROTOCOL_VERSION:
            return f"it speaks protocol {hello.protocol_version}, not {PROTOCOL_VERSION}"
        if hello.cluster != self._cluster:
            return f"it is in cluster {hello.cluster!r}, not {self._cluster!r}"
        if not hello.record.node:
            return "it has no name"
        if hello.record.node == self.record.node and hello.record.address != self.record.address:
            return "it has this node's name; give each its own --node-name"
        return None

    def _on_ping(self, stream_id: int, ping: Ping) -> None:
        stream = self._streams[stream_id]
        stream.mismatches = 0 if ping.summary == self._summary() else stream.mismatches + 1
        if stream.mismatches >= 2 and stream.address:  # One mismatch is just news in flight.
            stream.mismatches = 0
            self._send_digest(stream_id, reply=False)

    def _on_digest(self, stream_id: int, digest: Digest) -> None:
        repairs = list(self.members.repairs(digest.stamps))
        if stamp_of(self.record) not in digest.stamps:
            repairs.append(self.record)
        for update in _pages(repairs):
            self._send(stream_id, Gossip(update=update))
        if digest.reply:
            self._synced = True
        else:
            self._send_digest(stream_id, reply=True)

    def _absorb(
        self,
        records: Iterable[Record],
        accusations: Iterable[Accusation],
        source: str | None,
        now: float,
    ) -> None:
        news: list[Record | Accusation] = []
        for record in records:
            if record.node == self.record.node:
                self._on_own_name(record, now)
            elif record.node and self.members.merge(record, now):
                news.append(record)
        for accusation in accusations:
            if accusation.stamp == stamp_of(self.record):
                self._reannounce(self.record.generation)
            elif self.members.accuse(accusation, now):
                news.append(accusation)
        self._push(news, source)

    def _on_own_name(self, record: Record, now: float) -> None:
        if age(record) <= age(self.record) or now - self._last_name_claim < NAME_CLAIM_INTERVAL:
            return
        self._last_name_claim = now
        self._actions.append(
            Complain(
                f"the cluster has a newer record under this node's name, from {record.address}: "
                "the clock was set back, or two nodes share a --node-name"
            )
        )
        self._reannounce(record.generation + 1)

    def _reannounce(self, generation: int, left: bool = False) -> None:
        old = self.record
        self._announce(Record(workers=old.workers, engines=old.engines, left=left), generation)

    def _announce(self, record: Record, generation: int) -> None:
        if self.record.left:
            return
        record.node, record.address = self.record.node, self.record.address
        record.generation, record.version = generation, self.record.version + 1
        self.record = record
        self._push([record], None)

    def _push(self, news: Sequence[Record | Accusation], source: str | None) -> None:
        # Two nodes that dialled each other have two streams, and need the news once.
        one_each = {s.peer: id_ for id_, s in self._streams.items() if s.peer not in (None, source)}
        for update in _pages(news):
            message = Gossip(update=update)
            self._actions += [Send(stream_id, message) for stream_id in one_each.values()]

    def _current_neighbours(self) -> list[str]:
        if self._neighbours_revision != self.members.roster_revision:
            self._neighbours_revision = self.members.roster_revision
            self._neighbours = rings.neighbours(self.record.node, self.members.live)
            # Those that would be neighbours if they lived are dialled too. That finds a restarted
            # node which has no seeds, and heals a partition, at a cost that has a bound.
            would_be = rings.neighbours(self.record.node, self.members.by_name)
            self._neighbours += [name for name in would_be if name not in self.members.live]
            self._redial_at = {n: t for n, t in self._redial_at.items() if n in self._neighbours}
        return self._neighbours

    def _dial_missing(self, now: float) -> None:
        if self.record.left:
            return
        watched = {s.peer or s.expected for s in self._streams.values() if s.address}
        for name in self._current_neighbours():
            if name not in watched and now >= self._redial_at.get(name, now):
                self._open(_Stream(now, now, self.members.by_name[name].record.address, name))
        dialling = {stream.address for stream in self._streams.values() if stream.address}
        for address in self._seeds.due(dialling, now):
            self._open(_Stream(now, now, address))

    def _open(self, stream: _Stream) -> int:
        stream_id = next(self._stream_ids)
        self._streams[stream_id] = stream
        if stream.address:
            self._actions.append(Dial(stream_id, stream.address))
        hello = Hello(protocol_version=PROTOCOL_VERSION, cluster=self._cluster, record=self.record)
        self._send(stream_id, Gossip(hello=hello))
        return stream_id

    def _close(self, stream_id: int, now: float, silent: bool = False) -> None:
        self._actions.append(Close(stream_id))
        self._lose(stream_id, now, silent)

    def _lose(self, stream_id: int, now: float, silent: bool = False) -> None:
        """A stream that worked is just dialled again. Silence or a failed dial accuses."""
        stream = self._streams.pop(stream_id)
        if stream.address is None:
            return
        self._seeds.tried(stream.address)
        name = stream.expected or stream.peer
        if name not in self._current_neighbours() or (stream.peer and not silent):
            return
        self._redial_at[name] = now + REDIAL_DELAY
        record = self.members.by_name[name].record
        heard_elsewhere = any(
            other.peer == name and now - other.heard < 2 * PING_INTERVAL
            for other in self._streams.values()
        )
        moved = stream.expected is not None and stream.address != record.address
        if not heard_elsewhere and not moved:
            accusation = Accusation(stamp=stamp_of(record), accuser=self.record.node)
            self._absorb([], [accusation], None, now)

    def _send_digest(self, stream_id: int, reply: bool) -> None:
        stamps = [stamp_of(self.record), *self.members.stamps()]
        self._send(stream_id, Gossip(digest=Digest(stamps=stamps, reply=reply)))

    def _send(self, stream_id: int, message: Gossip) -> None:
        self._actions.append(Send(stream_id, message))

    def _summary(self) -> int:
        return self.members.summary ^ fingerprint(self.record)


def _pages(news: Iterable[Record | Accusation]) -> Iterator[Update]:
    page, size = Update(), 0
    for item in news:
        if size >= PAGE_BYTES:
            yield page
            page, size = Update(), 0
        if isinstance(item, Record):
            page.records.append(item)
        else:
            page.accusations.append(item)
        size += item.ByteSize()
    if size:
        yield page
