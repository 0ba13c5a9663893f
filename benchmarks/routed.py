"""Real `vllm serve` behind vllm-router under steady load: KVLink, stock, and stock made quiet."""

import asyncio
import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import click
import numpy as np

from rig import model
from rig.certificates import Authority
from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.processes import free_port
from versus import report

ARMS = {"stock": None, "KVLink": "kvlink_connector", "quiet stock": "versus.quiet"}
PROMPT_TOKENS, ANSWER_TOKENS = 300, 8
FIRST = 100


@dataclass(frozen=True)
class Shape:
    prefillers: int = 4
    decoders: int = 2
    concurrency: int = 32
    seconds: float = 600


def run_arm(arm, model_dir, shape):
    with Fleet() as fleet:
        engines = start_engines(fleet, arm, model_dir, shape.prefillers + shape.decoders)
        prefillers, decoders = engines[: shape.prefillers], engines[shape.prefillers :]
        router = fleet.router(prefillers, decoders, "--policy", "random")
        started = time.monotonic()
        waits = asyncio.run(keep_busy(router.url, shape))
        seconds = time.monotonic() - started
        loaded = sum(decoder.loaded_tokens() for decoder in decoders)
    answered = [wait for wait in waits if wait is not None]
    return {
        "requests": len(waits),
        "errors": len(waits) - len(answered),
        "share of prompt tokens that came by NIXL": loaded / (len(waits) * PROMPT_TOKENS),
        f"worst TTFT of the first {FIRST}, s": max(filter(None, waits[:FIRST])),
        "TTFT p50, s": np.percentile(answered, 50),
        "TTFT p99, s": np.percentile(answered, 99),
        "requests a second": len(answered) / seconds,
    }


def start_engines(fleet, arm, model_dir, count):
    """Each on a node of its own."""
    authority, nodes, engines = Authority(fleet.folder / "authority"), [], []
    for name in (f"engine-{number}" for number in range(count)):
        socket = ""
        if arm == "KVLink":
            seed = nodes[0] if nodes else None
            nodes.append(fleet.sidecar(f"of-{name}", "--tls-dir", authority.issue(name), join=seed))
            socket = nodes[-1].socket
        transfer = transfer_config(name, "kv_both", socket, module=ARMS[arm])
        port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        engines.append(fleet.serve(name, model_dir, transfer, env=port))
    for engine in engines:  # What an engine does once, whatever its connector, is not timed.
        engine.wait_healthy().complete(model.prompt("warm-up", PROMPT_TOKENS))
    return engines


async def keep_busy(url, shape):
    """Each request's time to its first token, in the order sent. None stands for an error."""
    waits, numbers, deadline = {}, itertools.count(), time.monotonic() + shape.seconds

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


@click.command(help=__doc__)
@click.option("--arm", "arms", multiple=True, type=click.Choice(ARMS), default=list(ARMS))
@click.option("--seconds", default=Shape.seconds, help="For each arm.")
@click.option("--out", default="bench-results", type=click.Path(file_okay=False, path_type=Path))
def main(arms, seconds, out):
    shape, results = Shape(seconds=seconds), {}
    out.mkdir(parents=True, exist_ok=True)
    with Fleet() as scratch:
        model_dir = model.write_model(scratch.folder)
        for arm in arms:
            results[arm] = run_arm(arm, model_dir, shape)
            report.write_json(out / "routed.json", {"shape": vars(shape), "arms": results})
            click.echo(arm)
            for name, value in results[arm].items():
                click.echo(f"  {name:45}{report.figure(value)}")


if __name__ == "__main__":
    main()
