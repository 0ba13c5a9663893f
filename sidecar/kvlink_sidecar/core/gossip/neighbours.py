"""Which members a node dials and watches, and when it accuses one that it cannot reach."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.core.gossip.members import Members, age
from kvlink_sidecar.core.gossip.rings import RINGS

# How many unreached members a node looks past, on each ring.
MAX_STAND_INS = 3
# A neighbour that refutes but stays out of reach is alive behind a broken path. Each refutation
# is a record for the whole cluster to carry, so it is accused ever more rarely.
FIRST_PATIENCE = 2.0
LAST_PATIENCE = 30.0


@dataclass
class _Grievance:
    accused: tuple[int, int]  # The age of the record that was last accused.
    at: float
    patience: float = FIRST_PATIENCE


class Neighbours:
    def __init__(self, me: str, members: Members) -> None:
        self._me = me
        self._members = members
        self._chosen: list[str] = []
        self._chosen_for: tuple[int, frozenset[str]] = (0, frozenset())
        self._unreached: dict[str, _Grievance | None] = {}
        self._redial_at: dict[str, tuple[float, int]] = {}  # With the generation it is for.

    @property
    def current(self) -> list[str]:
        inputs = self._members.roster_revision, frozenset(self._unreached)
        if inputs != self._chosen_for:
            self._chosen = []
            for ring in range(RINGS):
                self._chosen += list(self._choose_on(ring))
            self._unreached = {n: g for n, g in self._unreached.items() if n in self._chosen}
            self._redial_at = {n: t for n, t in self._redial_at.items() if n in self._chosen}
            self._chosen_for = self._members.roster_revision, frozenset(self._unreached)
        return self._chosen

    @property
    def unreached(self) -> set[str]:
        return self._members.live.intersection(self._unreached)

    def due(self, watched: Collection[str | None], now: float) -> list[str]:
        return [name for name in self.current if name not in watched and self._is_due(name, now)]

    def redial_at(self, name: str, time: float) -> None:
        if member := self._members.by_name.get(name):
            self._redial_at[name] = time, member.record.generation

    def on_reached(self, name: str) -> None:
        self._unreached.pop(name, None)

    def on_unreached(self, name: str) -> None:
        self._unreached.setdefault(name, None)

    def may_accuse(self, record: Record, now: float) -> bool:
        """Asked about an unreached neighbour. A yes is taken as an accusation made."""
        last = self._unreached.get(record.node)
        if last is None or last.accused[0] != record.generation:
            self._unreached[record.node] = _Grievance(age(record), now)
        elif last.accused != age(record):
            if now - last.at < last.patience:
                return False
            patience = min(2 * last.patience, LAST_PATIENCE)
            self._unreached[record.node] = _Grievance(age(record), now, patience)
        return True

    def _is_due(self, name: str, now: float) -> bool:
        time, generation = self._redial_at.get(name, (now, 0))
        return now >= time or generation != self._members.by_name[name].record.generation

    def _choose_on(self, ring: int) -> Iterator[str]:
        """The next live member within reach that no other ring gave, and some on the way to it.

        Ring 0 alone is one cycle through all live members, so news always has a path. The first
        member that is gone is dialled too, which finds a restarted node that has no seeds.
        """
        passed_gone, passed_unreached = False, 0
        for name in self._members.rings.after(self._me, ring):
            if name in self._chosen:
                continue
            if name in self._members.live:
                yield name
                if name not in self._unreached or passed_unreached == MAX_STAND_INS:
                    return
                passed_unreached += 1
            elif not passed_gone:
                passed_gone = True
                yield name
