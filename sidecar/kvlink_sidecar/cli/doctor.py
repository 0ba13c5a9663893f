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
from kvlink_sidecar.doctor.findings import fault


@click.command()
@click.argument("decoder", required=False, shell_complete=complete_engine)
@click.argument("prefiller", required=False, shell_complete=complete_engine)
@click.option("--all", "everywhere", is_flag=True, help="Check every node.")
@click.option(
    "--expiry-days",
    type=click.IntRange(0, 36500),
    default=7,
    show_default=True,
    help="A certificate that expires sooner is a fault.",
)
@json_option
def doctor(
    decoder: str | None, prefiller: str | None, everywhere: bool, expiry_days: int, as_json: bool
) -> None:
    """Check this node, every node, or one pair. A fault gives exit status 1."""
    if everywhere and decoder:
        raise click.UsageError("give --all or a pair, not both")
    if bool(decoder) != bool(prefiller):
        raise click.UsageError("name both a decoder and a prefiller, or neither")
    request = admin.DiagnoseRequest(
        decoder=decoder or "", prefiller=prefiller or "", expiry_days=expiry_days, all=everywhere
    )
    try:
        with sidecar() as stub:
            stub.GetStatus(admin.GetStatusRequest(), timeout=TIMEOUT)  # Finds a hung one sooner.
            answer = stub.Diagnose(request, timeout=SURVEY_TIMEOUT * (4 if everywhere else 1))
        found = list(answer.findings)
    except NoSidecar as error:
        found = [fault("socket", error.cause, error.remedy)]
    rows = [render.as_dict(finding) for finding in found]
    rows.sort(key=lambda row: row["severity"] != "fault")
    faults = sum(row["severity"] == "fault" for row in rows)
    if as_json:
        render.print_json(rows)
    else:
        _print(rows, faults, everywhere)
    sys.exit(1 if faults else 0)


def _print(rows: Sequence[Row], faults: int, everywhere: bool) -> None:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        cause = f"on {row['node']}: " * (everywhere and bool(row["node"])) + row["cause"]
        table.add_row(render.cell(row["severity"], coloured=True), render.cell(cause))
        table.add_row(Text("  do:", "dim"), render.cell(row["remedy"]))
    if rows:
        render.show(table)
    render.show(
        Text(f"{faults} fault{'s' * (faults > 1)}") if faults else Text("no fault", "green")
    )
