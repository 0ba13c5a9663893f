"""`kvlink feed`."""

import asyncio
import importlib.util
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from kvlink_proto.address import Address
from kvlink_proto.channels import socket_target
from kvlink_sidecar.observe import logs
from kvlink_sidecar.text import printable

if TYPE_CHECKING:
    from aiohttp import ClientSession

    from kvlink_sidecar.feeds.router import Router
    from kvlink_sidecar.feeds.worker_api import WorkerApi

EXTRA = "aiohttp", "zmq"


@click.group(short_help="Keep a router told of the engines to use.")
def feed() -> None:
    """Keep a router told of the engines that it should use. Run it beside the router."""


def _adapter(
    name: str, target: str, kind: Any = str
) -> Callable[[Callable[..., None]], click.Command]:
    def decorate(function: Callable[..., None]) -> click.Command:
        model = click.option("--model", default="", help="Its served name, if there are several.")
        pool = click.option("--pool", default="", help="The kvlink_pool, if there are several.")
        argument = click.argument("target", metavar=target, type=kind)
        return feed.command(name)(argument(model(pool(function))))

    return decorate


def _discovery_address_or_url(text: str) -> Address | str:
    if text.strip().lower().startswith(("http://", "https://")):
        return _url(text)
    return Address.parse(text.strip().removeprefix("tcp://"))


def _url(text: str) -> str:
    text = text.strip()
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.username or url.port == 0:
        raise ValueError("expected a URL with no password, such as http://127.0.0.1:30000")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/workers')}"


@_adapter("vllm-router", "URL|HOST:PORT", _discovery_address_or_url)
def vllm_router(target: Address | str, model: str, pool: str) -> None:
    """Tell vllm-router of replicas, or of prefillers and decoders.

    For replicas, give its http:// URL. In P/D mode, give its --vllm-discovery-address.
    """
    _need_extra()
    from kvlink_sidecar.feeds.vllm_router import VllmRouter
    from kvlink_sidecar.feeds.vllm_router_plain import PlainVllmRouter

    if isinstance(target, Address):
        _run(lambda _: VllmRouter(target), model, pool)
    else:
        _run(lambda session: PlainVllmRouter(_worker_api(target, session)), model, pool)


@_adapter("smg", "URL", _url)
def smg(target: str, model: str, pool: str) -> None:
    """Add and remove SMG's workers.

    If SMG needs a key, set KVLINK_ROUTER_API_KEY. If the engines do, set KVLINK_ENGINE_API_KEY.
    """
    _need_extra()
    from kvlink_sidecar.feeds.smg import Smg

    engine_key = os.environ.get("KVLINK_ENGINE_API_KEY", "").strip()
    _run(lambda session: Smg(_worker_api(target, session), engine_key), model, pool)


@_adapter("llm-d", "FILE", click.Path(dir_okay=False, path_type=Path))
def llm_d(target: Path, model: str, pool: str) -> None:
    """Keep the file that llm-d's file discovery watches. It replaces the whole file."""
    _need_extra()
    from kvlink_sidecar.feeds.llm_d import LlmD

    _run(lambda _: LlmD(target), model, pool)


def _worker_api(url: str, session: "ClientSession") -> "WorkerApi":
    from kvlink_sidecar.feeds.worker_api import WorkerApi

    return WorkerApi(url, os.environ.get("KVLINK_ROUTER_API_KEY", "").strip(), session)


def _need_extra() -> None:
    if not all(map(importlib.util.find_spec, EXTRA)):
        remedy = (
            "run `pip install '.[routers]'` or `systemd/install.sh --routers` in KVLink's clone"
        )
        raise click.ClickException(f"a feed needs the extra `routers`: {remedy}")


def _run(build: Callable[["ClientSession"], "Router"], model: str, pool: str) -> None:
    import aiohttp

    from kvlink_sidecar.feeds.loop import Feed
    from kvlink_sidecar.feeds.serving.scope import Ambiguous, Scope

    socket = click.get_current_context().find_root().params["path"]
    try:
        socket_target(socket)
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None

    async def serve() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            running = asyncio.create_task(
                Feed(socket, build(session), Scope(model.strip(), pool.strip())).run(session)
            )
            for signum in signal.SIGTERM, signal.SIGINT:  # The router keeps what it has.
                asyncio.get_running_loop().add_signal_handler(signum, running.cancel)
            with suppress(asyncio.CancelledError):
                await running

    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or each restart of the sidecar adds a line.
    logs.set_up("text", never_wait=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each API takes a connection.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        asyncio.run(serve())
    except* Ambiguous as group:
        raise click.UsageError(printable(str(group.exceptions[0]))) from None
