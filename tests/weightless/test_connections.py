"""What a lost, silent or closed peer does to UCX's connections, on bare peers over TCP."""

import time

import msgspec
import psutil
import pytest

from rig import bare
from rig.bare import LONG, die_in_mid_read
from rig.clone import run
from rig.namespace import lan, namespace
from rig.waiting import wait_equal, wait_for

LIMIT = 1.5  # Seconds of silence.


@pytest.fixture
def start():
    with bare.peers() as start:
        yield start


def linked(reader, source, key="P"):
    assert reader.link(key, source.payload()) == "ready", reader.reason(key)
    return reader


def outcome(reader, key="P", rank=0):
    return wait_for(lambda: reader.outcome(key, rank))


def test_a_prefiller_outlives_its_readers(start):
    source = start()
    witness = linked(start(), source)
    before = source.descriptors()
    memory = []
    for replying in False, True, True, True:
        die_in_mid_read(start(), source, replying)
        wait_equal(source.descriptors, before)
        assert witness.read("P")
        memory.append(psutil.Process(source.process.pid).memory_info().rss)
    assert memory[-1] - memory[1] < 1 << 20  # The replies that each death discards take more.


def test_without_the_patch_it_dies_and_says_why_beforehand(start):
    source = start(patch_ucx=False, environment={"UCX_HANDLE_ERRORS": "none"})
    assert source.unprotected() == "kvlink_patch_ucx is off"
    die_in_mid_read(start(), source, replying=False)
    wait_for(lambda: source.process.exitcode)


def test_no_byte_of_an_untested_build_is_changed(start):
    source = start(patch_ucx=False, environment={"UCX_HANDLE_ERRORS": "none"})
    assert "not that of the x86-64 wheels" in source.patch_as_another_build()
    die_in_mid_read(start(), source, replying=False)
    wait_for(lambda: source.process.exitcode)


def test_silence_ends_only_the_reads_from_that_prefiller_and_it_survives_its_thaw(start):
    """Even with no patch, as a stock prefiller has none."""
    reader = start(silence_limit=3)
    frozen, brief, *others = [start(patch_ucx=False) for _ in range(4)]
    sources = {"P": frozen, "brief": brief, **{f"other-{n}": each for n, each in enumerate(others)}}
    for key, source in sources.items():
        linked(reader, source, key)
    linked(frozen, reader, "back")
    at_rest = reader.descriptors(), frozen.descriptors()
    others[0].freeze()  # With no read, nothing is gained by a cut.
    frozen.freeze()
    reader.post("P", LONG)
    assert reader.outcome("P") is None
    time.sleep(2.5)  # So that the second silence is still short at the cut.
    brief.freeze()
    reader.post("brief")

    assert outcome(reader) == "failed"
    brief.thaw()
    why = "its reads were ended: the prefiller has sent nothing for 3 s"
    wait_equal(lambda: reader.reason("P"), why)  # The link thread cuts first, and then says so.
    assert outcome(reader, "brief") == "landed"
    reader.clear_blocks()
    frozen.thaw()
    others[0].thaw()
    linked(reader, frozen)
    wait_equal(lambda: (reader.descriptors(), frozen.descriptors()), at_rest)
    assert reader.written() == 0
    assert all(reader.read(key) for key in sources)


@pytest.mark.parametrize("dialled_by", ["reader", "prefiller"])
def test_silence_ends_a_read_whose_socket_other_traffic_has_hidden(start, dialled_by):
    reader, source = start(silence_limit=LIMIT), start()
    if dialled_by == "prefiller":
        linked(source, reader, "back")
    reader.add_traffic(samples=100, matching=True)
    assert linked(reader, source).sockets_a_link() == []
    source.freeze()
    reader.post("P", LONG)
    assert outcome(reader) == "failed"
    source.thaw()
    reader.clear_blocks()
    assert reader.written() == 0


def test_a_silent_rank_is_cut_and_its_idle_or_dead_siblings_change_nothing(start):
    reader, ranks = start(silence_limit=LIMIT), [start() for _ in range(3)]
    assert reader.link("P", *(rank.payload() for rank in ranks)) == "ready"
    idle_rank_at_rest = ranks[0].descriptors()
    ranks[1].freeze()
    reader.post("P", rank=1)
    ranks[2].kill()
    assert outcome(reader, rank=1) == "failed"
    wait_equal(reader.kept, 1)
    assert ranks[0].descriptors() == idle_rank_at_rest


def test_a_slow_read_goes_on_while_one_that_is_cut_off_ends_and_its_link_comes_back(start):
    with lan(3) as (home, slow, far):
        reader = start(device="eth0", network=home, silence_limit=LIMIT)
        sources = {
            key: start(device="eth0", network=network)
            for key, network in (("slow", slow), ("P", far))
        }
        for key, source in sources.items():
            linked(reader, source, key)
        shape = "qdisc add dev eth0 root tbf rate 2mbit burst 16kb latency 10s"
        run("tc", "-n", slow.name, *shape.split())
        far.cut()
        began = time.monotonic()
        reader.post("slow")
        reader.post("P")
        assert wait_for(lambda: reader.outcome("slow") or reader.outcome("P")) == "failed"

        # A link that is tried while the network is cut must hold up no other.
        wait_for(
            lambda: reader.connect("P", sources["P"].payload()) or reader.state("P") != "failed"
        )
        assert outcome(reader, "slow") == "landed"
        assert "stalled" not in reader.states_reported("slow")
        assert time.monotonic() - began > 2 * LIMIT
        far.mend()
        wait_equal(lambda: reader.link("P", sources["P"].payload()), "ready")
        assert reader.read("P")


def test_a_link_that_has_two_sockets_is_cut_as_well(start):
    """After a connection was refused, UCX's two ends no longer agree which socket to share."""
    with namespace() as network:
        reader, source = start(network=network, silence_limit=LIMIT), start(network=network)
        assert reader.kept() == source.kept() == 0  # Both have started.
        network.cut("tcp flags syn reject with tcp reset; tcp flags syn")
        assert reader.link("P", source.payload()) == "failed"
        network.mend()
        wait_equal(lambda: reader.link("P", source.payload()), "ready")
        assert reader.sockets_a_link() == [2]
        at_rest = reader.descriptors(), source.descriptors()
        source.freeze()
        reader.post("P", LONG)
        assert outcome(reader) == "failed"
        source.thaw()
        wait_equal(lambda: (reader.descriptors() + 2, source.descriptors() + 2), at_rest)
        assert reader.written() == 0
        assert linked(reader, source).read("P")


def test_a_load_that_fails_half_way_does_not_bar_that_prefiller_for_good(start):
    reader, source = start(), start()
    payload = msgspec.msgpack.decode(source.payload())
    payload["vllm"] = payload["vllm"][:-20]  # Its connection is made, and its memory is not loaded.
    for _ in range(2):
        assert reader.link("P", msgspec.msgpack.encode(payload)) == "failed"
        reader.close("P")
    assert linked(reader, source).read("P")


def test_a_reply_of_sixteen_kilobytes_is_sent_whole_unless_the_user_says_otherwise(start):
    def bytes_for_one_read(**environment):
        source = start(environment=environment)
        reader = linked(start(environment={"UCX_TCP_RX_SEG_SIZE": "8k"}), source)
        before = source.bytes_sent()
        assert reader.read("P")
        return source.bytes_sent() - before

    # Each part has a header.
    assert bytes_for_one_read() < bytes_for_one_read(UCX_TCP_TX_SEG_SIZE="8k") - 1000


def test_five_hundred_links_to_a_live_prefiller_leave_nothing(start):
    reader, source = start(), start()
    linked(reader, source)
    linked(source, reader, "back")  # It has the same connection.
    before = reader.descriptors(), source.descriptors()
    for _ in range(500):
        reader.close("P")
        linked(reader, source)
    assert (reader.descriptors(), source.descriptors()) == before
    assert reader.read("P")
    assert source.read("back")


@pytest.mark.parametrize(
    ("transports", "both_ways", "sleeps"),
    [("tcp", False, 20), ("tcp", True, 20), ("tcp,cma", False, 500), ("tcp,cma", True, 20)],
)
def test_a_prefillers_sleeps_leave_nothing(start, transports, both_ways, sleeps):
    reader, source = start(transports), start(transports)
    counts = []
    for _ in range(sleeps):
        if both_ways:
            linked(source, reader, "back")
        assert linked(reader, source).read("P")
        assert not both_ways or source.read("back")
        counts.append((reader.descriptors(), source.descriptors()))
        reader.close("P")
        source.wake()
    assert max(counts[10:]) <= max(counts[:10])


@pytest.mark.parametrize("transports", ["tcp", "tcp,cma"])
def test_a_kept_connection_goes_when_its_prefiller_dies(start, transports):
    reader, sources = start(transports), [start(transports) for _ in range(2)]
    assert reader.kept() == 0
    before = reader.descriptors()
    for source in sources:
        linked(reader, source).close("P")
    assert reader.kept() == 2
    sources[0].kill()
    wait_equal(reader.kept, 1)
    assert linked(reader, sources[1]).read("P")
    sources[1].kill()
    reader.close("P")
    wait_equal(lambda: (reader.kept(), reader.descriptors()), (0, before))


def test_a_kept_connection_that_has_broken_costs_the_next_link_nothing(start):
    reader, source = start(keeper_interval=3600), start()
    linked(reader, source).close("P")
    reader.break_connections()
    assert linked(reader, source).read("P")


@pytest.mark.parametrize("samples", [1, 3])
def test_other_traffic_does_not_have_a_link_barred_as_tcp(start, samples):
    reader, source = start("tcp,cma", allowed=["shm"]), start("tcp,cma")
    reader.add_traffic(samples)
    assert linked(reader, source).transport("P") == "shm"
