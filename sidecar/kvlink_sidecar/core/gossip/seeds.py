"""Whom to dial besides the neighbours, so that nodes find the cluster and partitions heal."""

from collections.abc import Collection
from random import Random

from kvlink_sidecar.core.gossip.members import Members

DIALS_AT_ONCE = 3
RETRY_WHILE_ALONE = 0.5
RETRY_IN_COMPANY = 5.0

Target = tuple[str, str | None]  # An address, and the name of the node that must be there.


class Seeds:
    def __init__(self, me: str, members: Members, random: Random, expected: bool) -> None:
        self._me = me
        self._members = members
        self._random = random
        self._awaiting_resolution = expected
        # The node that last answered at each seed, whose own address may be spelled otherwise.
        self._names: dict[str, str | None] = {}
        self._untried: set[str] = set()
        self._last_round = float("-inf")

    @property
    def all_tried(self) -> bool:
        return not self._awaiting_resolution and not self._untried

    def replace(self, addresses: Collection[str]) -> None:
        self._untried = {a for a in addresses if a in self._untried or a not in self._names}
        self._names = {address: self._names.get(address) for address in addresses}
        self._awaiting_resolution = False

    def answered(self, address: str, name: str) -> None:
        if address in self._names:
            self._names[address] = name

    def tried(self, address: str) -> None:
        self._untried.discard(address)

    def due(self, dialling: Collection[str], now: float) -> list[Target]:
        members = self._members
        if self._untried and not members.live:
            room = DIALS_AT_ONCE - len(self._untried.intersection(dialling))
            return self._sample(self._untried.difference(dialling), room)
        if now - self._last_round < (RETRY_IN_COMPANY if members.live else RETRY_WHILE_ALONE):
            return []
        self._last_round = now
        covered = self._live_addresses().union(dialling)
        seeds = self._sample(self._strangers() - covered, 1 if members.live else DIALS_AT_ONCE)
        return seeds + self._one_of_the_lost(covered)

    def apart(self) -> set[str]:
        """The seeds at which no live member is known to be."""
        strangers = self._strangers()
        return strangers and strangers - self._live_addresses()

    def _strangers(self) -> set[str]:
        live = self._members.live
        return {at for at, name in self._names.items() if name != self._me and name not in live}

    def _live_addresses(self) -> set[str]:
        return {self._members.by_name[name].record.address for name in self._members.live}

    def _one_of_the_lost(self, covered: set[str]) -> list[Target]:
        """At odds that give each about one dial a round, from the whole cluster."""
        lost = [(address, name) for name, address in self._members.lost() if address not in covered]
        if self._random.random() * (len(self._members.live) + 1) >= len(lost):
            return []
        return [self._random.choice(lost)]

    def _sample(self, addresses: set[str], count: int) -> list[Target]:
        chosen = self._random.sample(sorted(addresses), max(0, min(count, len(addresses))))
        return [(address, None) for address in chosen]
