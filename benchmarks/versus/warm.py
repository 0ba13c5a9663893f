"""Reads over links that are in use.

Two pairs of engines differ by more than two connectors do, so each sample is the median of a new
pair. A second stock arm is the control, and a third has KVLink's layout.
"""

import statistics
from collections import defaultdict
from contextlib import ExitStack

from versus.arms import CONSUMER, KVLink, Stock, StockPacked, kv_waits, nodes_of
from versus.geometry import IN_ORDER, LAYOUTS, SCATTERED, SHORT
from versus.rows import GEOMEAN, NO_MORE, Row, Target, within

KINDS = [KVLink, Stock, Stock, StockPacked]
WARM_UP_READS = 8  # Enough for stock to have used each of NIXL's threads.


def warm(bench):
    sizes, medians = bench.sizes, defaultdict(list)
    lengths = {SHORT: sizes.short_reads, sizes.long_tokens: sizes.long_reads}
    for number in range(sizes.pairs):
        with ExitStack() as stack:
            pairs = new_pairs(stack, bench, number, sizes.long_tokens)
            for layout in LAYOUTS:
                for tokens, reads in lengths.items():
                    medians[layout, tokens].append(_medians(pairs, reads, layout, tokens))
    for (layout, tokens), found in medians.items():
        also = {"round trip": bench.round_trips}
        target = _target(bench, tokens, layout)
        yield paired_row(f"Warm KV wait, {tokens:,} tokens", found, target, case=layout, also=also)


def bursts(bench):
    """The decoders are new each time, and so are their connections."""
    sizes, medians = bench.sizes, defaultdict(list)
    count = sizes.prefillers
    with ExitStack() as fleets:
        arms = {kind: fleets.enter_context(bench.arm(kind)) for kind in (KVLink, Stock)}
        engines = {
            kind: arm.prefillers([1], count * SHORT) + arm.prefillers(nodes_of(count - 1))
            for kind, arm in arms.items()
        }
        for number in range(sizes.pairs):
            with ExitStack() as stack:
                many, one = {}, {}
                for side in turned(number, sides=3):
                    newcomer = arms[KINDS[side]].newcomer(CONSUMER, count * SHORT)
                    decoder, prefillers = stack.enter_context(newcomer), engines[KINDS[side]]
                    many[side] = decoder, prefillers
                    one[side] = decoder, prefillers[:1] * count
                for source, pairs in (count, many), ("one", one):
                    _medians(pairs, 1, IN_ORDER)
                    medians[source].append(_medians(pairs, sizes.bursts, IN_ORDER))
    for source, found in medians.items():
        measure = f"{count} warm requests at once, from {source}: slowest"
        yield paired_row(measure, found, NO_MORE, case=IN_ORDER)


def new_pairs(stack, bench, number, room):
    """By side, a decoder and its one prefiller, with their link in use."""
    pairs = {}
    for side in turned(number, len(KINDS)):
        arm = stack.enter_context(bench.arm(KINDS[side]))
        prefillers = arm.prefillers([1], room)
        pairs[side] = stack.enter_context(arm.newcomer(CONSUMER, room)), prefillers
    _medians(pairs, min(WARM_UP_READS, bench.sizes.short_reads), SCATTERED, min(room, 4 * SHORT))
    return pairs


def turned(number, sides):
    """The sides in an order that turns with each round, and then runs the other way."""
    order = [(number + side) % sides for side in range(sides)]
    return order[:: -1 if number // sides % 2 else 1]


def _medians(pairs, rounds, layout, tokens=SHORT):
    waits = [[] for _ in pairs]
    for number in range(rounds):
        for side in turned(number, len(pairs)):
            waits[side].append(max(kv_waits(*pairs[side], layout, tokens)))
    return [statistics.median(found) for found in waits]


def _target(bench, tokens, layout):
    if tokens > SHORT and layout == SCATTERED:
        return within(0.2)
    round_trip = statistics.median(bench.round_trips)
    if bench.delayed:
        return Target("one round trip and 5% more", lambda stock: 1.05 * stock + round_trip)
    if tokens > SHORT:
        return within(1.05)
    return Target(
        "within 5%, or one round trip and 0.3 ms",
        lambda stock: max(1.05 * stock, stock + round_trip + 0.0003),
    )


def paired_row(measure, medians, target, also=(), **options):
    ours, stock, control, *packed = map(list, zip(*medians, strict=True))
    options["also"] = dict(also) | dict(zip(["stock with our layout"], packed, strict=False))
    return Row(measure, ours, "stock", stock, target, statistic=GEOMEAN, control=control, **options)
