"""One node's side of the gossip protocol.

A node dials its ring neighbours and watches them. News is pushed along its streams at once. Pings
carry a summary of what the sender knows, and digests repair a difference that lasts.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from kvlink_proto.v1.peer_pb2 import Accusation, Digest, Gossip, Hello, Ping, Refused
from kvlink_proto.v1.record_pb2 import EngineEntry, Record, Trouble, WorkerEntry
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_proto.versions import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION
from kvlink_sidecar.core.gossip.actions import Action, Close, Complain, Dial, Send
from kvlink_sidecar.core.gossip.admission import check_hello, check_record
from kvlink_sidecar.core.gossip.members import Member, Members, age, stamp_of
from kvlink_sidecar.core.gossip.neighbours import Neighbours
from kvlink_sidecar.core.gossip.pages import pages
from kvlink_sidecar.core.gossip.seeds import Seeds
from kvlink_sidecar.core.limits import MAX_RECORD_BYTES
from kvlink_sidecar.errors import RefusalError

TICK = 0.2
PING_INTERVAL = 1.0
SILENCE_LIMIT = 3.0
REDIAL_DELAY = 1.0
REDIAL_DELAY_WHEN_REFUSED = 10.0
# A stream to a seed or a former neighbour stays this long, so that digests and refutations cross.
LINGER = 3.0
# A longer gap between events means that this node was paused, and its timers prove nothing.
PAUSE = 1.0
# Bounds the fight between two live nodes that share a name.
NAME_CLAIM_INTERVAL = 5.0
# A seed can have the whole cluster's streams at once. The rings carry news without those.
MAX_INBOUND_PUSHES = 8

_NEVER = float("-inf")


@dataclass(slots=True)
class _Stream:
    opened: float
    heard: float
    address: str | None = None  # Set on streams that this node dialled.
    expected: str | None = None  # The member that was dialled, unless it was a seed.
    peer: str | None = None  # Set by the peer's hello.
    mismatches: int = 0


class Protocol:
    """Times are from a monotonic clock. The wall clock only gives a record its generation."""

    def __init__(self, record: Record, cluster: str, has_seeds: bool, random: Random) -> None:
        self.record = record
        self.members = Members()
        self._cluster = cluster
        self._random = random
        self._seeds = Seeds(record.node, self.members, random, has_seeds)
        self._neighbours = Neighbours(record.node, self.members)
        self._streams: dict[int, _Stream] = {}
        self._stream_ids = itertools.count()
        self._actions: list[Action] = []
        self._remarks: tuple[bool, list[Trouble]] = False, []
        self._synced = False
        self._own_changed = True
        self._last_event: float | None = None
        self._woke = self._last_ping = self._last_name_claim = _NEVER

    @property
    def joined(self) -> bool:
        """Whether this node has learnt the cluster, or has found that it is alone for now."""
        return self._synced or self._seeds.all_tried

    @property
    def summary(self) -> int:
        return self.members.summary ^ Member(self.record).fingerprint

    def everyone(self) -> list[Member]:
        return [Member(self.record), *self.members.by_name.values()]

    def seeds_apart(self) -> set[str]:
        return self._seeds.apart() - {self.record.address}

    def unreached(self) -> set[str]:
        """The neighbours that are alive, and that this node has failed to dial."""
        return self._neighbours.unreached

    def take_changes(self) -> dict[str, Member | None]:
        """What is new in `everyone`, by name. None is a member that is forgotten."""
        changes = self.members.take_changes()
        if self._own_changed:
            self._own_changed, changes[self.record.node] = False, Member(self.record)
        return changes

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def publish(self, workers: Sequence[WorkerEntry], engines: Sequence[EngineEntry]) -> None:
        before = self.record
        resized = len(before.workers) + len(before.engines) != len(workers) + len(engines)
        if resized or (list(before.workers), list(before.engines)) != (workers, engines):
            self._announce(workers=workers, engines=engines)

    def remark(self, has_feed: bool, faults: list[Trouble]) -> None:
        if (has_feed, faults) != self._remarks:
            self._remarks = has_feed, faults
            self._announce(has_feed=has_feed, troubles=faults)

    def leave(self) -> None:
        self._announce(left=True)

    def on_seeds(self, addresses: Sequence[str], now: float) -> None:
        self._notice_pause(now)
        self._seeds.replace(addresses)
        self._dial_missing(now)

    def on_inbound(self, now: float) -> int:
        """Returns the id of the stream that another node has opened."""
        self._notice_pause(now)
        self._streams[stream_id := next(self._stream_ids)] = _Stream(now, now)
        return stream_id

    def on_closed(self, stream_id: int, now: float) -> None:
        self._notice_pause(now)
        if stream_id in self._streams:
            self._lose(stream_id, now)
            self._dial_missing(now)

    def on_message(self, stream_id: int, message: Gossip, now: float) -> None:
        self._notice_pause(now)
        stream = self._streams.get(stream_id)
        if stream is None:
            return
        stream.heard = now
        kind = message.WhichOneof("kind")
        if kind == "refused":
            who = stream.address or stream.peer or "a peer"
            self._complain(message.refused.cause, f"by {who}: {message.refused.reason}")
            self._close_refused(stream_id, now)
        elif stream.peer is None:
            self._on_first_message(stream_id, message, now)
        elif kind == "update":
            self._absorb(message.update.records, message.update.accusations, stream.peer, now)
        elif kind == "digest":
            self._on_digest(stream_id, message.digest)
        elif kind == "ping":
            self._on_ping(stream_id, message.ping)

    def tick(self, now: float) -> None:
        self._notice_pause(now)
        self.members.expire(now)
        for stream_id, stream in list(self._streams.items()):
            if now - stream.heard >= SILENCE_LIMIT:
                self._close(stream_id, now, failed=True)
            elif (
                stream.address
                and stream.peer not in (None, *self._neighbours.current)
                and now - stream.opened >= LINGER
            ):
                self._close(stream_id, now)
        self._dial_missing(now)
        if now - self._last_ping >= PING_INTERVAL:
            self._last_ping = now
            ping = Gossip(ping=Ping(summary=self.summary))
            self._actions += [Send(id_, ping) for id_, s in self._streams.items() if s.peer]

    def _notice_pause(self, now: float) -> None:
        if self._last_event is not None and now - self._last_event > PAUSE:
            self._woke = now
            self.members.restart_suspicions(now)
            for stream in self._streams.values():
                stream.heard = now
        self._last_event = now

    # What arrives.

    def _on_first_message(self, stream_id: int, message: Gossip, now: float) -> None:
        stream, record = self._streams[stream_id], message.hello.record
        itself = record.node == self.record.node
        try:
            check_hello(message, self.record, self._cluster)
            news = not itself and self.members.merge(record, now)
        except RefusalError as refusal:
            self._complain(refusal.cause, f"of {record.address[:64] or 'a peer'}: {refusal}")
            refused = Refused(cause=refusal.cause, reason=refusal.reason)
            self._send(stream_id, Gossip(refused=refused))
            self._close_refused(stream_id, now)
            return
        if stream.address:
            self._seeds.answered(stream.address, record.node)
        else:
            self._send_hello(stream_id)
        if itself:
            self._close(stream_id, now)
            return
        if news:
            self._push([record], record.node)
        stream.peer = record.node
        if stream.address:
            self._neighbours.on_reached(record.node)
            if message.hello.summary == self.summary:
                self._synced = True
            else:
                self._send_digest(stream_id, reply=False)

    def _on_ping(self, stream_id: int, ping: Ping) -> None:
        stream = self._streams[stream_id]
        stream.mismatches = 0 if ping.summary == self.summary else stream.mismatches + 1
        if stream.mismatches >= 2 and stream.address:  # One mismatch is just news in flight.
            stream.mismatches = 0
            self._send_digest(stream_id, reply=False)

    def _on_digest(self, stream_id: int, digest: Digest) -> None:
        repairs = list(self.members.repairs(digest.stamps))
        if stamp_of(self.record) not in digest.stamps:
            repairs.append(self.record)
        for page in pages(repairs):
            self._send(stream_id, page)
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
            try:
                if record.node == self.record.node:
                    self._on_own_name(record, now)
                elif self.members.merge(record, now):
                    news.append(record)
            except RefusalError as refusal:
                self._complain(refusal.cause, f"of a record from node {source!r}: {refusal}")
        for accusation in accusations:
            if accusation.stamp.node != self.record.node:
                if self.members.accuse(accusation, now):
                    news.append(accusation)
            elif age(accusation.stamp) == age(self.record):
                self._announce()
        self._push(news, source)

    def _on_own_name(self, record: Record, now: float) -> None:
        if age(record) <= age(self.record) or now - self._last_name_claim < NAME_CLAIM_INTERVAL:
            return
        check_record(record)
        self._last_name_claim = now
        self._complain(
            RefusalCause.REFUSAL_CAUSE_NODE_NAME,
            f"of a newer record under this node's name, from {record.address}: "
            "the clock was set back, or two nodes share a --node-name",
        )
        # A random step, so that two lives which outbid the same record do not tie.
        self._announce(generation=record.generation + self._random.randrange(1, 1 << 20))

    # What is sent.

    def _announce(self, **changes: Any) -> None:
        if self.record.left:
            return
        fields = {field.name: value for field, value in self.record.ListFields()}
        record = Record(**fields | changes)
        record.version += 1
        while record.troubles and record.ByteSize() > MAX_RECORD_BYTES:
            del record.troubles[len(record.troubles) // 2 :]
        self.record, self._own_changed = record, True
        self._push([record], None)

    def _push(self, news: Sequence[Record | Accusation], source: str | None) -> None:
        if not news:
            return
        greeted = [(id_, s) for id_, s in self._streams.items() if s.peer not in (None, source)]
        inbound = [(id_, s) for id_, s in greeted if not s.address][:MAX_INBOUND_PUSHES]
        # Two nodes that dialled each other have two streams, and need the news once.
        one_each = {s.peer: id_ for id_, s in inbound} | {
            s.peer: id_ for id_, s in greeted if s.address
        }
        for page in pages(news):
            self._actions += [Send(stream_id, page) for stream_id in one_each.values()]

    def _send_hello(self, stream_id: int) -> None:
        hello = Hello(
            protocol_version=PROTOCOL_VERSION,
            oldest_protocol_version=OLDEST_PROTOCOL_VERSION,
            cluster=self._cluster,
            record=self.record,
            summary=self.summary,
            expected=self._streams[stream_id].expected or "",
        )
        self._send(stream_id, Gossip(hello=hello))

    def _send_digest(self, stream_id: int, reply: bool) -> None:
        stamps = [stamp_of(self.record), *self.members.stamps()]
        self._send(stream_id, Gossip(digest=Digest(stamps=stamps, reply=reply)))

    def _send(self, stream_id: int, message: Gossip) -> None:
        self._actions.append(Send(stream_id, message))

    def _complain(self, cause: RefusalCause.ValueType, text: str) -> None:
        self._actions.append(Complain(cause, text))

    # Streams.

    def _dial_missing(self, now: float) -> None:
        if self.record.left:
            return
        watched = {s.peer or s.expected for s in self._streams.values() if s.address}
        for name in self._neighbours.due(watched, now):
            self._dial(self.members.by_name[name].record.address, name, now)
        dialling = {stream.address for stream in self._streams.values() if stream.address}
        for address, expected in self._seeds.due(dialling, now):
            self._dial(address, expected, now)

    def _dial(self, address: str, expected: str | None, now: float) -> None:
        self._streams[stream_id := next(self._stream_ids)] = _Stream(now, now, address, expected)
        long_shot = expected is not None and expected not in self.members.live
        self._actions.append(Dial(stream_id, address, long_shot))
        self._send_hello(stream_id)

    def _close_refused(self, stream_id: int, now: float) -> None:
        expected = self._streams[stream_id].expected
        self._close(stream_id, now, failed=True)
        if expected:
            self._neighbours.redial_at(expected, now + REDIAL_DELAY_WHEN_REFUSED)
            self.members.give_up_on(expected)

    def _close(self, stream_id: int, now: float, failed: bool = False) -> None:
        self._actions.append(Close(stream_id))
        self._lose(stream_id, now, failed)

    def _lose(self, stream_id: int, now: float, failed: bool = False) -> None:
        """A stream that worked is just dialled again. Silence or a failed dial accuses."""
        stream = self._streams.pop(stream_id)
        if stream.address is None:
            return
        self._seeds.tried(stream.address)
        name = stream.expected or stream.peer
        if name is None or name not in self._neighbours.current:
            return
        record = self.members.by_name[name].record
        if stream.expected and stream.address != record.address:
            return  # It has moved since.
        slept_through = stream.opened < self._woke and now - self._woke < SILENCE_LIMIT
        if (stream.peer and not failed) or slept_through:
            self._neighbours.redial_at(name, stream.opened + REDIAL_DELAY)
            return
        self._neighbours.redial_at(name, now + REDIAL_DELAY)
        if name not in self.members.live:
            return
        self._neighbours.on_unreached(name)
        heard_elsewhere = any(
            other.peer == name and now - other.heard < 2 * PING_INTERVAL
            for other in self._streams.values()
        )
        if not heard_elsewhere and self._neighbours.may_accuse(record, now):
            accusation = Accusation(stamp=stamp_of(record), accuser=self.record.node)
            self._absorb([], [accusation], None, now)
