"""`kvlink wait`, and the waiting that other commands share with it."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from kvlink_proto import typed, whole_id
from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_proto.v1.engine_pb2 import LINK_STATE_CONNECTING
from kvlink_proto.v1.record_pb2 import ROLE_REPLICA
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import (
    TIMEOUT,
    NoSidecar,
    complete_engine,
    sidecar_at,
    socket_path,
)
from kvlink_sidecar.text import printable

POLL = 0.25
LONGEST_TIMEOUT = 7 * 86400.0
# After a sidecar's restart, engines need a moment to attach. Until then they seem to be gone.
REATTACH = 3.0

# Looks once, and returns whether the wait is over, and how things stand.
Look = Callable[[AdminServiceStub], tuple[bool, str]]


def _seconds(_: click.Context, __: click.Parameter, value: str) -> float:
    try:
        return typed.duration(value, LONGEST_TIMEOUT)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def duration_option(flag: str, text: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        flag, metavar="DURATION", default="5m", callback=_seconds, show_default=True, help=text
    )


engine_argument = click.argument("engine", default="", shell_complete=complete_engine)
timeout_option = duration_option("--timeout", "At 0 it looks once.")


@click.command(short_help="Wait until an engine's links are ready.")
@engine_argument
@click.option(
    "--at-least",
    type=click.IntRange(0),
    metavar="N",
    help="Return as soon as N links are ready, whatever the others are.",
)
@timeout_option
def wait(engine: str, at_least: int | None, timeout: float) -> None:
    """Wait until ENGINE, or each engine on this node, is ready and has links, all of them ready.

    A replica needs no links, so for one it waits only until each has been tried.
    """

    def look(stub: AdminServiceStub) -> tuple[bool, str]:
        node = stub.GetStatus(admin.GetStatusRequest(), timeout=TIMEOUT).node
        listing = stub.ListEngines(admin.ListEnginesRequest(), timeout=TIMEOUT)
        states = engines_named(listing, engine, node)
        if not states:
            text = f"no engine {engine!r} is known" if engine else "no engine is on this node"
            return False, text
        verdicts = [
            _linked(stub, id_, of_lives, at_least, id_ in replicas(listing))
            for id_, of_lives in states.items()
        ]
        return all(done for done, _ in verdicts), "; ".join(text for _, text in verdicts)

    until(look, timeout)


def engines_named(
    listing: admin.ListEnginesResponse, engine: str, node: str
) -> dict[str, set[str]]:
    """By id, the states of the lives of an engine's ranks. With no name, of a node's engines."""
    states: dict[str, set[str]] = {}
    for row in map(render.as_dict, listing.engines):
        named = engine in (row["engine_id"], whole_id(row["engine_id"]))
        if named if engine else node in row["nodes"]:
            states.setdefault(row["engine_id"], set()).add(row["state"])
    return states


def replicas(listing: admin.ListEnginesResponse) -> set[str]:
    return {row.engine_id for row in listing.engines if row.role == ROLE_REPLICA}


def _linked(
    stub: AdminServiceStub, engine: str, states: set[str], at_least: int | None, replica: bool
) -> tuple[bool, str]:
    if "ready" not in states:
        return False, f"{engine} is {min(states)}"
    request = admin.ListLinksRequest(all=True, engine_id=engine)
    listing = stub.ListLinks(request, timeout=TIMEOUT)
    links = [link for link in listing.links if replica or not link.for_prefixes]
    counts = Counter(sorted(render.as_dict(link)["state"] for link in links))
    text = f"{engine}'s links: {render.counts(counts)}"
    if listing.silent:
        text += f" (no answer from {', '.join(sorted(listing.silent))})"
    if at_least is not None:
        return counts["ready"] >= at_least, text
    if replica:
        return not any(x.state == LINK_STATE_CONNECTING and not x.cause for x in links), text
    # An incompatible pair will never be ready, and a closing link is on its way out.
    return counts.keys() - {"incompatible", "closing"} == {"ready"}, text


def looks(path: str, look: Look, timeout: float) -> Iterator[tuple[bool, str]]:
    """Gives each change, until the wait is over or the time is up. It outlasts the sidecar."""
    deadline, before = time.monotonic() + timeout, None
    while True:
        try:
            with sidecar_at(path) as stub:
                done, text = look(stub)
        except NoSidecar as error:
            done, text = False, error.message
        if (done, text) != before:
            yield done, printable(text)
        if done or time.monotonic() >= deadline:
            return
        before = done, text
        time.sleep(POLL)


def until(look: Look, timeout: float) -> None:
    """On a terminal one line is redrawn. Elsewhere each change gets a line."""
    spinner = Spinner("dots")
    live = Live(spinner, console=render.console(), transient=True)
    try:
        for done, text in looks(socket_path(), look, timeout):
            if done or not timeout:
                break
            if sys.stdout.isatty():
                spinner.update(text=Text(text))
                live.start()
            else:
                print(text, flush=True)
    finally:
        live.stop()
    if not done:
        raise click.ClickException(f"not within {timeout:g} s: {text}")
    print(text)
