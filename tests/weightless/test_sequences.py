"""Lists, samples and repeated ids in vLLM's engine core. tests/serve has them behind its API."""

import json

import pytest

from rig.connector_config import PREFILL
from rig.engines import assert_computed, assert_loaded
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

READS, RELEASES = "kvlink_reads_total", "kvlink_lease_releases_total"


@pytest.fixture
def pair(weightless, nodes):
    """The prefiller has room for four prompts of 500 tokens, and its leases never expire."""
    prefiller = weightless.prefiller(nodes[0], num_gpu_blocks_override=70)
    return prefiller, weightless.decoder(nodes[1], faulty=True)


def send_list(engine, name, prompts, params):
    """With the ids that vLLM's API gives."""
    ids = [f"cmpl-{name}-{at}" for at in range(len(prompts))]
    engine.pause()
    for request_id, tokens in zip(ids, prompts, strict=True):
        engine.send(tokens, params, request_id, external_req_id=request_id)
    engine.pause(False)
    return ids


def test_a_list_loads_what_the_prefiller_can_hold_and_leaves_no_lease(pair, nodes):
    prefiller, decoder = pair
    for count, loads in (3, 3), (10, 4):
        prompts = [prompt(f"{count} {at}", 500) for at in range(count)]
        first, *_ = send_list(prefiller, count, prompts, PREFILL)
        params = json.loads(json.dumps(prefiller.wait(first)["params"]))
        held = {0, *map(int, params["kvlink"]["others"])}
        assert loads - 1 <= len(held) <= loads
        for at, request_id in enumerate(send_list(decoder, count, prompts, params)):
            check = assert_loaded if at in held else assert_computed
            check(decoder.wait(request_id), prompts[at])
        wait_equal(prefiller.used_blocks, 0)
    wait_for(lambda: nodes[1].metric("kvlink_requests_without_params_total") == 10 - len(held))
    assert nodes[1].metric(READS) == nodes[1].metric(READS, result="ok")

    for end in "abort", "pause":
        prefiller.hold_back(f"cmpl-{end}-2")
        ids = send_list(prefiller, end, [prompt(f"{end} {at}") for at in range(3)], PREFILL)
        prefiller.wait(ids[1])
        assert (prefiller.result(ids[0]), prefiller.used_blocks() > 0) == (None, True)
        prefiller.exchange(aborts=ids) if end == "abort" else prefiller.set_paused("keep")
        wait_equal(prefiller.used_blocks, 0)
    assert prefiller.wait(ids[0])["params"] is None


def test_an_id_can_come_again_while_a_lease_or_an_aborted_read_has_it(pair, nodes):
    prefiller, decoder = pair
    offers = [prefiller.prefill(prompt(seed), request_id="same") for seed in range(3)]
    decoder.faults.on("hold-reads")
    decoder.send(prompt(0), offers[0], "same")
    for retries in 1, 2:  # Each is aborted in turn, by the id that it was given.
        wait_equal(decoder.reads_in_flight, retries)
        decoder.abort("same")
        decoder.send(prompt(0), offers[0], "same")
    wait_equal(decoder.reads_in_flight, 3)
    decoder.send(prompt(0), offers[0], "overtakes the abort")
    decoder.abort("same")
    wait_equal(decoder.reads_in_flight, 4)
    decoder.faults.off("hold-reads")
    assert_loaded(decoder.wait("overtakes the abort"), prompt(0))

    for seed in 1, 2:
        assert_loaded(decoder.run(prompt(seed), offers[seed], request_id="same"), prompt(seed))
    wait_equal(lambda: (prefiller.used_blocks(), decoder.used_blocks()), (0, 0))
    wait_equal(lambda: (nodes[1].metric(READS), nodes[0].metric(RELEASES, cause="read")), (3, 3))
