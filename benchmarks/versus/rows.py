"""One line of the results: KVLink's samples, a peer's, and the bound that a target sets."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

QUANTILES = {"median": 50, "p90": 90, "p99": 99, "worst": 100}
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

    def as_json(self):
        ours, theirs = (summary(s)[self.statistic] for s in (self.ours, self.theirs))
        bound, scale = self.target.bound(theirs), SCALES.get(self.unit, 1)
        return {
            "measure": self.measure,
            "case": self.case,
            "unit": self.unit,
            "statistic": self.statistic,
            "kvlink": summary(self.ours, scale),
            "peer": {"name": self.peer, **summary(self.theirs, scale)},
            "ratio": ours / theirs if theirs else None,
            "target": self.target.text,
            "bound": bound * scale,
            "met": ours >= bound if self.target.at_least else ours <= bound,
            "also": {name: summary(samples, scale) for name, samples in self.also.items()},
        }


def summary(samples, scale=1):
    figures = {name: float(np.percentile(samples, q)) * scale for name, q in QUANTILES.items()}
    return {"samples": len(samples), **figures}
