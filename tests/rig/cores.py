"""What the connector's cores get in place of NIXL. tests/weightless has them on the real one."""

import contextlib
import ctypes

from kvlink_connector.tally import Tally
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.digest import Content
from kvlink_connector.wire.fence import Grant

PREFILLER = "b" * 32
CONTENT = Content([1, 2, 3])
GRANT = Grant("a" * 32, 3, b"sixteen bytes...")
STOCK_PARAMS = {
    "do_remote_prefill": True,
    "remote_block_ids": ([4, 5],),
    "remote_engine_id": "P",
    "remote_host": "prefiller",
    "remote_num_tokens": 3,
    "remote_port": 5600,
    "remote_request_id": "request",
    "tp_size": 1,
    "dcp_size": 1,
    "pp_size": 1,
}


def issued(content=CONTENT, grant=GRANT):
    return kv_params.issue(STOCK_PARAMS, content, grant, PREFILLER, "node")


def checked(params, content=CONTENT):
    return kv_params.read_ticket(params).checked(kv_params.read_offer(params), content)


class Counts(Tally):
    def of(self, metric):
        """A counter's values, or a histogram's counts and sums, by their labels."""
        series = (each for each in self.take().series if each.metric == metric.name)
        return {
            " ".join(each.labels): (
                (sum(each.values[:-1]), each.values[-1]) if metric.width > 1 else each.values[0]
            )
            for each in series
        }


class Outlet:
    """A client with no sidecar. `urgent` has what was sent, and `batch` builds the rest."""

    def __init__(self):
        self.tally, self.urgent, self._deferred = Counts(), [], []
        self.send, self.defer = self.urgent.append, self._deferred.append

    def batch(self):
        events = [event for build in self._deferred if (event := build())]
        self._deferred.clear()
        return events


class Read:
    def __init__(self, memory, land):
        self.memory, self.land, self.abandoned = memory, land, False

    def done(self):
        if self.memory.fault == "read":
            raise ConnectionError("the READ failed")
        if self.memory.fault != "silent":
            self.land()
        return self.memory.fault != "silent"

    def in_flight(self):
        return not self.done()

    def abandon(self):
        self.abandoned = True


class OwnMemory:
    """An agent whose peer is this process. Its `fault` is "post", "read", "silent" or "notify"."""

    def __init__(self):
        self.fault = None
        self.buffers, self.reads, self.sent = [], [], []
        self.inbox, self.batches = {}, []

    def register_host(self, buffer):
        self.buffers.append(buffer)
        return ctypes.addressof(buffer)

    def read_host(self, table, offset, target, length):
        if self.fault == "post":
            raise ConnectionError("the READ was not posted")
        assert self._holds(table.address + offset, length)
        assert self._holds(target, length)
        self.reads.append(
            Read(self, lambda: ctypes.memmove(target, table.address + offset, length))
        )
        return self.reads[-1]

    def gather(self, agent, pieces, target):
        if self.fault == "post":
            raise ConnectionError("the READ was not posted")
        assert agent
        assert all(self._holds(*piece) for piece in pieces)
        assert self._holds(target, sum(length for _, length in pieces))

        def land():
            raw = b"".join(ctypes.string_at(*piece) for piece in pieces)
            ctypes.memmove(target, raw, len(raw))

        self.reads.append(Read(self, land))
        return self.reads[-1]

    @contextlib.contextmanager
    def batching(self, agents):
        """Notes the agents, and how many READs of host memory and notifications left together."""
        agents, before = [*agents], len(self.reads) + len(self.sent)
        yield
        self.batches.append((agents, len(self.reads) + len(self.sent) - before))

    def notify(self, agent, notification):
        if self.fault == "notify":
            raise ConnectionError("the notification was not sent")
        self.sent.append((agent, notification))

    def get_new_notifs(self):
        inbox, self.inbox = self.inbox, {}
        return inbox

    def _holds(self, address, length):
        starts = ((ctypes.addressof(buffer), len(buffer)) for buffer in self.buffers)
        return any(start <= address <= start + size - length for start, size in starts)
