"""`kvlink drain`."""

import sys
import time
from collections.abc import Callable

import click

from kvlink_proto.v1.admin_pb2 import DrainProgress, DrainRequest
from kvlink_proto.v1.admin_pb2_grpc import AdminServiceStub
from kvlink_sidecar.cli.connection import TIMEOUT
from kvlink_sidecar.cli.waiting import REATTACH, engine_argument, timeout_option, until
from kvlink_sidecar.text import printable

SECOND_THOUGHTS = 5.0


@click.command(short_help="Take an engine out of service, and wait until it can be stopped.")
@engine_argument
@click.option("--undo", is_flag=True, help="Put it back into service.")
@timeout_option
def drain(engine: str, undo: bool, timeout: float) -> None:
    """Take ENGINE, or each engine on this node, out of service, and wait until it can be stopped.

    That is when the routers have forgotten it, its requests have ended and its leases are gone.
    Only a `kvlink feed` can stop its traffic. With none, take it out of the router first.
    """
    watched = sys.stdin.isatty() and sys.stderr.isatty()
    pause = SECOND_THOUGHTS if watched and timeout > 2 * SECOND_THOUGHTS else 0
    until(Drain(engine, _notify, undo=undo, pause=pause).look, timeout)


class Drain:
    """One drain, over all its calls to the sidecar.

    `run` names the parent of an engine, which may be unknown because it is still starting. With
    `anywhere`, the engine's ranks are not its children.
    `pause` is the time that a person gets to act on the warning about a role's last engine.
    """

    def __init__(
        self,
        engine: str,
        notify: Callable[[str], None],
        *,
        undo: bool = False,
        run: str = "",
        anywhere: bool = False,
        pause: float = 0,
    ) -> None:
        self._engine, self._notify, self._undo = engine, notify, undo
        self._run, self._pause = run, pause
        self._anywhere = anywhere or not run
        self._warned = undo
        self._seen: set[str] = set()
        self._unfed: set[str] = set()
        # None while an engine's absence would be news.
        self._missing_since: float | None = None if run else float("-inf")

    def look(self, stub: AdminServiceStub) -> tuple[bool, str]:
        since, self._missing_since = self._missing_since, None  # It stays None if a call fails.
        request = DrainRequest(engine_id=self._engine, undo=self._undo, anywhere=self._anywhere)
        request.run = "" if self._anywhere else self._run
        if not self._warned:
            self._warn(stub, request)
        answer = stub.Drain(request, timeout=3 * TIMEOUT)
        if answer.failure:
            raise click.ClickException(printable(answer.failure))
        found = {progress.engine_id for progress in answer.engines}
        self._seen |= found
        if answer.silent:
            silent = sorted(answer.silent.items())
            return False, "; ".join(f"no answer from node {node}: {why}" for node, why in silent)
        if self._seen - found or not found:
            self._missing_since = since or time.monotonic()
            if time.monotonic() - self._missing_since < REATTACH:
                return False, "waiting for engines to attach, in case their sidecar has restarted"
        if not found:
            return True, self._nothing_found()
        for name in {p.engine_id for p in answer.engines if p.HasField("leases") and not p.fed}:
            if name not in self._unfed and not self._undo:
                self._unfed.add(name)
                self._notify(f"no feed answers for {name}, so this stops no traffic to it")
        verdicts = [self._verdict(progress) for progress in answer.engines]
        return all(done for done, _ in verdicts), "; ".join(text for _, text in verdicts)

    def _warn(self, stub: AdminServiceStub, request: DrainRequest) -> None:
        preview = DrainRequest(preview=True)
        preview.MergeFrom(request)
        last = stub.Drain(preview, timeout=3 * TIMEOUT).last
        self._warned = True
        for name, role in sorted(last.items()):
            self._notify(f"{name} is the last {role} of its model and pool, and requests may fail")
        if last and self._pause:
            self._notify(f"press Ctrl-C within {self._pause:g} s to leave it in service")
            time.sleep(self._pause)

    def _nothing_found(self) -> str:
        if not self._engine:
            return "no engine is on this node"
        if self._seen or self._run:
            return f"{self._engine} is not running"
        cause = f"this node's sidecar finds no engine {self._engine!r}: see `kvlink engines`"
        raise click.ClickException(printable(cause))

    def _verdict(self, progress: DrainProgress) -> tuple[bool, str]:
        name = progress.engine_id
        if progress.hung and self._run:
            return True, f"{name} hangs, so its requests would never end"
        if not progress.marked:
            return False, f"{name} has not taken the order yet"
        if self._undo:
            return True, f"{name} takes new links"
        if progress.waits_for:
            return False, f"{name} is draining, and waits for {progress.waits_for}"
        if not progress.HasField("leases"):
            return False, f"{name} is draining, with no word from its scheduler"
        if progress.leases:
            leases = f"{progress.leases} lease{'s' * (progress.leases > 1)}"
            return False, f"{name} is draining, with {leases} left"
        return True, f"{name} is drained"


def _notify(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
