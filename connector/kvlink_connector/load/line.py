"""One rank's asks of one prefiller: it sends them, and polls its ring while any is open."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from kvlink_connector.links.table import Link, Remote, Wait
from kvlink_connector.links.thread import Links
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.wire.push import Ask, Asks, Posting, Verb
from kvlink_connector.wire.ring import CELLS, RingReader
from kvlink_connector.wire.source import Peer

# Seconds between polls. Only the wait for a prefill's last chunk delays a first token.
LAST_CHUNK, EARLIER = 0.001, 0.005
HEARTBEAT = 1.0  # By these the prefiller notices a lost message, and keeps the ring.
SLOW_POLL = 1.0  # Such a poll gets its link probed.

_ANSWERS = msgspec.msgpack.Decoder(tuple[int, Posting])


@dataclass
class _Session:
    began: float = 0.0
    patience: float = HEARTBEAT  # For its ring to be opened.
    serial: int = 0
    acknowledged: int = 0
    spoke: float = 0.0


class Line:
    """After any doubt it begins a new session, in which it asks again for all that is open."""

    def __init__(self, peer: Peer, agent: Agent, links: Links, buffer: int) -> None:
        self.peer, self.buffer = peer, buffer
        self.open: dict[int, Ask] = {}  # By attempt.
        self.hurried: set[int] = set()  # Those whose last chunk is being computed.
        self.polled = 0.0
        self._agent, self._links = agent, links
        self._unsent: list[Ask] = []
        self._remote: Remote | None = None  # What the session runs on.
        self._ring: RingReader | None = None
        self._pinned: Link | None = None  # While a poll is in flight.
        self._wait: Wait | None = None
        self._session = _Session()
        self._probed = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.open or self._unsent or self._pinned)

    @property
    def polling(self) -> bool:
        return self._pinned is not None

    def say(self, ask: Ask) -> None:
        self._unsent.append(ask)
        if ask.verb == Verb.ASK:
            self.open[ask.attempt] = ask
        else:
            self.forget(ask.attempt)

    def forget(self, attempt: int) -> None:
        self.open.pop(attempt, None)
        self.hurried.discard(attempt)

    def take_answers(self, now: float) -> list[tuple[int, Posting]]:
        """By attempt."""
        if not self._pinned:
            return []
        assert self._ring is not None
        assert self._ring.transfer is not None
        with self._starting_over_on_error(now):
            if self._ring.transfer.done():
                messages = self._ring.take()
                self.stop()
                return [*map(_ANSWERS.decode, messages)]
            if self._pinned.is_down(now):
                raise ConnectionError
            if now >= max(self.polled, self._probed) + SLOW_POLL:
                self._probed = now
                self._links.probe(self.peer.key)
        return []

    def speak(self, now: float, slowdown: float) -> str:
        """Sends and polls, if either is due. Returns why it has given up waiting for its link."""
        if not (self._unsent or (self.open and now >= self.due(slowdown))):
            return ""
        if (link := self._links.pin(self.peer.key)) is None:
            return self._await_link(now)
        with self._starting_over_on_error(now):
            ring, self._wait = self._ring_on(link, now), None
            unacknowledged = ring.read - self._session.acknowledged >= CELLS // 2
            if self._unsent or unacknowledged or now >= self._session.spoke + HEARTBEAT:
                self._send(ring, now)
            if self.open and not self._pinned:
                ring.poll()
                self._pinned, self.polled = link, now
                return ""
        self._links.unpin(link)
        return ""

    def due(self, slowdown: float) -> float:
        if self._wait:
            return self.polled + EARLIER
        if self._ring and self._ring.behind:
            return self.polled
        return self.polled + slowdown * (LAST_CHUNK if self.hurried else EARLIER)

    def stop(self) -> None:
        if self._ring and self._ring.transfer:
            self._ring.transfer.abandon()
            self._ring.transfer = None
        if link := self._pinned:
            self._pinned = None
            self._links.unpin(link)

    @contextmanager
    def _starting_over_on_error(self, now: float) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            self._links.probe(self.peer.key)
            self._remote, self.polled = None, now
            self.stop()

    def _await_link(self, now: float) -> str:
        self.polled = now
        if self._wait is None or (self._wait.over and not self._wait.error):
            self._wait = self._links.wait_for(self.peer, now)
        self._links.expire_waits(now)
        if error := self._wait.error:
            self._wait, self._remote, self._unsent = None, None, []
        return error

    def _ring_on(self, link: Link, now: float) -> RingReader:
        ring, before = self._ring, self._session
        if not ring or link.remote is not self._remote or ring.lost:
            self._session = _Session(now)
        elif ring.slot is None and now >= before.began + before.patience:
            self._session = _Session(now, 2 * before.patience)
        else:
            return ring
        self.stop()
        self._remote = link.remote
        assert link.remote is not None
        session = 1 + secrets.randbits(62)
        self._ring = RingReader(self._agent, link.remote.tables[0], self.buffer, session)
        self._unsent = [*(ask for ask in self._unsent if ask.verb != Verb.ASK), *self.open.values()]
        return self._ring

    def _send(self, ring: RingReader, now: float) -> None:
        assert self._remote is not None
        message = Asks(ring.session, (session := self._session).serial, ring.read, self._unsent)
        self._agent.notify(self._remote.tables[0].agent, msgspec.msgpack.encode(message))
        self._unsent, session.acknowledged, session.spoke = [], ring.read, now
        session.serial += 1
