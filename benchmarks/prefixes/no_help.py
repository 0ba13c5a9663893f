"""What sharing costs where it cannot help, on weightless engines whose steps are sleeps."""

import signal
import time
from collections import defaultdict
from contextlib import contextmanager

import numpy as np

from prefixes.replicas import SETTLE, start_nodes, wait_linked
from rig.fleet import Fleet
from rig.waiting import wait_for
from versus import delay, geometry
from versus.arms import in_turns, new_seed
from versus.rows import Row, Target, within

KIND = "prefixes.timed:Engine"
TOKENS = 4096
PREFILL = 150e-6  # Seconds for a token. Loopback carries one's 16 kB in about a fifteenth of that.
SLOW_LINK = 25e6  # Bytes a second, at which it takes four times as long as the prefill.
LONG_STEP = 2


def adds(seconds, text):
    return Target(f"adds {text}", lambda control: control + seconds)


@contextmanager
def replicas(bench, places=(None, None), prefill=PREFILL):
    with Fleet(bench.fork_server) as fleet:
        model_dir = geometry.write_config(fleet.folder / "model")
        nodes, engines = start_nodes(fleet, places), []
        for node, place in zip(nodes, places, strict=True):
            fleet.place, fleet.devices = place, "eth0" if place else "lo"
            engines.append(fleet.replica(node, node.name, kind=KIND, model_dir=model_dir))
            engines[-1].pace_prefill(prefill)
            engines[-1].answer(new_seed(), TOKENS)
        wait_linked(nodes)
        yield fleet, engines


def cached_on(holder):
    holder.answer(seed := new_seed(), TOKENS)
    time.sleep(SETTLE)
    return seed


def fetch_until_whole(holder, reader):
    """A link is first tried with a part, and rests after a failure."""
    wait_for(
        lambda: reader.answer(cached_on(holder), TOKENS)[1] <= geometry.BLOCK_TOKENS, "a fetch"
    )


def misses(bench):
    """Steps take no time here, so all of a request's time is vLLM's and ours."""
    with replicas(bench, [None] * 4, prefill=0) as (fleet, (ours, *_)):
        inert = {"module": "prefixes.timed", "connector": "Inert"}
        model_dir = fleet.folder / "model"
        stock = fleet.engine("stock", "kv_both", "", extra=inert, kind=KIND, model_dir=model_dir)
        for tokens in 512, TOKENS, 16_384:
            times = defaultdict(list)
            for engine in in_turns([ours, stock], 20 * bench.sizes.tries):
                times[engine].append(engine.answer(new_seed(), tokens)[0])
                time.sleep(0.005)
            yield Row(
                *(
                    "A request that no peer can help",
                    times[ours],
                    "an inert connector",
                    times[stock],
                ),
                adds(0.001, "under 1 ms"),
                case=f"{tokens:,} tokens, weightless",
            )


def holders(bench):
    idle, busy, frozen, computed = [], [], [], []
    with replicas(bench) as (_, (holder, reader)):
        fetch_until_whole(holder, reader)
        for _ in range(bench.sizes.tries):
            idle.append(reader.answer(cached_on(holder), TOKENS)[0])
            seed = cached_on(holder)
            holder.pace(LONG_STEP)
            holder.begin("answer", new_seed(), geometry.BLOCK_TOKENS)
            time.sleep(LONG_STEP / 4)
            busy.append(reader.answer(seed, TOKENS)[0])
            holder.host.finish()
            holder.pace(0)
        for _ in range(bench.sizes.tries // 2):
            fetch_until_whole(holder, reader)
            seed = cached_on(holder)
            holder.host.signal(signal.SIGSTOP)
            frozen.append(reader.answer(seed, TOKENS)[0])
            holder.host.signal(signal.SIGCONT)
            computed.append(reader.answer(new_seed(), TOKENS)[0])
    case, measure = f"{TOKENS:,} tokens, simulated steps", f"A holder in a {LONG_STEP} s step"
    yield Row(measure, busy, "an idle holder", idle, adds(0, "nothing"), case=case)
    target = adds(1, "at most 1 s")
    yield Row(
        "A frozen holder", frozen, "computing", computed, target, statistic="worst", case=case
    )


def slow_link(bench):
    """From a new link's first request on, so the trials that measure it count."""
    offered, computed = [], []
    with (
        delay.delayed_link(bench.folder, SLOW_LINK) as places,
        replicas(bench, places) as (_, (holder, reader)),
    ):
        for _ in range(3 * bench.sizes.tries):
            offered.append(reader.answer(cached_on(holder), TOKENS)[0])
            computed.append(reader.answer(new_seed(), TOKENS)[0])
    yield Row(
        *("Mean time on a slow link", [np.mean(offered)], "computing", [np.mean(computed)]),
        within(1.05),
        case=f"{TOKENS:,} tokens, simulated steps and link",
        also={"the slowest": [max(offered)]},
    )
