"""A long chaos run: `chaos.py [prefixes] REQUESTS [SEED [RELEASE [UCX_TLS]]]`.

Requests go through three prefillers and four decoders (weightless, TP1 and TP2, both policies) on
four sidecars. Two faults at a time kill, freeze or move engines and sidecars, change weights, fail
or hold reads, break connections or drop notifications. Bursts overfill the caches of an engine that
starts nothing for longer than every timeout. A fifth of the requests use push mode, and one in
seven is late, replayed, mangled or otherwise abused. Every 5,000 requests, each block must come
free and each pair be linked.

`prefixes` sends chats to three replicas and a pair whose caches are too small, with such faults,
cache resets and bursts on one prefix.
"""

import sys
import time
from functools import partial

from rig.chaos import Chaos
from rig.engines import RELEASES
from rig.fleet import TCP, Fleet, fork_server
from rig.sharing_chaos import SharingChaos


def main(kind, requests="100000", seed="1", release=RELEASES[-1], transports=TCP):
    with fork_server(release) as server, Fleet(server) as fleet:
        started = time.monotonic()
        try:
            chaos = kind(fleet, int(seed), transports=transports)
            counts = chaos.play(int(requests))
        except BaseException:
            print(fleet.engine_log[-20000:])
            raise
    seconds = time.monotonic() - started
    print(f"vLLM {release}, {transports}, seed {seed}, {seconds:.0f} s: all checks held")
    for name, count in sorted(counts.items()):
        print(f"{count:16,} {name}")


if sys.argv[1:2] == ["prefixes"]:
    main(SharingChaos, *sys.argv[2:])
else:
    main(partial(Chaos, concurrency=160), *sys.argv[1:])
