"""Prints what the sidecar answered, as JSON or for people."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, cast

import click
from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from kvlink_proto import word
from kvlink_sidecar.text import printable, rate

COLOURS = {
    **dict.fromkeys(("alive", "ready", "published", "ok", "read"), "green"),
    **dict.fromkeys(("suspect", "starting", "connecting", "draining", "stalled"), "yellow"),
    **dict.fromkeys(("advice", "stale", "refused", "slow", "expired", "unfetched"), "yellow"),
    **dict.fromkeys(("dead", "unreachable", "failed", "incompatible", "fault"), "red"),
}
_UNWRAPPED = 10_000
_ANY_ENDS = {"decoder": "reader", "prefiller": "holder"}  # A link for prefixes joins any roles.

Row = Mapping[str, Any]


def as_dict(message: Message) -> dict[str, Any]:
    """Every field, also those at their default, with enums as plain words."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.containing_oneof is not None and not message.HasField(field.name):
            value = None
        elif field.enum_type is not None:
            value = word(cast(EnumDescriptor, field.enum_type), value)
        elif isinstance(value, Mapping):
            value = dict(sorted(value.items()))
        elif not isinstance(value, str | int | float):
            value = [as_dict(item) if isinstance(item, Message) else item for item in value]
        fields[field.name] = value
    return fields


def with_bandwidth(link: Row) -> Row:
    known = link["bytes_per_second"]
    return {**link, "bandwidth": rate(known) if known else "-"}


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def name_silent(nodes: Mapping[str, str], as_json: bool) -> None:
    for node, why in sorted(nodes.items()):
        click.echo(printable(f"no answer from node {node}: {why}"), err=as_json)


def table(rows: Sequence[Row], columns: Sequence[str]) -> Table:
    drawn = Table(box=None, pad_edge=False, header_style="bold")
    headings = _ANY_ENDS if any(row.get("for_prefixes") for row in rows) else {}
    for column in columns:
        drawn.add_column(headings.get(column, column).upper(), overflow="fold")
    for row in rows:
        drawn.add_row(*(cell(row[column], coloured=column == "state") for column in columns))
    return drawn


def cell(value: object, coloured: bool = False) -> Text:
    if isinstance(value, bool):
        value = "yes" if value else "no"
    text = printable(", ".join(value) if isinstance(value, list) else str(value))
    return Text(text, COLOURS.get(text, "") if coloured else "")


def counts(by_state: Mapping[str, int]) -> Text:
    parts = [Text(f"{n} {printable(s)}", COLOURS.get(s, "")) for s, n in by_state.items() if n]
    return Text(", ").join(parts) if parts else Text("none")


def console() -> Console:
    """In a pipe it neither wraps nor styles. Under NO_COLOR it does not style."""
    terminal = sys.stdout.isatty()
    plain = not terminal or bool(os.environ.get("NO_COLOR"))
    return Console(
        width=None if terminal else _UNWRAPPED,
        force_terminal=terminal,
        color_system=None if plain else "auto",
    )


def show(drawn: RenderableType, width: int | None = None) -> None:
    with (screen := console()).capture() as captured:
        screen.print(drawn, width=width)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
