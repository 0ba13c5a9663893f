"""A long search for faults that gossip does not recover from: `search.py [TRIALS [FIRST_SEED]]`."""

import sys

from rig.search import search


def main(trials="5000", first="0"):
    seeds = range(int(first), int(first) + int(trials))
    search(seeds)
    print(f"seeds {seeds[0]} to {seeds[-1]} all converged (simulated)")


main(*sys.argv[1:])
