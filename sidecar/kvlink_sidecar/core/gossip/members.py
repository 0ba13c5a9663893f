"""What one node believes about the others.

Death is never gossiped. Accusations are, and each node runs its own timer on them, so a node
always gets the chance to refute, and the dead cannot be handed to a newcomer.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvlink_proto.v1.admin_pb2 import NodeState
from kvlink_proto.v1.peer_pb2 import Accusation, Stamp
from kvlink_proto.v1.record_pb2 import Record
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.core.gossip.admission import check_record
from kvlink_sidecar.core.gossip.rings import Rings, hash64
from kvlink_sidecar.core.gossip.suspicion import CONFIRMATIONS, Suspicion
from kvlink_sidecar.core.limits import MAX_MEMBERS
from kvlink_sidecar.errors import RefusalError

FORGET_AFTER = 3600.0
# Of this many forgotten dead the address is kept, for a partition that outlasts FORGET_AFTER.
MAX_FORGOTTEN = 64

ALIVE, SUSPECT = NodeState.NODE_STATE_ALIVE, NodeState.NODE_STATE_SUSPECT
DEAD, LEFT = NodeState.NODE_STATE_DEAD, NodeState.NODE_STATE_LEFT


def age(versioned: Record | Stamp) -> tuple[int, int]:
    return versioned.generation, versioned.version


def stamp_of(record: Record) -> Stamp:
    return Stamp(node=record.node, generation=record.generation, version=record.version)


def detach(record: Record) -> Record:
    """A copy. A decoded record would keep the whole message that it came in alive."""
    return Record.FromString(record.SerializeToString())


@dataclass(frozen=True, slots=True)
class Member:
    record: Record
    state: NodeState.ValueType = ALIVE

    @property
    def live(self) -> bool:
        return self.state in (ALIVE, SUSPECT)

    @property
    def fingerprint(self) -> int:
        """Its part in the summary. Nodes forget the gone at different times, so those have none."""
        if not self.live:
            return 0
        record = self.record
        return hash64(f"{record.node}/{record.generation}/{record.version}/{self.state}")


class Members:
    def __init__(self) -> None:
        self.by_name: dict[str, Member] = {}
        self.live: set[str] = set()
        self.rings = Rings()
        self.summary = 0
        self.roster_revision = 0  # Grows when a name comes, goes, or enters or leaves `live`.
        self._gone_since: OrderedDict[str, float] = OrderedDict()
        self._forgotten: OrderedDict[str, str] = OrderedDict()
        self._suspicions: dict[str, Suspicion] = {}
        self._changes: dict[str, Member | None] = {}

    def take_changes(self) -> dict[str, Member | None]:
        changes, self._changes = self._changes, {}
        return changes

    def merge(self, record: Record, now: float) -> bool:
        """Takes in a record, and returns whether it was news. Raises RefusalError."""
        known = self.by_name.get(record.node)
        if known is None and record.left:
            return False  # Or nodes that forget it at different times would trade it for ever.
        if known is not None and age(record) <= age(known.record):
            return False
        check_record(record)
        if known is None:
            self._make_room()
            self.rings.add(record.node)
            self._forgotten.pop(record.node, None)
        self._put(Member(detach(record), LEFT if record.left else ALIVE), now)
        return True

    def accuse(self, accusation: Accusation, now: float) -> bool:
        """Takes in an accusation, and returns whether it was news."""
        name = accusation.stamp.node
        member = self.by_name.get(name)
        if member is None or not member.live or age(accusation.stamp) != age(member.record):
            return False
        first = name not in self._suspicions
        if first:
            self._put(Member(member.record, SUSPECT), now)
            self._suspicions[name] = Suspicion(now, min(CONFIRMATIONS, len(self.live) - 1))
        return self._suspicions[name].confirm(accusation.accuser) or first

    def expire(self, now: float) -> None:
        for name, suspicion in list(self._suspicions.items()):
            if now >= suspicion.deadline:
                self._put(Member(self.by_name[name].record, DEAD), now)
        while self._gone_since and now - next(iter(self._gone_since.values())) >= FORGET_AFTER:
            self._forget_longest_gone()

    def restart_suspicions(self, now: float) -> None:
        for suspicion in self._suspicions.values():
            suspicion.started = now

    def lost(self) -> list[tuple[str, str]]:
        """The name and last address of each node that may yet come back."""
        gone = [(name, self.by_name[name].record.address) for name in self._gone_since]
        return [*gone, *self._forgotten.items()]

    def give_up_on(self, name: str) -> None:
        self._forgotten.pop(name, None)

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
            if member.state in (SUSPECT, DEAD):
                yield Accusation(stamp=stamp_of(member.record))

    def _make_room(self) -> None:
        if len(self.by_name) + 1 < MAX_MEMBERS:  # This node is one of them.
            return
        if not self._gone_since:
            raise RefusalError(
                RefusalCause.REFUSAL_CAUSE_MEMBERS,
                f"the cluster is at its limit of {MAX_MEMBERS} members",
            )
        self._forget_longest_gone()

    def _forget_longest_gone(self) -> None:
        name, _ = self._gone_since.popitem(last=False)
        member = self.by_name.pop(name)
        self.rings.remove(name)
        self.roster_revision += 1
        self._changes[name] = None
        if member.state == DEAD:
            self._forgotten[name] = member.record.address
            if len(self._forgotten) > MAX_FORGOTTEN:
                self._forgotten.popitem(last=False)

    def _put(self, member: Member, now: float) -> None:
        name = member.record.node
        if before := self.by_name.get(name):
            self.summary ^= before.fingerprint
        self.summary ^= member.fingerprint
        self.by_name[name] = self._changes[name] = member
        self.roster_revision += (name in self.live) != member.live
        self._suspicions.pop(name, None)
        self._gone_since.pop(name, None)
        if member.live:
            self.live.add(name)
        else:
            self.live.discard(name)
            self._gone_since[name] = now
