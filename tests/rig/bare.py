"""Bare peers: KVLink's agent and link thread over real NIXL, with no vLLM, torch or sidecar.

Each is a process that can read and be read, and starts in a moment, even in an emulator.
"""

import ctypes
import fcntl
import importlib
import itertools
import math
import multiprocessing
import os
import signal
import socket
import sys
import termios
import time
from contextlib import contextmanager
from functools import partial
from multiprocessing import forkserver
from unittest import mock

import msgspec
import psutil

from kvlink_connector.links import keeper, watchdog
from kvlink_connector.links.table import LinkTable
from kvlink_connector.links.thread import Links
from kvlink_connector.links.transport import Transport
from kvlink_connector.nixl import evidence, ucx_patch
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.nixl.sampler import SAMPLES, SCRATCH_BYTES
from kvlink_connector.nixl.sockets import all_sockets
from kvlink_connector.tally import Tally
from kvlink_connector.wire.fence import FenceTable
from kvlink_connector.wire.messages import Payload
from kvlink_connector.wire.region import OwnMark, Region
from kvlink_proto.v1.engine_pb2 import Connect, LinkState, RankPayload
from kvlink_proto.v1.record_pb2 import Profile
from rig.namespace import enter
from rig.waiting import wait_for

SIZE, PIECE = 1 << 20, 1 << 14
LONG = 64 << 20  # More than the sockets' buffers hold.
# The package `nixl` would import torch, to choose its variant.
API = os.environ.get("RIG_NIXL", "nixl_cu13") + "._api"


class _Worker:
    def __init__(self, name, patch_ucx=True, allowed=(), silence_limit=None, keeper_interval=0.2):
        api = importlib.import_module(API)
        watchdog.SILENCE_LIMIT = silence_limit or watchdog.SILENCE_LIMIT
        keeper.PROBE_INTERVAL = keeper_interval
        self.agent = Agent.over(api.nixl_agent)(
            name, api.nixl_agent_config(), 100_000, patch_ucx=patch_ucx
        )
        self._fence, self._mark = FenceTable(self.agent, 1), OwnMark(self.agent)
        self._caches, self._registered = [], None
        self._blocks = self._region(SIZE)
        transport = Transport(self, self.agent, Profile, self._region(SCRATCH_BYTES))
        self._said = []
        self._links = Links(LinkTable(60, Tally(), allowed), transport, self._said.append)
        self._names, self._reads = {}, {}
        self.wake()

    def _region(self, size):
        return Region(self.agent.register_host(ctypes.create_string_buffer(size)), size)

    def wake(self):
        """From a sleep, with its KV cache in new memory."""
        self._links.sleep()
        if self._registered is not None:
            self.agent.deregister_memory(self._registered)
        self._caches.append(cache := ctypes.create_string_buffer(b"K" * SIZE, SIZE))
        self._cache = Region(ctypes.addressof(cache), SIZE)
        self._registered = self.agent.register_memory([(self._cache.address, SIZE, 0, "")], "DRAM")
        with self._links.table() as table:
            table.asleep = False

    def payload(self):
        payload = Payload(
            *(self.agent.get_agent_metadata(), 1, self._fence.address, 1, self.agent.name),
            sample=self._cache,
            mark=self._mark.set(),
            machine=evidence.machine(),
        )
        return msgspec.msgpack.encode(payload)

    def load_remote(self, key, payloads, *_, **__):
        self._names[key] = {at: self.agent.add_remote_agent(raw) for at, raw in payloads.items()}
        return self._names[key], 1

    def unload_remote(self, key):
        for name in self._names.pop(key).values():
            self.agent.remove_remote_agent(name)

    def connect(self, key, *payloads):
        ranks = [RankPayload(tp_rank=rank, payload=raw) for rank, raw in enumerate(payloads)]
        self._links.on_connect(Connect(engine_id=key, incarnation=key, payloads=ranks))

    def link(self, key, *payloads):
        """Returns its state, once it has one other than `connecting` and `stalled`."""
        self.connect(key, *payloads)
        _soon(lambda: self.state(key) not in ("connecting", "stalled"))
        return self.state(key)

    def close(self, key):
        with self._links.table() as table:
            table.on_close(key)
        _soon(lambda: self.report(key) is None)

    def report(self, key):
        with self._links.table(wake=False) as table:
            return next((each for each in table.whole_state() if each.incarnation == key), None)

    def state(self, key):
        return _word(self.report(key).state)

    def states_reported(self, key):
        return [_word(report.state) for report in self._said if report.incarnation == key]

    def transport(self, key):
        return self.report(key).path.transport

    def reason(self, key):
        return self.report(key).reason

    def post(self, key, size=SIZE, rank=0):
        """A READ of KV in many pieces, which land on the blocks."""
        link = self._links.pin(key)
        cache, spots = link.remote.caches[rank], [at % SIZE for at in range(0, size, 2 * PIECE)] * 2
        local, remote = (
            ([(region.address + at, PIECE, 0) for at in spots], "DRAM")
            for region in (self._blocks, cache.region)
        )
        try:
            self._reads[key, rank] = link, self.agent._read(cache.agent, local, remote)
        except ConnectionError:
            self._links.unpin(link)
            raise

    def outcome(self, key, rank=0):
        """None while it is in flight. Its link is then probed, as a worker has it."""
        link, read = self._reads[key, rank]
        self._links.probe(key)
        if read.in_flight():
            return None
        self._links.unpin(link)
        try:
            return read.done() and "landed"
        except ConnectionError:
            return "failed"

    def read(self, key):
        self.clear_blocks()
        self.post(key)
        return _soon(partial(self.outcome, key)) == "landed" and self.written() > 0

    def clear_blocks(self):
        ctypes.memset(self._blocks.address, 0, SIZE)

    def written(self):
        return SIZE - ctypes.string_at(self._blocks.address, SIZE).count(0)

    def kept(self):
        return len(self.agent.idle)

    def unprotected(self):
        return self.agent.unprotected

    def patch_as_another_build(self):
        ucx_patch.TESTED = {key: name for key, name in ucx_patch.TESTED.items() if name != "libucp"}
        try:
            return ucx_patch.apply()
        except ucx_patch.NotPatched as cause:
            return str(cause)

    def break_connections(self):
        for connection in self.agent.connections.values():
            connection.close()
        _soon(lambda: all(each.received() is None for each in self.agent.connections.values()))

    def is_waiting_for_room(self):
        """It has taken in all requests, and has not been able to send all replies."""
        used = [each.descriptor for each, info in all_sockets().items() if info.sent]
        unread, unsent = (
            any(any(fcntl.ioctl(each, queue, bytes(4))) for each in used)
            for queue in (termios.FIONREAD, termios.TIOCOUTQ)
        )
        return unsent and not unread

    def bytes_sent(self):
        return sum(info.sent for info in all_sockets().values())

    def sockets_a_link(self):
        return [len(set(connection)) for connection in self.agent.connections.values()]

    def add_traffic(self, samples, matching=False):
        """During each of the next few, as much comes by TCP as the first of them reads.

        If it is `matching`, then as much as each reads.
        """
        with socket.create_server(("127.0.0.1", 0)) as server:
            sender, (receiver, _) = socket.create_connection(server.getsockname()), server.accept()
        read, sizes = self.agent.read_region, [math.prod(SAMPLES[0])] * samples

        def read_amid_traffic(*arguments):
            if sizes:
                size = [sizes.pop(), arguments[-1]][matching]
                sender.sendall(bytes(size))
                receiver.recv(size, socket.MSG_WAITALL)
            return read(*arguments)

        self.agent.read_region = read_amid_traffic


def _word(state):
    return LinkState.Name(state).removeprefix("LINK_STATE_").lower()


def _soon(condition):
    deadline = time.monotonic() + 240
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {condition}"
        time.sleep(0.001)
    return value


def _serve(pipe, environment, network, name, options):
    os.environ.update(environment)
    if network:
        enter(f"/run/netns/{network}")
    worker = _Worker(name, **options)
    while True:
        try:
            method, arguments, keywords = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            pipe.send((getattr(worker, method)(*arguments, **keywords), None))
        except Exception as error:
            pipe.send((None, repr(error)))


class Peer:
    """Has the methods of `_Worker`, and calls them in its process."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*arguments, **keywords):
            self._pipe.send((method, arguments, keywords))
            wait_for(partial(self._pipe.poll, 1), f"the peer's {method}()")
            result, error = self._pipe.recv()
            assert error is None, error
            return result

        return call

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        threads = psutil.Process(self.process.pid).threads()
        wait_for(lambda: all(psutil.Process(each.id).status() == "stopped" for each in threads))

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def die_in_mid_read(reader, source, replying):
    """Before the source has sent any reply, or while most of them wait for room."""
    assert reader.link("P", source.payload()) == "ready"
    source.freeze()
    reader.post("P", LONG)
    if replying:
        reader.freeze()
        source.thaw()
        wait_for(source.is_waiting_for_room)
    reader.kill()
    source.thaw()


@contextmanager
def peers():
    """Yields a function that starts one."""
    multiprocessing.set_forkserver_preload([__name__, API])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    started, numbers = [], itertools.count()

    def start(transports="tcp", device="lo", network=None, environment=(), **options):
        variables = {"UCX_TLS": transports, "UCX_NET_DEVICES": device, **dict(environment)}
        name = f"peer-{next(numbers)}-of-{os.getpid()}"
        started.append(Peer(variables, network and network.name, name, options))
        return started[-1]

    try:
        yield start
    finally:
        for peer in started:
            peer.kill()
