"""`make bench-prefixes`. It ends with an error only if KV did not move; a miss is a result."""

import dataclasses
import functools
import os
from contextlib import ExitStack, nullcontext
from pathlib import Path

import click

from prefixes import crowd, first_token, lmcache_pair, no_help, spreading, traffic, workload
from prefixes.replicas import KVLINK, SHAPE, STOCK, Replicas
from rig import model
from rig.engines import OFFICIAL
from rig.fleet import Fleet, fork_server
from versus import report


@dataclasses.dataclass(frozen=True)
class Sizes:
    replicas: int = 4
    agents: int = 24
    requests: int = 600  # Of a workload or a trace.
    unshared: int = 320
    turns: int = 8
    tries: int = 6
    nodes: int = 32
    crowd: int = 1000
    seconds: float = 10


TOY = Sizes(2, agents=4, requests=24, unshared=8, turns=2, tries=2, nodes=3, crowd=80, seconds=1)


class Bench:
    """What the trials share. Engines start when a trial first needs them."""

    def __init__(self, stack, sizes, traces):
        self._stack, self.sizes, self.traces, self.notes = stack, sizes, traces, {}
        self.folder = stack.enter_context(Fleet()).folder

    @functools.cached_property
    def model_dir(self):
        return model.write_model(self.folder, shape=SHAPE)

    @functools.cached_property
    def words(self):
        return workload.Words(self.model_dir)

    @functools.cached_property
    def replicas(self):
        arms = [
            Replicas(self._stack.enter_context(Fleet()), name, self.model_dir, self.sizes.replicas)
            for name in (KVLINK, STOCK)
        ]
        for arm in arms:
            arm.make_ready()
        return arms

    @functools.cached_property
    def fork_server(self):
        return self._stack.enter_context(fork_server(OFFICIAL[-1]))

    def rival(self):
        if lmcache_pair.INSTALLED.is_dir() and os.geteuid() == 0:
            return lmcache_pair.lmcache_pair(self.model_dir)
        click.echo("LMCache needs root and .venv-lmcache, and is left out.", err=True)
        return nullcontext()


def agents(bench):
    sizes = bench.sizes
    lines = workload.agents(sizes.agents, sizes.requests // sizes.agents)
    yield from traffic.shared(bench, "seeded agents", lines)


def traces(bench):
    for name, lines in bench.traces:
        yield from traffic.shared(bench, name, lines)


TRIALS = {
    trial.__name__: trial
    for trial in (
        *(spreading.spreading, crowd.crowd, no_help.misses, no_help.holders, no_help.slow_link),
        *(first_token.fetches, agents, traffic.unshared, traces),
    )
}


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(TRIALS), help="Repeatable.")
@click.option(
    "--trace",
    "paths",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="In Mooncake's format, plain or .xz. Repeatable.",
)
@click.option("--requests", type=click.IntRange(Sizes.agents), help="Of a workload or a trace.")
@click.option("--toy", is_flag=True, help="Sizes too small to measure anything.")
@click.option("--out", default="bench-results", type=click.Path(file_okay=False, path_type=Path))
def main(only, paths, requests, toy, out):
    sizes, rows = TOY if toy else Sizes(), []
    sizes = dataclasses.replace(sizes, requests=requests or sizes.requests)
    names = [name for name in TRIALS if not only or name in only or (paths and name == "traces")]
    if "slow_link" in names and os.geteuid() != 0:
        click.echo("The slow link needs root, and is left out.", err=True)
        names.remove("slow_link")
    read = [(path.name, workload.read(path, sizes.requests)) for path in paths]
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        bench = Bench(stack, sizes, read)
        results = {"sizes": dataclasses.asdict(sizes), "rows": rows, "notes": bench.notes}
        stack.callback(report.write_json, out / "prefixes.json", results)  # Also if it breaks.
        click.echo(report.HEADER)
        for name in names:
            for row in TRIALS[name](bench):
                rows.append({"vllm": None, "delayed": False, **row.as_json()})
                click.echo(report.line(rows[-1]))
    for title, note in bench.notes.items():
        click.echo(f"{title}: {note}")


if __name__ == "__main__":
    main()
