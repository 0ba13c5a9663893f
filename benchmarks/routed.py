"""Real `vllm serve` behind vllm-router under steady load: KVLink, stock, and stock made quiet.

32 clients send 300-token prompts and take 8 tokens. It needs most of 24 GB of memory. All nodes
share the cores, so all work comes out of the throughput, and half of it is vLLM's cores and workers
polling each other. `--executor uni` has no such polling: it runs each model in its core's process,
as vLLM does on one GPU.
"""

import asyncio
import itertools
import json
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import aiohttp
import click
import numpy as np

from rig import model
from rig.certificates import Authority
from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.processes import free_port
from versus import report
from versus.arms import in_turns
from versus.rows import ratio_interval

QUIET, CONTROL = "quiet stock", "control"  # The control is a second deployment of quiet stock.
ARMS = {"stock": None, "KVLink": "kvlink_connector", QUIET: "versus.quiet", CONTROL: "versus.quiet"}
PROMPT_TOKENS, ANSWER_TOKENS = 300, 8
FIRST = 100
# vLLM runs a lone GPU in the core's process ("uni"). Its CPU build starts a worker process ("mp")
# unless this is set, and the two then poll each other without sleeping.
EXECUTORS = {"uni": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, "mp": {}}


@dataclass(frozen=True)
class Shape:
    prefillers: int = 4
    decoders: int = 2
    concurrency: int = 32
    seconds: float = 600
    turns: int = 20
    executor: str = "mp"


class Arm:
    """A deployment that runs only in its turns, so that the machine's drift falls on all alike."""

    def __init__(self, fleet, name, model_dir, shape):
        self._fleet, self._shape = fleet, shape
        engines = start_engines(fleet, name, model_dir, shape)
        prefillers, self._decoders = engines[: shape.prefillers], engines[shape.prefillers :]
        self._router = fleet.router(prefillers, self._decoders, "--policy", "random")
        self._numbers, self._turns, self._seconds, self._loaded = itertools.count(), [], [], 0
        fleet.freeze()

    def take_turn(self):
        self._fleet.thaw()
        started = time.monotonic()
        self._turns.append(asyncio.run(keep_busy(self._router.url, self._shape, self._numbers)))
        self._seconds.append(time.monotonic() - started)
        self._loaded = sum(decoder.loaded_tokens() for decoder in self._decoders)
        self._fleet.freeze()

    def rates(self):
        """Answers a second, in each turn."""
        return np.array([len(answered(turn)) for turn in self._turns]) / self._seconds

    def figures(self):
        first, *later = self._turns
        waits = list(itertools.chain(*self._turns))
        # Each turn opens with every client at once, which a steady load does only at its start.
        steady = answered(itertools.chain(first, *(t[self._shape.concurrency :] for t in later)))
        return {
            "requests": len(waits),
            "errors": waits.count(None),
            "share of prompt tokens that came by NIXL": self._loaded / (len(waits) * PROMPT_TOKENS),
            f"worst TTFT of the first {FIRST}, s": max(answered(waits[:FIRST])),
            "TTFT p50, s": np.percentile(steady, 50),
            "TTFT p99, s": np.percentile(steady, 99),
            "requests a second": len(answered(waits)) / sum(self._seconds),
        }


def answered(waits):
    return [wait for wait in waits if wait is not None]


def compare(names, model_dir, shape):
    with ExitStack() as stack:
        arms = {name: Arm(stack.enter_context(Fleet()), name, model_dir, shape) for name in names}
        for arm in in_turns(list(arms.values()), shape.turns):
            arm.take_turn()
    return arms


def start_engines(fleet, arm, model_dir, shape):
    """Each on a node of its own."""
    authority, nodes, engines = Authority(fleet.folder / "authority"), [], []
    for name in (f"engine-{number}" for number in range(shape.prefillers + shape.decoders)):
        socket = ""
        if arm == "KVLink":
            seed = nodes[0] if nodes else None
            nodes.append(fleet.sidecar(f"of-{name}", "--tls-dir", authority.issue(name), join=seed))
            socket = nodes[-1].socket
        transfer = transfer_config(name, "kv_both", socket, module=ARMS[arm])
        port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        engines.append(fleet.serve(name, model_dir, transfer, env=port | EXECUTORS[shape.executor]))
    for engine in engines:  # What an engine does once, whatever its connector, is not timed.
        engine.wait_healthy().complete(model.prompt(f"warm-up {engine.port}", PROMPT_TOKENS))
    return engines


async def keep_busy(url, shape, numbers):
    """Each request's time to its first token, in the order sent. None stands for an error."""
    waits, deadline = {}, time.monotonic() + shape.seconds / shape.turns

    async def user():
        while time.monotonic() < deadline:
            number = next(numbers)
            waits[number] = await ask(session, number)

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(300)) as session:
        await asyncio.gather(*(user() for _ in range(shape.concurrency)))
    return [waits[number] for number in sorted(waits)]


async def ask(session, number):
    body = {
        "model": "tiny",
        "prompt": model.prompt(number, PROMPT_TOKENS),
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    started, first, chunk = time.monotonic(), None, {}
    try:
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    first, chunk = first or time.monotonic(), json.loads(line[6:])
    except (aiohttp.ClientError, TimeoutError):
        return None
    whole = [choice["finish_reason"] for choice in chunk.get("choices", ())] == ["length"]
    return first - started if whole else None


def _ratio(rates, one, other):
    if one not in rates or other not in rates:
        return None
    return {
        "ratio": geometric_mean(rates[one]) / geometric_mean(rates[other]),
        "interval": ratio_interval(rates[one], rates[other]),
    }


@click.command(help=__doc__)
@click.option("--arm", "arms", multiple=True, type=click.Choice(ARMS), default=list(ARMS))
@click.option("--seconds", default=Shape.seconds, help="For each arm.")
@click.option("--turns", default=Shape.turns, type=click.IntRange(1), help="To split those into.")
@click.option("--executor", default=Shape.executor, type=click.Choice(EXECUTORS))
@click.option("--out", default="bench-results", type=click.Path(file_okay=False, path_type=Path))
def main(arms, seconds, turns, executor, out):
    shape = Shape(seconds=seconds, turns=turns, executor=executor)
    out.mkdir(parents=True, exist_ok=True)
    with Fleet() as scratch:
        ran = compare(arms, model.write_model(scratch.folder), shape)
    results = {name: arm.figures() for name, arm in ran.items()}
    rates = {name: arm.rates().tolist() for name, arm in ran.items()}
    ratios = {
        name: ratio
        for name in rates
        if name != "KVLink" and (ratio := _ratio(rates, "KVLink", name))
    }
    control = _ratio(rates, CONTROL, QUIET)
    by_turn = {"requests a second, by turn": rates, "KVLink's ratio to": ratios, CONTROL: control}
    report.write_json(out / "routed.json", {"shape": vars(shape), "arms": results, **by_turn})
    for arm, figures in results.items():
        click.echo(arm)
        for name, value in figures.items():
            click.echo(f"  {name:45}{report.figure(value)}")
    for arm, ratio in ratios.items():
        click.echo(f"KVLink's requests a second, against {arm}: {report.ratio(ratio)}")
    if control:
        click.echo(f"The control's, against {QUIET}: {report.ratio(control)}")


if __name__ == "__main__":
    main()
