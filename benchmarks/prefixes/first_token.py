"""A prompt that only a peer has seen, on idle replicas."""

import time
from collections import defaultdict
from statistics import median

from prefixes.replicas import KVLINK, computed_tokens
from versus.arms import in_turns, new_seed
from versus.rows import Row, within

COMPUTED, FETCHED, CACHED = "computed", "from a peer", "from its own cache"
CASES = [("completions", 600), ("chat/completions", 2500), ("completions", 7000)]
PAUSE = 0.3  # For the holder to have stored its prefix, and told of it.
# A reader's own cache can miss a request's last block, and LMCache stores whole chunks of 256.
MOST_COMPUTED = 256


def fetches(bench):
    ours = next(arm for arm in bench.replicas if arm.name == KVLINK)
    with bench.rival() as rival:
        arms = [ours, rival] if rival else [ours]
        for path, tokens in CASES:
            times = {arm: defaultdict(list) for arm in arms}
            for arm in in_turns(arms, 2):
                with arm.running():
                    trials = [
                        trial(arm, bench.words, path, tokens) for _ in range(bench.sizes.tries)
                    ]
                for found in trials[1:]:  # The first has what a pair does once.
                    for kind, value in found.items():
                        times[arm][kind].append(value)
            bench.notes[f"{tokens} tokens"] = notes(times, tokens)
            peer = (
                ("LMCache", times[rival][FETCHED]) if rival else (COMPUTED, times[ours][COMPUTED])
            )
            yield Row(
                *("Time to first token of a peer's prefix", times[ours][FETCHED], *peer),
                within(0.5),
                case=f"{tokens:,} tokens, {path}",
                also={kind: times[ours][kind] for kind in (COMPUTED, CACHED)},
            )


def trial(arm, words, path, tokens):
    holder, reader = arm.engines[:2]
    text = words.text(f"peer {new_seed()}", tokens)
    prompt = (
        {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    )

    def timed(engine):
        started = time.perf_counter()
        engine.post(path, max_tokens=1, **prompt)
        return time.perf_counter() - started

    before, found = computed_tokens(reader), {COMPUTED: timed(holder)}
    time.sleep(PAUSE)
    found[FETCHED] = timed(reader)
    found["left"] = computed_tokens(reader) - before
    return found | {CACHED: timed(reader)}


def notes(times, tokens):
    """What a token costs beyond a hit in the engine's own cache, and whether the KV did move."""
    found = {}
    for arm, its in times.items():
        assert min(its["left"]) <= MOST_COMPUTED, f"{arm.name} fetched no whole prefix"
        found[arm.name] = {
            f"µs a token, {kind}": (median(its[kind]) - median(its[CACHED])) / tokens * 1e6
            for kind in (COMPUTED, FETCHED)
        } | {"tokens that the reader computed": median(its["left"])}
    return found
