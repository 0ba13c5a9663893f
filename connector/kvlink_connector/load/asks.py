"""Which prefillers a decoder's rank asks for each push request, and when it stops waiting.

A router names an API, which may have several data-parallel engines. It also goes on naming one by
the id that it had before a restart. So an ask goes to every engine of that API, or if none has a
link then to all prefillers, and stays with the first that answers.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvlink_connector.links.table import Link
from kvlink_connector.links.thread import Links
from kvlink_connector.load.line import Line
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.wire.push import Ask, Asked, Posting, Verb
from kvlink_connector.wire.ring import BUFFER_BYTES
from kvlink_connector.wire.source import Attempt, Peer
from kvlink_proto import whole_id

ROUTE_EVERY = 0.05
LOOK_UP_AFTER = 1.0  # The leg may be on a data-parallel engine that has no link yet.
LINES_AT_FULL_RATE = 4  # More share that many polls.


class Answer(NamedTuple):
    request_id: str
    peer: Peer | None  # None for a refusal that no prefiller has given.
    posting: Posting


@dataclass(eq=False)
class _Api:
    """The asks for one name that no prefiller has answered."""

    name: str
    linked: float  # When an engine of that name last had a link.
    asks: OrderedDict[int, "_Open"] = field(default_factory=OrderedDict)  # By attempt.
    lines: set[Line] = field(default_factory=set)
    refusals: dict[str, str] = field(default_factory=dict)  # The sidecar's, by incarnation.
    look_up_due: float = 0.0


@dataclass(eq=False)
class _Open:
    request_id: str
    attempt: Attempt
    began: float
    at: _Api | Line


def _message(verb: Verb, attempt: Attempt) -> Ask:
    assert isinstance(attempt.source, Asked)
    return Ask(verb, attempt.decoder, attempt.number, attempt.source.keys)


def _answers_asks(link: Link) -> bool:
    return bool(link.remote and link.remote.tables[0].rings)


class Asks:
    def __init__(self, agent: Agent, links: Links, for_leg: float, for_link: float) -> None:
        """How long it waits for the prefiller's leg to come, and for a link to that prefiller."""
        self._agent, self._links = agent, links
        self._for_leg, self._for_link = for_leg, for_link
        self._open: dict[int, _Open] = {}  # By attempt.
        self._apis: dict[str, _Api] = {}
        self._lines: dict[str, Line] = {}  # By incarnation.
        self._busy: dict[Line, None] = {}
        self._buffers: list[int] = []
        self._answers: list[Answer] = []
        self._routing_due = 0.0

    def ask(self, request_id: str, attempt: Attempt, now: float) -> None:
        name = attempt.source.peer.engine_id
        if (api := self._apis.get(name)) is None:
            api = self._apis[name] = _Api(name, now)
            self._routing_due = now
        self._open[attempt.number] = api.asks[attempt.number] = _Open(request_id, attempt, now, api)
        for line in api.lines:
            self._say(line, Verb.ASK, attempt)

    def take_back(self, attempt: Attempt, answered_by: Peer | None) -> None:
        """Also for an ask that has had its ticket."""
        if ask := self._open.get(attempt.number):
            self._close(ask)
        elif answered_by and (line := self._lines.get(answered_by.key)):
            self._say(line, Verb.DROP, attempt)

    def give_up_unasked(self, attempt: Attempt, now: float) -> None:
        links = self._links.usable(now)
        named = self._named(attempt.source.peer.engine_id, links)
        for link in filter(_answers_asks, named or links):
            self._say(self._line(link), Verb.GIVE_UP, attempt)

    def on_unfit(self, peer: Peer, reason: str, now: float) -> None:
        """The sidecar says that this engine hangs, or cannot pair."""
        for api in self._apis.values():
            if whole_id(api.name) == whole_id(peer.engine_id):
                api.refusals[peer.key], self._routing_due = reason, now
        if line := self._lines.get(peer.key):
            for ask in [self._open[number] for number in line.open]:
                if ask.at is line:
                    self._refuse(ask, f"no answer from {peer.engine_id!r}: {reason}")

    def advance(self, now: float) -> list[Answer]:
        if self._apis and now >= self._routing_due:
            self._route(now)
        for line in list(self._busy):
            for number, posting in line.take_answers(now):
                if number in line.open:
                    self._on_answer(line, self._open[number], posting)
            if error := line.speak(now, self._slowdown):
                self._on_lost(line, error)
            if not line.busy:
                del self._busy[line]
        answers, self._answers = self._answers, []
        return answers

    def due(self) -> Iterator[tuple[float, bool]]:
        """When each line is next to be polled, or with True, when a hurried poll began."""
        if self._apis:
            yield self._routing_due, False
        for line in self._busy:
            if line.polling and line.hurried:
                yield line.polled, True
            elif not line.polling:
                yield line.due(self._slowdown), False

    @property
    def polling(self) -> bool:
        return any(line.polling for line in self._busy)

    def stop(self) -> None:
        for line in self._busy:
            line.stop()

    @property
    def _slowdown(self) -> float:
        return max(1, len(self._busy) / LINES_AT_FULL_RATE)

    def _on_answer(self, line: Line, ask: _Open, posting: Posting) -> None:
        number = ask.attempt.number
        if isinstance(ask.at, _Api):
            del ask.at.asks[number]
            for other in ask.at.lines - {line}:
                self._say(other, Verb.DROP, ask.attempt)
            ask.at = line
        if posting.params or posting.refusal:
            line.forget(number)
            del self._open[number]
        elif posting.last_chunk:
            line.hurried.add(number)
        self._answers.append(Answer(ask.request_id, line.peer, posting))

    def _on_lost(self, line: Line, error: str) -> None:
        for api in self._apis.values():  # Another prefiller may yet answer these.
            api.lines.discard(line)
        for number in list(line.open):
            line.forget(number)
            if (ask := self._open[number]).at is line:
                del self._open[number]
                refusal = Posting(refusal=f"no link to {line.peer.engine_id!r}: {error!r}")
                self._answers.append(Answer(ask.request_id, line.peer, refusal))

    def _route(self, now: float) -> None:
        self._routing_due, links = now + ROUTE_EVERY, self._links.usable(now)
        for api in list(self._apis.values()):
            cause, patience = self._ask_around(api, links, now)
            while api.asks and now >= (first := next(iter(api.asks.values()))).began + patience:
                self._refuse(first, cause)
            if not api.asks:
                del self._apis[api.name]
        for key in self._lines.keys() - {link.key for link in links}:
            if not (line := self._lines[key]).busy:
                self._buffers.append(self._lines.pop(key).buffer)
                self._on_lost(line, "")

    def _ask_around(self, api: _Api, links: list[Link], now: float) -> tuple[str, float]:
        """Returns why its asks would fail now, and at what age."""
        named = self._named(api.name, links)
        if api.refusals and all(link.key in api.refusals for link in named):
            return f"no answer from {api.name!r}: {min(api.refusals.values())}", 0
        if named and not any(map(_answers_asks, named)):
            return f"the prefiller {api.name!r} is not in push mode", 0
        lines = {*map(self._line, filter(_answers_asks, named or links))}
        if named:  # No other API is asked any more.
            api.linked = now
            lines |= {k for k in api.lines if whole_id(k.peer.engine_id) == whole_id(api.name)}
        else:
            lines |= api.lines
        for line in lines ^ api.lines:
            for ask in api.asks.values():
                self._say(line, Verb.ASK if line in lines else Verb.DROP, ask.attempt)
        api.lines = lines
        overdue = api.asks and now >= next(iter(api.asks.values())).began + LOOK_UP_AFTER
        if (overdue or not named) and now >= api.look_up_due:
            api.look_up_due = now + self._for_link / 2
            self._links.look_up(Peer(api.name, ""), now + self._for_link)
        if now < api.linked + self._for_link:
            return f"the prefiller's leg did not come within {self._for_leg:g} s", self._for_leg
        down = (link.reason for link in self._named(api.name, self._links.all()))
        cause = next(filter(None, down), None) or (
            "it has exited, or runs vLLM's own push connector"
        )
        return f"no link to {api.name!r}, and no other has the request: {cause}", self._for_link

    def _named(self, name: str, links: list[Link]) -> list[Link]:
        return [link for link in links if whole_id(link.engine_id) == whole_id(name)]

    def _line(self, link: Link) -> Line:
        if link.key not in self._lines:
            if not self._buffers:
                buffer = ctypes.create_string_buffer(BUFFER_BYTES)
                self._buffers.append(self._agent.register_host(buffer))
            peer = Peer(link.engine_id, link.key)
            self._lines[link.key] = Line(peer, self._agent, self._links, self._buffers.pop())
        return self._lines[link.key]

    def _say(self, line: Line, verb: Verb, attempt: Attempt) -> None:
        line.say(_message(verb, attempt))
        self._busy[line] = None

    def _refuse(self, ask: _Open, cause: str) -> None:
        self._close(ask)
        self._answers.append(Answer(ask.request_id, None, Posting(refusal=cause)))

    def _close(self, ask: _Open) -> None:
        del self._open[ask.attempt.number]
        if isinstance(ask.at, Line):
            self._say(ask.at, Verb.DROP, ask.attempt)
            return
        del ask.at.asks[ask.attempt.number]
        for line in ask.at.lines:
            self._say(line, Verb.GIVE_UP, ask.attempt)
