"""Sidecars' nodes with no I/O, whose records and notices the test carries."""

from random import Random

from kvlink_proto import payload_hash
from kvlink_proto.v1.engine_pb2 import AgentSettings, Event, SchedulerState, WorkerState
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.core.agents import Agents
from kvlink_sidecar.core.gossip.protocol import Protocol
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.core.planner import Order
from rig.records import PRODUCER, engine, profile


class Host:
    """One node. An engine `E` has the sessions `E worker` and `E scheduler`."""

    def __init__(self, name="node", max_links=64):
        gossip = Protocol(Record(node=name, address=f"{name}:1", generation=1), "", False, Random())
        self.node = Node(gossip, Agents(name, AgentSettings()), max_links)

    def tell(self, session, now=0, **event):
        self.node.on_events(session, [Event(**event)], now)

    def attach_worker(self, name, role=PRODUCER, now=0, **fields):
        state = {"agent_name": name, "payload": name.encode(), "profile": profile(role)} | fields
        self.tell(f"{name} worker", now, worker=WorkerState(engine_id=name, **state))

    def attach_scheduler(self, name, role=PRODUCER, now=0, incarnation=None, entry=None, **fields):
        entry = engine(name, [payload_hash(name.encode())], role, **entry or {})
        entry.incarnation = name if incarnation is None else incarnation
        self.tell(f"{name} scheduler", now, scheduler=SchedulerState(engine=entry, **fields))

    def start(self, name, role=PRODUCER, now=0, **fields):
        self.attach_worker(name, role, now)
        self.attach_scheduler(name, role, now, **fields)

    def hear_of(self, other, now=0):
        other.node.advance(now)
        self.node.gossip.members.merge(other.node.gossip.record, now)

    def actions(self, kind, now=0):
        return [action for action in self.node.advance(now) if isinstance(action, kind)]

    def orders(self, kind, now=0):
        """The orders of one kind that are due, each with its session."""
        orders = self.actions(Order, now)
        return [(o.session, getattr(o.message, kind)) for o in orders if o.message.HasField(kind)]
