from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Sizes:
    prefillers: int = 32
    silent: int = 3
    decoders: int = 8
    rounds: int = 5  # Of each trial that needs a new engine.
    joins: int = 11  # Rounds of the trial with a new prefiller, which is short and uneven.
    pairs: int = 12  # Of new engines for each arm of a warm trial.
    short_reads: int = 15  # On each of those, as are the next two.
    long_reads: int = 3
    bursts: int = 9
    busy_reads: int = 9
    push_pairs: int = 5
    push_requests: int = 3  # On each of those, for each length.
    chunks: int = 8
    # How many requests, and how many tokens they share.
    queues: tuple[tuple[int, int], ...] = ((10, 0), (200, 32_768), (6000, 0))
    queue_steps: int = 300
    rates: tuple[int, ...] = (10, 30, 100)  # Requests a second.
    long_tokens: int = 32_768
    lookups: int = 5000
    seconds: float = 20  # Of each trial that samples a steady state: two rounds of probes.
    real_fleets: tuple[int, ...] = (8, 32, 128)
    stand_in_fleets: tuple[int, ...] = (8, 32, 128, 320)
    # What one sidecar usually has. It is also tried with ten times as many.
    engines: int = 16
    leases: int = 1600
    members: int = 100
    passers_by: int = 300  # Prefillers that come and go beside a stuck worker.

    def shortened(self):
        fewer = {"rounds": 3, "joins": 5, "pairs": 8}
        return replace(self, **{name: min(n, getattr(self, name)) for name, n in fewer.items()})


FULL = Sizes()
# Only shows that the benchmark runs.
TOY = Sizes(
    prefillers=2,
    silent=1,
    decoders=1,
    rounds=1,
    joins=1,
    pairs=1,
    bursts=1,
    busy_reads=1,
    push_pairs=1,
    push_requests=1,
    chunks=2,
    queues=((2, 32),),
    queue_steps=4,
    rates=(10,),
    short_reads=2,
    long_reads=1,
    long_tokens=1024,
    lookups=20,
    seconds=0.5,
    real_fleets=(1, 2),
    stand_in_fleets=(1, 2),
    engines=1,
    leases=10,
    members=2,
    passers_by=2,
)
