import signal
import time

import pytest

from kvlink_connector.sidecar.client import BATCH_INTERVAL
from kvlink_proto.summaries import BEAT
from rig import calls
from rig.engines import assert_failed_load, assert_loaded
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

RELEASES = "kvlink_lease_releases_total"


@pytest.mark.parametrize("decoder_tp", [1, 2])
def test_the_sidecar_route_alone_frees_the_blocks(weightless, nodes, decoder_tp):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, tp=decoder_tp, faulty=True)
    decoder.faults.on("drop-notifications")

    params = prefiller.prefill(prompt(1))
    assert prefiller.used_blocks() > 0
    assert_loaded(decoder.run(prompt(1), params), prompt(1))

    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node_p.metric(RELEASES, cause="read"), 1)
    assert decoder.faults.struck("drop-notifications")


@pytest.mark.parametrize("shares", [False, True])
def test_good_news_travels_in_batches_and_is_counted_exactly(weightless, nodes, shares):
    (node_p, node_d), extra = nodes, {"kvlink_share_prefixes": shares}
    prefiller = weightless.prefiller(node_p, extra=extra)
    engines = prefiller, (decoder := weightless.decoder(node_d, extra=extra))
    started = time.monotonic()
    for engine in engines:
        engine.host.call(calls.messages_to_the_sidecar)
    for seed in range(40):
        assert_loaded(decoder.run(prompt(seed), prefiller.prefill(prompt(seed))), prompt(seed))

    wait_equal(lambda: node_d.metric("kvlink_reads_total", result="ok"), 40)
    wait_equal(lambda: (node_p.metric(RELEASES), node_p.rows("leases")), (40, []))
    sent = [engine.host.call(calls.messages_to_the_sidecar) for engine in engines]
    seconds = time.monotonic() - started
    batches, summaries = 2 + seconds / BATCH_INTERVAL, shares * (2 + seconds / BEAT)
    assert 0 < min(sent) <= max(sent) <= 2 * batches + summaries  # A scheduler's, and a worker's.


def test_a_decoder_that_dies_after_one_step_has_claimed_over_nixl(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d, faulty=True)
    params = prefiller.prefill(prompt(1))
    decoder.faults.on("hold-reads")
    node_d.process.signal(signal.SIGSTOP)
    decoder.send(prompt(1), params)
    wait_equal(lambda: node_p.metric("kvlink_leases", state="claimed"), 1)

    decoder.host.kill()
    node_d.process.signal(signal.SIGCONT)
    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node_p.metric(RELEASES, cause="decoder_gone"), 1)


def test_a_retry_that_queues_on_a_decoder_with_no_sidecar_keeps_the_lease(weightless, nodes):
    node_p, node_d = nodes
    lonely = weightless.sidecar("lonely", join=node_p)
    prefiller = weightless.prefiller(node_p)
    first, second = weightless.decoder(node_d), weightless.decoder(lonely, "E")
    retried, dropped = (prefiller.prefill(prompt(seed)) for seed in (1, 2))
    lonely.process.kill()
    first.pause()
    first.abort(first.send(prompt(1), retried))
    second.hold_back("retry")
    second.send(prompt(1), retried, request_id="retry")

    first.abort(first.send(prompt(2), dropped))  # Its grace ends later, and is the clock.
    wait_equal(lambda: node_p.metric(RELEASES, cause="aborted"), 1)
    second.hold_back(None)
    assert_loaded(second.wait("retry"), prompt(1))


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


def test_a_request_that_the_api_rejects_releases_its_lease(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    params = prefiller.prefill(prompt(1))
    decoder.send([0], params, abort_immediately=True)  # As vLLM's API server does.
    wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node_p.metric(RELEASES, cause="aborted"), 1)
    assert node_d.metric("kvlink_reads_total") == 0


@pytest.mark.parametrize("fault", ["killed", "read fails", "aborted queued", "aborted reading"])
def test_a_retry_on_another_decoder_reads_and_no_retry_frees(weightless, nodes, fault):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p, tp=2)
    unlucky = weightless.decoder(node_d, "unlucky", tp=2, faulty=True)
    other = weightless.decoder(node_d, "other")
    offers = {seed: prefiller.prefill(prompt(seed)) for seed in (1, 2)}
    unlucky.pause(fault in ("killed", "aborted queued"))
    unlucky.faults.on("fail-reads" if fault == "read fails" else "hold-reads")
    requests = [unlucky.send(prompt(seed), params) for seed, params in offers.items()]
    if fault == "read fails":
        assert [unlucky.wait(request)["finish"] for request in requests] == ["error", "error"]
    else:
        wait_equal(lambda: node_p.metric("kvlink_leases", state="claimed"), 2)
        unlucky.host.kill() if fault == "killed" else unlucky.exchange(aborts=requests)
    wait_equal(lambda: node_p.metric("kvlink_leases", state="claimed"), 0)

    assert_loaded(other.run(prompt(1), offers[1]), prompt(1))

    wait_equal(prefiller.used_blocks, 0)
    cause = {"killed": "decoder_gone", "read fails": "read_failed"}.get(fault, "aborted")
    wait_equal(lambda: [node_p.metric(RELEASES, cause=c) for c in ("read", cause)], [1, 1])


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_one_ranks_failure_fails_the_load_once_the_slow_rank_is_done(weightless, nodes, policy):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, tp=2, faulty=True, extra={"policy": policy})
    decoder.faults.on("fail-reads", "tp0")
    decoder.faults.on("hold-reads", "tp1")
    request = decoder.send(prompt(1), prefiller.prefill(prompt(1)))
    wait_for(lambda: decoder.faults.struck("hold-reads") and decoder.reads_in_flight() == 1)
    assert decoder.used_blocks() > 0

    decoder.faults.off("hold-reads")
    assert_failed_load(decoder.wait(request), prompt(1), policy)
    wait_equal(lambda: (prefiller.used_blocks(), decoder.used_blocks()), (0, 0))
    wait_equal(lambda: node_p.metric(RELEASES, cause="read_failed"), 1)


def test_an_abort_does_not_wait_for_the_link(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    params = prefiller.prefill(prompt(1))
    prefiller.host.signal(signal.SIGSTOP)
    decoder = weightless.decoder(node_d, extra={"kvlink_lookup_timeout": 3600})
    request = decoder.send(prompt(1), params)
    wait_for(decoder.used_blocks)

    decoder.abort(request)
    wait_equal(decoder.used_blocks, 0)
    prefiller.host.signal(signal.SIGCONT)
    wait_equal(lambda: node_p.metric(RELEASES, cause="aborted"), 1)


def test_a_request_keeps_its_lease_while_it_queues_or_its_decoder_is_paused(weightless, nodes):
    node_p, node_d = nodes
    short = {"kv_lease_duration": 6}
    prefiller = weightless.prefiller(node_p, extra=short)
    decoder = weightless.decoder(node_d, extra=short)
    decoder.hold_back("queued")
    paused = weightless.decoder(node_d, "paused", extra=short)
    paused.set_paused("keep")
    kept = paused.send(prompt(2), prefiller.prefill(prompt(2)))
    request = decoder.send(prompt(1), prefiller.prefill(prompt(1)), request_id="queued")

    for expired in (1, 2, 3):  # Leases that nobody claims are the clock.
        prefiller.prefill(prompt(100 + expired))
        wait_equal(lambda: node_p.metric(RELEASES, cause="expired"), expired)
    decoder.hold_back(None)
    assert_loaded(decoder.wait(request), prompt(1))
    assert paused.result(kept) is None
    paused.set_paused(None)
    assert_loaded(paused.wait(kept), prompt(2))
