"""When a router sends both legs at once: the time to first token, and the cost of a queue.

A sleep stands in for each step of the prefill, and the wire carries a chunk's KV in as long.
"""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

from rig.connector_config import PREFILL, push_legs
from versus import geometry
from versus.arms import CONSUMER, KVLinkPush, Stock, StockPush, in_turns, new_seed, settle
from versus.rows import GEOMEAN, Row, within

STEP, CHUNK = 0.1, 2048
DECODE_STEP = 0.01
QUEUE_ROOM = 32_768  # Tokens of the cache, beside a shared prefix.
BYTES_PER_SECOND = CHUNK // geometry.BLOCK_TOKENS * geometry.LAYERS * geometry.BLOCK_BYTES / STEP
KINDS = {"KVLink": KVLinkPush, "stock push": StockPush, "stock pull": Stock, "control": StockPush}


def push(bench):
    sizes, medians = bench.sizes, defaultdict(lambda: defaultdict(list))
    for _ in range(sizes.push_pairs):
        with ExitStack() as stack:
            pairs = {name: _pair(stack, bench, kind) for name, kind in KINDS.items()}
            for chunks in sizes.chunks, 1:
                times = defaultdict(list)
                for name in in_turns(list(KINDS), 1 + sizes.push_requests):
                    send = _in_sequence if KINDS[name] is Stock else _at_once
                    times[name].append(send(*pairs[name], chunks * CHUNK))
                    settle(*pairs[name])
                for name, (_, *warm) in times.items():
                    medians[chunks][name].append(statistics.median(warm))
    for chunks, found in medians.items():
        slower, peer = sorted(["stock push", "stock pull"], key=lambda name: -sum(found[name]))
        yield Row(
            f"Time to first token, {chunks * CHUNK:,} tokens in chunks of {CHUNK:,}",
            *(found["KVLink"], peer, found[peer], within(0.65 if chunks > 1 else 1.02)),
            statistic=GEOMEAN,
            also={slower: found[slower]},
            control=found["control"],
        )


def queues(bench):
    sizes, means = bench.sizes, defaultdict(lambda: defaultdict(list))
    kinds = {name: kind for name, kind in KINDS.items() if kind is not Stock}
    for count, shared in sizes.queues:
        for name in in_turns(list(kinds), sizes.push_pairs):
            with ExitStack() as stack:
                arm = stack.enter_context(bench.arm(kinds[name]))
                (prefiller,) = arm.prefillers([1])
                prefiller.offer(new_seed(), geometry.SHORT, geometry.IN_ORDER)
                decoder = stack.enter_context(arm.newcomer(CONSUMER, shared + QUEUE_ROOM))
                decoder.pace(DECODE_STEP)
                leg = push_legs(None, **prefiller.named)[1]
                means[count][name].append(
                    decoder.decode_beside_queue(count, shared, leg, sizes.queue_steps)
                )
        found = means[count]
        yield Row(
            f"Decode step with {count:,} push requests queued"
            + f", which share {shared:,} tokens" * bool(shared),
            *(found["KVLink"], "stock push", found["stock push"], within(1.1)),
            statistic=GEOMEAN,
            control=found["control"],
        )


def _pair(stack, bench, kind):
    arm, room = stack.enter_context(bench.arm(kind)), bench.sizes.chunks * CHUNK
    (prefiller,) = arm.prefillers([1], room)
    prefiller.pace(STEP, CHUNK)
    return prefiller, stack.enter_context(arm.newcomer(CONSUMER, room))


def _at_once(prefiller, decoder, tokens):
    name, sent = f"leg-{(seed := new_seed())}", time.monotonic() + 0.05
    for engine, params in zip(
        (prefiller, decoder), push_legs(name, **prefiller.named), strict=True
    ):
        engine.begin("leg", name, seed, tokens, params | {"remote_request_id": name}, sent)
    prefiller.host.finish()
    return decoder.host.finish()[0][1] - sent


def _in_sequence(prefiller, decoder, tokens):
    """The router's hop, and making the prompts, are not counted."""
    name = f"leg-{(seed := new_seed())}"
    (arrived, prefilled), params = prefiller.leg(name, seed, tokens, PREFILL)
    (passed_on, answered), _ = decoder.leg(name, seed, tokens, params)
    return prefilled - arrived + answered - passed_on
