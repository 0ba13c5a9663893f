import asyncio
from types import SimpleNamespace

import pytest

from kvlink_sidecar.feeds import health


@pytest.mark.parametrize(("took", "is_silent"), [(health.TIMEOUT, True), (60, False)])
def test_a_feed_that_was_frozen_blames_no_api_for_its_timeout(monkeypatch, took, is_silent):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)

    class Watch(health.HealthWatch):
        async def _get(self, url):
            if clock.now:
                return 200
            clock.now = took
            raise TimeoutError

    async def first_result():
        results = asyncio.Queue()
        async with asyncio.TaskGroup() as tasks:
            watch = Watch(None, tasks, lambda _, result: results.put_nowait(result), ["/health"])
            watch.watch({"api:1": "http"})
            result = await results.get()
            watch.watch({})
        return result

    assert bool(asyncio.run(first_result()).fault) == is_silent


def test_an_api_is_asked_out_of_turn_only_on_demand(monkeypatch):
    monkeypatch.setattr(health, "PAUSE_WHEN_WELL", 3600)

    class Watch(health.HealthWatch):
        async def _get(self, url):
            return 200

    async def asked():
        results = asyncio.Queue()
        async with asyncio.TaskGroup() as tasks, asyncio.timeout(60):
            watch = Watch(None, tasks, lambda address, _: results.put_nowait(address), ["/health"])
            watch.watch({"a:1": "http", "b:1": "http"})
            assert {await results.get(), await results.get()} == {"a:1", "b:1"}
            watch.ask_soon({"b:1"})
            assert await results.get() == "b:1"
            watch.watch({})
        assert results.empty()

    asyncio.run(asked())
