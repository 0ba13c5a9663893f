"""SMG's worker API. It only queues what it is asked, so each turn compares its list with ours.

A feed removes a worker only if it is a KVLink engine of its model and pool, or if a feed has added
it and its /health fails.
"""

import asyncio
import functools
import re
import time
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any

import msgspec

from kvlink_sidecar.feeds.router import Router, RouterError, Turn
from kvlink_sidecar.feeds.serving.terms import PREFILL, REPLICA
from kvlink_sidecar.feeds.worker_api import NothingListens, WorkerApi, plain

ASK_AGAIN_AFTER = 2.0
CALLS_A_TURN = 100
WORKERS_LISTED_A_SECOND = 1000  # While the feed has no news. A long list is costly for both sides.
NAMES_SHOWN = 5
MARK = "kvlink_feed"  # A label on the workers that feeds have added.
NO_MODEL = "unknown"  # What SMG files a worker under, if it cannot read its /v1/models.
REGULAR = "regular"  # Its word for a replica.
# By method, the statuses that mean that another feed was first, or that a PUT is not supported.
_HARMLESS = {"POST": (409,), "PUT": (400, 404), "DELETE": (404,)}

_Spec = dict[str, Any]


class _Worker(msgspec.Struct):
    id: str
    url: str
    worker_type: str = ""
    model_id: str = ""
    is_healthy: bool = True
    pairing_protocol: str | None = None
    labels: dict[str, str] = {}


class Smg(Router):
    knows_groups = True
    schemes = "http", "https", "grpc"

    def __init__(self, api: WorkerApi, engine_key: str) -> None:
        self.name = f"SMG at {api.url}"
        self._api = api
        self._engine_key = engine_key
        self._listed: set[str] | None = None  # Addresses, as are the keys of the next.
        self._strays: dict[str, str] = {}
        self._asked: dict[tuple[str, str], float] = {}  # When, by method and URL or id.
        self._added: set[str] = set()  # The URLs that SMG has got since the feed last wanted them.
        self._unusable: dict[str, tuple[str, float]] = {}  # By URL: why, and since when.
        self._pages: dict[str, tuple[float, str]] = {}  # When each is next due, and its text.
        self._resting: tuple[Turn, float] | None = None  # A turn that was all told, and until when.

    def strays(self) -> Mapping[str, str]:
        return self._strays

    def may_use(self, address: str) -> bool:
        return self._listed is None or address in self._listed

    async def tell(self, turn: Turn) -> None:
        resting, now = self._resting, time.monotonic()
        if not (resting and now < resting[1] and resting[0].verdicts == turn.verdicts):
            try:
                await self._reconcile(turn, now)
            except NothingListens:  # It will start empty.
                self._listed, self._asked, self._unusable = set(), {}, {}
                raise
        late = {u: why for u, (why, at) in self._unusable.items() if now - at > 2 * ASK_AGAIN_AFTER}
        if why := min(late.values(), default=""):
            alike = sorted(url for url in late if late[url] == why)
            raise RouterError(why.format(", ".join(alike[:NAMES_SHOWN])))

    async def _reconcile(self, turn: Turn, now: float) -> None:
        self._resting, wanted = None, dict(self._specs(turn))
        workers = await self._api.workers(_Worker)
        self._asked = {key: at for key, at in self._asked.items() if now - at < ASK_AGAIN_AFTER}
        listed = {plain(worker.url): worker for worker in workers}
        for url in listed:  # That order is done, so a next one need not wait.
            self._asked.pop(("POST", url), None)
        calls = [*self._corrections(workers, wanted, turn)]
        present = wanted.keys() & listed.keys()
        self._added = (self._added & wanted.keys()) | present if present else set()
        # An outdated feed adds a worker only once: if it goes again, another feed knows better.
        missing = wanted.keys() - (self._added if turn.outdated else present)
        for url in sorted(u for u in missing if ("POST", u) not in self._asked)[:CALLS_A_TURN]:
            calls.append(self._add(url, wanted[url]))
        posted = {url for method, url in self._asked if method == "POST"}
        self._listed = set(map(_address, {*listed, *missing, *posted}))
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        faults = {url: _fault(listed.get(url)) for url in present | missing}
        over_grpc = [url for url, why in faults.items() if url.startswith("grpc:") and not why]
        if (
            any(listed[url].worker_type == PREFILL for url in over_grpc)
            and await self._lacks_grpc()
        ):
            faults |= dict.fromkeys(
                over_grpc, "it does not route to {}: start it with --enable-igw"
            )
        replicas = [u for u in present if not faults[u] and listed[u].worker_type == REGULAR]
        if replicas and await self._lacks_pairs():
            faults |= dict.fromkeys(
                replicas, "it does not route to {}: start it without --pd-disaggregation"
            )
        self._unusable = {
            url: (why, self._unusable.get(url, ("", now))[1]) for url, why in faults.items() if why
        }
        if not self._asked:
            self._resting = turn, now + len(workers) / WORKERS_LISTED_A_SECOND

    def _specs(self, turn: Turn) -> Iterator[tuple[str, _Spec]]:
        for address, verdict in turn.offered.items():
            for role in verdict.roles:
                # SMG gives a URL one role, so a second role goes by another spelling of the port.
                place = address if role == verdict.role else ":0".join(address.rsplit(":", 1))
                spec = {
                    "url": (url := f"{verdict.scheme}://{place}"),
                    "worker_type": REGULAR if role == REPLICA else role,
                    "runtime_type": "vllm",
                    "labels": {MARK: turn.scope},
                    "health": {"drain_settle_secs": 0},  # `kvlink drain` does the waiting.
                }
                if role != REPLICA:
                    spec |= {"kv_connector": "NixlConnector", "pairing_protocol": verdict.group}
                yield url, spec | {"api_key": self._engine_key} if self._engine_key else spec

    def _corrections(
        self, workers: list[_Worker], wanted: Mapping[str, _Spec], turn: Turn
    ) -> Iterator[Awaitable[object]]:
        """An outdated feed acts only on what it sees for itself: an API that is not well."""
        self._strays = {}
        for worker in workers:
            url, mark = plain(worker.url), worker.labels.get(MARK)
            if spec := wanted.get(url):
                stated = worker.worker_type, worker.pairing_protocol, mark or turn.scope
                right = stated == (spec["worker_type"], spec.get("pairing_protocol"), turn.scope)
                if not (turn.outdated or (right and worker.model_id != NO_MODEL)):
                    yield self._replace(worker, spec)
                continue
            verdict = turn.verdicts.get(address := _address(url))
            if (is_ours := bool(verdict and verdict.role)) or mark == turn.scope:
                self._strays[address] = url.partition("://")[0]
                unwell = address in turn.health and turn.health[address].fault
                if unwell or (is_ours and not turn.outdated):
                    yield self._ask("DELETE", worker.id)

    async def _lacks_grpc(self) -> bool:
        """For when it lists a healthy gRPC prefiller. Its router for HTTP then still has none."""
        return "no_prefill_servers" in await self._glance("get_server_info")

    async def _lacks_pairs(self) -> bool:
        """For when it lists a healthy replica, which it takes and does not use in P/D mode."""
        return "insufficient healthy workers" in await self._glance("readiness")

    async def _glance(self, page: str) -> str:
        if time.monotonic() >= self._pages.get(page, (0.0, ""))[0]:
            text = await self._api.page(page)
            self._pages[page] = time.monotonic() + ASK_AGAIN_AFTER, text
        return self._pages[page][1]

    async def _add(self, url: str, spec: _Spec) -> None:
        await self._ask("POST", url, spec)
        self._added.add(url)

    async def _replace(self, worker: _Worker, spec: _Spec) -> None:
        # With --dp-aware SMG refuses every PUT. A later turn adds the worker again.
        if await self._ask("PUT", worker.id, spec) == 400:
            await self._ask("DELETE", worker.id)

    async def _ask(self, method: str, subject: str, body: Any = None) -> int | None:
        """Returns the status, or None if SMG has just been asked the same."""
        if (method, subject) in self._asked:
            return None
        self._asked[method, subject] = time.monotonic()
        try:
            return await self._api.change(method, subject, body, _HARMLESS[method])
        except RouterError:
            self._asked.pop((method, subject), None)
            raise


def _fault(worker: _Worker | None) -> str:
    """Why SMG does not use a worker that it was given, with a place for its URL."""
    if worker is None:
        return "it has not added {}: see its log"
    if worker.model_id == NO_MODEL:
        return "it cannot read the model of {}: set KVLINK_ENGINE_API_KEY to the engines' --api-key"
    return "" if worker.is_healthy else "it takes {} for unhealthy: see its log"


@functools.lru_cache(maxsize=1 << 14)
def _address(url: str) -> str:
    return re.sub(r":0(\d+)\Z", r":\1", url.rpartition("://")[2])
