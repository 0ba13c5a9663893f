"""`kvlink measure`."""

import sys

import click
from rich.console import Console
from rich.text import Text

from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import TIMEOUT, complete_engine, json_option, sidecar
from kvlink_sidecar.text import printable

LINK_TIMEOUT = 600.0


@click.command(short_help="Read KV memory over links, and give their bandwidth.")
@click.argument("decoder", required=False, shell_complete=complete_engine)
@click.argument("prefiller", required=False, shell_complete=complete_engine)
@json_option
def measure(decoder: str | None, prefiller: str | None, as_json: bool) -> None:
    """Read KV memory over one link, or over each of this node's, and give the bandwidth.

    It takes about a second for each of a decoder's workers, and is safe under traffic. A link that
    cannot be measured gives exit status 1.
    """
    if bool(decoder) != bool(prefiller):
        raise click.UsageError("name both a decoder and a prefiller, or neither")
    rows, progress = [], Console(stderr=True)
    with sidecar() as stub:
        listed = stub.ListLinks(admin.ListLinksRequest(), timeout=TIMEOUT).links
        pairs = [(decoder, prefiller)] if decoder else [(x.decoder, x.prefiller) for x in listed]
        if not pairs:
            raise click.ClickException("no engine on this node has a link: name a pair")
        for number, (reader, source) in enumerate(pairs, 1):
            doing = printable(f"measuring {reader} <- {source} ({number} of {len(pairs)})")
            if not progress.is_terminal:
                click.echo(doing, err=True)
            request = admin.MeasureRequest(decoder=reader, prefiller=source or "")
            with progress.status(Text(doing)):
                answer = stub.Measure(request, timeout=LINK_TIMEOUT)
            row = render.as_dict(answer.link) | {"decoder": reader, "prefiller": source}
            if answer.failure:
                row |= {"reason": answer.failure, "bytes_per_second": None}
            rows.append(row | {"transport": row["transport"] or "unknown"})
    if as_json:
        render.print_json(rows)
    else:
        columns = "decoder", "prefiller", "transport", "bandwidth", "reason"
        render.show(render.table([*map(render.with_bandwidth, rows)], columns))
    sys.exit(any(row["bytes_per_second"] is None for row in rows))
