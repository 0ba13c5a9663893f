"""A long chaos run: `chaos.py [prefixes] REQUESTS [SEED [RELEASE [UCX_TLS]]]`."""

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
