"""What a prefiller's scheduler posts on the board about each prompt of push mode."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from kvlink_connector.wire.board import Posting
from kvlink_connector.wire.push import Keys


class Running(NamedTuple):
    """A request's counts of tokens, before the step that is being scheduled."""

    computed: int  # With those of steps in flight.
    in_flight: int
    last_chunk: bool
    preemptions: int
    lease: str


@dataclass(eq=False)
class _Leg:
    keys: Keys
    requests: list[str]  # The first holds the lease. The others repeat its transfer and prompt.
    posting: Posting = field(default_factory=lambda: Posting(0))
    began: Running | None = None


class Postings:
    def __init__(self, block_sizes: tuple[int, ...], unsettled: int = 0) -> None:
        """`block_sizes` are as in a Posting. A step may rewrite the `unsettled` last tokens."""
        self._block_sizes = block_sizes
        self._unsettled = unsettled
        self._runs = itertools.count(1)
        self._legs: dict[bytes, _Leg] = {}  # By own key, as is the next.
        self._unfinished: dict[bytes, _Leg] = {}
        self._by_request: dict[str, _Leg] = {}
        self._by_transfer: dict[bytes, _Leg] = {}
        self._news: dict[bytes, bytes] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def on_arrival(self, request_id: str, keys: Keys, later_sample: bool = False) -> None:
        if (leg := self._legs.get(keys.own)) is None and later_sample:
            leg = _Leg(keys, [""])  # The first has been read, or another engine has it.
        elif leg is None:
            leg = self._legs[keys.own] = self._unfinished[keys.own] = _Leg(keys, [])
            self._begin_run(leg)
        leg.requests.append(request_id)
        self._by_request[request_id] = leg

    def may_hold(self, request_id: str) -> bool:
        return (
            request_id not in self._by_request
            or self._by_request[request_id].requests[0] == request_id
        )

    def on_finished(
        self, request_id: str, params: dict[str, Any] | None, keys: Callable[[], Keys]
    ) -> dict[str, Any] | None:
        """Takes the params of its lease, if it has one. Returns the params for its answer.

        `keys` are those of the KV that it has computed. An adapter may have changed meanwhile.
        """
        if (leg := self._by_request.get(request_id)) is None:
            return params
        if not self.may_hold(request_id):
            leg.requests.remove(request_id)
            del self._by_request[request_id]
            return leg.posting.params
        if params is None and leg.requests[1:]:  # A router's retry has overtaken the abort.
            del self._by_request[leg.requests.pop(0)]
            self._begin_run(leg)
        elif params is None or keys() != leg.keys:
            self.on_freed(request_id)
        else:
            del self._unfinished[leg.keys.own]
            self._post(leg, Posting(leg.posting.run, params=params))
            self._by_transfer[leg.keys.transfer] = leg
            self._news[leg.keys.transfer] = self._news[leg.keys.own]
        return params

    def on_freed(self, request_id: str) -> None:
        if (leg := self._by_request.get(request_id)) is None:
            return
        del self._legs[leg.keys.own], self._by_request[leg.requests.pop(0)]
        self._unfinished.pop(leg.keys.own, None)
        leg.requests.insert(0, "")  # Those that are left hold nothing.
        leg.posting = Posting(0)
        self._news[leg.keys.own] = b""
        if self._by_transfer.get(leg.keys.transfer) is leg:
            del self._by_transfer[leg.keys.transfer]
            self._news[leg.keys.transfer] = b""

    def take_news(
        self,
        running: Callable[[str], Running | None],
        blocks_of: Callable[[str], Sequence[list[int]]],
    ) -> dict[bytes, bytes]:
        """For each step: the messages that the workers are to post, by key."""
        for leg in self._unfinished.values():
            now, began = running(leg.requests[0]), leg.began
            # It has been preempted, or another connector's load has failed.
            if began and not (
                now and now.preemptions == began.preemptions and now.computed >= leg.posting.tokens
            ):
                self._begin_run(leg)
            if now:
                leg.began = leg.began or now
                self._follow(leg, now, leg.began, blocks_of)
        news, self._news = self._news, {}
        return news

    def _follow(
        self,
        leg: _Leg,
        now: Running,
        began: Running,
        blocks_of: Callable[[str], Sequence[list[int]]],
    ) -> None:
        settled, tokens = now.computed - now.in_flight, leg.posting.tokens
        # Before its own first step has ended, a hit may be on blocks that are still being computed.
        if settled > began.computed and any(self._block_sizes):
            tokens = max(tokens, settled - self._unsettled)
        posted = leg.posting
        if (now.lease, now.last_chunk, tokens) != (posted.lease, posted.last_chunk, posted.tokens):
            groups = zip(blocks_of(leg.requests[0]), self._block_sizes, strict=True)
            final = [blocks[: size and tokens // size] for blocks, size in groups]
            state = posted.run, now.lease, now.last_chunk
            self._post(leg, Posting(*state, tokens, self._block_sizes, final))

    def _begin_run(self, leg: _Leg) -> None:
        leg.began = None
        self._post(leg, Posting(next(self._runs)))

    def _post(self, leg: _Leg, posting: Posting) -> None:
        leg.posting, self._news[leg.keys.own] = posting, msgspec.msgpack.encode(posting)
