"""What a prefiller's scheduler tells its ranks of each prompt in push mode."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from kvlink_connector.identity.place import Place
from kvlink_connector.wire.params import KEY
from kvlink_connector.wire.push import Keys, Leg, Posting

_ENCODER = msgspec.msgpack.Encoder(enc_hook=str)  # Another connector may add anything to params.


class Running(NamedTuple):
    """A request's counts of tokens, before the step that is being scheduled."""

    computed: int  # With those of steps in flight.
    in_flight: int
    last_chunk: bool
    preemptions: int


@dataclass(eq=False)
class _Prefill:
    keys: Keys
    parent: str
    posting: Posting | None = field(default_factory=Posting)  # None once it has ended.

    def as_leg(self) -> Leg:
        if self.posting is None:
            return Leg(self.keys, b"")
        lease = self.posting.params[KEY]["lease"] if self.posting.params else ""
        return Leg(self.keys, _ENCODER.encode(self.posting), lease)


class Postings:
    """Of a prompt's samples the first holds the lease, and all answer with its params."""

    def __init__(self, block_sizes: tuple[int, ...], unsettled: int = 0) -> None:
        """`block_sizes` are as in a Posting. A step may rewrite the `unsettled` last tokens."""
        self._block_sizes = block_sizes
        self._unsettled = unsettled
        self._runs = itertools.count(1)
        self._prefills: dict[str, _Prefill] = {}  # By request id, as are the next three.
        self._news: dict[str, _Prefill] = {}
        self._began: dict[str, Running] = {}
        self._parents: dict[str, str] = {}  # Of the later samples.
        self._first_samples: dict[str, _Prefill] = {}  # By parent.

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def on_arrival(self, request_id: str, place: Place, keys: Keys) -> None:
        if place.sample:
            self._parents[request_id] = place.parent
            return
        self._prefills[request_id] = self._news[request_id] = _Prefill(keys, place.parent)
        if place.parent:
            self._first_samples[place.parent] = self._prefills[request_id]

    def may_hold(self, request_id: str) -> bool:
        return request_id not in self._parents

    def on_finished(
        self, request_id: str, params: dict[str, Any] | None, keys: Keys | None = None
    ) -> dict[str, Any] | None:
        """Takes the params of its lease, if it has one. Returns the params for its answer.

        `keys` are those of the KV that it has computed, if they can have changed since it came.
        """
        if request_id in self._parents:
            first = self._first_samples.get(self._parents.pop(request_id))
            return first.posting.params if first and first.posting else None
        self._began.pop(request_id, None)
        prefill = self._prefills.get(request_id)
        if prefill and params and keys in (None, prefill.keys):
            assert prefill.posting is not None
            self._post(request_id, Posting(prefill.posting.run, params=params))
        else:
            self.on_freed(request_id)
        return params

    def on_freed(self, request_id: str) -> None:
        if prefill := self._prefills.get(request_id):
            self._post(request_id, None)
            del self._prefills[request_id]
            if self._first_samples.get(prefill.parent) is prefill:
                del self._first_samples[prefill.parent]

    def take_news(
        self,
        scheduled: Iterable[str],
        running: Callable[[str], Running | None],
        blocks_of: Callable[[str], Sequence[list[int]]],
    ) -> dict[str, Leg]:
        """For each step. It looks at no request that is queued.

        Params are encoded only now, since vLLM adds its checksums to them after the request's end.
        """
        for request_id in self._began.keys() | (self._prefills.keys() & scheduled):
            now, began = running(request_id), self._began.get(request_id)
            posted = self._prefills[request_id].posting
            assert posted is not None
            if now is None:
                self._began.pop(request_id, None)
                continue
            # Or it has been preempted, or another connector's load has failed.
            if not (
                began and now.preemptions == began.preemptions and now.computed >= posted.tokens
            ):
                self._began[request_id] = began = now
                self._post(request_id, posted := Posting(next(self._runs)))
            self._follow(request_id, posted, now, began, blocks_of)
        news, self._news = self._news, {}
        return {request_id: prefill.as_leg() for request_id, prefill in news.items()}

    def _follow(
        self,
        request_id: str,
        posted: Posting,
        now: Running,
        began: Running,
        blocks_of: Callable[[str], Sequence[list[int]]],
    ) -> None:
        settled, tokens = now.computed - now.in_flight, posted.tokens
        # Before its own first step has ended, a hit may be on blocks that are still being computed.
        if settled > began.computed and any(self._block_sizes):
            tokens = max(tokens, settled - self._unsettled)
        if (now.last_chunk, tokens) != (posted.last_chunk, posted.tokens):
            groups = zip(blocks_of(request_id), self._block_sizes, strict=True)
            final = [blocks[: size and tokens // size] for blocks, size in groups]
            posting = Posting(posted.run, now.last_chunk, tokens, self._block_sizes, final)
            self._post(request_id, posting)

    def _post(self, request_id: str, posting: Posting | None) -> None:
        self._news[request_id] = prefill = self._prefills[request_id]
        prefill.posting = posting
