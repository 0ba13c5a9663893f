"""Mixed fleets: one side runs vLLM's own connector."""

import signal
import socket

import msgspec
import pytest
import zmq

from rig.engines import HostError, assert_computed, assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.processes import free_port
from rig.waiting import wait_equal, wait_for

MIXED = {"kvlink_stock_peers": True}
UNFENCED, FREED = "kvlink_unfenced_reads_total", "kvlink_lease_releases_total"


@pytest.fixture
def node(weightless):
    return weightless.sidecar("node")


def test_our_decoder_reads_from_a_stock_prefiller_through_its_restart(weightless, node):
    decoder, port = weightless.decoder(node, tp=2, extra=MIXED), free_port()
    for life in range(2):
        stock = weightless.stock("S", "kv_producer", side_channel=port)
        tokens = prompt(life)
        assert_loaded(decoder.run(tokens, stock.prefill(tokens)), tokens)
        wait_equal(stock.used_blocks, 0)
        assert node.links() == [("D", "S", "ready")]

        # Blocks come free also when they are not read: for a local hit, and for a rejection.
        assert decoder.run(tokens[:257], stock.prefill(tokens[:257]))["wrong_bytes"] == 0
        decoder.send([0], stock.prefill(prompt(100)), abort_immediately=True)
        wait_equal(stock.used_blocks, 0)

        stock.host.kill()
        wait_equal(lambda: (node.links(), decoder.remote_agents()), ([], 0))
    wait_equal(lambda: node.metric(UNFENCED, side="decoder"), 4)


def test_a_stock_decoder_reads_from_our_prefiller_whatever_came_before(weightless, node):
    port = free_port()
    prefiller = weightless.prefiller(node, extra=MIXED, side_channel=port)
    with socket.create_connection(("localhost", port)) as raw:
        raw.sendall(b"GET / HTTP/1.0\r\n\r\n")
    unknown_rank = msgspec.msgpack.encode((b"get_meta_msg", 0, 9))
    with zmq.Context() as context, context.socket(zmq.DEALER) as caller:
        caller.linger, caller.rcvtimeo = 0, 60_000
        caller.connect(f"tcp://localhost:{port}")
        for frames in ([b"\xc1"], [b"", b""], [b"a", b"b", b"c"], [b"", unknown_rank]):
            caller.send_multipart(frames)
            assert caller.recv_multipart()[1] == b""

    stock = weightless.stock("S", "kv_consumer", tp=2)
    assert_loaded(stock.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node.metric(FREED, cause="read"), 1)
    assert node.metric(UNFENCED, side="prefiller") == 1

    with pytest.raises(HostError, match=f"{port}: Address already in use.*SIDE_CHANNEL"):
        weightless.prefiller(node, "second", extra=MIXED, side_channel=port)


@newest_only
@pytest.mark.parametrize("stock_side", ["prefiller", "decoder"])
def test_renewals_cross_between_the_two_kinds(weightless, node, stock_side):
    short = {"kv_lease_duration": 6}
    if stock_side == "prefiller":
        prefiller = weightless.stock("S", "kv_producer", extra=short)
        decoder = weightless.decoder(node, extra=MIXED | short)
    else:
        prefiller = weightless.prefiller(node, extra=MIXED | short, side_channel=free_port())
        decoder = weightless.stock("S", "kv_consumer", extra=short)
    decoder.hold_back("queued")
    decoder.send(prompt(1), prefiller.prefill(prompt(1)), request_id="queued")
    held, late = prefiller.used_blocks(), prefiller.prefill(prompt(2))
    wait_equal(prefiller.used_blocks, held)  # The unclaimed lease has run out.

    decoder.hold_back(None)
    assert_loaded(decoder.wait("queued"), prompt(1))
    assert decoder.run(prompt(2), late)["finish"] == "error"  # By vLLM's own check of the clock.


@newest_only
@pytest.mark.parametrize("stock_side", ["prefiller", "decoder"])
def test_a_prefillers_sleep_crosses_between_the_two_kinds(weightless, node, stock_side):
    if stock_side == "prefiller":
        prefiller = weightless.stock("S", "kv_producer")
        decoder = weightless.decoder(node, extra=MIXED)
    else:
        prefiller = weightless.prefiller(node, extra=MIXED, side_channel=free_port())
        decoder = weightless.stock("S", "kv_consumer")
    for seed in range(2):
        assert_loaded(decoder.run(prompt(seed), prefiller.prefill(prompt(seed))), prompt(seed))
        wait_equal(prefiller.used_blocks, 0)
        prefiller.sleep()
        prefiller.wake_up()


@newest_only
def test_silent_stock_prefillers_delay_no_one(weightless, node):
    decoder = weightless.decoder(node, extra=MIXED | {"kvlink_lookup_timeout": 3600})
    ours = weightless.prefiller(node)
    healthy, silent = (weightless.stock(name, "kv_producer") for name in ("healthy", "silent"))
    offer = silent.prefill(prompt(0))
    silent.host.signal(signal.SIGSTOP)
    stuck = [decoder.send(prompt(0), offer)]
    for number in range(7):
        ghost = {"remote_engine_id": f"ghost-{number}", "remote_request_id": str(number)}
        stuck.append(decoder.send(prompt(0), offer | ghost))

    for seed, prefiller in enumerate((healthy, ours), 1):
        assert_loaded(decoder.run(prompt(seed), prefiller.prefill(prompt(seed))), prompt(seed))
    assert not any(decoder.result(request) for request in stuck)
    silent.host.signal(signal.SIGCONT)
    assert_loaded(decoder.wait(stuck[0]), prompt(0))
    assert {decoder.wait(request)["finish"] for request in stuck[1:]} == {"error"}


@newest_only
def test_a_kvlink_prefiller_is_never_read_unfenced(weightless, node):
    prefiller = weightless.prefiller(node, extra=MIXED, side_channel=free_port())
    decoder = weightless.decoder(node, extra=MIXED | {"policy": "recompute"})
    params = prefiller.prefill(prompt(1))
    stripped = {key: value for key, value in params.items() if key != "kvlink"}
    assert_computed(decoder.run(prompt(2), stripped), prompt(2))
    wait_for(lambda: "it runs KVLink" in weightless.engine_log)

    for change in ({"remote_host": "localhost:1;x"}, {"remote_port": 0}, {"pp_size": 4097}):
        assert_computed(decoder.run(tokens := prompt(str(change)), stripped | change), tokens)
    assert_loaded(decoder.run(prompt(1), params), prompt(1))
    wait_equal(lambda: node.metric("kvlink_reads_total", result="refused"), 3)
    assert node.metric(UNFENCED) == 0
