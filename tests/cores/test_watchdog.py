"""When a silent connection is cut. tests/weightless/test_connections.py has it on UCX."""

import socket

import pytest

from kvlink_connector.links.table import Link, Remote
from kvlink_connector.links.watchdog import SILENCE_LIMIT, Watchdog
from kvlink_connector.nixl.sockets import Connection, all_sockets
from kvlink_connector.wire.fence import RemoteTable


def table(agent):
    return RemoteTable(agent, 0, 1)


class Rank:
    """Its connection, and the probes that go over it."""

    def __init__(self):
        self.bytes, self.cuts, self.probes, self.answered = 0, 0, 0, False

    def received(self):
        return None if self.cuts else self.bytes

    def cut(self):
        self.cuts += 1

    def done(self):
        return self.answered

    def abandon(self):
        self.probes -= 1


class Watched:
    def __init__(self, count=1):
        self.ranks = {str(number): Rank() for number in range(count)}
        self.links = [Link(name, name, {}, remote=Remote([table(name)], 1)) for name in self.ranks]
        self.watchdog, self.now = Watchdog(lambda name: [self.ranks[name]], self._probe), 0

    def _probe(self, table):
        self.ranks[table.agent].probes += 1
        return self.ranks[table.agent]

    def wait(self, seconds, step=1):
        cut = set()
        for _ in range(int(seconds / step)):
            cut |= {link.key for link in self.watchdog.look(self.links, self.now)}
            self.now += step
        return cut


def test_of_a_thousand_links_only_the_silent_are_cut_and_only_at_the_limit():
    watched, cut_at = Watched(1000), {}
    for second in range(100):
        for name, rank in watched.ranks.items():
            rank.bytes += int(name) % 2 and second % (SILENCE_LIMIT - 1) == 0  # A trickle.
        cut_at |= dict.fromkeys(watched.wait(1), second)
    assert cut_at == {str(number): SILENCE_LIMIT for number in range(0, 1000, 2)}
    assert [rank.cuts for rank in watched.ranks.values()] == [1, 0] * 500
    watched.watchdog.look((), watched.now)
    assert not any(rank.probes for rank in watched.ranks.values())


def test_time_that_nobody_watched_is_not_silence():
    watched = Watched()
    assert not watched.wait(3 * 3600, step=3600)
    assert watched.wait(SILENCE_LIMIT)


def test_an_earlier_silence_does_not_count():
    watched = Watched()
    assert not watched.wait(SILENCE_LIMIT - 1)
    watched.watchdog.look((), watched.now)
    assert not watched.wait(SILENCE_LIMIT - 1)


def test_a_socket_that_did_not_carry_the_probes_answer_is_another_links():
    watched = Watched()
    watched.ranks["0"].answered = True
    assert not watched.wait(10 * SILENCE_LIMIT)


def test_a_link_is_heard_only_when_bytes_come_from_each_of_its_ranks():
    watched = Watched(2)
    watched.links = [link := Link("P", "P", {}, remote=Remote([*map(table, "01")], 1))]
    heard = []
    for senders in "", "0", "1", "0", "01":
        for name in senders:
            watched.ranks[name].bytes += 1
        watched.wait(1)
        heard.append(watched.watchdog.last_heard(link))
    assert heard == [0, 0, 1, 2, 4]


@pytest.mark.parametrize("ending", [Connection.cut, Connection.close])
def test_a_later_socket_with_the_same_descriptor_is_left_alone(ending):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as first:
            (stale,) = (each for each in all_sockets() if each.descriptor == first.fileno())
        with socket.create_connection(server.getsockname()) as second:
            assert second.fileno() == stale.descriptor
            assert Connection(stale, stale).received() is None
            ending(Connection(stale, stale))
            with pytest.raises(BlockingIOError):  # After a shutdown it would return nothing.
                second.recv(1, socket.MSG_DONTWAIT)
