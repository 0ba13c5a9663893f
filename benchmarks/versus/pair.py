"""One prefiller and one decoder: warm reads, and the cost of doing nothing."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import psutil

from versus.arms import CONSUMER, KVLink, Stock, StockAsShipped, in_turns, kv_waits
from versus.geometry import IN_ORDER, LAYOUTS, SHORT
from versus.rows import Row, Target, below

WARM_UP_READS = 8  # Enough for stock to have used each of NIXL's threads.


def _pairs(stack, bench, kinds, room):
    pairs = {}
    for kind in kinds:
        arm = stack.enter_context(bench.arm(kind))
        prefillers = arm.prefillers([1], room)
        pairs[kind] = stack.enter_context(arm.newcomer(CONSUMER, room)), prefillers
    return pairs


def warm(bench):
    sizes, round_trip = bench.sizes, statistics.median(bench.round_trips)
    target = Target(
        "within 5%, or one round trip and 0.3 ms",
        lambda stock: max(1.05 * stock, stock + round_trip + 0.0003),
    )
    with ExitStack() as stack:
        pairs = _pairs(stack, bench, [KVLink, Stock], sizes.long_tokens)
        for layout in LAYOUTS:
            for tokens, reads in (SHORT, sizes.short_reads), (sizes.long_tokens, sizes.long_reads):
                for kind in in_turns([KVLink, Stock], min(reads, WARM_UP_READS)):
                    kv_waits(*pairs[kind], layout, min(tokens, 4 * SHORT))
                waits = defaultdict(list)
                for kind in in_turns([KVLink, Stock], reads):
                    waits[kind] += kv_waits(*pairs[kind], layout, tokens)
                yield Row(
                    f"Warm KV wait, {tokens:,} tokens",
                    *(waits[KVLink], "stock", waits[Stock], target),
                    case=layout,
                    also={"round trip": bench.round_trips},
                )


def idle(bench):
    kinds = [KVLink, Stock, StockAsShipped]
    with ExitStack() as stack:
        pairs, steps = _pairs(stack, bench, kinds[:2], SHORT), defaultdict(list)
        for pair in pairs.values():
            kv_waits(*pair, IN_ORDER)
        for kind in in_turns(kinds[:2], bench.sizes.short_reads):
            steps[kind].append(pairs[kind][0].idle_connector_seconds(200))
        target = Target("at most 20 µs more", lambda stock: stock + 20e-6)
        yield Row("Connector in an idle step", steps[KVLink], "stock", steps[Stock], target, "µs")

        # A spinning worker would hold up the others, so it runs alone.
        shares = {kind: _idle_cpu(pairs[kind][0], bench.sizes.seconds) for kind in kinds[:2]}
    with ExitStack() as stack:
        (pair,) = _pairs(stack, bench, kinds[2:], SHORT).values()
        kv_waits(*pair, IN_ORDER)
        shipped = _idle_cpu(pair[0], bench.sizes.seconds)
    yield Row(
        "Idle CPU of a worker",
        *(shares[KVLink], "stock as shipped", shipped, below(30), "% of a core"),
        also={"stock with quiet agents": shares[Stock]},
    )


def _idle_cpu(engine, seconds):
    process = psutil.Process(engine.host.pid)
    process.cpu_percent()
    time.sleep(seconds)
    return [process.cpu_percent()]
