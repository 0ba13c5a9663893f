"""Keeps asking each API's /health."""

import asyncio
import errno
from collections.abc import Callable

import aiohttp

from kvlink_sidecar.feeds.serving.terms import Health

TIMEOUT = 3.0
PAUSE_WHEN_WELL = 0.5
PAUSE_WHEN_NOT = 0.2


class HealthWatch:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        on_health: Callable[[str, Health], None],
    ) -> None:
        self.latest: dict[str, Health] = {}
        self._session = session
        self._tasks = tasks
        self._on_health = on_health
        self._watches: dict[str, asyncio.Task[None]] = {}

    def watch(self, addresses: set[str]) -> None:
        for address in self._watches.keys() - addresses:
            self._watches.pop(address).cancel()
            self.latest.pop(address, None)
        for address in addresses - self._watches.keys():
            self._watches[address] = self._tasks.create_task(self._keep_asking(address))

    async def _keep_asking(self, address: str) -> None:
        while True:
            health = self.latest[address] = await self._ask(address)
            self._on_health(address, health)
            await asyncio.sleep(PAUSE_WHEN_NOT if health.fault else PAUSE_WHEN_WELL)

    async def _ask(self, address: str) -> Health:
        url, timeout = f"http://{address}/health", aiohttp.ClientTimeout(TIMEOUT)
        try:
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as answer:
                await answer.read()
        except TimeoutError:
            return Health(f"its /health gives no answer within {TIMEOUT:g} s")
        except aiohttp.ClientError as error:
            if getattr(error, "errno", None) == errno.ECONNREFUSED:
                return Health(f"nothing listens at {address}", dead=True)
            return Health(f"its /health cannot be reached: {error}")
        well = answer.status == 200
        return Health() if well else Health(f"its /health gives {answer.status}", dead=True)
