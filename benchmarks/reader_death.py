"""Whether a prefiller outlives readers that die in mid-read over TCP: `reader_death.py [DEATHS]`.

It runs on bare peers. RIG_NIXL=nixl_cu12 chooses that variant of NIXL.
"""

import os
import sys

import psutil

from rig import bare


def main(deaths="100"):
    os.environ.update(NIXL_LOG_LEVEL="ERROR", UCX_HANDLE_ERRORS="none")
    for patched, count in (False, 5), (True, int(deaths)):
        with bare.peers() as start:
            source, survived, memory = start(patch_ucx=patched), 0, []
            for number in range(count):
                bare.die_in_mid_read(start(), source, replying=number % 2)
                source.process.join(0.2 if patched else 2)  # A later round finds a slower crash.
                if source.process.is_alive():
                    survived += 1
                    memory.append(psutil.Process(source.process.pid).memory_info().rss)
                else:
                    source = start(patch_ucx=patched)
        print(f"{'patched' if patched else 'unpatched'}: it survived {survived} of {count} deaths")
    print(f"and grew by {(memory[-1] - memory[0]) / 1e6:.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
