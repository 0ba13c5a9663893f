"""A prefiller's rank pairs its readers' asks with its legs, and answers them. It has no clock.

Each leg has its own lease and one taker, so a transfer's id and prompt may come any number of
times. The taker is a decoder's attempt, for which several of that decoder's ranks may ask.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from kvlink_connector.wire.messages import Claimant
from kvlink_connector.wire.push import Ask, Asks, Keys, Leg, Posting, Verb
from kvlink_connector.wire.ring import Ring, Rings

SWEEP_EVERY = 0.25
# A leg that has ended, or that has another prompt, may be followed by the one that is asked for.
MISMATCH_GRACE = 5.0
REMEMBER_FOR = 60.0  # A leg that nobody took, an ask that was given up, and a silent reader.
GIVEN_UP = "the prefiller has given the request up"
OTHER_PROMPT = "the prefiller has computed another prompt or adapter for it"

_Member = TypeVar("_Member")
_encode = msgspec.msgpack.Encoder().encode


@dataclass(eq=False)
class _Reader:
    ring: Ring
    heard: float = 0.0
    serial: int = 0
    asks: dict[int, "_Ask"] = field(default_factory=dict)  # By attempt, as is the next.
    owed: dict[int, bytes] = field(default_factory=dict)  # The latest posting that it lacks.


@dataclass(eq=False)
class _Ask:
    reader: _Reader
    claimant: Claimant
    keys: Keys
    since: float
    leg: "_Leg | None" = None


@dataclass(eq=False)
class _Leg:
    news: Leg
    since: float = 0.0  # Of that news.
    asks: dict[_Ask, None] = field(default_factory=dict)
    taker: Claimant | None = None
    given_up_by: Claimant | None = None


class Answers:
    def __init__(self, rings: Rings) -> None:
        self.claimed: set[tuple[str, Claimant]] = set()  # With lease ids, for the caller to take,
        self.given_up: set[tuple[str, Claimant]] = set()  # as is this.
        self.last_news = float("-inf")  # When an ask or an acknowledgement last became likely.
        self._rings = rings
        self._readers: dict[str, _Reader] = {}  # By agent.
        self._owing: dict[_Reader, None] = {}
        self._legs: dict[str, _Leg] = {}  # By request id. The rest are by key.
        self._alike: dict[bytes, dict[_Leg, None]] = defaultdict(dict)
        self._waiting: dict[bytes, dict[_Ask, None]] = defaultdict(dict)
        self._never_taken: dict[bytes, float] = {}
        self._unwanted: dict[bytes, tuple[Claimant, float]] = {}
        self._sweep_due = 0.0

    @property
    def has_readers(self) -> bool:
        return bool(self._readers)

    @property
    def is_behind(self) -> bool:
        return bool(self._owing)

    def on_leg(self, request_id: str, news: Leg, now: float) -> None:
        key = news.keys.own
        leg = self._legs.setdefault(request_id, _Leg(news))
        self._alike[key][leg], leg.news, leg.since = None, news, now
        if not news.posting:
            self._end(self._legs.pop(request_id), now)
            return
        self._never_taken.pop(key, None)
        self._tell(leg)
        if not leg.taker:
            self._match_all(key)
        if not leg.taker:
            self.last_news = now

    def on_asks(self, sender: str, message: Asks, now: float) -> None:
        reader = self._readers.get(sender)
        if reader and (reader.ring.session, reader.serial) != (message.session, message.serial):
            self._close(sender)
        if not message.serial:
            self._open(sender, message.session)
        if reader := self._readers.get(sender):
            reader.heard, reader.ring.read = now, message.cells_read
            reader.serial += 1
        for ask in message.asks:
            if reader and ask.attempt in reader.asks:
                self._forget(reader.asks[ask.attempt])
            if ask.verb != Verb.ASK:
                self._take_back(ask, now)
            elif reader:
                claimant = ask.decoder, ask.attempt
                reader.asks[ask.attempt] = new = _Ask(reader, claimant, ask.keys, now)
                self._match(new)

    def advance(self, now: float) -> None:
        """Writes what is owed, as far as the rings have room."""
        if now >= self._sweep_due:
            self._sweep_due = now + SWEEP_EVERY
            self._sweep(now)
        for reader in list(self._owing):
            while (whole := reader.ring.flush()) and reader.owed:
                attempt = next(iter(reader.owed))
                reader.ring.write(_encode((attempt, msgspec.Raw(reader.owed.pop(attempt)))))
            if whole:
                del self._owing[reader]
            else:
                self.last_news = max(self.last_news, reader.heard)

    def _open(self, sender: str, session: int) -> None:
        if not self._rings.free:
            idle = (name for name, each in self._readers.items() if not (each.asks or each.owed))
            if oldest := min(idle, key=lambda name: self._readers[name].heard, default=None):
                self._close(oldest)
        if self._rings.free:  # Otherwise the reader finds no ring, and asks again.
            self._readers[sender] = _Reader(self._rings.open(session))

    def _close(self, sender: str) -> None:
        """Its legs stay taken, for when it asks again."""
        reader = self._readers.pop(sender)
        self._rings.close(reader.ring)
        self._owing.pop(reader, None)
        for ask in list(reader.asks.values()):
            self._forget(ask)

    def _match(self, ask: _Ask) -> None:
        legs = self._alike.get(ask.keys.own, {})
        fitting = (leg for taker in (ask.claimant, None) for leg in legs if leg.taker == taker)
        if (leg := next(fitting, None)) is None:
            self._waiting[ask.keys.own][ask] = None
            return
        _discard(self._waiting, ask.keys.own, ask)
        ask.leg, leg.taker, leg.asks[ask] = leg, ask.claimant, None
        self._tell(leg)

    def _match_all(self, key: bytes) -> None:
        for ask in list(self._waiting.get(key, ())):
            self._match(ask)

    def _tell(self, leg: _Leg) -> None:
        """Tells those who ask, and once there is a lease, the scheduler."""
        for ask in list(leg.asks):
            self._owe(ask, leg.news.posting, last=bool(leg.news.lease))
        if leg.news.lease and leg.taker:
            self.claimed.add((leg.news.lease, leg.taker))
        elif leg.news.lease and leg.given_up_by:
            self.given_up.add((leg.news.lease, leg.given_up_by))

    def _owe(self, ask: _Ask, posting: bytes, last: bool) -> None:
        ask.reader.owed[ask.claimant[1]], self._owing[ask.reader] = posting, None
        if last:
            self._forget(ask)

    def _refuse(self, ask: _Ask, cause: str) -> None:
        self._owe(ask, _encode(Posting(refusal=cause)), last=True)

    def _forget(self, ask: _Ask) -> None:
        del ask.reader.asks[ask.claimant[1]]
        _discard(self._waiting, ask.keys.own, ask)
        if ask.leg:
            del ask.leg.asks[ask]

    def _take_back(self, ask: Ask, now: float) -> None:
        claimant, key = (ask.decoder, ask.attempt), ask.keys.own
        legs = self._alike.get(key, {})
        if leg := next((leg for leg in legs if claimant in (leg.taker, leg.given_up_by)), None):
            if leg.taker == claimant:
                self._give_up(leg, claimant)
                self._match_all(key)
        elif ask.verb == Verb.GIVE_UP:
            self._unwanted[key] = claimant, now

    def _give_up(self, leg: _Leg, claimant: Claimant) -> None:
        leg.taker, leg.given_up_by = None, claimant
        self._tell(leg)

    def _end(self, leg: _Leg, now: float) -> None:
        _discard(self._alike, key := leg.news.keys.own, leg)
        if not (leg.taker or leg.given_up_by):
            self._never_taken[key] = now
        for ask in list(leg.asks):
            ask.leg = None
            self._match(ask)  # A router's retry may have overtaken the abort.
            if not ask.leg:
                self._refuse(ask, GIVEN_UP)

    def _sweep(self, now: float) -> None:
        cutoff, strays = now - REMEMBER_FOR, {}
        self._never_taken = {key: at for key, at in self._never_taken.items() if at > cutoff}
        self._unwanted = {key: by for key, by in self._unwanted.items() if by[1] > cutoff}
        for name in [n for n, each in self._readers.items() if each.heard <= cutoff]:
            if self._readers[name].asks or self._readers[name] in self._owing:
                self._close(name)
        for leg in [leg for leg in self._legs.values() if not (leg.taker or leg.given_up_by)]:
            own, transfer = leg.news.keys
            if unwanted := self._unwanted.pop(own, None) or self._unwanted.get(transfer):
                self._give_up(leg, unwanted[0])
            elif leg.news.lease and now >= leg.since + MISMATCH_GRACE:
                strays[transfer] = leg
        waiting = self._waiting.values() if strays or self._never_taken else ()
        for ask in [ask for asks in waiting for ask in asks if now >= ask.since + MISMATCH_GRACE]:
            if ask.keys.own in self._never_taken:
                self._refuse(ask, GIVEN_UP)
            elif stray := strays.get(ask.keys.transfer):
                self._refuse(ask, OTHER_PROMPT)
                self._give_up(stray, ask.claimant)


def _discard(index: dict[bytes, dict[_Member, None]], key: bytes, member: _Member) -> None:
    index[key].pop(member, None)
    if not index[key]:
        del index[key]
