"""Carries summaries from the engines that have a cache to the schedulers that can fetch from it.

They have streams of their own, and each carries one page at a time and then pauses. So however
many there are, they only lag.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Mapping

from kvlink_proto.summaries import BEAT
from kvlink_proto.v1.engine_pb2 import AttachResponse, Summaries, Summary
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.core.summaries import PAGE_BYTES, Places
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.rpc.peers import Peers
from kvlink_sidecar.rpc.sessions import Session

GATHER = 0.015  # Engines send on a common beat, so what comes in this time shares a message.
RETRY = 1.0  # Also for a sidecar that is too old to have summaries.


class SummaryRelay:
    def __init__(self, node: Node, peers: Peers, sessions: Mapping[str, Session]) -> None:
        self._node, self._peers, self._sessions = node, peers, sessions
        self._local_news: set[asyncio.Event] = set()  # One for each stream that it serves.
        self._news = asyncio.Event()
        self._wanted: Mapping[str, Collection[str]] = {}
        self._watches: dict[tuple[str, frozenset[str]], asyncio.Task[None]] = {}

    def follow(self) -> None:
        """Call when the node has advanced."""
        local_news, self._node.has_new_summaries = self._node.has_new_summaries, False
        for stream in self._local_news if local_news else ():
            stream.set()
        if self._wanted is not self._node.holders:
            # Now, as the node has dropped their logs, and they may be wanted again in a moment.
            wanted = set().union(*self._node.holders.values())
            for ended in [watch for watch in self._watches if not watch[1] <= wanted]:
                self._watches.pop(ended).cancel()
        if local_news or self._wanted is not self._node.holders:
            self._news.set()

    async def run(self) -> None:
        places: dict[Session, Places] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._news.wait()
                await asyncio.sleep(GATHER)
                self._news.clear()
                if self._wanted is not self._node.holders:
                    self._wanted = self._node.holders
                    self._watch_wanted(tasks)
                present = {s: w for n, w in self._wanted.items() if (s := self._sessions.get(n))}
                places = {session: places.get(session, {}) for session in present}
                for session, wanted in present.items():
                    self._tell(session, places[session], wanted)

    async def serve(self, wanted: Collection[str]) -> AsyncGenerator[list[Summary], None]:
        places: Places = {}
        self._local_news.add(changed := asyncio.Event())
        try:
            while True:
                changed.clear()
                own = {engine.incarnation for engine in self._node.agents.schedulers.values()}
                if news := self._node.summaries.news(places, own.intersection(wanted)):
                    yield news
                else:
                    await changed.wait()
                    if len(own) > 1:
                        await asyncio.sleep(GATHER)
        finally:
            self._local_news.remove(changed)

    def _tell(self, session: Session, places: Places, wanted: Collection[str]) -> None:
        if session.has_waiting("summaries"):  # Its process is slow, or frozen.
            asyncio.get_running_loop().call_later(BEAT, self._news.set)
        elif news := self._node.summaries.news(places, wanted):
            session.put(order := AttachResponse(summaries=Summaries(summaries=news)))
            if order.ByteSize() >= PAGE_BYTES // 2:  # There may be more.
                self._news.set()

    def _watch_wanted(self, tasks: asyncio.TaskGroup) -> None:
        by_node, engines = defaultdict(set), self._node.directory.engines
        for incarnation in {each for wanted in self._wanted.values() for each in wanted}:
            if engine := engines.get(incarnation):
                by_node[engine.scheduler_node].add(incarnation)
        by_node.pop(self._node.name, None)
        watches = {(node, frozenset(incarnations)) for node, incarnations in by_node.items()}
        for ended in self._watches.keys() - watches:
            self._watches.pop(ended).cancel()
        for new in watches - self._watches.keys():
            self._watches[new] = tasks.create_task(self._watch(*new))

    async def _watch(self, node: str, incarnations: frozenset[str]) -> None:
        while True:
            with contextlib.suppress(Unreachable):
                peer = self._peers.open(self._node.address_of(node) or "")
                try:
                    async for summaries in peer.watch_summaries(incarnations):
                        for summary in (s for s in summaries if s.incarnation in incarnations):
                            self._node.summaries.add(summary)
                        self._news.set()
                        await asyncio.sleep(BEAT / 3)
                finally:
                    await peer.close()
            await asyncio.sleep(RETRY)
