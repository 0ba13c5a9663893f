"""`kvlink loads`: why a request was slow, or its prompt was computed again."""

from collections.abc import Iterator, Sequence

import click
from rich.console import Group
from rich.text import Text

from kvlink_proto.loads import SLOW_SECONDS, clip
from kvlink_proto.v1.admin_pb2 import ListLoadsRequest
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import SURVEY_TIMEOUT, json_option, sidecar
from kvlink_sidecar.cli.render import Row
from kvlink_sidecar.text import printable

MAX_SHOWN = 20
_KINDS = f"failed, was refused or took over {SLOW_SECONDS:g} s"
_OTHER_EXPLANATIONS = (
    "Its load went well, or it had none: no kv_transfer_params, and no prefix on a peer.\n"
    "Behind a router, give the `id` in the response's body: the X-Request-Id header may be the "
    "router's own."
)


@click.command(short_help="Recent loads that failed, were refused or were slow.")
@click.argument("request_id", required=False)
@click.option("--all", "everywhere", is_flag=True, help="The whole fleet's.")
@json_option
def loads(request_id: str | None, everywhere: bool, as_json: bool) -> None:
    """Recent loads of this node's engines that failed, were refused or were slow.

    One that is `unfetched` was of a prefix that a peer had cached, which was then computed.

    With REQUEST_ID, the `id` in the client's response, it looks for that request on every node.
    """
    if request_id is not None and not request_id.strip():
        raise click.BadParameter("it is empty", param_hint="REQUEST_ID")
    wanted = clip(request_id or "")
    request = ListLoadsRequest(request_id=wanted, all=everywhere or bool(wanted))
    with sidecar() as stub:
        listing = stub.ListLoads(request, timeout=SURVEY_TIMEOUT)
    rows = [render.as_dict(load) for load in listing.loads]
    if as_json:
        render.print_json(rows)
    elif rows:
        render.show(Group(*_lines(rows)))
    elif wanted:
        click.echo(printable(f"No recent load of {wanted!r} {_KINDS}."))
        if not listing.silent:
            click.echo(_OTHER_EXPLANATIONS)
    else:
        click.echo(f"No recent load {'in the fleet' if everywhere else 'on this node'} {_KINDS}.")
    render.name_silent(listing.silent, as_json)


def _lines(rows: Sequence[Row]) -> Iterator[Text]:
    """An id can have over 100 characters, so each load takes lines in place of columns."""
    if len(rows) > MAX_SHOWN:
        yield Text(f"{len(rows) - MAX_SHOWN} earlier ones are left out: --json lists them")
    for row in rows[-MAX_SHOWN:]:
        pair = render.cell(f"{row['decoder']} <- {row['prefiller'] or '?'}")
        result = render.cell(row["result"], coloured=True)
        yield Text("  ").join([result, pair, Text(f"{_age(row['age_seconds'])} ago")])
        yield Text("  request  ") + render.cell(row["request_id"])
        yield Text("  cause    ") + render.cell(row["cause"])


def _age(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
