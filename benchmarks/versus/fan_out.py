"""A new prefiller meets idle decoders."""

from collections import defaultdict
from contextlib import ExitStack

from rig.waiting import wait_equal
from versus.arms import CONSUMER, PRODUCER, KVLink, Stock, in_turns, offers, settle
from versus.geometry import IN_ORDER, SHORT
from versus.rows import Row, Target


def fan_out(bench):
    count, times = bench.sizes.decoders, defaultdict(list)
    with ExitStack() as stack:
        sides = []
        for kind in KVLink, Stock:
            arm = stack.enter_context(bench.arm(kind))
            sides.append(
                (arm, [arm.engine(CONSUMER, arm.node(CONSUMER), SHORT) for _ in range(count)])
            )
        # The first round pays for what a decoder does only once.
        for arm, decoders in in_turns(sides, 1 + bench.sizes.joins):
            with arm.newcomer(PRODUCER, count * SHORT) as prefiller:
                measure = _linked if isinstance(arm, KVLink) else _first_reads
                times[type(arm)].append(measure(prefiller, decoders))
            for decoder in decoders if isinstance(arm, KVLink) else ():
                wait_equal(decoder.node.links, [])
    yield Row(
        f"New prefiller until {count} idle decoders are linked",
        *(times[KVLink][1:], "stock's first requests", times[Stock][1:]),
        Target("at most 50 ms more", lambda stock: stock + 0.05),
    )


def _linked(prefiller, decoders):
    for decoder in decoders:
        assert [state for _, _, state in decoder.node.links()] == ["ready"]
    return prefiller.publishing()[0]


def _first_reads(prefiller, decoders):
    for decoder, offer in zip(decoders, offers([prefiller] * len(decoders), IN_ORDER), strict=True):
        decoder.begin("load", [offer], IN_ORDER)
    arrivals, ends = zip(*(decoder.host.finish()[0] for decoder in decoders), strict=True)
    settle(prefiller, *decoders)
    return max(ends) - min(arrivals)
