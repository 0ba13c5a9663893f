import signal

import pytest

from rig import calls
from rig.engines import assert_loaded
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

RELEASES = "kvlink_lease_releases_total"


@pytest.mark.parametrize("decoder_tp", [1, 2])
def test_the_sidecar_route_alone_frees_the_blocks(weightless, nodes, decoder_tp):
    node_p, node_d = nodes
    dropped = weightless.folder / "drop-notifications"
    dropped.touch()
    host = weightless.host()
    host.call(calls.set_environment, RIG_FAULTS=str(weightless.folder))
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(
        node_d, host=host, tp=decoder_tp, extra={"module": "rig.faulty_connector"}
    )

    params = prefiller.prefill(prompt(1))
    assert prefiller.used_blocks() > 0
    assert_loaded(decoder.run(prompt(1), params), prompt(1))

    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node_p.metric(RELEASES, cause="read"), 1)
    assert "dropped" in dropped.read_text()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_requests_go_on_without_sidecars_which_then_catch_up(weightless, nodes, fate):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    decoder.host.call(calls.watch_loads)
    for node in nodes:
        node.process.signal(fate)
        if fate != signal.SIGSTOP:
            node.process.popen.wait(60)

    assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
    wait_equal(prefiller.used_blocks, 0)  # By NIXL's route alone.
    held = prefiller.prefill(prompt(2), request_id="held")

    for node in nodes:
        node.process.signal(signal.SIGCONT) if fate == signal.SIGSTOP else node.start()
    wait_equal(lambda: node_d.states("engines", "engine_id"), {"P": "ready", "D": "ready"})
    wait_equal(lambda: node_p.states("leases", "request_id"), {"held": "held"})
    assert node_d.links() == [("D", "P", "ready")]
    assert_loaded(decoder.run(prompt(2), held), prompt(2))
    wait_equal(lambda: node_p.metric(RELEASES, cause="read"), 2)
    wait_equal(lambda: node_d.metric("kvlink_reads_total", result="ok"), 2)
    assert decoder.host.call(calls.loads) == []


def test_a_lease_is_held_then_claimed_then_gone(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    params = prefiller.prefill(prompt(1), request_id="a,\x1b[2J\n:1")
    lease = {"engine_id": "P", "request_id": "a,\x1b[2J\n:1", "state": "held"}
    wait_equal(lambda: node_p.tool("leases"), [lease])
    assert r"a,\x1b[2J\n:1" in node_p.run_tool("leases").stdout

    decoder.pause()
    request = decoder.send(prompt(1), params)
    wait_equal(lambda: node_p.rows("leases"), [lease | {"state": "claimed"}])
    assert node_p.metric("kvlink_leases", state="claimed") == 1

    decoder.pause(False)
    assert_loaded(decoder.wait(request), prompt(1))
    wait_equal(lambda: node_p.rows("leases"), [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("abort", "aborted"), ("reject", "aborted"), ("kill", "decoder_gone")],
)
def test_a_lease_that_will_not_be_read_is_released(weightless, nodes, fault, cause):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    params = prefiller.prefill(prompt(1))
    decoder.pause()
    if fault == "reject":
        decoder.send([0], params, abort_immediately=True)  # As vLLM's API server does.
    else:
        request = decoder.send(prompt(1), params)
        wait_for(lambda: node_p.metric("kvlink_leases", state="claimed"))
        decoder.abort(request) if fault == "abort" else decoder.host.kill()

    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node_p.metric(RELEASES, cause=cause), 1)
    assert node_p.metric(RELEASES) == 1


def test_a_request_that_queues_on_the_decoder_keeps_its_lease(weightless, nodes):
    node_p, node_d = nodes
    short = {"kv_lease_duration": 6}
    prefiller = weightless.prefiller(node_p, extra=short)
    decoder = weightless.decoder(node_d, extra=short)
    decoder.hold_back("queued")
    request = decoder.send(prompt(1), prefiller.prefill(prompt(1)), request_id="queued")

    for expired in (1, 2):  # Leases that nobody claims are the clock.
        prefiller.prefill(prompt(100 + expired))
        wait_equal(lambda: node_p.metric(RELEASES, cause="expired"), expired)
    decoder.hold_back(None)
    assert_loaded(decoder.wait(request), prompt(1))
