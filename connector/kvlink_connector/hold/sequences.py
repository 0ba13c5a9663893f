"""Which sequences of an API request hold a lease, so that the router hears of every lease.

The API answers with the params of one sequence: the first prompt of a list, and the last of `n`
samples to finish. So only that sample holds a lease. The output of a list's first prompt waits for
the other prompts, and then carries their params too.

No decoder knows of a list's leases until then. So they are renewed here, and withdrawn when the
engine needs their blocks. A decoder computes the prompts that have lost theirs.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kvlink_connector.hold.leases import Leases
from kvlink_connector.identity.place import Place
from kvlink_connector.wire import params as kv_params

# The API sends prompts one by one, and does not say how many. A list ends with a gap this long.
LIST_GAP = 0.025
RENEW_EVERY = 0.5


@dataclass(eq=False)
class _List:
    id: str
    unfinished: dict[str, int] = field(default_factory=dict)  # By request id, its prompt.
    parents: dict[int, str] = field(default_factory=dict)  # By prompt, as are the rest.
    holders: dict[int, str] = field(default_factory=dict)
    params: dict[int, dict[str, Any]] = field(default_factory=dict)


class Sequences:
    """`on_sighted` is for vLLM's input thread."""

    def __init__(self, leases: Leases, most_leases: int = kv_params.MAX_PROMPTS) -> None:
        """`most_leases` is for one list."""
        self._leases = leases
        self._most_leases = most_leases
        self._places: dict[str, Place] = {}  # By request id, until its blocks are free.
        self._samples: Counter[str] = Counter()  # The unfinished ones, by parent.
        self._last_samples: dict[str, str] = {}  # By parent, the request that holds a lease.
        # Those whose params have not left, by list id. Several clients can send one id at once.
        self._open: dict[str, list[_List]] = {}
        self._lists: dict[str, _List] = {}  # By request id.
        self._sighted: dict[str, float] = {}  # By list id, while more prompts may be on their way.
        self._withdrawn: set[str] = set()  # Their blocks are about to come free.
        self._due: list[tuple[str, dict[str, Any] | None]] = []
        self._waiting: dict[_List, None] = {}  # Those whose first output is held back.
        self._renewal_due = 0.0

    @property
    def needs_steps(self) -> bool:
        """Whether an output is held back, which only a step lets go."""
        return bool(self._waiting or self._due)

    def on_sighted(self, place: Place, now: float) -> None:
        """A request that comes during a step reaches the scheduler only after that step."""
        if place.one_answer and place.prompt:
            self._sighted[place.list_id] = now

    def on_arrival(self, request_id: str, place: Place) -> None:
        if not place.one_answer:
            return
        self._places[request_id] = place
        if place.parent and not place.prompt:
            self._samples[place.parent] += 1
            if (former := self._last_samples.pop(place.parent, None)) and place.sample:
                self._withdraw(former)  # It was not the last after all.
        if listed := place.list_id and self._list_for(place):
            self._lists[request_id] = listed
            listed.parents[place.prompt] = place.parent
            listed.unfinished[request_id] = place.prompt

    def may_hold(self, request_id: str, has_media: bool) -> bool:
        if (place := self._places.get(request_id)) is None:
            return True
        if (listed := self._lists.get(request_id)) and place.prompt in listed.holders:
            return False
        if place.prompt:
            return listed is not None and len(listed.holders.keys() | {0}) < self._most_leases
        if place.parent and place.scattered and not has_media:
            # No engine knows which sample will be the last of all. Media are worth the leases
            # that then expire, since a decoder may be unable to compute them.
            return False
        return self._samples[place.parent] <= 1

    def on_finished(self, request_id: str, holds: bool, failed: bool) -> None:
        if (place := self._places.get(request_id)) is None:
            return
        if place.parent and not place.prompt:
            self._samples[place.parent] -= 1
            if not self._samples[place.parent]:
                del self._samples[place.parent]
            if holds:
                self._last_samples[place.parent] = request_id
        if listed := self._lists.get(request_id):
            del listed.unfinished[request_id]
            if holds:
                listed.holders[place.prompt] = request_id
            else:
                del self._lists[request_id]
            if failed or not (0 in listed.holders or 0 in listed.unfinished.values()):
                self._give_up(listed)  # The API's answer will have no params.
        if not holds:
            del self._places[request_id]

    def holds_back(self, request_id: str, params: dict[str, Any]) -> bool:
        """Takes each output that has params. One that is held back comes from `take_due`."""
        if (listed := self._lists.get(request_id)) is None:
            return False
        prompt = self._places[request_id].prompt
        listed.params[prompt] = params
        if prompt:
            return False
        if listed.parents.keys() == {0} and listed.id not in self._sighted:
            self._close(listed)
            return False
        self._waiting[listed] = None
        return True

    def take_due(self) -> list[tuple[str, dict[str, Any] | None]]:
        """The requests whose outputs are to leave now, each with its params."""
        for listed in list(self._waiting):
            all_in = not listed.unfinished and listed.params.keys() == listed.holders.keys()
            if all_in and listed.id not in self._sighted:
                params = kv_params.of_list(listed.params, len(listed.params) == len(listed.parents))
                self._due.append((listed.holders[0], params))
                self._close(listed)
        due, self._due = self._due, []
        return due

    def on_aborted(self, request_ids: Iterable[str]) -> None:
        """The API aborts a first prompt whose output it still awaits if its client has gone."""
        for request_id in request_ids:
            if (listed := self._lists.get(request_id)) and listed.holders.get(0) == request_id:
                self._give_up(listed)

    def on_freed(self, request_id: str) -> None:
        if request_id in self._lists:  # It has expired, or a change of weights has ended it.
            self._do_without(request_id)
        self._withdrawn.discard(request_id)
        place = self._places.pop(request_id, None)
        if place and self._last_samples.get(place.parent) == request_id:
            del self._last_samples[place.parent]

    def on_step(self, now: float, full: bool = False, stalled: bool = False) -> list[str]:
        """Returns the requests whose leases are to be renewed.

        A first prompt takes its list's other leases along, so it yields only if the engine is
        `stalled`. The others yield as soon as the cache is `full`.
        """
        for list_id, at in self._sighted.copy().items():
            if now >= at + LIST_GAP:
                del self._sighted[list_id]
        if (full or stalled) and not self._withdrawn:
            holders = [pair for listed in self._all_open() for pair in listed.holders.items()]
            prompt, request_id = max(holders, default=(0, None))
            if request_id is not None and (prompt or stalled):
                self._do_without(request_id)
        if now < self._renewal_due:
            return []
        self._renewal_due = now + RENEW_EVERY
        return [request_id for listed in self._all_open() for request_id in listed.holders.values()]

    def _all_open(self) -> Iterable[_List]:
        return itertools.chain.from_iterable(self._open.values())

    def _list_for(self, place: Place) -> _List | None:
        """Samples have their parent in common. A later prompt has only the id, and its turn."""
        for listed in reversed(self._open.get(place.list_id, ())):
            parent = listed.parents.get(place.prompt)
            if parent == place.parent if place.sample else place.prompt and parent is None:
                return listed
        if place.prompt:
            return None
        self._open.setdefault(place.list_id, []).append(listed := _List(place.list_id))
        return listed

    def _do_without(self, request_id: str) -> None:
        if self._places[request_id].prompt:
            self._withdraw(request_id)
        else:
            self._give_up(self._lists[request_id])

    def _withdraw(self, request_id: str) -> None:
        if listed := self._lists.pop(request_id, None):
            del listed.holders[prompt := self._places[request_id].prompt]
            listed.params.pop(prompt, None)
            if not prompt and listed in self._waiting:
                del self._waiting[listed]
                self._due.append((request_id, None))
        self._withdrawn.add(request_id)
        self._leases.withdraw(request_id)

    def _give_up(self, listed: _List) -> None:
        for request_id in [*listed.holders.values()]:
            self._withdraw(request_id)
        self._close(listed)

    def _close(self, listed: _List) -> None:
        self._open[listed.id].remove(listed)
        if not self._open[listed.id]:
            del self._open[listed.id]
        self._waiting.pop(listed, None)
        for request_id in *listed.unfinished, *listed.holders.values():
            del self._lists[request_id]
