"""`kvlink doctor`: each fault, with its cause and its remedy."""

import sys
from collections.abc import Sequence

import click
from rich.table import Table
from rich.text import Text

from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import (
    SURVEY_TIMEOUT,
    TIMEOUT,
    NoSidecar,
    complete_engine,
    json_option,
    sidecar,
)
from kvlink_sidecar.cli.render import Row


@click.command()
@click.argument("decoder", required=False, shell_complete=complete_engine)
@click.argument("prefiller", required=False, shell_complete=complete_engine)
@click.option(
    "--expiry-days",
    type=click.IntRange(0, 36500),
    default=7,
    show_default=True,
    help="A certificate that expires sooner is a fault.",
)
@json_option
def doctor(decoder: str | None, prefiller: str | None, expiry_days: int, as_json: bool) -> None:
    """Check this node, or one pair from any node. A fault gives exit status 1."""
    if bool(decoder) != bool(prefiller):
        raise click.UsageError("name both a decoder and a prefiller, or neither")
    request = admin.DiagnoseRequest(
        decoder=decoder or "", prefiller=prefiller or "", expiry_days=expiry_days
    )
    try:
        with sidecar() as stub:
            stub.GetStatus(admin.GetStatusRequest(), timeout=TIMEOUT)  # Finds a hung one sooner.
            found = list(stub.Diagnose(request, timeout=SURVEY_TIMEOUT).findings)
    except NoSidecar as error:
        severity = admin.Severity.SEVERITY_FAULT
        found = [
            admin.Finding(severity=severity, check="socket", cause=error.cause, remedy=error.remedy)
        ]
    rows = [render.as_dict(finding) for finding in found]
    rows.sort(key=lambda row: row["severity"] != "fault")
    faults = sum(row["severity"] == "fault" for row in rows)
    if as_json:
        render.print_json(rows)
    else:
        _print(rows, faults)
    sys.exit(1 if faults else 0)


def _print(rows: Sequence[Row], faults: int) -> None:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(render.cell(row["severity"], coloured=True), render.cell(row["cause"]))
        table.add_row(Text("  do:", "dim"), render.cell(row["remedy"]))
    if rows:
        render.show(table)
    render.show(
        Text(f"{faults} fault{'s' * (faults > 1)}") if faults else Text("no fault", "green")
    )
