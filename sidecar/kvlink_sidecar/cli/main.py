"""The `kvlink` command."""

import io
import sys
from collections.abc import Iterable, Sequence

import click
from click.core import ParameterSource
from click.shell_completion import get_completion_class
from google.protobuf.message import Message

from kvlink_proto import DEFAULT_SOCKET, typed
from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_sidecar.cli import grid, render
from kvlink_sidecar.cli.certs import certs
from kvlink_sidecar.cli.connection import SURVEY_TIMEOUT, TIMEOUT, json_option, sidecar
from kvlink_sidecar.cli.doctor import doctor
from kvlink_sidecar.cli.drain import drain
from kvlink_sidecar.cli.engines import engines
from kvlink_sidecar.cli.feed import feed
from kvlink_sidecar.cli.loads import loads
from kvlink_sidecar.cli.measure import measure
from kvlink_sidecar.cli.ready import ready
from kvlink_sidecar.cli.run import run
from kvlink_sidecar.cli.status import status
from kvlink_sidecar.cli.waiting import wait


@click.group(
    commands=[certs, doctor, drain, engines, feed, loads, measure, ready, run, status, wait]
)
@click.option(
    "--socket",
    "path",
    metavar="PATH",
    envvar="KVLINK_SOCKET",
    type=typed.socket_path,
    default=DEFAULT_SOCKET,
    show_default=True,
    show_envvar=True,
    help="This node's sidecar.",
)
@click.version_option(package_name="kvlink")
def main(path: str) -> None:
    """Look at a KVLink fleet, through this node's sidecar."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.


@main.command()
@json_option
def nodes(as_json: bool) -> None:
    """The cluster's members."""
    with sidecar() as stub:
        rows = stub.ListNodes(admin.ListNodesRequest(), timeout=TIMEOUT).nodes
    _show(rows, ("name", "address", "state"), as_json)


@main.command()
@json_option
def agents(as_json: bool) -> None:
    """This node's NIXL agents."""
    with sidecar() as stub:
        rows = stub.ListAgents(admin.ListAgentsRequest(), timeout=TIMEOUT).agents
    _show(rows, ("name", "engine_id", "tp_rank", "pp_rank", "state"), as_json)


@main.command()
@click.option("--all", "everywhere", is_flag=True, help="The whole fleet's, as a grid.")
@json_option
def links(everywhere: bool, as_json: bool) -> None:
    """The links of this node's readers."""
    with sidecar() as stub:
        request = admin.ListLinksRequest(all=everywhere)
        listing = stub.ListLinks(request, timeout=SURVEY_TIMEOUT if everywhere else TIMEOUT)
        if everywhere and not as_json:
            known = stub.ListEngines(admin.ListEnginesRequest(), timeout=TIMEOUT).engines
            rows, fleet = ([render.as_dict(x) for x in of] for of in (listing.links, known))
            render.show(grid.draw(rows, fleet, render.console().width))
        elif as_json:
            _show(listing.links, (), as_json)
        else:
            columns = "decoder", "prefiller", "state", "transport", "bandwidth", "reason"
            shown = [render.with_bandwidth(render.as_dict(link)) for link in listing.links]
            render.show(render.table(shown, columns))
    render.name_silent(listing.silent, as_json)


@main.command()
@json_option
def leases(as_json: bool) -> None:
    """The blocks that this node's prefillers hold for decoders."""
    with sidecar() as stub:
        rows = stub.ListLeases(admin.ListLeasesRequest(), timeout=TIMEOUT).leases
    _show(rows, ("engine_id", "request_id", "state"), as_json)


@main.command()
@click.option("--all", "everywhere", is_flag=True, help="The whole fleet's.")
@json_option
def events(everywhere: bool, as_json: bool) -> None:
    """What has lately happened on this node, and crashes on any."""
    with sidecar() as stub:
        rows = stub.ListEvents(admin.ListEventsRequest(all=everywhere), timeout=TIMEOUT).events
    _show(rows, ("time", "node", "subject", "event", "cause"), as_json)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a completion script, for SHELL to source."""
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(main, {}, "kvlink", "_KVLINK_COMPLETE").source())


def _take_socket(context: click.Context, _: click.Parameter, path: str | None) -> None:
    if path:
        (tool := context.find_root()).params["path"] = path
        tool.set_parameter_source("path", ParameterSource.COMMANDLINE)


for _command in *main.commands.values(), *feed.commands.values():  # --socket may follow it too.
    click.option(
        "--socket", type=typed.socket_path, callback=_take_socket, expose_value=False, hidden=True
    )(_command)


def _show(messages: Iterable[Message], columns: Sequence[str], as_json: bool) -> None:
    rows = [render.as_dict(message) for message in messages]
    if as_json:
        render.print_json(rows)
    else:
        render.show(render.table(rows, columns))
