"""`kvlink engines`: a table for each model, pool and set of weights."""

import sys
from collections import defaultdict
from collections.abc import Sequence

import click
from rich.console import Group, RenderableType
from rich.text import Text

from kvlink_proto.v1.admin_pb2 import ListEnginesRequest
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import TIMEOUT, json_option, sidecar
from kvlink_sidecar.cli.render import Row

PIPE_WIDTH = 100
_COLUMNS = "engine_id", "role", "state", "nodes", "address", "offered"
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}  # As `kvlink run` takes them.
_SHARED = "served_model", "pool", "weights"


@click.command()
@json_option
def engines(as_json: bool) -> None:
    """The cluster's engines."""
    with sidecar() as stub:
        listed = stub.ListEngines(ListEnginesRequest(offers=True), timeout=TIMEOUT).engines
    rows = [render.as_dict(engine) for engine in listed]
    if as_json:
        render.print_json(rows)
    else:
        width = render.console().width if sys.stdout.isatty() else PIPE_WIDTH
        render.show(draw(rows, width), width)


def draw(rows: Sequence[Row], width: int) -> RenderableType:
    """What engines share goes above their table, and the reasons below it, to keep it narrow."""
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    notes: dict[str, int] = {}
    for row in rows:
        offered = "yes"
        if not row["offered"]:
            offered = f"no ({notes.setdefault(row['reason'], len(notes) + 1)})"
        role = _ROLES.get(row["role"], row["role"])
        shown = {"role": role, "address": row["http_address"] or "-", "offered": offered}
        groups[tuple(row[key] for key in _SHARED)].append({**row, **shown})
    parts: list[RenderableType] = []
    for shared, members in sorted(groups.items()) or [((), [])]:
        parts += [Text()] * bool(parts)
        for key, value in zip(_SHARED, shared, strict=False):
            parts += [Text(f"{key:<14}", "bold") + render.cell(value)] * bool(value)
        parts.append(table := render.table(members, _COLUMNS))
        for name, column in zip(_COLUMNS, table.columns, strict=True):
            longest = max((render.cell(row[name]).cell_len for row in members), default=0)
            # People copy ids, so the list of nodes is the first to wrap.
            column.no_wrap = name != "nodes" and longest <= width // 2
    parts += [Text()] * bool(notes)
    return Group(*parts, *(render.cell(f"({number}) {why}") for why, number in notes.items()))
