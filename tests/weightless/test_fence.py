import socket

import pytest

from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.digest import Content
from kvlink_connector.wire.fence import Grant
from rig import calls
from rig.checkpoints import write_adapter
from rig.connector_config import PREFILL
from rig.engines import assert_computed, assert_failed_load, assert_loaded
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

READS = "kvlink_reads_total"


def overwrite(prefiller, params):
    """Once a lease has ended, fills its blocks with other requests' KV."""
    wait_equal(prefiller.used_blocks, 0)
    old_blocks, seed = set(params["remote_block_ids"][0]), 1000
    while old_blocks:
        old_blocks -= set(prefiller.prefill(prompt(seed))["remote_block_ids"][0])
        seed += 1


def read_too_late(weightless, nodes, policy, before_the_read=None):
    """Another request takes a lease's blocks, and then a second decoder is given its params."""
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p, enable_prefix_caching=False)
    first = weightless.decoder(node_d, "first")
    second = weightless.decoder(node_d, "second", extra={"policy": policy})
    params = prefiller.prefill(prompt(1))
    assert_loaded(first.run(prompt(1), params), prompt(1))
    overwrite(prefiller, params)
    if before_the_read:
        second.host.call(before_the_read)
    return second.run(prompt(1), params)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_late_read_is_stale_and_keeps_its_link(weightless, nodes, policy):
    assert_failed_load(read_too_late(weightless, nodes, policy), prompt(1), policy)
    node_d = nodes[1]
    wait_equal(lambda: node_d.metric(READS, result="stale"), 1)
    assert node_d.links() == [("first", "P", "ready"), ("second", "P", "ready")]


def test_without_the_fence_the_same_read_gets_wrong_bytes(weightless, nodes):
    result = read_too_late(weightless, nodes, "fail", before_the_read=calls.open_the_fence)
    assert result["wrong_bytes"] > 0


def test_a_read_after_the_lease_expired_is_stale(weightless, nodes):
    node_p, node_d = nodes
    decoder = weightless.decoder(node_d, extra={"policy": "recompute"})
    prefiller = weightless.prefiller(node_p, extra={"kv_lease_duration": 1})
    params = prefiller.prefill(prompt(1))
    wait_equal(lambda: node_p.metric("kvlink_lease_releases_total", cause="expired"), 1)
    assert_computed(decoder.run(prompt(1), params), prompt(1))
    wait_equal(lambda: node_d.metric(READS, result="stale"), 1)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_blocks_that_are_freed_in_the_middle_of_a_read_make_it_stale(weightless, nodes, policy):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p, enable_prefix_caching=False)
    slow = weightless.decoder(node_d, "slow", faulty=True, extra={"policy": policy})
    fast = weightless.decoder(node_d, "fast")
    params = prefiller.prefill(prompt(1))
    slow.faults.on("hold-reads")
    request = slow.send(prompt(1), params)
    wait_for(slow.reads_in_flight)

    assert_loaded(fast.run(prompt(1), params), prompt(1))
    overwrite(prefiller, params)
    slow.faults.off("hold-reads")

    assert_failed_load(slow.wait(request), prompt(1), policy)
    wait_equal(lambda: node_d.metric(READS, result="stale"), 1)


def test_params_replayed_to_the_same_decoder_are_stale_without_a_read(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, enable_prefix_caching=False)
    params = prefiller.prefill(prompt(1))
    assert_loaded(decoder.run(prompt(1), params), prompt(1))
    assert_computed(decoder.run(prompt(1), params), prompt(1))
    wait_equal(lambda: node_d.metric(READS, result="stale"), 1)


def test_a_request_id_that_repeats_does_not_revive_its_old_lease(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p, enable_prefix_caching=False)
    first = weightless.decoder(node_d, "first")
    second = weightless.decoder(node_d, "second", extra={"policy": "recompute"})
    old = prefiller.prefill(prompt(1), request_id="same")
    assert_loaded(first.run(prompt(1), old), prompt(1))
    wait_equal(prefiller.used_blocks, 0)
    new = prefiller.prefill(prompt(2), request_id="same")
    assert new["kvlink"]["slot"] == old["kvlink"]["slot"]

    assert_computed(second.run(prompt(1), old), prompt(1))
    assert_loaded(second.run(prompt(2), new), prompt(2))


def test_no_read_fails_with_every_block_leased(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, max_num_seqs=512)
    prompts = {f"r{number}": prompt(number, 20) for number in range(prefiller.free_blocks())}

    def run_all(engine, params_of):
        results = engine.exchange([(id_, p, params_of(id_), {}) for id_, p in prompts.items()])
        wait_for(lambda: results.update(engine.exchange()) or len(results) == len(prompts))
        return results

    offers = run_all(prefiller, lambda _: PREFILL)
    assert prefiller.free_blocks() == 0
    for request_id, result in run_all(decoder, lambda id_: offers[id_]["params"]).items():
        assert_loaded(result, prompts[request_id])
    wait_equal(prefiller.used_blocks, 0)


@pytest.mark.parametrize("what", ["image", "lora", "cache_salt"])
def test_params_are_bound_to_more_than_the_tokens(weightless, nodes, what):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    ours, theirs = "ours", "theirs"
    if what == "lora":
        ours, theirs = ((name, write_adapter(weightless.folder / name, name)) for name in "AB")
    for other in ({what: theirs}, *([{}] if what != "image" else [])):  # See test_images.py.
        params = prefiller.prefill(prompt(1), **{what: ours})
        assert_computed(decoder.run(prompt(1), params, **other), prompt(1))
    params = prefiller.prefill(prompt(2), **{what: ours})
    assert_loaded(decoder.run(prompt(2), params, **{what: ours}), prompt(2))
    wait_equal(prefiller.used_blocks, 0)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_no_address_in_params_is_dialled(weightless, nodes, policy):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, extra={"policy": policy, "kvlink_lookup_timeout": 0.5})
    with socket.create_server(("127.0.0.1", 0)) as bait:
        port = bait.getsockname()[1]
        params = prefiller.prefill(prompt(1)) | {"remote_host": "127.0.0.1", "remote_port": port}
        of_stock = {key: value for key, value in params.items() if key != "kvlink"}
        assert_computed(decoder.run(prompt(2), of_stock), prompt(2))
        grant = Grant("a" * 32, 0, b"a guess")
        content, node = Content(prompt(3)), f"127.0.0.1:{port}"
        unknown = kv_params.issue(params, content, grant, "b" * 32, node)
        assert_failed_load(decoder.run(prompt(3), unknown), prompt(3), policy)
        assert_loaded(decoder.run(prompt(1), params), prompt(1))

        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_prefiller_refuses_bad_params_too_and_still_prefills(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    named = {
        "remote_engine_id": "x",
        "remote_request_id": "x",
        "remote_host": "x",
        "remote_port": 1,
    }
    junk = [
        {"remote_block_ids": [[1]], "remote_num_tokens": 200, **named},  # Stock waits for ever.
        {"do_remote_prefill": True},
        {"tp_size": "many", "remote_block_ids": "all", "kvlink": []},
        prefiller.prefill(prompt(0)) | {"do_remote_decode": True},
    ]
    for seed, more in enumerate(junk, 1):
        params = prefiller.run(prompt(seed), PREFILL | more)["params"]
        assert_loaded(decoder.run(prompt(seed), params), prompt(seed))
    wait_equal(lambda: node_p.metric(READS, result="refused"), len(junk))
    wait_equal(prefiller.used_blocks, 0)


def test_bad_params_are_refused_and_the_prompt_is_computed(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, enable_prefix_caching=False)
    good = prefiller.prefill(prompt(1))
    bad = [
        *({**good, "remote_block_ids": ids} for ids in ([], [[]], [1, 2, 3], [[1, 2]], None)),
        *({k: v for k, v in good.items() if k != key} for key in ("kvlink", "remote_engine_id")),
        {**good, "tp_size": 2},
        {**good, "do_remote_prefill": False},
        prefiller.prefill(prompt(2)),
        prefiller.prefill(prompt(1), cache_salt="another tenant"),
    ]
    for params in bad:
        assert_computed(decoder.run(prompt(1), params), prompt(1))
    assert_computed(decoder.run(prompt(1), "not even an object"), prompt(1))

    wait_equal(lambda: node_d.metric(READS, result="refused"), len(bad))
    assert 1 <= weightless.engine_log.count("refused its kv_transfer_params") < len(bad)
    assert "they were made for another prompt" in weightless.engine_log
    assert node_d.metric(READS) == len(bad)
    wait_equal(prefiller.used_blocks, 0)


@pytest.mark.parametrize("forgery", ["other blocks", "too few blocks", "no such slot"])
def test_forged_params_with_a_matching_digest_fail_the_load(weightless, nodes, forgery):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, extra={"policy": "recompute"})
    own, victim = prefiller.prefill(prompt(1)), prefiller.prefill(prompt(2))
    ticket = kv_params.read_ticket(victim).ticket
    blocks = victim["remote_block_ids"] if forgery != "too few blocks" else [[1]]
    slot = int(ticket.slot) if forgery != "no such slot" else 10**8
    forged = kv_params.issue(
        own | {"remote_block_ids": blocks},
        Content(prompt(1)),
        Grant(own["kvlink"]["lease"], slot, token=b"a guess"),
        ticket.incarnation,
        ticket.node,
    )
    assert_computed(decoder.run(prompt(1), forged), prompt(1))
    wait_equal(lambda: node_d.metric(READS), 1)
    assert node_d.metric(READS, result="stale" if forgery == "other blocks" else "failed") == 1
    assert_loaded(decoder.run(prompt(2), victim), prompt(2))


def test_siblings_that_share_params_do_not_race_for_them(weightless, nodes):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d)
    params = prefiller.prefill(prompt(1))
    decoder.pause()
    stranger = decoder.send(prompt(2), params)
    first, second = decoder.send(prompt(1), params), decoder.send(prompt(1), params)
    decoder.pause(False)

    assert_computed(decoder.wait(stranger), prompt(2))
    assert_loaded(decoder.wait(first), prompt(1))
    sibling = decoder.wait(second)
    assert (sibling["finish"], sibling["wrong_bytes"]) == ("length", 0)
    assert sibling["computed_tokens"] <= 32  # The rest was in the local cache by then.
    wait_equal(lambda: node_p.metric("kvlink_lease_releases_total", cause="read"), 1)
