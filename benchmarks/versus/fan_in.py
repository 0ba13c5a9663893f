"""A new decoder meets a fleet of prefillers."""

import signal
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import product

from versus.arms import CONSUMER, KVLink, Stock, in_turns, kv_waits, nodes_of, offers, settle
from versus.geometry import IN_ORDER, LAYOUTS, SHORT
from versus.rows import NO_MORE, Row, below, within

KINDS = [KVLink, Stock]


def fan_in(bench):
    sizes = bench.sizes
    first, *others = nodes_of(sizes.prefillers)
    with ExitStack() as stack:
        sides = {}
        for kind in KINDS:
            arm = stack.enter_context(bench.arm(kind))
            sides[kind] = Side(arm, arm.prefillers([sizes.silent, first - sizes.silent, *others]))
        for layout in LAYOUTS:
            yield from _first_requests(sides, layout)
        yield from _bursts(sides, sizes)
        yield from _busy(sides, sizes)


class Side:
    def __init__(self, arm, prefillers):
        self.arm, self.prefillers = arm, prefillers

    def decoder(self, **node_options):
        # With room for the requests that keep it busy, too.
        room = len(self.prefillers) * SHORT + 128 * SHORT
        return self.arm.newcomer(CONSUMER, room, **node_options)

    @contextmanager
    def first_node_silent(self):
        engine = self.prefillers[0]
        frozen = [engine.host, *([engine.node.process] if engine.node else [])]
        for process in frozen:
            process.signal(signal.SIGSTOP)
        yield
        for process in frozen:
            process.signal(signal.SIGCONT)


def _first_requests(sides, layout):
    rounds = defaultdict(list)
    # Each round trails the last by one prefiller, so that a slow spell of the machine hits all.
    requests = sorted(product(range(3), range(len(sides[KVLink].prefillers))), key=sum)
    with ExitStack() as stack:
        decoders = {kind: stack.enter_context(sides[kind].decoder()) for kind in KINDS}
        for number, index in requests:
            for kind in KINDS[:: -1 if index % 2 else 1]:
                prefiller = sides[kind].prefillers[index]
                rounds[kind, number] += kv_waits(decoders[kind], [prefiller], layout)
    yield Row(
        "First request on a pair",
        *(rounds[KVLink, 0], "our third", rounds[KVLink, 2], within(1.2)),
        case=layout,
        also={"stock's first": rounds[Stock, 0], "stock's third": rounds[Stock, 2]},
    )


def _bursts(sides, sizes):
    slowest, starts, count = defaultdict(list), [], sizes.prefillers
    for layout in LAYOUTS:
        for kind in in_turns(KINDS, sizes.rounds):
            with sides[kind].decoder() as decoder:
                slowest[kind, layout].append(max(kv_waits(decoder, sides[kind].prefillers, layout)))
                if kind is KVLink:
                    starts.append(decoder.publishing()[0])
                warm = max(kv_waits(decoder, sides[kind].prefillers, layout))
                slowest[kind, layout, "again"].append(warm)
            # Once is enough for stock, which waits out a timeout for each silent one.
            if layout == IN_ORDER and (kind is KVLink or not slowest["silent", kind]):
                slowest["silent", kind].append(_slowest_healthy(sides[kind], sizes.silent))
        yield Row(
            f"New decoder, {count} prefillers: slowest KV wait",
            *(slowest[KVLink, layout], "stock", slowest[Stock, layout], below(10)),
            case=layout,
            also={"stock's second burst": slowest[Stock, layout, "again"]},
        )
    yield Row(
        f"The same with {sizes.silent} silent: slowest healthy",
        *(slowest["silent", KVLink], "ours with none", slowest[KVLink, IN_ORDER], within(1.2)),
        case=IN_ORDER,
        also={"stock": slowest["silent", Stock]},
    )
    yield Row(
        f"Linking to {count} adds to a decoder's start",
        *(starts, "stock's first requests", slowest[Stock, IN_ORDER], NO_MORE),
    )


def _slowest_healthy(side, silent):
    """The silent ones' requests come first, before anything can have noticed the silence."""
    with side.decoder() as decoder:
        made = offers(side.prefillers, IN_ORDER)
        with side.first_node_silent():
            times = decoder.load(made, IN_ORDER, awaited=len(made) - silent)
        settle(decoder)
        if isinstance(side.arm, Stock):  # It tells a prefiller nothing when a handshake fails.
            decoder.load(made[:silent], IN_ORDER)
        settle(*side.prefillers)
    return max(done - arrived for arrived, done in times)


def _busy(sides, sizes):
    steps = defaultdict(list)
    for kind in in_turns(KINDS, sizes.rounds):
        side = sides[kind]
        with side.decoder(joins=False) as decoder:
            if kind is Stock:
                made = offers(side.prefillers, IN_ORDER)
                steps[kind] += decoder.decode_while_linking(len(made), made)
                settle(*side.prefillers)
            else:
                steps[kind] += _join_while_decoding(side, decoder)
    yield Row(
        f"A busy decoder's step while it links to {sizes.prefillers}",
        *(steps[KVLink], "stock", steps[Stock], NO_MORE),
        statistic="p99",
    )


def _join_while_decoding(side, decoder):
    """Its node has been alone, and now learns of all the prefillers at once."""
    decoder.node.process.stop()
    decoder.begin("decode_while_linking", len(side.prefillers))
    decoder.node = side.arm.node(CONSUMER, decoder.node.name)
    return decoder.host.finish()
