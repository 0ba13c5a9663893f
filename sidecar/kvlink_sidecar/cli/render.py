"""Prints what the sidecar answered, as JSON or for people."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, cast

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvlink_proto import word
from kvlink_sidecar.text import printable

_COLOURS = {
    **dict.fromkeys(("alive", "ready", "published"), "green"),
    **dict.fromkeys(("suspect", "starting", "connecting", "draining", "stalled"), "yellow"),
    **dict.fromkeys(("dead", "unreachable", "failed", "incompatible"), "red"),
}
_UNWRAPPED = 10_000


def as_dict(message: Message) -> dict[str, Any]:
    """Every field, also those at their default, with enums as plain words."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.enum_type is not None:
            value = word(cast(EnumDescriptor, field.enum_type), value)
        elif isinstance(value, Mapping):
            value = dict(sorted(value.items()))
        elif not isinstance(value, str | int | float):
            value = list(value)
        fields[field.name] = value
    return fields


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column.upper(), overflow="fold")
    for row in rows:
        table.add_row(*(_cell(row[column], coloured=column == "state") for column in columns))
    _print(table)


def print_status(status: Mapping[str, Any]) -> None:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(style="bold")
    joining = "" if status["joined"] else ", joining"
    security = "mutual TLS" if status["tls"] else "plaintext"
    table.add_row("node", _cell(f"{status['node']} in cluster {status['cluster']}{joining}"))
    table.add_row("version", _cell(status["version"]))
    table.add_row("address", _cell(f"{status['address']} ({security})"))
    table.add_row("metrics", _cell(f"http://{status['metrics_address']}/metrics"))
    for listing, counts in status.items():
        if isinstance(counts, Mapping):
            parts = [
                Text(f"{count} {printable(state)}", _COLOURS.get(state, ""))
                for state, count in counts.items()
                if count
            ]
            table.add_row(listing, Text(", ").join(parts) if parts else "none")
    _print(table)


def _cell(value: object, coloured: bool = False) -> Text:
    text = printable(", ".join(value) if isinstance(value, list) else str(value))
    return Text(text, _COLOURS.get(text, "") if coloured else "")


def _print(table: Table) -> None:
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())
