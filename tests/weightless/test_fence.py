import pytest

from kvlink_connector import params as kv_params
from rig import calls
from rig.engines import CPU_BUILD, assert_computed, assert_loaded
from rig.model import prompt
from rig.waiting import wait_equal

READS = "kvlink_reads_total"


def read_too_late(weightless, nodes, policy, before_the_read=None):
    """Another request takes a lease's blocks, and then a second decoder is given its params."""
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p, enable_prefix_caching=False)
    first = weightless.decoder(node_d, "first")
    second = weightless.decoder(node_d, "second", extra={"policy": policy})
    params = prefiller.prefill(prompt(1))
    assert_loaded(first.run(prompt(1), params), prompt(1))
    wait_equal(prefiller.used_blocks, 0)
    old_blocks, seed = set(params["remote_block_ids"][0]), 2
    while old_blocks:
        old_blocks -= set(prefiller.prefill(prompt(seed))["remote_block_ids"][0])
        seed += 1
    if before_the_read:
        second.host.call(before_the_read)
    return second.run(prompt(1), params)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_late_read_is_stale_and_keeps_its_link(weightless, nodes, policy):
    result = read_too_late(weightless, nodes, policy)
    if policy == "fail":
        assert (result["finish"], result["computed_tokens"]) == ("error", 0)
    else:
        assert_computed(result, prompt(1))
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
        prefiller.prefill(prompt(1), max_tokens=40),  # vLLM would shift the blocks.
    ]
    for params in bad:
        assert_computed(decoder.run(prompt(1), params), prompt(1))
    assert_computed(decoder.run(prompt(1), "not even an object"), prompt(1))

    wait_equal(lambda: node_d.metric(READS, result="refused"), len(bad))
    assert node_d.metric(READS) == len(bad)
    wait_equal(prefiller.used_blocks, 0)


@pytest.mark.parametrize("forgery", ["other blocks", "too few blocks", "no such slot"])
def test_forged_params_with_a_matching_digest_fail_the_load(weightless, nodes, release, forgery):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, extra={"policy": "recompute"})
    own, victim = prefiller.prefill(prompt(1)), prefiller.prefill(prompt(2))
    ticket = kv_params.read_ticket(victim)
    blocks = victim["remote_block_ids"] if forgery != "too few blocks" else [[1]]
    slot = int(ticket.slot) if forgery != "no such slot" else 10**8
    forged = kv_params.issue(
        own | {"remote_block_ids": blocks},
        kv_params.Content(prompt(1)),
        kv_params.Grant(own["kvlink"]["lease"], slot, token=b"a guess"),
        ticket.incarnation,
        ticket.node,
    )
    assert_computed(decoder.run(prompt(1), forged), prompt(1))
    wait_equal(lambda: node_d.metric(READS), 1)
    # vLLM 0.32 asserts on too few blocks. Later releases read them, and the seal then fails.
    read_at_all = {"other blocks": True, "too few blocks": release != CPU_BUILD}.get(forgery)
    assert node_d.metric(READS, result="stale" if read_at_all else "failed") == 1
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
