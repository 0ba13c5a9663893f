"""The link table's promises, under any order of requests, orders, faults and delays."""

import random

import pytest

from kvlink_connector.links.table import (
    CLOSED,
    CONNECTING,
    LOAD_ALLOWANCE,
    READY,
    Link,
    LinkTable,
    LookUp,
    Remote,
)
from kvlink_connector.stock.params import StockPeer
from kvlink_connector.tally import Tally
from kvlink_connector.wire.source import Peer
from kvlink_proto.v1.engine_pb2 import LINK_CAUSE_NIXL

TIMEOUT = 1.0
PEERS = [Peer("a", "a1"), Peer("a", "a2"), Peer("b", "b"), StockPeer("s", "s", "host", 1, 1, 1, 1)]


class World:
    """Plays the requests, the sidecar and the link thread, and keeps its own books."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.table = LinkTable(TIMEOUT, Tally())
        self.now = 0.0
        self.waits = {}  # Each one's deadline.
        self.reads, self.loaded, self.probing, self.lookups = [], [], [], []
        self.loading = None
        self.reported = {}
        self.served = 0

    def request(self):
        peer = self.random.choice(PEERS)
        if link := self.table.pin(peer.key):
            assert link in self.loaded
            self.reads.append(link)
            self.served += 1
        else:
            self.waits[self.table.wait_for(peer, self.now)] = self.now + TIMEOUT

    def end_read(self):
        if link := self._take(self.reads):
            self.table.unpin(link)
            self.table.on_read(link, self.random.uniform(0, 3), self.now)

    def connect(self, peer=None):
        peer = peer or self.random.choice(PEERS)
        self.table.on_connect(Link(peer.engine_id, peer.key, {}, peer.engine_id), "request", 0)

    def answer_lookup(self):
        if lookup := self._take(self.lookups):
            self.random.choice([self.connect, self.refuse, lambda _: None])(lookup.peer)

    def refuse(self, peer):
        self.table.on_refusal(peer.key, "refused")

    def close(self):
        self.table.on_close(self.random.choice(PEERS).key)

    def sleep_or_wake(self):
        if self.random.random() < 0.1:
            self.table.sleep()
        else:
            self.table.asleep = False

    def want_probe(self):
        self.table.want_probe(self.random.choice(PEERS).key)

    def load(self, faults=0.2):
        link, self.loading = self.loading, None
        if link is None:
            self.loading = self.table.next_load()
        elif self.random.random() < faults:
            self.table.on_error(link, LINK_CAUSE_NIXL, "cannot load")
        else:
            assert link.family not in [other.family for other in self.loaded]
            self.loaded.append(link)
            self.table.on_loaded(link, Remote([], 1), 0)

    def probe(self, faults=0.2):
        if link := self._take(self.probing):
            if self.random.random() < faults:
                self.table.on_error(link, LINK_CAUSE_NIXL, "the probe failed")
            else:
                self.table.on_answer(link, self.now)
        for link in self.table.take_probes(self.now):
            assert link in self.loaded
            assert link not in self.probing
            self.probing.append(link)

    def unload(self):
        for link in () if self.loading else self.table.to_unload():  # One thread does both.
            assert link not in self.reads, "unloaded under a read"
            self.loaded = [other for other in self.loaded if other is not link]
            self.probing = [other for other in self.probing if other is not link]
            self.table.on_unloaded(link)

    def let_time_pass(self):
        self.now += self.random.choice([0.1, 0.1, 0.5, 0.5, 3, 20])
        self.table.find_silent(self.now)
        self.listen()
        before = [wait for wait in self.waits if not wait.over]
        self.table.expire_waits(self.now)
        for wait in before:
            deadline = self.waits[wait]
            if wait.over:
                assert self.now >= deadline, "a wait ended before its own deadline"
            else:
                being_made = self.reported.get(wait.peer.key) == CONNECTING
                assert self.now < deadline + LOAD_ALLOWANCE * being_made, "a wait is overdue"

    def listen(self):
        for message in self.table.outbox:
            if isinstance(message, LookUp):
                self.lookups.append(message)
            else:
                self.reported[message.incarnation] = message.state
        self.table.outbox.clear()

    def run(self, steps):
        usual = [self.request, self.answer_lookup, self.load, self.load, self.probe, self.unload]
        rare = [self.end_read, self.connect, self.close, self.want_probe, self.sleep_or_wake]
        for _ in range(steps):
            self.random.choice([*usual, *usual, *rare, self.let_time_pass])()
            self.listen()

    def heal(self):
        """Every read ends and every peer answers. The sidecar closes what has failed."""
        while self.reads:
            self.end_read()
        for _ in range(2):
            for _ in range(4 * len(PEERS)):
                self.unload()
                self.load(faults=0)
                self.probe(faults=0)
            self.listen()
            for report in self.table.whole_state():
                if report.reason:
                    self.table.on_close(report.incarnation)
        self.table.expire_waits(self.now + TIMEOUT)

    def _take(self, items):
        return items.pop(self.random.randrange(len(items))) if items else None


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_waits_end_in_time_nothing_unloads_under_a_read_and_links_end_closed_or_ready(first_seed):
    served = 0
    for seed in range(first_seed, first_seed + 50):
        print("seed", seed)
        world = World(seed)
        world.run(400)
        world.heal()
        assert all(wait.over for wait in world.waits)
        assert set(world.reported.values()) <= {READY, CLOSED}
        ready = {key for key, state in world.reported.items() if state == READY}
        assert {link.key for link in world.loaded} == ready
        assert {report.incarnation for report in world.table.whole_state()} == ready
        served += world.served
    assert served > 100
