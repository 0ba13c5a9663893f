"""Ordinary traffic with hang-ups, rolls and scaling, which must raise no fault and no alert.

Four real engines are behind both routers, and Prometheus has the shipped rules. It needs root.
"""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import click

from prefixes.workload import Words
from rig import model
from rig.fleet import Fleet
from rig.prometheus import Prometheus
from rig.rollout import Fed, deployment

EVENT_EVERY, LOOK_EVERY, HANG_UPS = 120, 5, 0.02


def chats(router, words, over):
    """Of any length. Some clients hang up before their answer, at any point of its way."""
    draw, counts, messages = random.Random(router.name), Counter(), []
    while not over.wait(draw.expovariate(2)):
        messages = messages if draw.random() < 0.7 and len(messages) < 8 else []
        text = words.text(draw.random(), draw.choice([5, 50, 300]))
        messages.append({"role": "user", "content": text})
        ask = {"messages": messages, "max_tokens": draw.choice([1, 8, 32]), "stream": True}
        if draw.random() < HANG_UPS:
            counts["hang-ups"] += 1
            with suppress(TimeoutError):
                router.post("chat/completions", timeout=draw.uniform(0.005, 0.1), **ask)
        else:
            counts["chat requests"] += 1
            router.post("chat/completions", **ask)
        messages.append({"role": "assistant", "content": "Yes."})
    return counts


def watch(node, prometheus, over):
    seen = Counter()
    while not over.wait(LOOK_EVERY):
        seen["looks"] += 1
        for said in *node.faults("--all").items(), *prometheus.all_firing():
            seen["alarms"] += 1
            click.echo(f"{time.strftime('%T')} {said}")
    return seen


@click.command(help=__doc__)
@click.option("--minutes", default=60.0, show_default=True)
def main(minutes):
    with Fleet() as scratch, deployment(Fed, model.write_model(scratch.folder)) as arm:
        arm.start()
        node, words, over = arm.nodes["routers"], Words(arm.model_dir), threading.Event()
        prometheus, counts = Prometheus(arm.fleet, node, patient=True), Counter()
        end, events = time.monotonic() + 60 * minutes, itertools.cycle([arm.roll, arm.add])
        with arm.loaded() as loads, ThreadPoolExecutor() as pool:
            jobs = [pool.submit(chats, router, words, over) for router in arm.routers]
            jobs.append(pool.submit(watch, node, prometheus, over))
            try:
                while (left := end - time.monotonic()) > EVENT_EVERY:
                    time.sleep(EVENT_EVERY)
                    (event := next(events))()
                    counts[f"{event.__name__}s"] += 1
                time.sleep(max(0, left))
            finally:
                over.set()
        counts = sum((job.result() for job in jobs), counts)
        for load in loads.values():
            counts.update({"completions": load.requests, "failures": len(load.failures)})
        counts["crashes"] = sum(row["event"] == "crashed" for row in node.tool("events", "--all"))
        click.echo(dict(counts))
        if counts["alarms"] or counts["failures"] or counts["crashes"]:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
