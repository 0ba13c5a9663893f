"""Where a warm KV wait goes, for one request and for 32 at once: `breakdown.py [RELEASE]`."""

import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack

from rig.engines import OFFICIAL
from rig.fleet import fork_server
from versus import spans
from versus.arms import CONSUMER, KVLink, Stock, arm, in_turns, nodes_of, offers, settle
from versus.geometry import IN_ORDER, SHORT

KINDS = [KVLink, Stock]


def trials(server, count, rounds):
    with ExitStack() as stack:
        sides, found = {}, defaultdict(list)
        for kind in KINDS:
            side = stack.enter_context(arm(kind, server))
            prefillers = side.prefillers(nodes_of(count))
            decoder = stack.enter_context(side.newcomer(CONSUMER, count * SHORT))
            decoder.host.call(spans.watch, decoder.name)
            sides[kind] = decoder, prefillers
        for kind in in_turns(KINDS, 1 + rounds):
            decoder, prefillers = sides[kind]
            arrivals, ends = zip(*decoder.load(offers(prefillers, IN_ORDER), IN_ORDER), strict=True)
            found[kind].append(decoder.host.call(spans.between, min(arrivals), max(ends)))
            settle(decoder, *prefillers)
    return [found[kind][1:] for kind in KINDS]


with fork_server(sys.argv[1] if sys.argv[1:] else OFFICIAL[-1]) as server:
    columns = [*trials(server, 1, 150), *trials(server, 32, 11)]
print("| Median, ms | One: KVLink | Stock | 32: KVLink | Stock |\n|---|---|---|---|---|")
for part in columns[0][0]:
    medians = (statistics.median(trial[part] for trial in column) for column in columns)
    print(f"| {part} | {' | '.join(f'{1e3 * median:.2f}' for median in medians)} |")
