"""Many new links take turns at their first probes, on a simulated clock and network."""

import ctypes
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvlink_connector.links import thread
from kvlink_connector.links.table import READY, STALLED, LinkTable, Remote
from kvlink_connector.nixl import evidence, sampler
from kvlink_connector.tally import Tally
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.region import GRACE, Mark, Region, RemoteCache
from kvlink_proto.v1.engine_pb2 import Connect
from rig.reading import IdleLinks

ROUND_TRIP, MARK, CACHE = 0.002, Mark(0, 7), Region(0, sampler.SCRATCH_BYTES)


class Network:
    """Stands in for the clock and the agent. Each READ takes one round trip."""

    def __init__(self):
        self.dialled, self.suspects, self.on_libfabric = {}, {}, False
        self.now, self.buffers, self.looked, self.mark_ages = 1.0, [], {}, []

    def monotonic(self):
        return self.now

    def register_host(self, buffer):
        self.buffers.append(buffer)
        return ctypes.addressof(buffer)

    def read_host(self, table, _offset, target, _length):
        self.looked[table.agent] = self.now
        ctypes.c_uint64.from_address(target).value = MARK.value
        return self._read()

    def read_region(self, agent, *_):
        self.mark_ages.append(self.now - self.looked[agent])
        return self._read()

    def _read(self):
        lands = self.now + ROUND_TRIP
        return SimpleNamespace(done=lambda: self.now >= lands, abandon=lambda: None)


def load(key, _payloads):
    return Remote([RemoteTable(key, 0, 1)], 1, (RemoteCache(key, CACHE, MARK, True),))


@pytest.mark.parametrize("count", [32, 320])
def test_they_take_a_few_round_trips_each_and_none_passes_for_silent(monkeypatch, count):
    network, said = Network(), []
    for module in thread, sampler:
        monkeypatch.setattr(module, "time", network)
    monkeypatch.setattr(evidence, "all_sockets", dict)
    transport = Mock(sampler=sampler.Sampler(network, CACHE), load=load, family=lambda _: "")
    transport.watchdog.look.return_value, transport.keeper.advance.return_value = {}, None
    transport.ipc.advance.return_value = None
    links = IdleLinks(LinkTable(60, Tally()), transport, said.append)
    for number in range(count):
        links.on_connect(Connect(engine_id=f"P{number}", incarnation=f"p{number}"))
    began = network.now
    while sum(link.state == READY for link in links.all()) < count:
        network.now += links._advance() or 0
        assert network.now < began + count * 5 * ROUND_TRIP
    states = {report.state for report in said}
    assert READY in states
    assert STALLED not in states
    assert len(network.mark_ages) == count * evidence.MATCHES
    assert max(network.mark_ages) < GRACE / 2
