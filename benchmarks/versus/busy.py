"""Reads that arrive at a decoder with running requests. A sleep stands in for the GPU's step."""

from collections import defaultdict
from contextlib import ExitStack

import numpy as np

from versus.arms import offers, settle
from versus.geometry import SCATTERED, SHORT
from versus.rows import NO_MORE, within
from versus.warm import KINDS, new_pairs, paired_row, turned

STEP = 0.02
DECODED = 8192  # Room for the running requests' tokens, over stock's slowest read.


def busy(bench):
    sizes, medians = bench.sizes, defaultdict(list)
    lengths = {SHORT: sizes.busy_reads, 8 * SHORT: sizes.busy_reads}
    lengths[sizes.long_tokens] = sizes.long_reads
    for number in range(sizes.pairs):
        with ExitStack() as stack:
            pairs = new_pairs(stack, bench, number, max(lengths) + DECODED)
            for decoder, _ in pairs.values():
                decoder.pace(STEP)
            for tokens, reads in lengths.items():
                found = [[] for _ in KINDS]
                for side in (side for turn in range(reads) for side in turned(turn, len(KINDS))):
                    decoder, prefillers = pairs[side]
                    made = offers(prefillers, SCATTERED, tokens)
                    found[side].append(decoder.load_while_decoding(made, SCATTERED))
                    settle(decoder, *prefillers)
                waits, gaps = np.median(found, axis=1).T
                medians["wait", tokens].append(waits)
                medians["gap", tokens].append(gaps)
    for tokens in SHORT, 8 * SHORT:
        measure = f"KV wait on a busy decoder, {tokens:,} tokens"
        yield paired_row(measure, medians["wait", tokens], NO_MORE, case=SCATTERED)
    measure = f"Longest gap between tokens while {sizes.long_tokens:,} tokens arrive"
    yield paired_row(measure, medians["gap", sizes.long_tokens], within(0.5), case=SCATTERED)
