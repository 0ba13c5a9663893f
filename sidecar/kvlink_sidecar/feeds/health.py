"""Keeps asking each API whether it is well."""

import asyncio
import errno
import json
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress

import aiohttp
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvlink_proto.channels import CHANNEL_OPTIONS
from kvlink_sidecar.feeds.serving.terms import Health

TIMEOUT = 3.0
PAUSE_WHEN_WELL = 0.5
PAUSE_WHEN_NOT = 0.2
# Calls a second. A large fleet's APIs are asked less often, as its sidecars report exits and hangs.
RATE_WHEN_WELL = 60
RATE_WHEN_NOT = 120
RATE_AT_FIRST = 500  # All at once, they would time out on the feed's own CPU.
_SILENT = Health(f"its /health gives no answer within {TIMEOUT:g} s")


class HealthWatch:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        on_health: Callable[[str, Health], None],
        paths: Sequence[str],
        model_to_confirm: Callable[[str], str] = lambda _: "",
    ) -> None:
        """Of the `paths`, the first that an API has is its health check.

        `model_to_confirm` gives, for an address, the model that its API must be asked for, if any.
        """
        self.latest: dict[str, Health] = {}
        self._session = session
        self._tasks = tasks
        self._on_health = on_health
        self._paths = paths
        self._model_to_confirm = model_to_confirm
        self._watches: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._unwell: set[str] = set()

    def watch(self, schemes: Mapping[str, str]) -> None:
        """Takes the scheme of each API, by address."""
        for api in self._watches.keys() - schemes.items():
            self._watches.pop(api).cancel()
            self.latest.pop(api[0], None)
            self._unwell.discard(api[0])
        self._start(schemes.items() - self._watches.keys())

    def ask_soon(self, addresses: set[str]) -> None:
        """Those of them that were well."""
        due = [api for api in self._watches if api[0] in addresses and api[0] not in self._unwell]
        for api in due:
            self._watches[api].cancel()
        self._start(due)

    def _start(self, apis: Iterable[tuple[str, str]]) -> None:
        for place, api in enumerate(apis):
            asking = self._keep_asking(*api, delay=place / RATE_AT_FIRST)
            self._watches[api] = self._tasks.create_task(asking)

    async def _keep_asking(self, address: str, scheme: str, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            asked_at = time.monotonic()
            health = await (_ask_grpc(address) if scheme == "grpc" else self._ask(scheme, address))
            if health.fault and time.monotonic() - asked_at > TIMEOUT + 1:
                continue  # The feed itself stood still, and may have missed the answer.
            if not health.fault and (model := self._model_to_confirm(address)):
                known = address in self.latest and self.latest[address].same_model
                health = Health(same_model=known or await self._serves(scheme, address, model))
            self.latest[address] = health
            self._on_health(address, health)
            (self._unwell.add if health.fault else self._unwell.discard)(address)
            if health.fault:
                least, paced = PAUSE_WHEN_NOT, len(self._unwell) / RATE_WHEN_NOT
            else:
                least, paced = PAUSE_WHEN_WELL, len(self._watches) / RATE_WHEN_WELL
            await asyncio.sleep(max(least, paced * random.uniform(0.5, 1.5)))

    async def _ask(self, scheme: str, address: str) -> Health:
        try:
            for path in self._paths:
                if (status := await self._get(f"{scheme}://{address}{path}")) != 404:
                    break
        except TimeoutError:
            return _SILENT
        except aiohttp.ClientError as error:
            if getattr(error, "errno", None) == errno.ECONNREFUSED:
                return Health(f"nothing listens at {address}", dead=True)
            return Health(f"its /health cannot be reached: {error}")
        return Health() if status == 200 else Health(f"its {path} gives {status}", dead=True)

    async def _serves(self, scheme: str, address: str, model: str) -> bool:
        """The list of models needs the engine's key, and the metrics can be turned off."""
        quoted = re.escape(json.dumps(model, ensure_ascii=False).encode())
        for path, label in ("/v1/models", rb'"id": ?'), ("/metrics", b"model_name="):
            with suppress(TimeoutError, aiohttp.ClientError):  # Also for the scheme grpc.
                async with self._request(f"{scheme}://{address}{path}") as answer:
                    if re.search(label + quoted, await answer.read()):
                        return True
        return False

    async def _get(self, url: str) -> int:
        async with self._request(url) as answer:
            await answer.read()
            return answer.status

    def _request(self, url: str) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        # Like the kubelet's probes, it sends no secret and so verifies no certificate.
        timeout = aiohttp.ClientTimeout(TIMEOUT)
        return self._session.get(url, timeout=timeout, allow_redirects=False, ssl=False)


async def _ask_grpc(address: str) -> Health:
    try:
        async with grpc.aio.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            answer = await check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return Health(f"its health check gives no answer within {TIMEOUT:g} s")
        return Health(f"its health check fails with {error.code().name}", dead=True)
    serving = answer.status == health_pb2.HealthCheckResponse.SERVING
    return Health() if serving else Health("its health check says NOT_SERVING", dead=True)
