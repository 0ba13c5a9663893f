"""One prefiller and one decoder: the cost of doing nothing."""

import time
from collections import defaultdict
from contextlib import ExitStack

import psutil

from versus.arms import CONSUMER, KVLink, Stock, StockAsShipped, in_turns, kv_waits
from versus.geometry import IN_ORDER, SHORT
from versus.rows import Row, Target, below


def _pairs(stack, bench, kinds, room):
    pairs = {}
    for kind in kinds:
        arm = stack.enter_context(bench.arm(kind))
        prefillers = arm.prefillers([1], room)
        pairs[kind] = stack.enter_context(arm.newcomer(CONSUMER, room)), prefillers
    return pairs


def idle(bench):
    kinds = [KVLink, Stock, StockAsShipped]
    with ExitStack() as stack:
        pairs, steps = _pairs(stack, bench, kinds[:2], SHORT), defaultdict(list)
        for pair in pairs.values():
            kv_waits(*pair, IN_ORDER)
        for kind in in_turns(kinds[:2], 5 * bench.sizes.short_reads):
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
