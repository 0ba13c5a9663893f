"""What one node believes about the others.

Death is never gossiped. Accusations are, and each node runs its own timer on them, so a node
always gets the chance to refute, and the dead cannot be handed to a newcomer.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvlink_proto.v1.admin_pb2 import NodeState
from kvlink_proto.v1.peer_pb2 import Accusation, Stamp
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.gossip.rings import hash64
from kvlink_sidecar.gossip.suspicion import CONFIRMATIONS, Suspicion

FORGET_AFTER = 3600.0


def age(versioned: Record | Stamp) -> tuple[int, int]:
    return versioned.generation, versioned.version


def stamp_of(record: Record) -> Stamp:
    return Stamp(node=record.node, generation=record.generation, version=record.version)


def fingerprint(record: Record) -> int:
    return hash64(f"{record.node}/{record.generation}/{record.version}")


@dataclass
class Member:
    record: Record
    state: NodeState.ValueType = NodeState.NODE_STATE_ALIVE

    @property
    def live(self) -> bool:
        return self.state in (NodeState.NODE_STATE_ALIVE, NodeState.NODE_STATE_SUSPECT)


class Members:
    def __init__(self) -> None:
        self.by_name: dict[str, Member] = {}
        self.live: set[str] = set()
        self._gone_since: dict[str, float] = {}
        self.summary = 0
        self.revision = 0  # Grows with any change.
        self.roster_revision = 0  # Grows when a name comes, goes, or enters or leaves `live`.
        self._suspicions: dict[str, Suspicion] = {}

    def merge(self, record: Record, now: float) -> bool:
        """Takes in a record, and returns whether it was news."""
        known = self.by_name.get(record.node)
        if known is None and record.left:
            return False  # Or nodes that forget it at different times would trade it for ever.
        if known is not None and age(record) <= age(known.record):
            return False
        state = NodeState.NODE_STATE_LEFT if record.left else NodeState.NODE_STATE_ALIVE
        self._put(Member(record, state), now)
        return True

    def accuse(self, accusation: Accusation, now: float) -> bool:
        """Takes in an accusation, and returns whether it was news."""
        name = accusation.stamp.node
        member = self.by_name.get(name)
        if member is None or not member.live or age(accusation.stamp) != age(member.record):
            return False
        first = name not in self._suspicions
        if first:
            member.state = NodeState.NODE_STATE_SUSPECT
            self._suspicions[name] = Suspicion(now, min(CONFIRMATIONS, len(self.live) - 1))
            self.revision += 1
        return self._suspicions[name].confirm(accusation.accuser) or first

    def expire(self, now: float) -> None:
        for name, suspicion in list(self._suspicions.items()):
            if now >= suspicion.deadline:
                self._put(Member(self.by_name[name].record, NodeState.NODE_STATE_DEAD), now)
        for name, since in list(self._gone_since.items()):
            if now - since >= FORGET_AFTER:
                del self.by_name[name], self._gone_since[name]
                self.revision += 1
                self.roster_revision += 1

    def restart_suspicions(self, now: float) -> None:
        for suspicion in self._suspicions.values():
            suspicion.started = now

    def stamps(self) -> list[Stamp]:
        return [stamp_of(member.record) for member in self.by_name.values() if member.live]

    def repairs(self, stamps: Iterable[Stamp]) -> Iterator[Record | Accusation]:
        """What a node with these live members has missed."""
        theirs = {stamp.node: age(stamp) for stamp in stamps}
        for name, member in self.by_name.items():
            if name not in theirs and not member.live:
                continue
            # A node gets its own record back, in case its clock has been set back since.
            if theirs.get(name, (0, 0)) < age(member.record):
                yield member.record
            if member.state in (NodeState.NODE_STATE_SUSPECT, NodeState.NODE_STATE_DEAD):
                yield Accusation(stamp=stamp_of(member.record))

    def _put(self, member: Member, now: float) -> None:
        name = member.record.node
        was_live = name in self.live
        if was_live:
            self.summary ^= fingerprint(self.by_name[name].record)
        self.by_name[name] = member
        self._suspicions.pop(name, None)
        if member.live:
            self.summary ^= fingerprint(member.record)
            self.live.add(name)
            self._gone_since.pop(name, None)
        else:
            self.live.discard(name)
            self._gone_since[name] = now
        self.revision += 1
        self.roster_revision += was_live != member.live
