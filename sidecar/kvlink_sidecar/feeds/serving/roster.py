"""The engines that a feed takes to be running. Sans-IO.

A silent sidecar is not a dead engine. So an engine that nobody vouches for any more stays as it was
last seen, until it is retired, its API refuses a connection, or another has its address.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from kvlink_proto.v1.serving_pb2 import Candidate
from kvlink_sidecar.core.directory import whole_id
from kvlink_sidecar.feeds.serving.terms import Health, RosterEngine


class Roster:
    def __init__(self) -> None:
        self._engines: dict[str, RosterEngine] = {}  # By incarnation.
        self._listed: set[str] = set()
        self._ended: set[str] = set()  # They are still in the record of a sidecar that is away.

    def by_address(self) -> dict[str, list[RosterEngine]]:
        found = defaultdict(list)
        for engine in sorted(self._engines.values(), key=lambda engine: engine.entry.engine_id):
            found[engine.entry.http_address].append(engine)
        return found

    def on_fleet(self, candidates: Iterable[Candidate], retired: Iterable[str]) -> None:
        self.on_sidecar_away()
        listed = {candidate.entry.incarnation: candidate for candidate in candidates}
        self._listed = set(listed)
        self._ended = {life for life in self._ended & self._listed if not listed[life].vouched_for}
        for life, candidate in listed.items():
            if candidate.vouched_for or not (life in self._engines or life in self._ended):
                self._engines[life] = RosterEngine.of(candidate)
        self._end(retired)
        for engines in self.by_address().values():
            if present := {engine.entry.engine_id for engine in engines if engine.vouched_for}:
                self._end(e.life for e in engines if not e.vouched_for and _superseded(e, present))

    def on_sidecar_away(self) -> None:
        self._engines = {life: replace(e, vouched_for=False) for life, e in self._engines.items()}

    def on_health(self, address: str, health: Health) -> None:
        if health.fault:
            self._end(
                life
                for life, engine in self._engines.items()
                if engine.entry.http_address == address
                and not engine.vouched_for
                and (health.dead or life not in self._listed)
            )

    def _end(self, lives: Iterable[str]) -> None:
        for life in list(lives):
            if self._engines.pop(life, None):
                self._ended.add(life)


def _superseded(engine: RosterEngine, present: set[str]) -> bool:
    """Only the data-parallel ranks of one server share an address."""
    engine_id = engine.entry.engine_id
    return engine_id in present or whole_id(engine_id) not in map(whole_id, present)
