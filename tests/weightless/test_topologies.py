"""Engines of every shape. Each rank has a sidecar of its own, apart from its scheduler's."""

import pytest

from rig import calls
from rig.checkpoints import write_checkpoint
from rig.connector_config import transfer_config
from rig.engines import (
    CPU_BUILD,
    EVERY_RELEASE,
    RELEASES,
    Engine,
    HostError,
    assert_computed,
    assert_loaded,
)
from rig.fleet import Fleet
from rig.marks import both_ends, newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

READS, FREED = "kvlink_reads_total", "kvlink_lease_releases_total"


def rank_nodes(fleet, seed, count):
    return [fleet.sidecar(f"rank-{number}", join=seed) for number in range(count)]


def check_shape(fleet, nodes, decoder_tp, **prefiller_shape):
    node_p, node_d = nodes
    ranks = prefiller_shape["tp"] * prefiller_shape.get("pp", 1)
    homes = rank_nodes(fleet, node_p, max(ranks, decoder_tp))
    sockets = [home.socket for home in homes]
    prefiller = fleet.prefiller(node_p, rank_sockets=sockets, **prefiller_shape)
    decoder = fleet.decoder(node_d, tp=decoder_tp, rank_sockets=sockets[::-1], faulty=True)
    assert all(home.links() == [("D", "P", "ready")] for home in homes[-decoder_tp:])
    listed = {row["engine_id"]: row["nodes"] for row in node_d.rows("engines")}
    assert listed["P"] == ["node-p", *(home.name for home in homes[:ranks])]

    # One rank is slow, and another's reports, if there is another, come five times.
    decoder.faults.on("hold-reads", f"tp{decoder_tp - 1}")
    decoder.faults.on("repeat-reports", "tp0")
    request = decoder.send(prompt(1), prefiller.prefill(prompt(1)))
    wait_for(lambda: decoder.faults.struck("hold-reads") and decoder.reads_in_flight() == 1)
    if decoder_tp > 1:
        wait_for(lambda: decoder.faults.struck("repeat-reports"))
    # A whole release passes through the prefiller, so those reports have had their chance.
    decoder.send([0], prefiller.prefill(prompt(2)), abort_immediately=True)
    wait_equal(lambda: node_p.metric(FREED), 1)
    assert prefiller.used_blocks() > 0
    decoder.faults.off("hold-reads")
    assert_loaded(decoder.wait(request), prompt(1))
    wait_equal(prefiller.used_blocks, 0)

    # One rank's read fails, and so does the request. Its lease then ends, which the fence sees.
    decoder.faults.on("fail-reads", "tp0")
    params = prefiller.prefill(prompt(3))
    assert decoder.run(prompt(3), params)["finish"] == "error"
    wait_equal(prefiller.used_blocks, 0)
    decoder.faults.off("fail-reads")
    assert decoder.run(prompt(3), params)["finish"] == "error"

    wait_equal(lambda: [node_d.metric(READS, result=r) for r in ("ok", "failed", "stale")], [1] * 3)
    causes = ("read", "aborted", "read_failed")
    wait_equal(lambda: [node_p.metric(FREED, cause=cause) for cause in causes], [1] * 3)
    assert sum(home.metric("kvlink_handshakes_total", trigger="request") for home in homes) == 0

    # NIXL's route alone reaches every rank, too.
    node_p.process.kill()
    assert_loaded(decoder.run(prompt(4), prefiller.prefill(prompt(4))), prompt(4))
    wait_equal(prefiller.used_blocks, 0)


@pytest.mark.parametrize(("prefiller_tp", "decoder_tp"), [(1, 2), (2, 1), (1, 4), (4, 1), (4, 2)])
def test_blocks_are_freed_once_after_the_last_rank(weightless, nodes, prefiller_tp, decoder_tp):
    check_shape(weightless, nodes, decoder_tp, tp=prefiller_tp)


@newest_only
@pytest.mark.parametrize("decoder_tp", [1, 2])
def test_a_prefiller_with_two_stages_of_two_ranks(weightless, nodes, decoder_tp):
    check_shape(weightless, nodes, decoder_tp, tp=2, pp=2)


def test_a_decoder_with_more_ranks_than_kv_heads_frees_with_no_sidecar(weightless, nodes):
    prefiller, decoder = weightless.prefiller(nodes[0]), weightless.decoder(nodes[1], tp=8)
    nodes[0].process.kill()
    assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
    wait_equal(prefiller.used_blocks, 0)


def test_block_sizes_may_differ(weightless, nodes):
    node_p, node_d = nodes
    # On the CPU backend KVLink keeps them apart, for the sake of a kernel that does not run here.
    lenient = {"enforce_handshake_compat": False}
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, block_size=64, extra=lenient)
    assert node_d.links() == [("D", "P", "ready")]
    for length in (20, 64, 97, 300):
        tokens = prompt(length, length)
        assert_loaded(decoder.run(tokens, prefiller.prefill(tokens)), tokens)
    wait_equal(lambda: node_p.metric(FREED, cause="read"), 4)


def test_kv_both_engines_on_one_node_link_to_each_other_and_not_to_themselves(weightless):
    node = weightless.sidecar("node")
    a, b = (weightless.engine(name, "kv_both", node) for name in "AB")
    assert node.links() == [("A", "B", "ready"), ("B", "A", "ready")]
    assert_loaded(a.run(prompt(1), b.prefill(prompt(1))), prompt(1))
    assert_loaded(b.run(prompt(2), a.prefill(prompt(2))), prompt(2))
    assert a.run(prompt(3), a.prefill(prompt(3)))["wrong_bytes"] == 0
    wait_equal(lambda: (a.used_blocks(), b.used_blocks()), (0, 0))
    wait_equal(lambda: [node.metric(READS, result=r) for r in ("ok", "refused")], [2, 1])
    assert (a.remote_agents(), b.remote_agents()) == (1, 1)


def test_a_later_turn_is_prefilled_from_the_decoders_blocks(weightless, nodes):
    node_p, node_d = nodes
    both_ways = {"bidirectional_kv_xfer": True}
    prefiller = weightless.prefiller(node_p, extra=both_ways, enable_prefix_caching=False)
    decoder = weightless.decoder(node_d, extra=both_ways)
    assert node_p.links() + node_d.links() == [("P", "D", "ready"), ("D", "P", "ready")]

    def first_turn(seed):
        turn = decoder.run(prompt(seed), prefiller.prefill(prompt(seed)), max_tokens=40)
        return [*prompt(seed), *[1000] * 40, *prompt("more", 50)], turn["params"]

    history, params = first_turn(1)
    second = prefiller.run(history, params)
    assert (second["computed_tokens"], second["wrong_bytes"]) == (51, 0)
    assert second["compared_bytes"] > 0
    wait_equal(lambda: node_d.metric(FREED, cause="read"), 1)
    last = decoder.run(history, second["params"])
    assert (last["computed_tokens"], last["wrong_bytes"]) == (1, 0)
    wait_equal(prefiller.used_blocks, 0)

    # A client that has edited the conversation must not get the old one's KV.
    history, params = first_turn(2)
    assert_computed(prefiller.run(edited := [7, *history[1:]], params), edited)
    wait_equal(lambda: node_d.metric(FREED, cause="aborted"), 1)
    assert [node_p.metric(READS, result=r) for r in ("ok", "refused")] == [1, 0]


def test_chats_that_end_under_bidirectional_transfer_are_no_fault(weightless):
    node, both_ways = weightless.sidecar("node"), {"bidirectional_kv_xfer": True}
    prefiller = weightless.prefiller(node, extra=both_ways)
    decoder = weightless.decoder(node, extra=both_ways | {"decoder_kv_blocks_ttl": 1})
    for tokens in map(prompt, range(3)):
        assert decoder.run(tokens, prefiller.prefill(tokens), max_tokens=40)["params"]
    wait_equal(lambda: node.metric(FREED, cause="unused"), 3)
    assert node.faults() == {}


@newest_only
@pytest.mark.parametrize("sleeper", ["P", "D"])
def test_an_engine_that_sleeps_is_withdrawn_and_then_linked_again(weightless, nodes, sleeper):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p, tp=2), weightless.decoder(node_d)
    engine, home = (prefiller, node_p) if sleeper == "P" else (decoder, node_d)
    for seed in range(12):  # Both link to each other anew, over one connection, which is a race.
        engine.sleep()
        wait_equal(lambda: (node_d.links(), decoder.remote_agents()), ([], 0))
        wait_equal(lambda: node_p.states("engines", "engine_id")[sleeper], "starting")
        engine.wake_up()
        assert node_d.links() == [("D", "P", "ready")]
        assert_loaded(decoder.run(prompt(seed), prefiller.prefill(prompt(seed))), prompt(seed))
        wait_equal(prefiller.used_blocks, 0)
    wait_equal(lambda: node_p.metric(FREED, cause="read"), 12)
    assert node_d.metric("kvlink_handshakes_total", trigger="request") == 0
    assert {agent["state"] for agent in home.rows("agents")} == {"published"}


@newest_only
def test_a_sleep_that_no_sidecar_saw_still_replaces_the_link(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p, extra={"kvlink_startup_timeout": 3})
    decoder = weightless.decoder(node_d)
    node_p.process.kill()
    prefiller.sleep()
    prefiller.wake_up()
    node_p.start()
    wait_equal(lambda: node_d.metric("kvlink_handshakes_total", result="ok"), 2)
    assert (node_d.links(), decoder.remote_agents()) == ([("D", "P", "ready")], 1)
    assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))


@newest_only
def test_engines_pair_only_within_a_pool_and_when_compatible(weightless, nodes, fork_servers):
    node_p, node_d = nodes
    host, model_dir = weightless.host(), fork_servers(RELEASES[-1]).model_dir
    write_checkpoint(weightless.folder, "another model")
    strangers = [
        weightless.prefiller(node_p, "pool", host=host, extra={"kvlink_pool": "other"}),
        weightless.prefiller(node_p, "model", host=host, model_dir=weightless.folder),
        weightless.prefiller(node_p, "dtype", host=host, dtype="float16"),
        weightless.prefiller(node_p, "block_size", host=host, block_size=64),
    ]
    with Fleet(fork_servers(CPU_BUILD)) as older:
        strangers.append(older.prefiller(node_p, "vllm_version", model_dir=model_dir))
        decoder = weightless.decoder(node_d)

        fields = {row["prefiller"]: row["reason"].split()[0] for row in node_d.tool("links")}
        assert fields == {name: name for name in ("dtype", "block_size", "vllm_version")}
        assert {state for *_, state in node_d.links()} == {"incompatible"}
        for stranger in strangers:
            assert decoder.run(prompt(1), stranger.prefill(prompt(1)))["finish"] == "error"
        assert decoder.remote_agents() == 0


@both_ends
def test_what_cannot_work_is_refused_at_start_up_by_name(weightless, release):
    node = weightless.sidecar("node")
    with pytest.raises(HostError, match="push mode does not support bidirectional_kv_xfer"):
        weightless.prefiller(node, extra={"transfer_mode": "push", "bidirectional_kv_xfer": True})
    if release == CPU_BUILD:
        with pytest.raises(HostError, match="cannot read KV from an engine with pipeline"):
            weightless.prefiller(node, pp=2)


@both_ends
def test_a_token_id_over_32_bits_kills_no_engine(weightless, nodes, release):
    prefiller, decoder = weightless.prefiller(nodes[0]), weightless.decoder(nodes[1])
    huge, params = [*prompt(1)[:-1], 1 << 40], prefiller.prefill(prompt(1))
    if release == CPU_BUILD:
        assert_computed(decoder.run(huge, params), huge)
        assert_loaded(decoder.run(huge[::-1], prefiller.prefill(huge[::-1])), huge)
    else:  # vLLM's own request cannot hold it.
        with pytest.raises(HostError, match="OverflowError"):
            decoder.run(huge, params)


@pytest.mark.parametrize("release", [CPU_BUILD, *EVERY_RELEASE])
def test_multi_connector_must_have_us_first_before_0_35(weightless, release):
    node = weightless.sidecar("node")
    ours = transfer_config("P", "kv_producer", node.socket)
    other = {"kv_connector": "GreetingConnector", "kv_connector_module_path": "rig.idle_connector"}
    other |= {"kv_role": "kv_both", "kv_connector_extra_config": {}}

    def start(*children):
        multi = {"kv_connector": "MultiConnector", "kv_role": "kv_producer", "engine_id": "P"}
        without_id = [{k: v for k, v in child.items() if k != "engine_id"} for child in children]
        multi["kv_connector_extra_config"] = {"connectors": without_id}
        host = weightless.host()
        host.call(calls.start_engine, "P", weightless.model_dir, multi)
        return Engine(host, "P")

    if older := release == CPU_BUILD or release < "0.35":
        with pytest.raises(HostError, match="put KVLink first in its `connectors`"):
            start(other, ours)
    prefiller = start(ours, other) if older else start(other, ours)
    decoder = weightless.decoder(node)
    assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
