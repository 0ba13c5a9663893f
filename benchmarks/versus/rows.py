"""One line of the results: KVLink's samples, a peer's, and the bound that a target sets."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

QUANTILES = {"median": 50, "p90": 90, "p99": 99, "worst": 100}
# For samples that were taken side by side, each on engines of its own.
GEOMEAN = "geomean"
SCALES = {"ms": 1e3, "µs": 1e6, "MB": 1e-6, "kB": 1e-3}  # From seconds and bytes.


@dataclass(frozen=True)
class Target:
    text: str
    bound: Callable[[float], float]  # From the peer's figure.
    at_least: bool = False


def within(factor):
    return Target(f"at most {factor:g} times", lambda peer: factor * peer)


def below(factor):
    return Target(f"{factor:g} times below", lambda peer: peer / factor)


NO_MORE = Target("no more", lambda peer: peer)


@dataclass(frozen=True)
class Row:
    measure: str
    ours: list[float]
    peer: str
    theirs: list[float]
    target: Target
    unit: str = "ms"
    statistic: str = "median"
    case: str = ""
    also: dict[str, list[float]] = field(default_factory=dict)  # In the same unit.
    # For `GEOMEAN`: a second arm like the peer, whose ratio shows what the method can resolve.
    control: list[float] = field(default_factory=list)

    def as_json(self):
        ours, theirs = (summary(s)[self.statistic] for s in (self.ours, self.theirs))
        bound, scale = self.target.bound(theirs), SCALES.get(self.unit, 1)
        interval = ratio_interval(self.ours, self.theirs, self.statistic)
        row = {
            "measure": self.measure,
            "case": self.case,
            "unit": self.unit,
            "statistic": self.statistic,
            "kvlink": summary(self.ours, scale),
            "peer": {"name": self.peer, **summary(self.theirs, scale)},
            "ratio": ours / theirs if theirs else None,
            "interval": interval,
            "target": self.target.text,
            "bound": bound * scale,
            "met": ours >= bound if self.target.at_least else ours <= bound,
            "within_noise": bool(interval and interval[0] <= bound / theirs <= interval[1]),
            "also": {name: summary(samples, scale) for name, samples in self.also.items()},
        }
        if self.control:
            row["control"] = {
                "ratio": summary(self.control)[GEOMEAN] / theirs,
                "interval": ratio_interval(self.control, self.theirs),
            }
        return row


def summary(samples, scale=1):
    figures = {name: float(np.percentile(samples, q)) * scale for name, q in QUANTILES.items()}
    geomean = float(stats.gmean(samples)) * scale if min(samples) > 0 else None
    return {"samples": len(samples), **figures, GEOMEAN: geomean}


def ratio_interval(ours, theirs, statistic=GEOMEAN):
    """At 95%. None where the samples cannot give one."""
    if min(len(ours), len(theirs)) < 3 or min(*ours, *theirs) <= 0:
        return None
    if statistic == GEOMEAN:
        return np.exp(stats.ttest_rel(np.log(ours), np.log(theirs)).confidence_interval()).tolist()

    def ratio(*sides, axis):
        return np.divide(*(np.percentile(side, QUANTILES[statistic], axis) for side in sides))

    found = stats.bootstrap((ours, theirs), ratio, n_resamples=999, method="percentile", rng=0)
    return list(map(float, found.confidence_interval))
