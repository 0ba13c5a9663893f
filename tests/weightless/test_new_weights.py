"""Weights that are replaced in running engines."""

from types import SimpleNamespace

import pytest

from rig import calls
from rig.checkpoints import arrays, write_checkpoint
from rig.connector_config import PREFILL, transfer_config
from rig.engines import EVERY_RELEASE, Engine, HostError, assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

READY, INCOMPATIBLE = ([("D", "P", state)] for state in ("ready", "incompatible"))


def start_pair(fleet, backend="nccl", prefiller=None, decoder=None):
    node_p = fleet.sidecar("node-p")
    node_d = fleet.sidecar("node-d", join=node_p)
    paths = {seed: write_checkpoint(fleet.folder / seed, seed) for seed in "AB"}
    both = {"model_dir": paths["A"], "weight_transfer_config": {"backend": backend}}
    # A request that waited for a lookup to run out would not end within a test.
    patient = {"extra": {"kvlink_lookup_timeout": 3600}, "enable_prefix_caching": False}
    return SimpleNamespace(
        prefiller=fleet.prefiller(node_p, **both | (prefiller or {})),
        decoder=fleet.decoder(node_d, **both | patient | (decoder or {})),
        node_p=node_p,
        node_d=node_d,
        paths=paths,
    )


def send(pair):
    """Always one prompt, so that the prefiller's prefix cache has it from its former weights."""
    return pair.decoder.run(prompt(1), pair.prefiller.prefill(prompt(1)))


def check_apart(pair):
    result = send(pair)
    assert (result["finish"], result["wrong_bytes"]) == ("error", 0)
    wait_equal(pair.node_d.links, INCOMPATIBLE)
    assert "weights" in pair.node_d.rows("links")[0]["reason"]


def check_linked(pair):
    wait_equal(pair.node_d.links, READY)  # Before any request, or step.
    assert_loaded(send(pair), prompt(1))


def update(engine, seed, **more):
    engine.rpc("start_weight_update")
    for name, array in arrays(seed).items():
        engine.rpc("update_weights", update_info={"names": [name], "arrays": [array], **more})
    engine.rpc("finish_weight_update")


@pytest.mark.parametrize("release", EVERY_RELEASE)
def test_no_kv_crosses_until_both_have_reloaded(weightless, release):
    pair = start_pair(weightless, decoder={"tp": 2})
    assert pair.decoder.host.call(calls.unwatched_ways_to_replace_weights) == []
    check_linked(pair)
    rounds = [("B", pair.prefiller, pair.decoder), ("A", pair.decoder, pair.prefiller)]
    for seed, first, second in rounds:
        first.reload(pair.paths[seed])
        check_apart(pair)
        second.reload(pair.paths[seed])
        check_linked(pair)
        if release >= "0.34":  # The second round has the extensible KV cache.
            first.lend_kv_cache()
            second.lend_kv_cache()
    wait_equal(pair.prefiller.used_blocks, 0)


@pytest.mark.parametrize("release", [r for r in EVERY_RELEASE if r >= "0.34"])
def test_an_update_that_borrows_the_kv_cache_is_published_and_linked_again(weightless):
    pair = start_pair(weightless)
    for engine in (pair.prefiller, pair.decoder):
        engine.lend_kv_cache()
        update(engine, "A")
        wait_equal(lambda: pair.node_d.states("engines", "engine_id"), {"P": "ready", "D": "ready"})
        check_linked(pair)


@newest_only
def test_tensors_from_a_trainer_pair_with_their_checkpoint(weightless):
    pair = start_pair(weightless, prefiller={"tp": 2})
    pair.prefiller.rpc("start_weight_update")
    check_apart(pair)
    pair.prefiller.rpc("finish_weight_update")
    check_linked(pair)

    ways = {
        "weight transfer": lambda seed: update(pair.prefiller, seed),
        "iterator": lambda seed: pair.prefiller.rpc(
            "reload_weights", weights_iterator=arrays(seed)
        ),
        "extension": lambda seed: pair.prefiller.rpc("extension_that_loads", arrays=arrays(seed)),
    }
    for seed, replace in ways.items():
        replace(seed)
        check_apart(pair)
        pair.decoder.reload(write_checkpoint(weightless.folder / seed, seed, shards=2))
        check_linked(pair)


@newest_only
@pytest.mark.parametrize("way", ["patches", "load plan", "kernel format"])
def test_weights_that_were_not_hashed_pair_across_layouts_once_they_are_named(weightless, way):
    backend = "sparse_nccl" if way == "patches" else "nccl"
    pair = start_pair(weightless, backend=backend, decoder={"tp": 2})
    for seed, version in (("B", "step 1"), ("C", "step 2")):
        for engine in (pair.prefiller, pair.decoder):
            if way == "kernel format":
                engine.rpc(
                    "reload_weights", weights_iterator=arrays(seed), is_checkpoint_format=False
                )
            else:
                update(engine, seed, planned=way == "load plan")
        check_apart(pair)
        pair.prefiller.set_weight_version(version)
        pair.decoder.set_weight_version(version)
        check_linked(pair)


def one_value(value):
    embed = arrays("A")["embed"]
    embed[50, 7] = value
    return {"embed": embed}


@newest_only
def test_a_direct_write_parts_engines_until_both_have_had_it(weightless):
    pair = start_pair(weightless, prefiller={"tp": 2}, decoder={"tp": 2})
    check_linked(pair)

    def write_and_fail(engine):
        with pytest.raises(HostError, match="the trainer has gone"):
            engine.rpc("extension_that_writes", arrays=one_value(3), only_rank=0, fails=True)

    ways = [
        lambda engine: engine.rpc("extension_that_writes", arrays=one_value(1)),
        lambda engine: engine.rpc("extension_that_writes", arrays=one_value(2), only_rank=1),
        write_and_fail,
        lambda engine: engine.rpc(
            "extension_that_loads", arrays=arrays("B"), then_writes={"norm": arrays("C")["norm"]}
        ),
    ]
    engines = [pair.prefiller, pair.decoder]
    for write in ways:
        for engine in engines:
            engine.reload(pair.paths["A"])
        for engine, check in zip(engines, (check_apart, check_linked), strict=True):
            write(engine)
            check(pair)
        assert {row["weights"][:7] for row in pair.node_d.tool("engines")} == {"memory:"}
        engines.reverse()


@newest_only
def test_a_write_to_a_buffer_counts_unless_a_step_made_it(weightless):
    pair = start_pair(weightless)
    check_linked(pair)
    pair.prefiller.rpc("extension_that_scales", scale=1)
    check_linked(pair)
    pair.prefiller.rpc("extension_that_scales", scale=2)
    check_apart(pair)
    pair.prefiller.reload(pair.paths["A"])  # No checkpoint puts it back.
    check_apart(pair)
    pair.decoder.behind_the_cores_back("extension_that_scales", scale=2)
    send(pair)  # It looks in its next step.
    check_linked(pair)


@newest_only
def test_a_decoder_does_not_go_on_from_a_prefix_of_its_former_weights(weightless):
    pair = start_pair(weightless, decoder={"enable_prefix_caching": True})
    check_linked(pair)
    for engine in (pair.prefiller, pair.decoder):
        engine.reload(pair.paths["B"])
    check_linked(pair)


@newest_only
def test_checksums_are_taken_only_after_a_call_and_never_of_sleeping_weights(weightless):
    pair = start_pair(weightless, decoder={"tp": 2})
    prefiller = pair.prefiller

    def taken():
        return prefiller.host.call(calls.count_checksums)

    taken()
    check_linked(pair)
    assert taken() == 0
    held = prefiller.prefill(prompt(2))
    prefiller.rpc("synchronize_device")
    assert taken() == 1
    assert_loaded(pair.decoder.run(prompt(2), held), prompt(2))

    prefiller.sleep(level=2)
    before = taken()
    prefiller.rpc("synchronize_device")
    assert taken() == before
    prefiller.wake_up()
    check_apart(pair)
    prefiller.rpc("extension_that_loads", arrays=arrays("A"))
    check_linked(pair)


@pytest.mark.parametrize("release", EVERY_RELEASE)
def test_old_kv_from_a_connector_beside_ours_is_never_offered(weightless):
    node, host = weightless.sidecar("node"), weightless.host()
    paths = {seed: write_checkpoint(weightless.folder / seed, seed) for seed in "AB"}
    ours = transfer_config("P", "kv_producer", node.socket)
    tier = {"kv_connector": "OffloadingConnector", "kv_connector_module_path": "rig.offloading"}
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}
    multi["engine_id"] = ours.pop("engine_id")
    multi["kv_connector_extra_config"] = {"connectors": [ours, tier | {"kv_role": "kv_both"}]}
    host.call(calls.start_engine, "P", paths["A"], multi, enable_prefix_caching=False)
    prefiller = Engine(host, "P")
    decoder = weightless.decoder(node, model_dir=paths["B"])

    prefiller.run(prompt(1), PREFILL)
    again = prefiller.run(prompt(1), PREFILL)
    assert (again["computed_tokens"], again["wrong_bytes"]) == (12, 0)
    prefiller.reload(paths["B"])
    assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
    wait_for(lambda: "OffloadingConnector may hold the KV of former" in str(node.tool("doctor")))


@newest_only
def test_what_a_request_from_before_a_change_caches_after_it_is_not_found(weightless):
    pair = start_pair(weightless, prefiller={"max_num_batched_tokens": 64})
    prefiller = pair.prefiller
    prefiller.pause()
    prefiller.send(prompt(1), None)
    assert prefiller.step()
    for engine in (prefiller, pair.decoder):
        engine.reload(pair.paths["B"])
    prefiller.pause(False)
    prefiller.run(prompt(1)[:65], None)  # It mends the start of the chain of cached blocks.
    assert prefiller.run(prompt(1), PREFILL)["computed_tokens"] == len(prompt(1)) - 64


@newest_only
def test_a_reload_of_the_same_weights_changes_nothing_and_a_failed_one_is_mended(weightless):
    pair = start_pair(weightless)
    params = pair.prefiller.prefill(prompt(2))
    pair.prefiller.reload(pair.paths["A"])
    assert_loaded(pair.decoder.run(prompt(2), params), prompt(2))

    with pytest.raises(HostError, match="Cannot find any model weights"):
        pair.prefiller.reload(weightless.folder)
    check_apart(pair)
    pair.prefiller.reload(pair.paths["A"])
    check_linked(pair)


@pytest.mark.parametrize("changed", ["prefiller", "decoder"])
@pytest.mark.parametrize(
    ("call", "method"),
    [("rpc", "extension_that_loads"), ("behind_the_cores_back", "extension_that_writes")],
)
@newest_only
def test_no_kv_crosses_on_an_old_link_while_the_sidecars_are_away(
    weightless, changed, call, method
):
    pair = start_pair(weightless, decoder={"extra": {"kvlink_lookup_timeout": 0.5}})
    pair.node_p.process.kill()
    pair.node_d.process.kill()
    getattr(getattr(pair, changed), call)(method, arrays=arrays("B"))
    result = send(pair)
    assert (result["finish"], result["wrong_bytes"]) == ("error", 0)

    pair.node_p.start()
    pair.node_d.start()
    wait_equal(pair.node_d.links, INCOMPATIBLE)


@newest_only
def test_what_began_before_a_change_is_not_used_after_it(weightless):
    pair = start_pair(
        weightless, prefiller={"max_num_batched_tokens": 256}, decoder={"faulty": True}
    )
    prefiller, decoder = pair.prefiller, pair.decoder
    decoder.faults.on("hold-reads")
    reading = decoder.send(prompt(2), prefiller.prefill(prompt(2)))
    wait_for(decoder.reads_in_flight)
    decoder.reload(pair.paths["B"])
    decoder.faults.off("hold-reads")
    assert decoder.wait(reading)["finish"] == "error"

    held = prefiller.prefill(prompt(3))
    prefiller.pause()
    half_done = prefiller.send(prompt(1), PREFILL)
    assert prefiller.step()
    prefiller.reload(pair.paths["B"])
    prefiller.pause(False)
    assert decoder.run(prompt(1), prefiller.wait(half_done)["params"])["finish"] == "error"
    assert decoder.run(prompt(3), held)["finish"] == "error"
    check_linked(pair)
    wait_equal(prefiller.used_blocks, 0)


@pytest.mark.parametrize("release", [r for r in EVERY_RELEASE if r >= "0.33"])
def test_a_prefill_that_is_kept_over_a_sleep_still_loads(weightless):
    pair = start_pair(weightless, prefiller={"max_num_batched_tokens": 256})
    prefiller = pair.prefiller
    prefiller.pause()
    half_done = prefiller.send(prompt(1), PREFILL)
    assert prefiller.step()
    prefiller.sleep(mode="keep")
    prefiller.wake_up()
    prefiller.pause(False)
    assert_loaded(pair.decoder.run(prompt(1), prefiller.wait(half_done)["params"]), prompt(1))
