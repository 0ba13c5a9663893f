"""What goes into the serving set, and what comes out."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from kvlink_proto.v1.record_pb2 import EngineEntry, Role
from kvlink_proto.v1.serving_pb2 import Candidate

PREFILL, DECODE = "prefill", "decode"
_ROLES = {Role.ROLE_KV_PRODUCER: PREFILL, Role.ROLE_KV_CONSUMER: DECODE}


@dataclass(frozen=True)
class RosterEngine:
    entry: EngineEntry
    vouched_for: bool
    kind: bytes  # Its profile. A large fleet has few kinds, and pairing is judged by kind.

    @classmethod
    def of(cls, candidate: Candidate) -> "RosterEngine":
        kind = candidate.entry.profile.SerializeToString(deterministic=True)
        return cls(candidate.entry, candidate.vouched_for, kind)

    @property
    def life(self) -> str:
        return self.entry.incarnation

    @property
    def role(self) -> str:
        """Empty for kv_both."""
        return _ROLES.get(self.entry.profile.role, "")


@dataclass(frozen=True)
class Health:
    """What came of a call to an API's /health."""

    fault: str = ""
    dead: bool = False  # It refused, or gave an error. One that is silent may only be slow.


class Exclusion(Enum):
    """Why an API is not offered."""

    EXITED = auto()
    DRAINING = auto()
    ALONE = auto()  # No engine of the other role is up.
    FAULT = auto()  # Anything else. Only this is reported to `kvlink doctor`.


@dataclass(frozen=True)
class Verdict:
    """On one API, which one engine or several data-parallel ranks are behind."""

    name: str
    role: str
    exclusion: Exclusion | None = None  # None if it is offered.
    reason: str = ""  # The exclusion, in words for people.
    group: str = ""  # Equal for the APIs that may be paired.
    draining: bool = False

    def excluded(self, reason: str, exclusion: Exclusion = Exclusion.FAULT) -> "Verdict":
        return replace(self, exclusion=exclusion, reason=reason)
