"""`kvlink status`: a node on one screen."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Sequence

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import TIMEOUT, NoSidecar, json_option, sidecar
from kvlink_sidecar.cli.render import Row
from kvlink_sidecar.text import printable

REFRESH = 1.0
# With these the screen has at most 24 lines.
MAX_ENGINES, MAX_LINKS = 4, 2
_SOURCES = {"cache": "cached here", "peer": "from peers", "computed": "computed"}


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Redraw each second, until Ctrl-C.")
@json_option
def status(watch: bool, as_json: bool) -> None:
    """This node at a glance."""
    if not watch:
        _print(as_json)
        return
    with contextlib.suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            _watch_in_place()
        while True:
            try:
                _print(as_json)
            except NoSidecar as error:
                error.show()
            print(flush=True)
            time.sleep(REFRESH)


def _print(as_json: bool) -> None:
    if as_json:
        with sidecar() as stub:
            answer = stub.GetStatus(admin.GetStatusRequest(), timeout=TIMEOUT)
        render.print_json(render.as_dict(answer))
    else:
        render.show(_screen())


def _watch_in_place() -> None:
    with Live(console=render.console(), screen=True, auto_refresh=False) as live:
        while True:
            try:
                live.update(_screen(), refresh=True)
            except NoSidecar as error:
                live.update(Text(error.message, "red"), refresh=True)
            time.sleep(REFRESH)


def _screen() -> RenderableType:
    with sidecar() as stub:
        about = render.as_dict(stub.GetStatus(admin.GetStatusRequest(), timeout=TIMEOUT))
        engines = stub.ListEngines(admin.ListEnginesRequest(), timeout=TIMEOUT).engines
        links = stub.ListLinks(admin.ListLinksRequest(), timeout=TIMEOUT).links
    here = [render.as_dict(engine) for engine in engines if about["node"] in engine.nodes]
    return draw(about, here, [render.as_dict(link) for link in links])


def draw(about: Row, engines: Sequence[Row], links: Sequence[Row]) -> RenderableType:
    head = Table(box=None, pad_edge=False, show_header=False)
    head.add_column(style="bold", no_wrap=True)
    joining = "" if about["joined"] else ", joining"
    security = "mutual TLS" if about["tls"] else "plaintext"
    identity = f"{about['node']} in cluster {about['cluster']}{joining}, KVLink {about['version']}"
    head.add_row("node", render.cell(identity))
    head.add_row("address", render.cell(f"{about['address']} ({security})"))
    head.add_row("metrics", render.cell(f"http://{about['metrics_address']}/metrics"))
    for listing in ("nodes", "engines", "agents", "links", "leases", "reads", "releases"):
        head.add_row(listing, render.counts(about[listing]))
    head.add_row("prompts", _prompts(about["prompt_tokens"]))
    head.add_row("feeds", _feeds(about))

    ready = Counter(link["decoder"] for link in links if link["state"] == "ready")
    total = Counter(link["decoder"] for link in links)
    rows = [
        {**row, "links": f"{ready[id_]} of {total[id_]}" if total[id_ := row["engine_id"]] else "-"}
        for row in engines
    ]
    unready = [link for link in links if link["state"] != "ready"]
    return Group(
        head,
        *_excerpt(
            rows, ("engine_id", "role", "state", "links", "served_model"), MAX_ENGINES, "engines"
        ),
        *_excerpt(unready, ("decoder", "prefiller", "state", "reason"), MAX_LINKS, "links"),
    )


def _prompts(tokens: Row) -> str:
    if not (total := sum(tokens.values())):
        return "none"
    shares = (f"{tokens.get(source, 0) / total:.0%} {words}" for source, words in _SOURCES.items())
    return f"{total:,} tokens: {', '.join(shares)}"


def _feeds(about: Row) -> Text:
    """One line. The feeds with a fault come first, as the end may be cut off."""
    parts = []
    for feed in sorted(about["feeds"], key=lambda feed: not feed["faults"]):
        offered = ", ".join(f"{count} {role}".strip() for role, count in feed["offered"].items())
        left_out = f", {feed['left_out']} left out" * bool(feed["left_out"])
        parts.append(render.cell(f"{feed['router']}: {offered or 'none'} offered{left_out}"))
        if feed["faults"]:
            parts[-1].append(printable(f" ({feed['faults'][0]})"), "red")
    if others := [name for name in about["feed_nodes"] if name != about["node"]]:
        parts.append(render.cell(f"on node {', '.join(others)}"))
    line = Text("; ").join(parts) if parts else Text("none")
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _excerpt(
    rows: Sequence[Row], columns: Sequence[str], limit: int, command: str
) -> list[RenderableType]:
    if not rows:
        return []
    table = render.table(rows[:limit], columns)
    for column in table.columns:
        column.no_wrap, column.overflow = True, "ellipsis"
    spare = render.console().width - sum(
        max(len(name), *(render.cell(row[name]).cell_len for row in rows[:limit])) + 2
        for name in columns[:-1]
    )
    table.columns[-1].max_width = max(spare, 10)  # The long one gives way first.
    more = [Text(f"and {len(rows) - limit} more: see `kvlink {command}`")] * (len(rows) > limit)
    return [Text(), table, *more]
