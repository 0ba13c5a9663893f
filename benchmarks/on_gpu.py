"""KVLink beside stock on one GPU, with real `vllm serve`. It needs 60 GB of the GPU's memory.

A decode step and a prefill should take at most 1.02 of stock's time. In the run that the manual
gives for 0.1.0, both arms had `UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on`, CUDA graphs for decode steps, no
`torch.compile`, torch 2.11, and 128 kB of KV a token. 0.1.0 was mended for 0.36's transformers.
"""

import itertools
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from prefixes.replicas import SETTLE, computed_tokens
from rig import gpu, model
from rig.fleet import Fleet
from rig.waiting import wait_equal, wait_for
from versus import report
from versus.arms import in_turns
from versus.rows import NO_MORE, Row, within

KVLINK, STOCK, PACKED = "KVLink", "stock", "stock with our layout"
SECOND, CACHED = "second prefiller", "UCX_CUDA_IPC_CACHE=y"
# Without NVLink stock would read over TCP, and lose by that alone.
STOCK_ENV = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
SAME_LOGPROB = 0.05  # Wrong KV moves it by far more.

_seeds = itertools.count()


@dataclass(frozen=True)
class Sizes:
    shape: model.Shape
    cache_tokens: int = 24_576
    long: int = 16_384
    medium: int = 4096
    short: int = 512
    batch: int = 16
    steps: int = 200
    rounds: int = 9
    on_gpu: bool = True

    @property
    def kv_bytes(self):
        shape = self.shape
        return self.cache_tokens * shape.layers * shape.kv_heads * shape.head_size * 2 * 2


# A small model with the KV of Llama 3 8B, 128 kB a token.
FULL = Sizes(model.Shape(32, 1024, 16, kv_heads=8, head_size=128, inner=4096, positions=20_000))
TOY = Sizes(model.TINY, 4096, 256, 128, 64, batch=2, steps=4, rounds=1, on_gpu=False)


def start(fleet, sizes):
    """By arm, a prefiller and a decoder."""
    (folder := fleet.folder / "model").mkdir()
    model.write_model(folder, shape=sizes.shape)
    node = fleet.sidecar("node")

    def serve(name, node=None, **env):
        role = "kv_producer" if name[0] == "P" else "kv_consumer"
        keys = {} if node or sizes.on_gpu else {"module": "versus.quiet"}  # Stock would spin.
        arguments = name, role, node, folder, sizes.kv_bytes
        return gpu.serve(fleet, *arguments, env=env, on_gpu=sizes.on_gpu, **keys)

    packed = STOCK_ENV | ({"VLLM_KV_CACHE_LAYOUT": "BLHNC"} if sizes.on_gpu else {})
    pairs = {
        STOCK: (serve("P-stock", **STOCK_ENV), serve("D-stock", **STOCK_ENV)),
        PACKED: (serve("P-packed", **packed), serve("D-packed", **packed)),
        KVLINK: (first := serve("P1", node), decoder := serve("D", node)),
    }
    cached = serve("D-cached", node, UCX_CUDA_IPC_CACHE="y")
    for engine in first, decoder, cached:
        engine.wait_healthy()
    second = serve("P2", node)  # Only now, since UCX spares the first that a decoder links to.
    pairs |= {SECOND: (second, decoder), CACHED: (second, cached)}
    for engine in engines_of(pairs):
        engine.wait_healthy()
    wanted = {(reader, source, "ready") for reader in ("D", "D-cached") for source in ("P1", "P2")}
    wait_equal(lambda: wanted - set(node.links()), set())
    wait_equal(lambda: ("P2", "P1", "ready") in node.links(for_prefixes=True), True)
    return pairs


def engines_of(pairs):
    return set(itertools.chain(*pairs.values()))


def new_prompts(count, length):
    return [model.prompt(f"new {next(_seeds)}", length) for _ in range(count)]


def timed(call, *arguments, **options):
    started = time.perf_counter()
    result = call(*arguments, **options)
    return time.perf_counter() - started, result


def scatter(engine, sizes):
    """Requests that decode side by side take their blocks in turns, as in service."""
    count = 4 * sizes.batch
    length = sizes.cache_tokens // count - 8 if sizes.on_gpu else sizes.steps
    engine.complete(new_prompts(count, 8), max_tokens=length)


def first_token(engine, tokens, params=None):
    """Its time, and its log-probability."""
    seconds, answer = timed(engine.complete, tokens, params, max_tokens=1, logprobs=1)
    return seconds, answer["choices"][0]["logprobs"]["token_logprobs"][0]


def decoders_leg(decoder, tokens, params):
    loaded = decoder.loaded_tokens()
    found = first_token(decoder, tokens, params)
    wait_equal(decoder.loaded_tokens, loaded + len(tokens))
    return found


def scattered_reads(pairs, sizes, length, target):
    times, arms = defaultdict(list), [KVLINK, STOCK, PACKED]
    for number, tokens in enumerate(new_prompts(1 + sizes.rounds, length)):
        logprobs = {}
        for arm in arms[:: -1 if number % 2 else 1]:
            prefiller, decoder = pairs[arm]
            seconds, logprobs[arm] = decoders_leg(decoder, tokens, prefiller.prefill(tokens))
            times[arm].append(seconds)
        assert abs(logprobs[KVLINK] - logprobs[STOCK]) < SAME_LOGPROB, logprobs
    return beside_stock(f"The decoder's leg, {length:,} tokens", times, target, case="scattered")


def fetches(pairs, sizes):
    """A prompt that only the first prefiller has seen, on the second and on stock's."""
    holder, reader, stock = (pairs[arm][0] for arm in (KVLINK, SECOND, STOCK))
    times, before = defaultdict(list), computed_tokens(reader)
    for tokens in (prompts := new_prompts(1 + sizes.rounds, sizes.long)):
        holder.complete(tokens, max_tokens=1)
        time.sleep(SETTLE)
        logprobs = {}
        for engine in reader, stock:
            seconds, logprobs[engine] = first_token(engine, tokens)
            times[engine].append(seconds)
        assert abs(logprobs[reader] - logprobs[stock]) < SAME_LOGPROB, logprobs
    assert computed_tokens(reader) - before < len(prompts) * sizes.long, "nothing was fetched"
    measure = f"Time to first token of a peer's prefix, {sizes.long:,} tokens"
    # The first fetch has the trial of the link.
    return Row(measure, times[reader][1:], "stock, computing", times[stock][1:], within(0.5))


def own_work(pairs, sizes):
    """What the layout, and the connector's part in a step, cost an engine that moves no KV."""
    prefills, steps = defaultdict(list), defaultdict(list)
    for arm in in_turns([KVLINK, STOCK, PACKED], 1 + sizes.rounds):
        prefiller, decoder = pairs[arm]
        prompt = new_prompts(1, sizes.medium)
        prefills[arm].append(timed(prefiller.complete, prompt, max_tokens=1)[0])
        decoder.complete(batch := new_prompts(sizes.batch, sizes.short), max_tokens=1)
        steps[arm].append(timed(decoder.complete, batch, max_tokens=sizes.steps)[0] / sizes.steps)
    yield beside_stock(f"A prefill of {sizes.medium:,} tokens", prefills, within(1.02))
    yield beside_stock(f"A decode step of {sizes.batch} requests", steps, within(1.02))


def beside_stock(measure, times, target, **options):
    """Each arm's first time is left out, as stock's has its handshake."""
    ours, stock, packed = (times[arm][1:] for arm in (KVLINK, STOCK, PACKED))
    return Row(measure, ours, STOCK, stock, target, also={PACKED: packed}, **options)


@contextmanager
def decoding(decoder, sizes):
    """Keeps a batch running. Gives the gaps between its first request's tokens."""
    gaps, done = [], threading.Event()

    def keep_decoding(gaps):
        while not done.is_set():
            chunks = decoder.stream(new_prompts(1, 8)[0], 2 * sizes.steps)
            for earlier, later in itertools.pairwise(time.perf_counter() for _ in chunks):
                gaps.append(later - earlier)
                if done.is_set():
                    break

    with ThreadPoolExecutor(sizes.batch) as pool:
        clients = [pool.submit(keep_decoding, [] if n else gaps) for n in range(sizes.batch)]
        try:
            wait_for(lambda: gaps, "the batch to run")
            yield gaps
        finally:
            done.set()
    for client in clients:
        client.result()


def busy_reads(pairs, sizes):
    legs, gaps = defaultdict(list), defaultdict(list)
    for arm in in_turns([SECOND, CACHED], 2):
        prefiller, decoder = pairs[arm]
        offers = [(t, prefiller.prefill(t)) for t in new_prompts(sizes.rounds, sizes.short)]
        with decoding(decoder, sizes) as seen:
            legs[arm] += (decoders_leg(decoder, *offer)[0] for offer in offers)
        gaps[arm] += seen
    measure = f"A busy decoder's leg from a second prefiller, {sizes.short} tokens"
    yield Row(measure, legs[SECOND], CACHED, legs[CACHED], within(1.05))
    measure = "The gap between its other tokens meanwhile"
    yield Row(measure, gaps[SECOND], CACHED, gaps[CACHED], within(1.05), statistic="p99")


def measure(sizes):
    with Fleet() as fleet:
        pairs = start(fleet, sizes)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda engine: scatter(engine, sizes), engines_of(pairs)))
        yield scattered_reads(pairs, sizes, sizes.long, within(0.6))
        yield scattered_reads(pairs, sizes, sizes.medium, NO_MORE)
        yield fetches(pairs, sizes)
        yield from own_work(pairs, sizes)
        yield from busy_reads(pairs, sizes)


@click.command(help=__doc__)
@click.option("--toy", is_flag=True, help="On the CPU, at sizes too small to measure anything.")
@click.option("--out", default="bench-results", type=click.Path(file_okay=False, path_type=Path))
def main(toy, out):
    if not (toy or gpu.available()):
        raise click.ClickException("this needs an NVIDIA GPU and official vLLM: make bench-gpu")
    rows = []
    click.echo(report.HEADER)
    for row in measure(TOY if toy else FULL):
        rows.append({"vllm": None, "delayed": False, **row.as_json()})
        click.echo(report.line(rows[-1]))
    out.mkdir(parents=True, exist_ok=True)
    report.write_json(out / "gpu.json", {"rows": rows})


if __name__ == "__main__":
    main()
