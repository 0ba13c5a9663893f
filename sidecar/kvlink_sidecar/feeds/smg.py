"""SMG's worker API. It only queues what it is asked, so each turn compares its list with ours."""

import asyncio
import errno
import time
from typing import Any

import aiohttp
import msgspec

from kvlink_sidecar.feeds.router import Router, RouterError, Turn
from kvlink_sidecar.feeds.serving.terms import Verdict

TIMEOUT = aiohttp.ClientTimeout(2)
ASK_AGAIN_AFTER = 2.0
MARK = "kvlink_feed"  # A label on the workers that feeds have added.


class _Worker(msgspec.Struct):
    id: str
    url: str
    worker_type: str = ""
    pairing_protocol: str | None = None
    labels: dict[str, str] = {}

    @property
    def address(self) -> str:
        """With --dp-aware, SMG makes a worker of each rank, with `@RANK` after the URL."""
        return self.url.lower().removeprefix("http://").partition("@")[0].rstrip("/")


class _Listing(msgspec.Struct):
    workers: list[_Worker]


class Smg(Router):
    knows_groups = True

    def __init__(self, url: str, api_key: str, session: aiohttp.ClientSession) -> None:
        self.name = f"SMG at {url}"
        self._url = f"{url}/workers"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = session
        self._listed: set[str] | None = None
        self._asked: dict[tuple[str, str], float] = {}  # When, by method and address or id.
        self._unlisted: dict[str, float] = {}  # Since when SMG has had an order to add each.

    def may_use(self, address: str) -> bool:
        return self._listed is None or address in self._listed or ("POST", address) in self._asked

    async def tell(self, turn: Turn) -> None:
        workers, offered, now = await self._list(), turn.offered, time.monotonic()
        self._listed = listed = {worker.address for worker in workers}
        self._asked = {key: at for key, at in self._asked.items() if now - at < ASK_AGAIN_AFTER}
        ours = {worker.address for worker in workers if worker.labels.get(MARK) == turn.scope}
        self.strays = frozenset(ours - turn.verdicts.keys())
        calls = []
        # An outdated feed adds no worker to a router that has some: another feed has removed it.
        missing = set() if turn.outdated and listed & offered.keys() else offered.keys() - listed
        for address in sorted(missing):
            calls.append(self._ask("POST", address, _spec(address, offered[address], turn.scope)))
        for worker in workers:
            verdict = turn.verdicts.get(worker.address)
            if worker.address in offered:
                assert verdict is not None
                stated = worker.worker_type, worker.pairing_protocol
                if stated != (verdict.role, verdict.group) and not turn.outdated:
                    calls.append(
                        self._ask("PUT", worker.id, _spec(worker.address, verdict, turn.scope))
                    )
            elif (verdict and verdict.role) or (worker.address in ours and _unwell(worker, turn)):
                calls.append(self._ask("DELETE", worker.id))
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        self._unlisted = {address: self._unlisted.get(address, now) for address in missing}
        if late := [a for a, since in self._unlisted.items() if now - since > 2 * ASK_AGAIN_AFTER]:
            raise RouterError(f"it has not added {', '.join(sorted(late))}: see its log")

    async def _list(self) -> list[_Worker]:
        try:
            return msgspec.json.decode(await self._call("GET", self._url), type=_Listing).workers
        except msgspec.DecodeError as error:
            raise RouterError(f"its answer is no list of workers: {error}") from None

    async def _ask(self, method: str, subject: str, body: Any = None) -> None:
        if (method, subject) not in self._asked:
            self._asked[method, subject] = time.monotonic()
            url = self._url if method == "POST" else f"{self._url}/{subject}"
            try:
                await self._call(method, url, body)
            except RouterError:
                self._asked.pop((method, subject), None)
                raise

    async def _call(self, method: str, url: str, body: Any = None) -> bytes:
        try:
            async with self._session.request(
                method, url, json=body, headers=self._headers, timeout=TIMEOUT
            ) as answer:
                content = await answer.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            if getattr(error, "errno", None) == errno.ECONNREFUSED:
                self._listed, self._asked, self._unlisted = set(), {}, {}  # It will start empty.
                raise RouterError("nothing listens there") from None
            raise RouterError(str(error) or "it does not answer") from None
        if answer.status in (401, 403):
            raise RouterError(
                f"it answers {answer.status}: set KVLINK_ROUTER_API_KEY to an admin's key"
            )
        done_by_another = (method, answer.status) in (("POST", 409), ("PUT", 404), ("DELETE", 404))
        if not (answer.ok or done_by_another):
            detail = content[:200].decode(errors="replace")
            raise RouterError(f"it answers {method} with {answer.status}: {detail}")
        return content


def _unwell(worker: _Worker, turn: Turn) -> bool:
    return worker.address in turn.health and bool(turn.health[worker.address].fault)


def _spec(address: str, verdict: Verdict, scope: str) -> dict[str, Any]:
    return {
        "url": f"http://{address}",
        "worker_type": verdict.role,
        "runtime_type": "vllm",
        "kv_connector": "NixlConnector",
        "pairing_protocol": verdict.group,
        "labels": {MARK: scope},
        "health": {"drain_settle_secs": 0},  # `kvlink drain` does the waiting.
    }
