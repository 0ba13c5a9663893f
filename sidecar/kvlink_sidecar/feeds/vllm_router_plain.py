"""vllm-router's worker API, for replicas. Each turn compares its list with ours.

The router keeps no labels. So a feed removes only the workers that it has known as KVLink engines
of its model and pool, and leaves the rest to the router's own health checks.
"""

import asyncio
import time
from collections.abc import Mapping

import msgspec

from kvlink_sidecar.feeds.router import Router, RouterError, Turn
from kvlink_sidecar.feeds.serving.terms import DECODE, PREFILL, REPLICA
from kvlink_sidecar.feeds.worker_api import NothingListens, WorkerApi, plain

# The router answers a POST only once it has reached the engine, so one that fails holds up a turn.
ASK_AGAIN_AFTER = 5.0
CALLS_A_TURN = 100


class _Worker(msgspec.Struct):
    url: str
    is_healthy: bool = True


class PlainVllmRouter(Router):
    def __init__(self, api: WorkerApi) -> None:
        self.name = f"vllm-router at {api.url}"
        why = "a router's URL takes only replicas: give a feed its --vllm-discovery-address"
        self.unusable_roles = dict.fromkeys((PREFILL, DECODE), why)
        self._api = api
        self._listed: set[str] | None = None  # URLs, as are the next two and the keys of the last.
        self._ours: set[str] = set()
        self._added: set[str] = set()  # Those that it has had since the feed last wanted them.
        self._failed: dict[str, tuple[str, float]] = {}  # Why it was not added, and when.

    def strays(self) -> Mapping[str, str]:
        return {_address(url): url.partition("://")[0] for url in self._ours}

    def may_use(self, address: str) -> bool:
        urls = {f"{scheme}://{address}" for scheme in self.schemes}
        return self._listed is None or bool(urls & self._listed)

    async def tell(self, turn: Turn) -> None:
        try:
            workers = await self._api.workers(_Worker)
        except NothingListens:  # It will start empty.
            self._listed, self._added, self._failed = set(), set(), {}
            raise
        listed, now = {plain(worker.url) for worker in workers}, time.monotonic()
        wanted = {f"{verdict.scheme}://{address}" for address, verdict in turn.offered.items()}
        replicas = {a for a, verdict in turn.verdicts.items() if verdict.role == REPLICA}
        self._ours = {url for url in listed if url in self._ours or _address(url) in replicas}
        self._added = (self._added | listed) & wanted if wanted & listed else set()
        # An outdated feed adds a worker only once: if it goes again, another feed knows better.
        missing = wanted - (self._added if turn.outdated else listed)
        self._listed = listed | missing
        self._failed = failed = {url: self._failed[url] for url in missing & self._failed.keys()}
        # Only now is it known that these did not just lose a race with another feed.
        fault = min((f"it has not added {url}: {failed[url][0]}" for url in failed), default="")
        due = (url for url in missing if url not in failed or now > failed[url][1])
        # By itself the router takes minutes to see that a worker is well again.
        misjudged = {plain(w.url) for w in workers if not w.is_healthy} & wanted
        misjudged = {url for url in misjudged if not _unwell(url, turn)}
        self._added -= misjudged
        leaving = misjudged | {url for url in self._ours - wanted if _must_go(url, turn)}
        # Those that come go first, so that the router is never empty in between.
        await asyncio.gather(*map(self._add, sorted(due)[:CALLS_A_TURN]))
        for url in sorted(leaving)[:CALLS_A_TURN]:
            await self._api.change("DELETE", url, harmless=(400,))  # Another feed was first.
        if fault:
            raise RouterError(fault)

    async def _add(self, url: str) -> None:
        try:
            await self._api.change("POST", url, {"url": url})
            self._failed.pop(url, None)
        except RouterError as error:
            hint = "it must be in plain mode, and reach that engine"
            self._failed[url] = f"{error}; {hint}", time.monotonic() + ASK_AGAIN_AFTER


def _must_go(url: str, turn: Turn) -> bool:
    """An outdated feed acts only on what it sees for itself: an API that is not well."""
    return _unwell(url, turn) or (_address(url) in turn.verdicts and not turn.outdated)


def _unwell(url: str, turn: Turn) -> bool:
    health = turn.health.get(_address(url))
    return bool(health and health.fault)


def _address(url: str) -> str:
    return url.rpartition("://")[2]
