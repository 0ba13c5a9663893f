"""Calls to /workers, which SMG and vllm-router both serve."""

import errno
from collections.abc import Collection
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from kvlink_sidecar.feeds.router import RouterError

TIMEOUT = aiohttp.ClientTimeout(2)
W = TypeVar("W")


class NothingListens(RouterError):
    pass


class _Listing(msgspec.Struct):
    workers: msgspec.Raw


class WorkerApi:
    def __init__(self, url: str, admin_key: str, session: aiohttp.ClientSession) -> None:
        self.url = url
        self._headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        self._session = session

    async def workers(self, kind: type[W]) -> list[W]:
        _, content = await self._call("GET", "workers")
        try:
            listed = msgspec.json.decode(content, type=_Listing).workers
            return msgspec.json.decode(listed, type=list[kind])  # type: ignore[valid-type]
        except msgspec.DecodeError as error:
            raise RouterError(f"its answer is no list of workers: {error}") from None

    async def change(
        self, method: str, worker: str, body: Any = None, harmless: Collection[int] = ()
    ) -> int:
        """Returns the status. Raises RouterError for a bad one that is not `harmless`."""
        path = "workers" if method == "POST" else f"workers/{quote(worker, safe='')}"
        return (await self._call(method, path, body, harmless))[0]

    async def page(self, path: str) -> str:
        """Whatever its status. Empty if there is no answer."""
        with suppress(RouterError):
            return (await self._call("GET", path, None, range(600)))[1].decode(errors="replace")
        return ""

    async def _call(
        self, method: str, path: str, body: Any = None, harmless: Collection[int] = ()
    ) -> tuple[int, bytes]:
        try:
            async with self._session.request(
                method, f"{self.url}/{path}", json=body, headers=self._headers, timeout=TIMEOUT
            ) as answer:
                content = await answer.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            if getattr(error, "errno", None) == errno.ECONNREFUSED:
                raise NothingListens("nothing listens there") from None
            raise RouterError(str(error) or "it does not answer") from None
        if answer.status in (401, 403):
            raise RouterError(
                f"it answers {answer.status}: set KVLINK_ROUTER_API_KEY to an admin's key"
            )
        if not (answer.ok or answer.status in harmless):
            detail = content[:200].decode(errors="replace")
            raise RouterError(f"it answers {method} with {answer.status}: {detail}")
        return answer.status, content


def plain(url: str) -> str:
    """A router that knows of data parallelism makes a worker of each rank, named `URL@RANK`."""
    return url.lower().partition("@")[0].rstrip("/")
