"""The real gossip core on an imaginary network, with every message serialized."""

from collections import deque
from random import Random

from kvlink_proto import word
from kvlink_proto.v1.admin_pb2 import NodeState
from kvlink_proto.v1.peer_pb2 import Gossip
from kvlink_proto.v1.record_pb2 import Record
from kvlink_sidecar.gossip.protocol import TICK, Close, Complain, Dial, Protocol, Send


class Network:
    def __init__(self):
        self.now = 0.0
        self.nodes = {}  # By address.
        self.paused = set()
        self.complaints = []
        self.sent_bytes = 0
        self.loses = lambda source, target, message: False
        self._ends = {}  # One end of each stream, as (core, stream id), to the other.
        self._held = deque()

    def start(self, name, seeds=(), address=None, generation=None, cluster="default"):
        address = address or name
        generation = generation or 1000 + round(self.now * 1000)
        record = Record(node=name, address=address, generation=generation, version=1)
        core = self.nodes[address] = Protocol(record, cluster, bool(seeds), Random(address))
        core.on_seeds(seeds, self.now)
        return core

    def kill(self, address):
        core = self.nodes.pop(address)
        for end in [end for end in self._ends if end[0] is core]:
            self._hang_up(end)

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for address, core in self.nodes.items():
                if address not in self.paused:
                    core.tick(self.now)
            self.settle()

    def settle(self):
        """Delivers all that is in flight, in no time."""
        while True:
            for address, core in self.nodes.items():
                for action in core.take_actions():
                    self._carry_out(address, core, action)
            due, self._held = self._held, deque()
            delivered = False
            for (core, stream), message in due:
                if core.record.address in self.paused:
                    self._held.append(((core, stream), message))
                    continue
                delivered = True
                if message is None:
                    core.on_closed(stream, self.now)
                else:
                    core.on_message(stream, Gossip.FromString(message), self.now)
            if not delivered:
                return

    def view(self, address):
        everyone = self.nodes[address].everyone()
        return {member.record.node: word(NodeState.DESCRIPTOR, member.state) for member in everyone}

    def _carry_out(self, address, core, action):
        match action:
            case Dial(stream, target) if target in self.nodes:
                far = self.nodes[target], self.nodes[target].on_inbound(self.now)
                self._ends[core, stream], self._ends[far] = far, (core, stream)
            case Dial(stream, _):
                self._held.append(((core, stream), None))
            case Send(stream, message) if far := self._ends.get((core, stream)):
                self.sent_bytes += message.ByteSize()
                if not self.loses(address, far[0].record.address, message):
                    self._held.append((far, message.SerializeToString()))
            case Close(stream):
                self._hang_up((core, stream))
            case Complain(text):
                self.complaints.append(text)

    def _hang_up(self, end):
        if far := self._ends.pop(end, None):
            del self._ends[far]
            self._held.append((far, None))
