"""Splits the time of an engine's thread by what it was doing. It runs in a host process."""

import functools
import itertools
import time

REST = "Sleep between steps, and the rest"
PARTS = {
    "Checking params": ["scheduler.connector.on_new_request"],
    "vLLM's scheduler": ["scheduler.schedule", "scheduler.update_from_output"],
    "Starting loads": ["worker.start_load_kv"],
    "Collecting or awaiting them": ["worker.get_transfer_results"],
}

_switches = []  # When the thread took up which part.


def watch(host, name):
    engine, inside = host.engines[name], [REST]
    roots = {"scheduler": engine.core.scheduler, "worker": engine.workers[0]}

    def timed(part, function):
        def call(*arguments, **options):
            inside.append(part)
            _switches.append((time.monotonic(), part))
            try:
                return function(*arguments, **options)
            finally:
                inside.pop()
                _switches.append((time.monotonic(), inside[-1]))

        return call

    for part, paths in PARTS.items():
        for root, *between, method in (path.split(".") for path in paths):
            owner = functools.reduce(getattr, between, roots[root])
            setattr(owner, method, timed(part, getattr(owner, method)))


def between(host, start, end):
    switches = [(start, REST), *(s for s in _switches if start < s[0] < end), (end, REST)]
    _switches.clear()
    seconds = dict.fromkeys([*PARTS, REST], 0.0)
    for (since, part), (until, _) in itertools.pairwise(switches):
        seconds[part] += until - since
    return seconds | {"KV wait": end - start}
