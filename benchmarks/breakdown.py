"""Where a warm KV wait goes: one short read, one long, 32 at once. `breakdown.py [RELEASE]`."""

import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack

from rig.engines import OFFICIAL
from rig.fleet import fork_server
from versus import spans
from versus.arms import CONSUMER, KVLink, Stock, arm, in_turns, nodes_of, offers, settle
from versus.geometry import IN_ORDER, SHORT
from versus.sizes import FULL

KINDS = [KVLink, Stock]
# Prefillers, tokens and rounds.
CASES = {"Short": (1, SHORT, 150), "Long": (1, FULL.long_tokens, 11), "32": (32, SHORT, 11)}


def trials(server, count, tokens, rounds):
    with ExitStack() as stack:
        sides, found = {}, defaultdict(list)
        for kind in KINDS:
            side = stack.enter_context(arm(kind, server))
            prefillers = side.prefillers(nodes_of(count), tokens)
            decoder = stack.enter_context(side.newcomer(CONSUMER, count * tokens))
            decoder.host.call(spans.watch, decoder.name)
            sides[kind] = decoder, prefillers
        for kind in in_turns(KINDS, 1 + rounds):
            decoder, prefillers = sides[kind]
            made = offers(prefillers, IN_ORDER, tokens)
            arrivals, ends = zip(*decoder.load(made, IN_ORDER), strict=True)
            found[kind].append(decoder.host.call(spans.between, min(arrivals), max(ends)))
            settle(decoder, *prefillers)
    return [found[kind][1:] for kind in KINDS]


with fork_server(sys.argv[1] if sys.argv[1:] else OFFICIAL[-1]) as server:
    columns = [column for case in CASES.values() for column in trials(server, *case)]
print("| Median, ms |" + "".join(f" {name}: KVLink | Stock |" for name in CASES))
print("|---" * (1 + len(columns)) + "|")
for part in columns[0][0]:
    medians = (statistics.median(trial[part] for trial in column) for column in columns)
    print(f"| {part} | {' | '.join(f'{1e3 * median:.2f}' for median in medians)} |")
