"""What goes into the serving set, and what comes out."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from kvlink_proto.v1.record_pb2 import EngineEntry, Halt, Role

PREFILL, DECODE, REPLICA = "prefill", "decode", "replica"
NO_PREFILLER = "no prefiller can serve, so the decoders prefill too"
_ROLES = {Role.ROLE_KV_PRODUCER: PREFILL, Role.ROLE_KV_CONSUMER: DECODE, Role.ROLE_REPLICA: REPLICA}


class RosterEngine(NamedTuple):
    engine_id: str
    life: str  # Its incarnation.
    address: str
    scheme: str
    role: str  # Empty for kv_both.
    kind: bytes  # Its profile. A large fleet has few kinds, and pairing is judged by kind.
    draining: bool
    halt: Halt.ValueType

    @classmethod
    def of(cls, entry: EngineEntry) -> "RosterEngine":
        names = entry.engine_id, entry.incarnation, entry.http_address, entry.scheme or "http"
        kind = entry.profile.SerializeToString(deterministic=True)
        return cls(*names, _ROLES.get(entry.profile.role, ""), kind, entry.draining, entry.halt)


@dataclass(frozen=True)
class Health:
    """What came of a call to an API's /health."""

    fault: str = ""
    dead: bool = False  # It refused, or gave an error. One that is silent may only be slow.
    same_model: bool = False  # Asked only of an API that has restarted unseen by the sidecar.


class Exclusion(Enum):
    """Why an API is not offered."""

    EXITED = auto()
    DRAINING = auto()
    HALTED = auto()  # It is paused, or shutting down.
    ALONE = auto()  # No engine of the other role is up.
    OTHER_MODE = auto()  # The router has no use for its role. Another router may.
    FAULT = auto()  # Anything else. Only this is reported to `kvlink doctor`.


class Alarm(Enum):
    """A fault of the whole set."""

    TOO_MANY_SUSPECTS = auto()
    NO_PREFILLER = auto()


class Verdict(NamedTuple):
    """On one API, which one engine or several data-parallel ranks are behind."""

    name: str
    role: str
    scheme: str = "http"
    draining: bool = False
    exclusion: Exclusion | None = None  # None if it is offered.
    reason: str = ""  # The exclusion, in words for people.
    group: str = ""  # Equal for the APIs that may be paired.
    prefills_too: bool = False  # It is a decoder, and no prefiller is left.

    @property
    def roles(self) -> tuple[str, ...]:
        return (PREFILL, DECODE) if self.prefills_too else (self.role,)

    def excluded(self, reason: str, exclusion: Exclusion = Exclusion.FAULT) -> "Verdict":
        return self._replace(exclusion=exclusion, reason=reason)
