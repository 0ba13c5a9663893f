"""`kvlink run`."""

import functools
import json
import logging
import os
import shlex
import shutil
import signal
import sys
import time

import click
from click.core import ParameterSource

from kvlink_proto import RUN_VARIABLE, command, typed, whole_id
from kvlink_proto.address import Address
from kvlink_proto.v1.admin_pb2 import ENGINE_STATE_UNREACHABLE, GetStatusRequest, ListEnginesRequest
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_sidecar.cli.connection import TIMEOUT, NoSidecar, sidecar_at
from kvlink_sidecar.cli.drain import Drain
from kvlink_sidecar.cli.waiting import POLL, duration_option, looks
from kvlink_sidecar.observe import logs
from kvlink_sidecar.run.address import api_address
from kvlink_sidecar.run.loading import Loading
from kvlink_sidecar.run.parent import supervise
from kvlink_sidecar.run.transfer import KV_ROLES, Connector
from kvlink_sidecar.text import printable

log = logging.getLogger(__name__)

SIDECAR_PATIENCE = 30.0  # As the connector's own.
HEAD_PATIENCE = 300.0  # As long as vLLM's headless ranks would wait for it.


@click.command(
    short_help="Start an engine with KVLink, and drain it on SIGTERM.",
    context_settings={"allow_interspersed_args": False},
)
@click.option(
    "--role",
    type=click.Choice(list(KV_ROLES)),
    required=True,
    help="A replica prefills and decodes its own requests.",
)
@click.option("--pool", default="", help="Engines link only within a pool.")
@duration_option("--drain-timeout", "Stop the engine after this time, even if it has not drained.")
@click.argument("words", metavar="-- vllm serve MODEL [FLAGS]", nargs=-1, required=True)
@click.pass_context
def run(
    context: click.Context, role: str, pool: str, drain_timeout: float, words: tuple[str, ...]
) -> None:
    """Start `vllm serve` with KVLink's connector, merged into any --kv-transfer-config that it has.

    On SIGTERM or Ctrl-C it drains the engine, and then passes the signal on. A second signal skips
    the drain. It exits as the engine does, but fails if the engine ends unasked.
    """
    # Until there is an engine. With no handler, a container's first process would ignore it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logs.set_up("text")
    tool = context.find_root()
    try:
        serve = command.read(words)
        connector = Connector(serve, role)
        if (pool := pool.strip()) and connector.get("pool") not in ("", pool):
            raise command.BadCommand(f"kvlink_pool {connector.get('pool')!r} contradicts --pool")
        if pool and not connector.get("pool"):
            connector.set("pool", pool)
        # Not one from a variable, which may differ between the nodes of one engine.
        given = tool.get_parameter_source("path") == ParameterSource.COMMANDLINE
        if given and not connector.get("socket"):
            connector.set("socket", os.path.abspath(tool.params["path"]))
        if not serve.program:
            raise command.BadCommand(_instead(serve))
        if not shutil.which(words[0]):
            raise command.BadCommand(f"there is no program {words[0]!r}: give its whole path")
        path = typed.socket_path(connector.get("socket")) or tool.params["path"]
        if connector.needs_head:
            connector.set("http_address", _address_of_head(path, connector.engine_id))
        elif not (connector.headless or connector.get("http_address")):
            address = api_address(serve.flags, functools.partial(_address_of_sidecar, path))
            connector.set("http_address", address)
    except command.BadCommand as error:
        raise click.UsageError(printable(str(error))) from None
    place = connector.get("http_address") or "another node"
    log.info("starting engine %s, at %s", connector.engine_id, place)
    if folder := os.path.dirname(serve.program):  # vLLM needs its environment's `ninja`, for one.
        os.environ["PATH"] = os.pathsep.join([os.path.abspath(folder), *os.get_exec_path()])
    loading = Loading(path, connector.engine_id, "" if connector.headless else place)
    os.environ[RUN_VARIABLE] = loading.run
    only_api = serve.flags.get(command.LOCAL_RANKS) == "0"
    supervise(serve.line(), functools.partial(_drain, loading, drain_timeout, only_api))


def _instead(serve: command.Command) -> str:
    setting = json.dumps({k: v for k, v in serve.transfer.items() if k != "engine_id"}, default=str)
    return (
        "KVLink can add its flag only to `vllm serve` or to vLLM's api_server, outside any quotes "
        "or script. Put `kvlink run` there, or start the engine without it, with this in place of "
        f"any connector that it has: --{command.TRANSFER} {shlex.quote(setting)}"
    )


def _address_of_sidecar(path: str) -> Address:
    deadline = time.monotonic() + SIDECAR_PATIENCE
    while True:
        try:
            with sidecar_at(path) as stub:
                return Address.parse(stub.GetStatus(GetStatusRequest(), timeout=TIMEOUT).address)
        except NoSidecar as error:
            if not error.may_return or time.monotonic() > deadline:
                raise
            log.warning("waiting for the sidecar: %s", error.cause)
        time.sleep(POLL)


def _address_of_head(path: str, engine_id: str) -> str:
    """Headless data-parallel ranks serve behind its API, whose port is not in their command."""

    def look(stub: AdminServiceStub) -> tuple[bool, str]:
        for row in stub.ListEngines(ListEnginesRequest(), timeout=TIMEOUT).engines:
            live = row.state != ENGINE_STATE_UNREACHABLE
            if live and row.http_address and whole_id(row.engine_id) == engine_id:
                return True, f"{row.scheme}://{row.http_address}".removeprefix("://")
        return False, f"no head of engine {engine_id} is known"

    for found, text in looks(path, look, HEAD_PATIENCE):
        if found:
            return text
        log.warning("waiting for the head's address: %s", text)
    raise click.ClickException(
        f"{text}: start it with `kvlink run` and the same --role and --data-parallel-* addresses, "
        "or give every node its kvlink_http_address"
    )


def _drain(loading: Loading, timeout: float, only_api: bool) -> None:
    """It waits for a sidecar that is away, since the routers then go on using the engine."""
    path, engine_id = loading.socket, loading.engine_id
    if not loading.may_have_attached:
        log.info("%s is not running", engine_id)
        return
    log.info("draining engine %s; a second signal stops it now", engine_id)
    notify = functools.partial(log.warning, "%s")
    drain = Drain(engine_id, notify, run=loading.run, anywhere=only_api)
    for done, text in looks(path, drain.look, timeout):  # noqa: B007
        log.info("%s", text)
    if not done:
        log.warning("stopping engine %s, which has not drained within %g s", engine_id, timeout)
