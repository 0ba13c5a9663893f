"""A decoder's rank on a real link table and fence, with no vLLM, NIXL, thread or clock."""

from kvlink_connector.links import thread
from kvlink_connector.links.table import Link, LinkTable, Remote
from kvlink_connector.load.asks import Asks
from kvlink_connector.load.worker import LoadWorker
from kvlink_connector.wire.fence import FenceTable, RemoteTable
from kvlink_connector.wire.messages import StepOrders, read_notification
from kvlink_connector.wire.source import Attempt
from rig.cores import GRANT, Counts, Outlet, OwnMemory, checked, issued

SOURCE = checked(issued())
TIMEOUT, LEG_TIMEOUT = 1.0, 30.0


class IdleLinks(thread.Links):
    def _run(self):
        """The test does the thread's work."""

    def usable(self, now):
        assert now > 0
        return super().usable(now)


class Vllm:
    def __init__(self):
        self.posted, self.landed, self.failed, self.ended = [], set(), set(), []
        self.rejects, self.bytes_read, self.failed_notifications = False, {}, 0

    def post_read(self, request_id):
        if self.rejects:
            self.failed.add(request_id)
            raise AssertionError("the block lists do not fit")
        self.posted.append(request_id)

    def post_part(self, request_id, key, part):
        assert all((request_id, key, part.asked))
        self.posted.append((part.start, part.end, *part.blocks))

    def reads_in_parts(self, key):
        return bool(key)

    def poll_reads(self):
        ended, self.landed, self.failed = (self.landed, self.failed), set(), set()
        return ended

    def end_read(self, request_id):
        self.ended.append(request_id)

    def take_bytes(self, request_id):
        return self.bytes_read.pop(request_id, 0)

    def count_failed_notification(self):
        self.failed_notifications += 1


class Rank(LoadWorker):
    def __init__(self, memory=None, vllm=None, leg_timeout=LEG_TIMEOUT, grace=0):
        self.now, self.vllm, self.memory = 100.0, vllm or Vllm(), memory or OwnMemory()
        self.outlet, self.said = Outlet(), []
        self.counts = self.outlet.tally
        self.tokens = FenceTable(self.memory, GRANT.slot + 1)
        self.tokens.write(GRANT.slot, GRANT.token)
        self.table = LinkTable(TIMEOUT, Counts(), grace=grace)
        links = IdleLinks(self.table, None, self.said.append)
        self.asks = Asks(self.memory, links, leg_timeout, TIMEOUT)
        super().__init__(self.vllm, self.memory, links, self.outlet, self.asks)

    def link(self, source=SOURCE, engine_id="P", key=None, rings=0, tables=None):
        """Unless `tables` are given, only the first rank has one that can be read."""
        link = Link(engine_id, key or source.peer.key, {})
        first = RemoteTable("rank 0", self.tokens.address, self.tokens.slots, rings=rings)
        remote = Remote(tables, 1) if tables else Remote([first, RemoteTable("rank 1", 0, 0)], 3)
        self.table.on_connect(link, "request", 0)
        self.table.on_loaded(link, remote, 0)
        self.table.take_probes(self.now)
        self.table.on_answer(link, self.now)
        return link

    def step(self, after=0.0, landed=(), failed=(), **orders):
        """Returns, by request id, whether each load that has ended is good."""
        self.now += after
        self.vllm.landed.update(landed)
        self.vllm.failed.update(failed)
        self.follow(StepOrders(**orders), self.now)
        self.pause = (due := self.advance(self.now)) and due - self.now
        self.taken = [self.verdicts.popleft() for _ in range(len(self.verdicts))]
        return {verdict.request_id: not verdict.failed for verdict in self.taken}

    def read(self, source=SOURCE, request_id="r", shared=False, loads=True, traced=False):
        attempts = {request_id: Attempt(source, "D", 0, shared)}
        self.follow(StepOrders(attempts=attempts, traced=[request_id] * traced), self.now)
        self.start(request_id, loads, self.now)

    def notified(self):
        return [(agent, read_notification(raw) or raw) for agent, raw in self.memory.sent]
