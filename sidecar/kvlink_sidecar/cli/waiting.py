"""`kvlink wait` and `kvlink drain`. Each ends with status 0, or with 1 when its time is up."""

import sys
import time
from collections import Counter
from collections.abc import Callable

import click
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from kvlink_proto import typed
from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import TIMEOUT, NoSidecar, complete_engine, sidecar
from kvlink_sidecar.core.directory import whole_id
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


engine_argument = click.argument("engine", default="", shell_complete=complete_engine)
timeout_option = click.option(
    "--timeout",
    metavar="DURATION",
    default="5m",
    callback=_seconds,
    show_default=True,
    help="At 0 it looks once.",
)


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
    """Wait until ENGINE, or each engine on this node, is ready and has links, all of them ready."""

    def look(stub: AdminServiceStub) -> tuple[bool, str]:
        node = stub.GetStatus(admin.GetStatusRequest(), timeout=TIMEOUT).node
        listed = stub.ListEngines(admin.ListEnginesRequest(), timeout=TIMEOUT).engines
        states: dict[str, set[str]] = {}
        for row in map(render.as_dict, listed):
            named = engine in (row["engine_id"], whole_id(row["engine_id"]))
            if named if engine else node in row["nodes"]:
                states.setdefault(row["engine_id"], set()).add(row["state"])
        if not states:
            text = f"no engine {engine!r} is known" if engine else "no engine is on this node"
            return False, text
        verdicts = [_linked(stub, id_, of_lives, at_least) for id_, of_lives in states.items()]
        return all(done for done, _ in verdicts), "; ".join(text for _, text in verdicts)

    _until(look, timeout)


def _linked(
    stub: AdminServiceStub, engine: str, states: set[str], at_least: int | None
) -> tuple[bool, str]:
    if "ready" not in states:
        return False, f"{engine} is {min(states)}"
    request = admin.ListLinksRequest(all=True, engine_id=engine)
    listing = stub.ListLinks(request, timeout=TIMEOUT)
    counts = Counter(sorted(render.as_dict(link)["state"] for link in listing.links))
    text = f"{engine}'s links: {render.counts(counts)}"
    if listing.silent:
        text += f" (no answer from {', '.join(sorted(listing.silent))})"
    if at_least is not None:
        return counts["ready"] >= at_least, text
    # An incompatible pair will never be ready, and a closing link is on its way out.
    return counts.keys() - {"incompatible", "closing"} == {"ready"}, text


@click.command(short_help="Take an engine out of service, and wait until it can be stopped.")
@engine_argument
@click.option("--undo", is_flag=True, help="Put it back into service.")
@timeout_option
def drain(engine: str, undo: bool, timeout: float) -> None:
    """Take ENGINE, or each engine on this node, out of service, and wait until it can be stopped.

    That is when the routers have forgotten it, its requests have ended and its leases are gone.
    Only a `kvlink feed` can stop its traffic. With none, take it out of the router first.
    """
    seen: set[str] = set()
    unfed: set[str] = set()
    answering_since: float | None = float("-inf")

    def look(stub: AdminServiceStub) -> tuple[bool, str]:
        nonlocal answering_since
        since, answering_since = answering_since, None  # It stays None if the call fails.
        request = admin.DrainRequest(engine_id=engine, undo=undo)
        engines = stub.Drain(request, timeout=2 * TIMEOUT).engines
        answering_since = since or time.monotonic()
        here = {progress.engine_id for progress in engines}
        if (seen - here or not here) and time.monotonic() - answering_since < REATTACH:
            return False, "the sidecar is back, and waits for its engines"
        if engine and not here and not seen:
            cause = f"engine {engine!r} has no process on this node: see `kvlink engines`"
            raise click.ClickException(printable(cause))
        seen.update(here)
        for name in {p.engine_id for p in engines if p.HasField("leases") and not p.fed} - unfed:
            if not undo:
                unfed.add(name)
                notice = f"no feed answers for {name}, so this stops no traffic to it"
                print(printable(notice), file=sys.stderr, flush=True)
        verdicts = [_drained(progress, undo) for progress in engines]
        text = "; ".join(text for _, text in verdicts) or "no engine is on this node"
        return all(done for done, _ in verdicts), text

    _until(look, timeout)


def _drained(progress: admin.DrainProgress, undo: bool) -> tuple[bool, str]:
    name = progress.engine_id
    if not progress.marked:
        return False, f"{name} has not taken the order yet"
    if undo:
        return True, f"{name} takes new links"
    if progress.waits_for:
        return False, f"{name} is draining, and waits for {progress.waits_for}"
    if not progress.HasField("leases"):
        return False, f"{name} is draining, with no word from its scheduler"
    if progress.leases:
        leases = f"{progress.leases} lease{'s' * (progress.leases > 1)}"
        return False, f"{name} is draining, with {leases} left"
    return True, f"{name} is drained"


def _until(look: Look, timeout: float) -> None:
    """On a terminal one line is redrawn. Elsewhere each change gets a line."""
    deadline, shown, terminal = time.monotonic() + timeout, "", sys.stdout.isatty()
    spinner = Spinner("dots")
    live = Live(spinner, console=render.console(), transient=True)
    try:
        while True:
            try:
                with sidecar() as stub:
                    done, text = look(stub)
            except NoSidecar as error:
                done, text = False, error.message
            text = printable(text)
            if done or time.monotonic() >= deadline:
                break
            if terminal:
                spinner.update(text=Text(text))
                live.start()
            elif text != shown:
                print(shown := text, flush=True)
            time.sleep(POLL)
    finally:
        live.stop()
    if not done:
        raise click.ClickException(f"not within {timeout:g} s: {text}")
    print(text)
