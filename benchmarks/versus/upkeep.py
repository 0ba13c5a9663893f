"""The CPU that a request costs in the two sidecars and in the engines' clients."""

import time

from rig.waiting import wait_equal
from versus.arms import CONSUMER, KVLink, settle
from versus.cpu import cpu_seconds, helpers_cpu_seconds
from versus.geometry import SHORT
from versus.rows import NO_MORE, Row

TOKENS = 32  # So that two cores can keep up the rate.


def upkeep(bench):
    sizes, served = bench.sizes, 0
    with bench.arm(KVLink) as arm:
        (prefiller,) = arm.prefillers([1], 4 * SHORT)
        with arm.newcomer(CONSUMER, 4 * SHORT) as decoder:
            engines = prefiller, decoder

            def spent(rate):
                """In the sidecars and in the clients, and how many requests there were."""
                nonlocal served
                before, started, count = _used(engines), time.monotonic(), 0
                while (left := started + sizes.seconds - time.monotonic()) > 0:
                    if rate and time.monotonic() >= started + count / rate:
                        offer = prefiller.offer(seed := served + count, TOKENS, None)
                        decoder.load([(seed, TOKENS, offer)], None)
                        settle(*engines)
                        count += 1
                    else:
                        time.sleep(min(left, 0.002))
                served += count
                used = [
                    sum(seconds - then.get(name, 0) for name, seconds in now.items())
                    for then, now in zip(before, _used(engines), strict=True)
                ]
                return *used, count

            spent(sizes.rates[0])  # What is done only once must not pass for idling.
            runs = {rate: spent(rate) for rate in sizes.rates}
            reads = decoder.node, "kvlink_reads_total"
            releases = prefiller.node, "kvlink_lease_releases_total"
            wait_equal(lambda: [n.metric(name) for n, name in (reads, releases)], [served] * 2)
            *idle, _ = spent(rate=0)
    for rate, (*used, count) in runs.items():
        sidecars, clients = ((busy - rest) / count for busy, rest in zip(used, idle, strict=True))
        yield Row(
            f"CPU above idle for each request, at {count / sizes.seconds:.0f} a second",
            *([sidecars + clients], "the goal", [0.001], NO_MORE),
            case=f"{rate} offered",
            also={"sidecars": [sidecars], "clients": [clients]},
        )


def _used(engines):
    sidecars = {e.name: cpu_seconds(e.node.process.pid) for e in engines}
    threads = [e.host.call(helpers_cpu_seconds) for e in engines]
    return sidecars, threads[0] | threads[1]
