"""Tells an engine that was stopped from one that has crashed. Sans-IO."""

from kvlink_proto.loads import clip
from kvlink_proto.v1.record_pb2 import HALT_SHUTTING_DOWN, Ending, EngineEntry, WorkerEntry

MAX_TEXT_BYTES = 400  # Two of them fit in a retired entry.
_WORDLESS = "ended without a word: it was killed, as for lack of memory, or its native code crashed"


class Endings:
    """By session."""

    def __init__(self) -> None:
        self._farewells: dict[str, str | None] = {}  # None while one is owed.
        self._lost_workers: dict[str, str] = {}  # By their scheduler's session.

    def expect_farewell(self, session: str) -> None:
        self._farewells.setdefault(session, None)

    def on_farewell(self, session: str, error: str) -> None:
        self._farewells[session] = error

    def on_worker_exit(self, session: str, worker: WorkerEntry, scheduler: str | None) -> None:
        if self._farewells.get(session) is None and scheduler:
            rank = f"its worker pp{worker.pp_rank}-tp{worker.tp_rank}"
            self._lost_workers.setdefault(scheduler, f"{rank} {_WORDLESS}")

    def of_scheduler(self, session: str, engine: EngineEntry) -> Ending:
        ending = Ending(engine_id=clip(engine.engine_id, MAX_TEXT_BYTES))
        error = self._farewells.get(session, "")
        if session not in self._farewells:
            ending.cause = "its connector is too old to say why"
        elif error:
            cause = self._lost_workers.get(session, error)
            ending.crashed, ending.cause = True, clip(cause, MAX_TEXT_BYTES)
        elif error is None and not (engine.draining or engine.halt == HALT_SHUTTING_DOWN):
            ending.crashed, ending.cause = True, f"it {_WORDLESS}"
        return ending

    def forget(self, session: str) -> None:
        self._farewells.pop(session, None)
        self._lost_workers.pop(session, None)
