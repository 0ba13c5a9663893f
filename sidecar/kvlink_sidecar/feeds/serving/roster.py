"""The engines that a feed takes to be running. Sans-IO.

A silent sidecar is not a dead engine. So an engine that nobody vouches for any more stays as it was
last seen, until it is retired, its API refuses a connection, or another has its address.

While the feed's own sidecar is away it hears of no new engine. An API that has been dead and then
answers again is taken for a restart of the engine that had it, as a static list would take it.
"""

from collections.abc import Iterable

from kvlink_proto import whole_id
from kvlink_proto.v1.record_pb2 import HALT_UNSPECIFIED
from kvlink_proto.v1.serving_pb2 import Candidate
from kvlink_sidecar.feeds.serving.terms import RosterEngine

RESTART_TAKES = 1800.0  # At most. Later, the address of an engine that has exited means nothing.


class Roster:
    def __init__(self) -> None:
        self.apis: dict[str, list[RosterEngine]] = {}  # By address.
        self.outdated = False  # The feed's own sidecar is away.
        # Their APIs have died meanwhile, so whatever answers there now is unknown.
        self.restarted: set[str] = set()
        self.vacated: dict[str, RosterEngine] = {}  # The last engine at each address.
        self._vacated_at: dict[str, float] = {}
        self._engines: dict[str, RosterEngine] = {}  # By incarnation.
        self._listed: set[str] = set()
        self._vouched_for: set[str] = set()
        self._ended: set[str] = set()  # They are still in the record of a sidecar that is away.

    def has_witness(self, life: str) -> bool:
        """Whether news of this engine reaches the feed."""
        return not self.outdated and life in self._vouched_for

    def is_unreachable(self, life: str) -> bool:
        """Whether, as last heard, other sidecars cannot reach the engine's."""
        return life not in self._vouched_for

    def on_fleet(self, candidates: Iterable[Candidate], retired: Iterable[str]) -> None:
        self._end(self._engines[life] for life in self.restarted)
        listed = {candidate.entry.incarnation: candidate for candidate in candidates}
        self.outdated, self._listed = False, set(listed)
        self._vouched_for = {life for life, candidate in listed.items() if candidate.vouched_for}
        self._ended &= self._listed - self._vouched_for
        for life, candidate in listed.items():
            if candidate.vouched_for or not (life in self._engines or life in self._ended):
                self._engines[life] = RosterEngine.of(candidate.entry)
        self.apis = {}
        for engine in sorted(self._engines.values()):
            self.apis.setdefault(engine.address, []).append(engine)
        self._end(self._engines[life] for life in retired if life in self._engines)
        self.vacated = {a: engine for a, engine in self.vacated.items() if a not in self.apis}
        for engines in [engines for engines in self.apis.values() if len(engines) > 1]:
            if present := {e.engine_id for e in engines if self.has_witness(e.life)}:
                unheard = (e for e in engines if not self.has_witness(e.life))
                self._end(e for e in unheard if _superseded(e, present))

    def on_dead(self, address: str) -> None:
        if not self.outdated:
            self._end(e for e in self.apis.get(address, ()) if not self.has_witness(e.life))
            return
        # Not before it is seen dead: an engine that sleeps is retired too, and its API answers.
        last = self.vacated.pop(address, None)
        if engines := [last] if last else self.apis.get(address):
            self.apis[address] = [
                e._replace(draining=False, halt=HALT_UNSPECIFIED) for e in engines
            ]
            self._engines |= {engine.life: engine for engine in self.apis[address]}
            self.restarted.update(engine.life for engine in engines)

    def on_long_silence(self, address: str) -> None:
        self._end(e for e in self.apis.get(address, ()) if e.life not in self._listed)

    def expire(self, now: float) -> None:
        self._vacated_at = {address: self._vacated_at.get(address, now) for address in self.vacated}
        for address, since in self._vacated_at.items():
            if now - since >= RESTART_TAKES:
                del self.vacated[address]

    def clear(self) -> None:
        self._end(self._engines.values())
        self.vacated = {}

    def _end(self, engines: Iterable[RosterEngine]) -> None:
        for engine in set(engines):
            del self._engines[engine.life]
            self._ended.add(engine.life)
            self.restarted.discard(engine.life)
            self.apis[engine.address].remove(engine)
            if not self.apis[engine.address]:
                del self.apis[engine.address]
                self.vacated[engine.address] = engine


def _superseded(engine: RosterEngine, present: set[str]) -> bool:
    """Only the data-parallel ranks of one server share an address."""
    return engine.engine_id in present or whole_id(engine.engine_id) not in map(whole_id, present)
