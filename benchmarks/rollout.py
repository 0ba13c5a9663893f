"""Rollouts and faults behind both routers: engines with feeds, and stock ones on static lists.

Two prefillers and two decoders are real `vllm serve` with a tiny model, and the failure policy
`fail`. They are behind both routers at once, and each router has two feeds. Each gets 2.5 streamed
requests a second, and does not retry. A request fails if it gets an error, is cut short, or is
silent for 20 s. Stock engines are stopped with `--shutdown-timeout 30`. It needs root.

The hang and the cut last under 10 s, so requests can wait them out.
"""

from pathlib import Path

import click

from rig import model
from rig.fleet import Fleet
from rig.rollout import Fed, Static, deployment
from versus import report

# A request that waits longer has failed.
PATIENCE = 20


def roll_new_weights(arm):
    arm.change_weights()
    return arm.roll()


EVENTS = {
    "An engine is added": Fed.add,
    "Sidecars are killed and frozen": Fed.lose_sidecars,
    "One of two feeds is killed": Fed.lose_feeds,
    "A decoder hangs": Static.hang,
    "A decoder's path to a prefiller is cut": Static.cut,
    "A prefiller is killed": Static.kill,
    "Each engine is restarted": Static.roll,
    "New weights are rolled out": roll_new_weights,
}
ONLY_WITH_FEEDS = Fed.add, Fed.lose_sidecars, Fed.lose_feeds


def measure(kind, model_dir):
    with deployment(kind, model_dir) as arm:
        arm.start()
        if kind is Fed:
            yield {"event": "The router restarts", "seconds": arm.restart_routers(), "load": {}}
        for name, event in EVENTS.items():
            if kind is Fed or event not in ONLY_WITH_FEEDS:
                with arm.loaded(PATIENCE) as loads:
                    seconds = event(arm)
                counts = {r: [len(load.failures), load.requests] for r, load in loads.items()}
                yield {"event": name, "seconds": seconds, "load": counts}


@click.command(help=__doc__)
@click.option("--arm", "arms", multiple=True, type=click.Choice(["KVLink", "stock"]))
@click.option("--out", default="bench-results", type=click.Path(file_okay=False, path_type=Path))
def main(arms, out):
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    with Fleet() as scratch:
        model_dir = model.write_model(scratch.folder)
        for arm in arms or ("KVLink", "stock"):
            for row in measure(Fed if arm == "KVLink" else Static, model_dir):
                rows.append({"arm": arm, **row})
                facts = [f"{r}: {bad} of {sent} failed" for r, (bad, sent) in row["load"].items()]
                facts += [f"{what}: {seconds:.2f} s" for what, seconds in row["seconds"].items()]
                click.echo(f"{arm:8}{row['event']:40}{'; '.join(facts)}")
    report.write_json(out / "rollout.json", {"rows": rows})


if __name__ == "__main__":
    main()
