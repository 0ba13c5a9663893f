"""The life of one load on one rank. It has no clock, link or NIXL.

NIXL cannot cancel a READ. So a load that has one in flight ends only by way of DRAINING, and its
blocks are never given back before the last byte has landed.
"""

from dataclasses import dataclass
from enum import Enum, auto

from kvlink_connector.wire.messages import Timing
from kvlink_connector.wire.params import read_offer
from kvlink_connector.wire.push import Asked, Part, Posting
from kvlink_connector.wire.source import Attempt, Peer


class State(Enum):
    QUEUED = auto()  # vLLM has given it no blocks yet.
    DOOMED = auto()  # The same, and it will fail when it has them.
    WAITING = auto()  # For its link, or for more of the prefill.
    STREAMING = auto()  # A part is in flight, and more will follow.
    READING = auto()  # The last of its KV is in flight.
    CHECKING = auto()  # The fence is being read.
    DRAINING = auto()
    LOADED = auto()
    FAILED = auto()


class On(Enum):
    BLOCKS = auto()
    PART = auto()
    LAST_PART = auto()
    LANDED = auto()  # All its READs have ended well.
    BROKEN = auto()  # All have ended, and not all well.
    PASSED = auto()
    GIVE_UP = auto()  # An abort, a refusal, a lost link, a failed fence or new weights.


_POSTS = {On.PART: State.STREAMING, On.LAST_PART: State.READING}
_IN_FLIGHT = {On.BROKEN: State.FAILED, On.GIVE_UP: State.DRAINING}
# Whatever is not listed leaves a load as it is.
TRANSITIONS: dict[State, dict[On, State]] = {
    State.QUEUED: {On.BLOCKS: State.WAITING, On.GIVE_UP: State.DOOMED},
    State.DOOMED: {On.BLOCKS: State.FAILED},
    State.WAITING: {**_POSTS, On.GIVE_UP: State.FAILED},
    State.STREAMING: {**_POSTS, On.LANDED: State.WAITING, **_IN_FLIGHT},
    State.READING: {On.LANDED: State.CHECKING, **_IN_FLIGHT},
    State.CHECKING: {On.PASSED: State.LOADED, On.GIVE_UP: State.FAILED},
    State.DRAINING: {On.LANDED: State.FAILED, On.BROKEN: State.FAILED},
    State.LOADED: {},
    State.FAILED: {},
}


@dataclass(eq=False)
class Load:
    request_id: str
    attempt: Attempt  # In push mode its source is the ask, and then the lease.
    ask: Attempt | None = None  # Until it has been refused or taken back.
    peer: Peer | None = None  # In push mode, once it has answered.
    state: State = State.QUEUED
    posting: Posting | None = None
    size: int = 0
    error: str = ""
    stale: bool = False
    traced: bool = False
    began: float = 0.0
    waiting_since: float = 0.0  # For its link.
    first_posted: float = 0.0
    posted: float = 0.0  # The oldest of the READs in flight.
    landed: float = 0.0
    _followed: Posting | None = None
    _tokens: int = 0  # How many have been posted.

    def on(self, event: On, now: float) -> State | None:
        """Returns the state that it has entered, if any. Each state has its work."""
        if (state := TRANSITIONS[self.state].get(event)) is None:
            return None
        if event is On.BLOCKS:
            self.began = now
        elif state is State.CHECKING:
            self.landed = now
        elif event in _POSTS:
            self.posted = now if self.state is State.WAITING else self.posted
            self.first_posted = self.first_posted or now
        self.state = state
        return state

    def on_ticket(self, attempt: Attempt, now: float) -> None:
        """The load's time runs from here, as a long prefill is no slow load."""
        self.attempt, self.began = attempt, now
        self.first_posted = self.first_posted and now

    @property
    def can_post(self) -> bool:
        has_news = self.ask is None or self.posting is not self._followed
        return has_news and On.PART in TRANSITIONS[self.state]

    def next_part(self, in_parts: bool) -> Part | None:
        """In push mode. Unless it reads `in_parts`, the last part is the whole."""
        assert self.ask is not None
        posting, asked = self.posting, self.ask.source
        assert posting is not None
        assert isinstance(asked, Asked)
        if self._followed and posting.run != self._followed.run:
            if self.state is State.STREAMING:  # Those bytes may be another request's.
                return None
            self._tokens = 0
        self._followed, start, total = posting, self._tokens, asked.tokens or 0
        if posting.params:
            blocks = read_offer(posting.params).remote_block_ids
            return Part(asked, start, total, blocks, is_last=True)
        alike = in_parts and posting.block_sizes == asked.block_sizes
        # vLLM takes a last read with no blocks for a local hit, and finishes nothing after it.
        if not (alike and start < posting.tokens < total):
            return None
        self._tokens = posting.tokens
        return Part(asked, start, posting.tokens, posting.blocks)

    def timing(self, now: float, wall_clock_ns: int) -> Timing:
        fenced = self.landed if self.attempt.source.proof else 0
        starts = {"link_wait": self.began, "read": self.first_posted, "fence": fenced}
        phases = tuple(
            (name, wall_clock_ns - int((now - at) * 1e9) if at else 0)
            for name, at in starts.items()
        )
        engine_id = (self.peer or self.attempt.source.peer).engine_id
        return Timing(self.request_id, engine_id, phases, wall_clock_ns, self.size, self.error)
