"""Which of a group's suspects to leave out. Sans-IO, and a function of its input alone.

Suspicion can be wrong, and the engines that stay take the load. So, as in Envoy's outlier
detection, it has a budget. Each step below is taken whole or not at all: a fault that is too wide
for the budget is most likely not the engines', and leaving out some of them would cure nothing.

1. Engines that hang.
2. Engines whose API is silent.
3. Engines most of whose links are down.
4. One end of each other link that is down, since a router pairs any prefiller with any decoder.

A well engine that is left out sends its share to the others. If one of those has a fault that does
not show yet, a few more requests fail than on a static list, until it does.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kvlink_sidecar.feeds.serving.pairs import Group, Links, keep_apart


class Suspicions(NamedTuple):
    """The reasons, by address."""

    hung: Mapping[str, str]
    silent: Mapping[str, str]
    links: Links
    incompatible: Links  # Those of the links that are certain not to work, and need no budget.


def budget(engines: int) -> int:
    """A quarter of a role, or one engine if another stays."""
    return max(engines // 4, min(engines - 1, 1))


class _Role:
    def __init__(self, members: set[str]) -> None:
        self.staying = members
        self.room = budget(len(members))


class Outliers:
    def __init__(self, group: Group, suspicions: Suspicions) -> None:
        self.left_out = keep_apart(group, suspicions.incompatible)  # With the reasons.
        self._links = suspicions.links
        prefillers = _Role(group.prefillers - self.left_out.keys())
        decoders = _Role(group.decoders - self.left_out.keys())
        # Prefillers go first, since a decoder's requests last far longer.
        self._sides = (prefillers, decoders), (decoders, prefillers)
        self.has_working_pair = self._has_working_pair({*suspicions.hung, *suspicions.silent})
        # With no pair that is known to work, a suspect is a request's best chance.
        self.cured = (self.has_working_pair or not group.prefillers) and self._cure(suspicions)

    def _cure(self, suspicions: Suspicions) -> bool:
        well = [
            self._take(role, suspicions.hung) and self._take(role, suspicions.silent)
            for role, _ in self._sides
        ]
        # While a suspect stays, leaving out others would only send it more requests.
        return all(well) and self._mend_links()

    def _has_working_pair(self, suspects: set[str]) -> bool:
        prefillers, decoders = (role.staying - suspects for role, _ in self._sides)
        return any(len(decoders) > len(self._down(p, decoders)) for p in prefillers)

    def _mend_links(self) -> bool:
        for role, other in self._sides:
            shares = self._shares(role, other)
            self._take(role, {a: self._why(a, other.staying) for a in shares if shares[a] > 0.5})
        suspects = [
            (-share, side, address)
            for side, (role, other) in enumerate(self._sides)
            for address, share in self._shares(role, other).items()
        ]
        staying = [set(role.staying) for role, _ in self._sides]
        blamed: list[dict[str, str]] = [{}, {}]
        for _, side, address in sorted(suspects):
            has_room = len(blamed[side]) < self._sides[side][0].room
            if has_room and self._down(address, staying[1 - side]):
                blamed[side][address] = self._why(address, staying[1 - side])
                staying[side].remove(address)
        if any(self._down(prefiller, staying[1]) for prefiller in staying[0]):
            return False
        self.left_out |= blamed[0] | blamed[1]
        return True

    def _take(self, role: _Role, suspects: Mapping[str, str]) -> bool:
        ours = suspects.keys() & role.staying
        if len(ours) > role.room:
            return False
        role.staying -= ours
        role.room -= len(ours)
        self.left_out |= {address: suspects[address] for address in ours}
        return True

    def _shares(self, role: _Role, other: _Role) -> dict[str, float]:
        """For each engine with a link down, the share of its links that are."""
        counts = {a: len(self._down(a, other.staying)) for a in role.staying & self._links.keys()}
        return {address: count / len(other.staying) for address, count in counts.items() if count}

    def _down(self, address: str, among: set[str]) -> list[str]:
        return [other for other in self._links.get(address, ()) if other in among]

    def _why(self, address: str, among: set[str]) -> str:
        return self._links[address][min(self._down(address, among))]
