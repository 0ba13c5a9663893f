"""A long chaos run: `chaos.py REQUESTS [SEED [RELEASE]]`."""

import sys
import time

from rig import model
from rig.chaos import Chaos
from rig.engines import RELEASES, ForkServer
from rig.fleet import Fleet


def main(requests, seed="1", release=RELEASES[-1]):
    with Fleet() as scratch:
        server = ForkServer(scratch.folder, release, model.write_config(scratch.folder))
        try:
            with Fleet(server) as fleet:
                started = time.monotonic()
                counts = Chaos(fleet, int(seed)).play(int(requests))
        except BaseException:
            print(server.process.log[-20000:])
            raise
        finally:
            server.process.kill()
    print(f"vLLM {release}, seed {seed}, {time.monotonic() - started:.0f} s: all checks held")
    for name, count in sorted(counts.items()):
        print(f"{count:16,} {name}")


main(*sys.argv[1:])
