"""The real gossip core on an imaginary network. A seed decides everything, so a run repeats.

Every message is serialized and held to the size limit. Streams behave as TCP's do: they keep
order, a lost packet comes late, and what a cut held up arrives when it is mended.
"""

import heapq
import itertools
from dataclasses import dataclass, field
from random import Random

from kvlink_proto import word
from kvlink_proto.v1.admin_pb2 import NODE_STATE_DEAD, NodeState
from kvlink_proto.v1.peer_pb2 import Gossip
from kvlink_proto.v1.record_pb2 import Record
from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.core.gossip.actions import Close, Complain, Dial, Send
from kvlink_sidecar.core.gossip.protocol import TICK, Protocol
from kvlink_sidecar.core.limits import MAX_PEER_MESSAGE_BYTES

EPOCH = 1_800_000_000
RETRANSMISSION = 0.2
OPEN, CLOSED = "open", "closed"  # What a stream carries besides messages.


@dataclass(eq=False)
class Host:
    """One life of one sidecar."""

    name: str
    address: str
    core: Protocol
    clock_offset: float = 0.0
    running: bool = True
    backlog: list | None = None  # While it is paused: what it will find on waking.
    ends: dict = field(default_factory=dict)  # By stream id.


@dataclass(eq=False, slots=True)
class End:
    address: str
    host: Host | None = None  # On the side that is dialled, set when the dial arrives.
    stream: int | None = None
    far: "End" = None
    last_arrival: float = 0.0
    held: list = field(default_factory=list)  # On their way to this end, behind a cut.


class Simulator:
    def __init__(self, seed=0, delay=0.001, jitter=0.0, loss=0.0):
        self.random = Random(seed)
        self.delay, self.jitter, self.loss = delay, jitter, loss
        self.now = 0.0
        self.hosts = {}  # Those that run, by address.
        self.verdicts = []  # (time, observer, the node that it declared dead)
        self.complaints = []  # (node, cause, text)
        self.sent_bytes = self.largest_message = 0
        # Whole messages are lost only when a stream's backlog is full.
        self.drops = lambda source, target, message: False
        self.on_change = lambda host, name, member: None
        self._cuts, self._walled, self._vanished = set(), set(), set()
        self._blocked = {}  # Ends that have something held, in order.
        self._events, self._order = [], itertools.count()

    # What happens to nodes.

    def start(self, name, seeds=(), address=None, cluster="default", wall_clock_step=0.0):
        address = address or name
        generation = round((EPOCH + self.now + wall_clock_step) * 1e6)
        record = Record(
            node=name, address=address, generation=generation, version=1, metrics_address=address
        )
        core = Protocol(record, cluster, bool(seeds), Random(self.random.random()))
        host = self.hosts[address] = Host(name, address, core, self.random.uniform(0, 1e5))
        self._vanished.discard(address)
        self._at(self.now + self.random.uniform(0, TICK), self._tick, host)
        self._feed(host, core.on_seeds, seeds)
        return host

    def publish(self, address, workers, engines=()):
        host = self.hosts[address]
        host.core.publish(workers, list(engines))
        self._carry_out(host)

    def kill(self, address):
        """The process ends, and its kernel closes its streams and refuses new ones."""
        host = self.hosts.pop(address)
        host.running = False
        for end in host.ends.values():
            self._transmit(end, CLOSED)

    def vanish(self, address):
        """The machine is gone, without a word."""
        self.hosts.pop(address).running = False
        self._vanished.add(address)

    def leave(self, address):
        self.hosts[address].core.leave()
        self._carry_out(self.hosts[address])
        self.kill(address)

    def pause(self, address):
        if self.hosts[address].backlog is None:
            self.hosts[address].backlog = []

    def resume(self, address):
        host = self.hosts[address]
        backlog, host.backlog = host.backlog or [], None
        if self.random.random() < 0.5:  # Its timer may fire before it reads, or after.
            self._feed(host, host.core.tick)
        for end, item in backlog:
            self._deliver(end, item)

    def step_clock(self, address, seconds):
        """A monotonic clock jumps only forward, as after a virtual machine's migration."""
        self.hosts[address].clock_offset += seconds

    # What happens to the network.

    def cut(self, sources, targets):
        """One way."""
        self._cuts.update(itertools.product(sources, targets))

    def partition(self, side, other_side):
        self.cut(side, other_side)
        self.cut(other_side, side)

    def wall(self, address):
        """A firewall: this node can dial, and cannot be dialled."""
        self._walled.add(address)

    def mend(self):
        self._cuts, self._walled = set(), set()
        blocked, self._blocked = self._blocked, {}
        for end in blocked:
            held, end.held = end.held, []
            for item in held:
                self._transmit(end.far, item)

    # Running and watching.

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        self.now = end

    def run_until(self, condition, limit=60.0, step=0.05):
        """Returns how long it took."""
        started = self.now
        while not condition():
            assert self.now - started < limit, f"{condition.__name__}: not within {limit} s"
            self.run(step)
        return self.now - started

    def view(self, address):
        everyone = self.hosts[address].core.everyone()
        return {member.record.node: word(NodeState.DESCRIPTOR, member.state) for member in everyone}

    def converged(self):
        """Each running node has all the others alive, with their current records, and no more."""
        cores = [host.core for host in self.hosts.values()]
        if len({core.summary for core in cores}) > 1:  # Cheap, and mostly enough for a no.
            return False
        truth = {core.record.node: (core.record, NodeState.NODE_STATE_ALIVE) for core in cores}
        return all(
            {m.record.node: (m.record, m.state) for m in core.everyone() if m.live} == truth
            for core in cores
        )

    def _at(self, time, function, *arguments):
        heapq.heappush(self._events, (time, next(self._order), function, arguments))

    def _tick(self, host):
        if host.running:
            self._at(self.now + TICK, self._tick, host)
            if host.backlog is None:
                self._feed(host, host.core.tick)

    def _feed(self, host, method, *arguments):
        method(*arguments, self.now + host.clock_offset)
        self._carry_out(host)

    def _carry_out(self, host):
        for action in host.core.take_actions():
            match action:
                case Send(stream, message) if end := host.ends.get(stream):
                    data = message.SerializeToString()
                    assert len(data) <= MAX_PEER_MESSAGE_BYTES
                    self.sent_bytes += len(data)
                    self.largest_message = max(self.largest_message, len(data))
                    if not self.drops(end.address, end.far.address, message):
                        self._transmit(end, data)
                case Dial(stream, address):
                    end = host.ends[stream] = End(host.address, host, stream)
                    # TCP's handshake and TLS's take a round trip each.
                    end.far = End(address, far=end, last_arrival=self.now + 5 * self.delay)
                    self._transmit(end, OPEN)
                case Close(stream) if end := host.ends.pop(stream, None):
                    self._transmit(end, CLOSED)
                case Complain(cause, text):
                    self.complaints.append((host.name, word(RefusalCause.DESCRIPTOR, cause), text))
        for name, member in host.core.take_changes().items():
            self.on_change(host, name, member)
            if member and member.state == NODE_STATE_DEAD:
                self.verdicts.append((self.now, host.name, name))

    def _transmit(self, end, item):
        far = end.far
        blocked = (end.address, far.address) in self._cuts
        if item is OPEN:
            blocked |= (far.address, end.address) in self._cuts or far.address in self._walled
        if blocked or far.held:
            far.held.append(item)
            self._blocked[far] = None
            return
        delay = self.delay + (self.random.uniform(0, self.jitter) if self.jitter else 0)
        timeout = RETRANSMISSION
        while self.loss and self.random.random() < self.loss:
            delay, timeout = delay + timeout, 2 * timeout
        far.last_arrival = max(far.last_arrival, self.now + delay)
        self._at(far.last_arrival, self._deliver, far, item)

    def _deliver(self, end, item):
        if item is OPEN and end.host is None:
            end.host = self.hosts.get(end.address)
        host = end.host
        if host is None or not host.running:
            if item is not CLOSED and end.address not in self._vanished:
                self._transmit(end, CLOSED)
        elif host.backlog is not None:
            host.backlog.append((end, item))
        elif item is OPEN:
            end.stream = host.core.on_inbound(self.now + host.clock_offset)
            host.ends[end.stream] = end
        elif item is CLOSED:
            host.ends.pop(end.stream, None)
            self._feed(host, host.core.on_closed, end.stream)
        else:
            self._feed(host, host.core.on_message, end.stream, Gossip.FromString(item))


def cluster_of(size, seed=0, seeds=("n0",), **network):
    """A simulator with nodes n0, n1 and so on, which know each other and have come to rest."""
    simulator, names = Simulator(seed, **network), [f"n{number}" for number in range(size)]
    for name in names:
        simulator.start(name, seeds)
    simulator.run_until(simulator.converged)
    simulator.run(6)
    return simulator, names
