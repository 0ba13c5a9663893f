"""A decoder's rank looks on its prefillers' boards for the other leg of each push request."""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from kvlink_connector.links.table import Link, Wait
from kvlink_connector.links.thread import Links
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.sidecar.client import Outlet
from kvlink_connector.wire.board import Look, Posting, Scratch, Seen
from kvlink_connector.wire.messages import Renew
from kvlink_connector.wire.params import read_ticket
from kvlink_connector.wire.push import Sought
from kvlink_connector.wire.source import Attempt, Peer
from kvlink_proto.v1.lease_pb2 import Outcome

# Seconds between looks at one board. Only the wait for the last chunk delays a first token.
LAST_CHUNK, EARLIER, ELSEWHERE = 0.001, 0.005, 0.02
# A transfer that has ended, or that has another prompt, may be about to get this leg too.
DOUBT = 1.0
SLOW_LOOK = 1.0  # Such a look gets its link probed.


@dataclass(eq=False)
class Search:
    request_id: str
    attempt: Attempt
    sought: Sought
    heard: float  # When it began, or last saw its posting.
    named_was_linked: float
    peer: Peer | None = None  # The prefiller that has the posting.
    posting: Posting | None = None
    found: Attempt | None = None  # The lease, once the prefill has ended.
    error: str = ""
    abandoned: bool = False
    doubt_since: float | None = None
    wait: Wait | None = None


@dataclass
class _Watch:
    link: Link
    seen: Mapping[bytes, Seen] = field(default_factory=dict)
    look: Look | None = None
    searches: list[Search] = field(default_factory=list)  # Those that the look is for.
    began: float = 0.0


@functools.lru_cache(4096)
def _family(engine_id: str) -> str:
    """A router knows one id for an API, which may have several data-parallel engines."""
    return re.sub(r"_dp[0-9]+$", "", engine_id)


class Searches:
    """For the reading thread, but any thread may take from `ended`."""

    def __init__(
        self, agent: Agent, links: Links, sidecar: Outlet, patience: float, for_link: float
    ) -> None:
        """`patience` is for the prefiller's leg to come, and `for_link` for a link to it."""
        self.ended: deque[Search] = deque()
        self._agent, self._links, self._sidecar = agent, links, sidecar
        self._scratch = Scratch(agent)
        self._patience, self._for_link = patience, for_link
        self._open: set[Search] = set()
        self._watches: dict[Link, _Watch] = {}
        self._next_round = 0.0

    def begin(self, request_id: str, attempt: Attempt, now: float) -> Search:
        sought = attempt.source
        assert isinstance(sought, Sought)
        self._open.add(search := Search(request_id, attempt, sought, now, now))
        self._next_round = now
        if not any(link.engine_id == sought.peer.engine_id for link in self._links.ready()):
            self._links.look_up(sought.peer, now + self._for_link)
        return search

    def abandon(self, search: Search) -> None:
        """It goes on until there is a lease to give up."""
        search.abandoned = True
        if search.found:
            self._give_up(search.found)

    def advance(self, now: float) -> tuple[float | None, float]:
        """Returns when to call again at the latest, and when the newest look in flight began."""
        if self._open and now >= self._next_round:
            self._begin_looks(now)
        for watch in [watch for watch in self._watches.values() if watch.look]:
            self._follow(watch, now)
        newest = max((watch.began for watch in self._watches.values() if watch.look), default=0.0)
        if not (self._open or newest):
            self._watches.clear()
        return self._next_round if self._open else None, newest

    def await_link(self, search: Search, now: float) -> None:
        """For when the link to its prefiller is not ready. The search fails if that lasts."""
        assert search.peer is not None
        if search.wait is None or (search.wait.over and not search.wait.error):
            search.wait = self._links.wait_for(search.peer, now)
        self._links.expire_waits()
        if search.wait.error:
            search.error = f"no link to {search.peer.engine_id!r}: {search.wait.error!r}"
            if search in self._open:
                self._end(search, search.error)

    def stop(self) -> None:
        for watch in self._watches.values():
            if watch.look:
                watch.look.abandon()

    def _begin_looks(self, now: float) -> None:
        ready = {link.key: link for link in self._links.ready()}
        families = defaultdict(list)
        for link in ready.values():
            families[_family(link.engine_id)].append(link)
        wanted, pause = defaultdict(list), dict[Link, float]()
        for search in list(self._open):
            links, often = self._where(search, ready, families, now)
            for link in links:
                wanted[link].append(search)
                pause[link] = min(pause.get(link, often), often)
        self._watches = {k: w for k, w in self._watches.items() if w.look or k in wanted}
        self._next_round = now + min(pause.values(), default=ELSEWHERE)
        for link, searches in wanted.items():
            watch = self._watches.setdefault(link, _Watch(link))
            due = not watch.look and now >= watch.began + pause[link]
            if due and self._links.pin(link.key):
                assert link.remote is not None
                keys = {
                    key for each in searches for key in each.sought.keys[: 1 if each.peer else 2]
                }
                watch.look = Look(self._scratch, link.remote.tables[0], keys, watch.seen)
                watch.searches, watch.began = searches, now

    def _where(
        self,
        search: Search,
        ready: Mapping[str, Link],
        families: Mapping[str, list[Link]],
        now: float,
    ) -> tuple[list[Link], float]:
        """The boards to look at, and how often. It ends a search that can find nothing."""
        if search.peer and (link := ready.get(search.peer.key)):
            search.wait = None
            hurried = search.posting and search.posting.last_chunk and not search.abandoned
            return [link], LAST_CHUNK if hurried else EARLIER
        if search.peer:
            self.await_link(search, now)
            return [], ELSEWHERE
        name = search.sought.peer.engine_id
        named = families.get(_family(name), [])
        boards = [k for k in named or ready.values() if k.remote and k.remote.tables[0].board]
        if named and boards:
            search.named_was_linked = now
            return boards, EARLIER
        if named:
            self._end(search, f"the prefiller {name!r} is not in push mode")
        elif now >= search.named_was_linked + self._for_link:
            self._end(
                search,
                f"no link to {name!r} within {self._for_link:g} s, and no other prefiller has the "
                "request: it has exited, cannot pair, or runs vLLM's own push connector",
            )
        else:  # A router goes on naming a prefiller by the id that it had before a restart.
            return boards, ELSEWHERE
        return [], ELSEWHERE

    def _follow(self, watch: _Watch, now: float) -> None:
        look, link = watch.look, watch.link
        assert look is not None
        try:
            if not look.done():
                if link.cause:
                    raise ConnectionError(link.reason)
                if now >= watch.began + SLOW_LOOK:
                    watch.began = now
                    self._links.probe(link.key)
                return
        except ConnectionError:
            look.abandon()
            self._links.probe(link.key)
            watch.seen = {}
        else:
            watch.seen = look.seen
        for search in self._open.intersection(watch.searches):
            if search.peer is None or search.peer.key == link.key:
                self._read(search, link, watch.seen, now)
        watch.look = None
        self._links.unpin(link)

    def _read(self, search: Search, link: Link, seen: Mapping[bytes, Seen], now: float) -> None:
        peer = Peer(link.engine_id, link.key)
        own, other = (seen.get(key) for key in search.sought.keys)
        if own and own.posting:
            if own.posting.last_chunk and own.posting is not search.posting:
                self._next_round = min(self._next_round, now + LAST_CHUNK)
            if own.posting.lease and not (search.posting and search.posting.lease):
                self._claim(search.attempt, own.posting.lease, link)
            search.peer, search.posting, search.heard = peer, own.posting, now
            if own.posting.params:
                self._take(search, _lease_of(search, link, own.posting), link)
        elif own and search.peer:
            self._end(search, "the prefiller has given the request up")
        elif own or (other and other.posting and not search.peer):
            search.doubt_since = search.doubt_since or now
            if now < search.doubt_since + DOUBT:
                return
            if not own and other and other.posting:
                self._give_up(_lease_of(search, link, other.posting))
            why = "given the request up" if own else "computed another prompt or adapter for it"
            self._end(search, f"the prefiller has {why}")
        elif now >= search.heard + self._patience:
            self._end(search, f"the prefiller's leg did not come within {self._patience:g} s")

    def _take(self, search: Search, lease: Attempt, link: Link) -> None:
        """A board and a fence outlast an incarnation, so a link that is out of date reads both."""
        if lease.source.peer.key == link.key:
            search.found = lease
            self._end(search)
        else:
            self._give_up(lease)
            self._end(search, "the prefiller has slept, or its weights have changed")

    def _claim(self, attempt: Attempt, lease: str, link: Link) -> None:
        """Should this engine die during the prefill, the prefiller then knows whose lease it is."""
        assert link.remote is not None
        claim = msgspec.msgpack.encode(Renew([lease], [(attempt.decoder, attempt.number)]))
        with suppress(ConnectionError):  # The next look fails too.
            self._agent.notify(link.remote.tables[0].agent, claim)

    def _end(self, search: Search, error: str = "") -> None:
        self._open.remove(search)
        search.error = error
        if not search.abandoned:
            self.ended.append(search)
        elif search.found:
            self._give_up(search.found)

    def _give_up(self, attempt: Attempt) -> None:
        if report := attempt.report(Outcome.OUTCOME_ABORTED):
            self._sidecar.send(report)


def _lease_of(search: Search, link: Link, posting: Posting) -> Attempt:
    source = read_ticket(posting.params or {})
    peer = Peer(link.engine_id, source.peer.key)
    return replace(search.attempt, source=replace(source, peer=peer, tokens=search.sought.tokens))
