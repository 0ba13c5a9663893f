"""`make bench`. It ends with an error only if KV did not move; a missed target is a result."""

import dataclasses
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from rig.engines import CPU_BUILD, OFFICIAL
from rig.fleet import fork_server
from versus import (
    arms,
    busy,
    delay,
    fan_in,
    fan_out,
    growth,
    pair,
    push,
    report,
    sidecar_alone,
    tenfold,
    upkeep,
    warm,
)
from versus.sizes import FULL, TOY

ON_ANY_NETWORK = [busy.busy, warm.warm, fan_in.fan_in, fan_out.fan_out]
ON_LOOPBACK = [push.queues, warm.bursts, upkeep.upkeep, pair.idle, growth.real_fleets]
WITHOUT_VLLM = [
    *(sidecar_alone.lookups, sidecar_alone.completions, growth.stand_in_fleets),
    *(tenfold.engines, tenfold.leases, tenfold.members, tenfold.stuck_worker),
]
TRIALS = [trial.__name__ for trial in (push.push, *ON_ANY_NETWORK, *ON_LOOPBACK, *WITHOUT_VLLM)]


class Bench:
    """Where a trial runs."""

    def __init__(self, sizes, server=None, places=(None, None)):
        self.sizes, self._server, self._places = sizes, server, places
        self.delayed, self.round_trips = any(places), delay.round_trips(places)

    def arm(self, kind):
        return arms.arm(kind, self._server, self._places)

    def run(self, trials):
        release = self._server and self._server.release.removesuffix(".0")
        for trial in trials:
            for row in trial(self):
                yield {"vllm": release, "delayed": self.delayed, **row.as_json()}


def measure(sizes, servers, names=TRIALS, delayed=True):
    """Yields the rows. The delayed link is tried once, on the last release."""

    def chosen(trials):
        return [trial for trial in trials if trial.__name__ in names]

    for server in servers:
        yield from Bench(sizes, server).run(chosen(ON_ANY_NETWORK + ON_LOOPBACK))
    if delayed and chosen(ON_ANY_NETWORK):
        with tempfile.TemporaryDirectory() as folder, delay.delayed_link(folder) as places:
            yield from Bench(sizes.shortened(), servers[-1], places).run(chosen(ON_ANY_NETWORK))
    if delayed and chosen([push.push]):
        with (
            tempfile.TemporaryDirectory() as folder,
            delay.delayed_link(folder, push.BYTES_PER_SECOND) as places,
        ):
            yield from Bench(sizes, servers[-1], places).run([push.push])
    yield from Bench(sizes).run(chosen(WITHOUT_VLLM))


def write(folder, sizes, rows):
    folder.mkdir(parents=True, exist_ok=True)
    report.write_json(folder / "versus.json", {"sizes": dataclasses.asdict(sizes), "rows": rows})
    report.write_chart(folder / "versus.svg", rows)


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(TRIALS), help="Repeatable.")
@click.option("--release", multiple=True, type=click.Choice([*OFFICIAL, CPU_BUILD]))
@click.option("--toy", is_flag=True, help="Sizes too small to measure anything.")
@click.option("--pairs", type=click.IntRange(1), help="New pairs of engines for each arm.")
@click.option("--out", default="bench-results", type=click.Path(file_okay=False, path_type=Path))
def main(only, release, toy, pairs, out):
    sizes, names, rows = TOY if toy else FULL, only or TRIALS, []
    if pairs:
        sizes = dataclasses.replace(sizes, pairs=pairs, push_pairs=pairs)
    if not (delayed := os.geteuid() == 0):
        click.echo("The delayed link needs root, and is left out.", err=True)
    with ExitStack() as stack:
        needs_vllm = set(names) - {trial.__name__ for trial in WITHOUT_VLLM}
        releases = release or OFFICIAL[-1:] if needs_vllm else ()
        servers = [stack.enter_context(fork_server(name)) for name in releases]
        stack.callback(write, out, sizes, rows)  # Also what a broken or interrupted run has.
        click.echo(report.HEADER)
        for row in measure(sizes, servers, names, delayed):
            rows.append(row)
            click.echo(report.line(row))
    click.echo(f"Wrote {out}/versus.json and its chart.", err=True)


if __name__ == "__main__":
    main()
