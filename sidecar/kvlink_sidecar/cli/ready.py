"""`kvlink ready`."""

import time
from collections.abc import Iterator

import click

from kvlink_proto.v1 import admin_pb2 as admin
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_proto.v1.engine_pb2 import LINK_STATE_CLOSING, LINK_STATE_CONNECTING, LINK_STATE_READY
from kvlink_proto.v1.record_pb2 import HALT_SHUTTING_DOWN
from kvlink_sidecar.cli import render
from kvlink_sidecar.cli.connection import NoSidecar, sidecar
from kvlink_sidecar.cli.waiting import POLL, REATTACH, engine_argument, engines_named, replicas
from kvlink_sidecar.text import printable

# A probe that overruns its own timeout has failed, so all calls together get this long.
PATIENCE = 6.0


@click.command(short_help="Exit with 0 if an engine should get traffic.")
@engine_argument
def ready(engine: str) -> None:
    """Exit with 0 if ENGINE, or each engine on this node, should get traffic: a readiness probe.

    It also does while the sidecar is away, since engines serve without it.
    """
    try:
        with sidecar() as stub:
            objections = list(_objections(stub, engine, time.monotonic()))
    except NoSidecar as error:
        if not error.may_return:
            raise
        click.echo(printable(f"taken to be ready, since {error.cause}"))
        return
    if objections:
        raise click.ClickException(printable("; ".join(objections)))
    click.echo("ready")


def _objections(stub: AdminServiceStub, engine: str, started: float) -> Iterator[str]:
    def left() -> float:
        return started + PATIENCE - time.monotonic()

    def links(engine_id: str) -> admin.ListLinksResponse:
        """Those that requests depend on."""
        request = admin.ListLinksRequest(all=True, engine_id=engine_id)
        found = stub.ListLinks(request, timeout=left())
        needed = (link for link in found.links if not link.for_prefixes)
        return admin.ListLinksResponse(links=needed, silent=found.silent)

    node = stub.GetStatus(admin.GetStatusRequest(), timeout=left()).node
    while True:  # A sidecar that has just restarted does not know its engines yet.
        listing = stub.ListEngines(admin.ListEnginesRequest(), timeout=left())
        engines = engines_named(listing, engine, node)
        attached = engines and all("starting" not in states for states in engines.values())
        if attached or time.monotonic() - started > REATTACH / 2:
            break
        time.sleep(POLL)
    if not engines:
        yield f"no engine {engine!r} is known" if engine else "no engine is on this node"
    for name, states in engines.items():
        # An unreachable life is either an earlier one, or one whose other sidecar is away.
        if "ready" not in states and states != {"unreachable"}:
            yield f"{name} is {min(states)}"
        elif halt := listing.halted.get(name):
            yield f"{name} is {'shutting down' if halt == HALT_SHUTTING_DOWN else 'paused'}"
        elif name in listing.hung:
            yield f"{name} hangs: {listing.hung[name]}"
        elif name not in replicas(listing) and (broken := _all_broken(links(name))):
            # If its peers have no better link, the fault may be theirs, and no engine is a cure.
            decoders, prefillers = {b.decoder for b in broken}, {b.prefiller for b in broken}
            working = (link for link in links("").links if link.state == LINK_STATE_READY)
            if any(link.decoder in decoders or link.prefiller in prefillers for link in working):
                state = render.as_dict(broken[0])["state"]
                yield f"none of {name}'s links works; one is {state}: {broken[0].reason}"


def _all_broken(listing: admin.ListLinksResponse) -> list[admin.LinkInfo]:
    """Empty if any link works, or may."""
    links = [link for link in listing.links if link.state != LINK_STATE_CLOSING]
    first_try = any(link.state == LINK_STATE_CONNECTING and not link.cause for link in links)
    works = any(link.state == LINK_STATE_READY for link in links)
    return [] if works or first_try or listing.silent else links
