"""The `kvlink` command."""

import io
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
import grpc
from google.protobuf.message import Message

from kvlink_proto import DEFAULT_SOCKET
from kvlink_proto.channels import socket_channel
from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.certs import certs
from kvlink_sidecar.text import printable

TIMEOUT = 5.0

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
@click.option(
    "--socket",
    "path",
    metavar="PATH",
    envvar="KVLINK_SOCKET",
    default=DEFAULT_SOCKET,
    show_default=True,
    show_envvar=True,
    help="This node's sidecar.",
)
@click.version_option(package_name="kvlink")
@click.pass_context
def main(context: click.Context, path: str) -> None:
    """Show what this node's KVLink sidecar knows."""
    context.obj = path
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.


main.add_command(certs)


@main.command()
@json_option
def status(as_json: bool) -> None:
    """This sidecar at a glance."""
    with _sidecar() as sidecar:
        answer = render.as_dict(sidecar.GetStatus(admin.GetStatusRequest(), timeout=TIMEOUT))
    (render.print_json if as_json else render.print_status)(answer)


@main.command()
@json_option
def nodes(as_json: bool) -> None:
    """The cluster's members."""
    with _sidecar() as sidecar:
        rows = sidecar.ListNodes(admin.ListNodesRequest(), timeout=TIMEOUT).nodes
    _show(rows, ("name", "address", "state"), as_json)


@main.command()
@json_option
def engines(as_json: bool) -> None:
    """The cluster's engines."""
    with _sidecar() as sidecar:
        rows = sidecar.ListEngines(admin.ListEnginesRequest(), timeout=TIMEOUT).engines
    _show(rows, ("engine_id", "role", "state", "nodes", "pool", "model"), as_json)


@main.command()
@json_option
def agents(as_json: bool) -> None:
    """This node's NIXL agents."""
    with _sidecar() as sidecar:
        rows = sidecar.ListAgents(admin.ListAgentsRequest(), timeout=TIMEOUT).agents
    _show(rows, ("name", "engine_id", "tp_rank", "pp_rank", "state"), as_json)


@main.command()
@json_option
def links(as_json: bool) -> None:
    """The links of this node's readers."""
    with _sidecar() as sidecar:
        rows = sidecar.ListLinks(admin.ListLinksRequest(), timeout=TIMEOUT).links
    _show(rows, ("decoder", "prefiller", "state", "reason"), as_json)


@main.command()
@json_option
def leases(as_json: bool) -> None:
    """The blocks that this node's prefillers hold for decoders."""
    with _sidecar() as sidecar:
        rows = sidecar.ListLeases(admin.ListLeasesRequest(), timeout=TIMEOUT).leases
    _show(rows, ("engine_id", "request_id", "state"), as_json)


def _show(messages: Iterable[Message], columns: Sequence[str], as_json: bool) -> None:
    rows = [render.as_dict(message) for message in messages]
    if as_json:
        render.print_json(rows)
    else:
        render.print_table(rows, columns)


@contextmanager
def _sidecar() -> Iterator[AdminServiceStub]:
    path = click.get_current_context().obj
    try:
        with socket_channel(path) as channel:
            yield AdminServiceStub(channel)
    except ValueError as error:
        raise click.ClickException(printable(str(error))) from None
    except grpc.RpcError as error:
        raise click.ClickException(printable(_explain(path, error))) from None


def _explain(path: str, error: grpc.RpcError) -> str:
    """gRPC calls every failure to connect UNAVAILABLE, so ask the kernel."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except PermissionError:
            return f"no permission to open {path}: join the group that owns it, usually kvlink"
        except OSError:
            return (
                f"no sidecar answers at {path}: "
                "start it with `systemctl start kvlink-sidecar`, or give --socket"
            )
    return f"the sidecar at {path} did not answer: {error.details()}"
