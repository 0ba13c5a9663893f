"""Engines pair by what they have loaded. Every byte of a weightless engine's KV follows from it."""

import os
import shutil
from contextlib import nullcontext

import pytest

from rig import calls, checkpoints
from rig.architectures import import_classes
from rig.checkpoints import write_checkpoint
from rig.engines import CPU_BUILD, RELEASES, HostError, assert_failed_load, assert_loaded, load
from rig.fleet import Fleet, fork_server
from rig.hub import REPOSITORY, hub
from rig.marks import both_ends, newest_only
from rig.model import prompt
from rig.waiting import wait_equal

# A request that waited for a lookup to run out would not end within a test.
PATIENT = {"kvlink_lookup_timeout": 3600}
BY_CHECKSUM = "weights differ, or the layouts in which they were compared"


def verdicts(node, decoder="D"):
    """By prefiller: `ready`, or the reason up to its colon."""
    rows = (row for row in node.rows("links") if row["decoder"] == decoder)
    return {row["prefiller"]: row["reason"].split(":")[0] or row["state"] for row in rows}


def weights(node):
    return {row["engine_id"]: row["weights"] for row in node.tool("engines")}


def check_loads(prefiller, decoder, seed):
    assert_loaded(decoder.run(prompt(seed), prefiller.prefill(prompt(seed))), prompt(seed))


def test_one_path_with_two_checkpoints(weightless, nodes):
    node_p, node_d = nodes
    path = write_checkpoint(weightless.folder / "model", "A")
    prefiller, host = weightless.prefiller(node_p, model_dir=path), weightless.host()
    write_checkpoint(path, "B")
    for policy in ("fail", "recompute"):
        extra = PATIENT | {"policy": policy}
        decoder = weightless.decoder(node_d, policy, host=host, model_dir=path, extra=extra)
        assert_failed_load(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1), policy)
        assert verdicts(node_d, policy) == {"P": "weights differ"}
    assert {state for *_, state in node_d.links()} == {"incompatible"}
    assert "weights differ" in node_d.faults()["incompatible"]
    wait_equal(prefiller.used_blocks, 0)

    lenient = {"enforce_handshake_compat": False}
    decoder = weightless.decoder(node_d, host=host, model_dir=path, extra=lenient)
    assert verdicts(node_d) == {"P": "ready"}
    assert decoder.run(prompt(2), prefiller.prefill(prompt(2)))["wrong_bytes"] > 0


def test_the_same_tensors_link_ahead_from_any_path_files_and_ranks(weightless, nodes):
    node_p, node_d = nodes
    original, host = write_checkpoint(weightless.folder / "original", "A"), weightless.host()
    folders = {
        "copy": shutil.copytree(original, weightless.folder / "copy"),
        "sharded": write_checkpoint(weightless.folder / "sharded", "A", shards=3),
        "pickled": host.call(calls.as_pickle, write_checkpoint(weightless.folder / "bin", "A")),
    }
    prefillers = [
        weightless.prefiller(node_p, n, host=host, model_dir=f) for n, f in folders.items()
    ]
    other = write_checkpoint(weightless.folder / "other", "B")
    weightless.prefiller(node_p, "other", host=host, model_dir=other)
    decoder = weightless.decoder(node_d, model_dir=original, tp=2)

    assert verdicts(node_d) == dict.fromkeys(folders, "ready")
    for seed, prefiller in enumerate(prefillers):
        check_loads(prefiller, decoder, seed)
    assert node_d.metric("kvlink_handshakes_total", trigger="request") == 0
    listed = weights(node_d)
    assert {listed[name] for name in folders} == {listed["D"]} != {listed["other"]}
    assert listed["D"].startswith("hash:")


@newest_only
def test_an_operators_id_or_a_checksum_stands_in_for_the_fingerprint(weightless, nodes):
    node_p, node_d = nodes
    one, other = (write_checkpoint(weightless.folder / seed, seed) for seed in "AB")
    host = weightless.host()

    def start(engine, node, name, folder, given=None, **options):
        extra = {"kvlink_weights_id": given} if given else {}
        return engine(node, name, host=host, model_dir=folder, extra=extra, **options)

    start(weightless.prefiller, node_p, "same id", other, "release 7")
    start(weightless.prefiller, node_p, "other id", one, 8)
    start(weightless.prefiller, node_p, "dummy", one, load_format="dummy")
    start(weightless.decoder, node_d, "named", one, "release 7")
    start(weightless.decoder, node_d, "D", one)
    no_files = start(weightless.prefiller, node_p, "no files", one, load_format="sharded_state")
    start(weightless.prefiller, node_p, "in shards", one, load_format="sharded_state", tp=2)
    write_checkpoint(one, "C")
    start(weightless.prefiller, node_p, "same path", one, load_format="sharded_state")
    wide = start(weightless.decoder, node_d, "wide", write_checkpoint(one, "A"), tp=2)

    differ = {"other id": "weights differ"}
    differ |= dict.fromkeys(["dummy", "no files", "in shards", "same path"], BY_CHECKSUM)
    wait_equal(lambda: verdicts(node_d, "named"), differ | {"same id": "ready"})
    wait_equal(lambda: verdicts(node_d), differ | {"no files": "ready"})
    wait_equal(lambda: verdicts(node_d, "wide"), differ | {"in shards": "ready"})
    assert wide.run(prompt(1), no_files.prefill(prompt(1)))["finish"] == "error"
    listed = weights(node_d)
    assert (listed["no files"][:7], listed["other id"]) == ("memory:", "8")


@newest_only
@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (checkpoints.overwrite, "was replaced while vLLM was loading it"),
        (checkpoints.rename_another_into_place, "was replaced while vLLM was loading it"),
        (checkpoints.cut_short, "ends before its tensor"),
        (calls.fail_to_read_configs, "the model's own code failed"),
        (calls.break_kvlink("kv_settings", "of_model"), "a fault in of_model"),
        (calls.break_kvlink("checkpoint", "digest_files"), "a fault in digest_files"),
        (calls.break_kvlink("weight_watch", "checksums"), "a fault in checksums"),
    ],
)
def test_an_engine_that_cannot_be_identified_exits_with_the_cause(weightless, mishap, cause):
    node, host = weightless.sidecar("node"), weightless.host()
    path = write_checkpoint(weightless.folder / "model", "A")
    write_checkpoint(weightless.folder / "next", "B")
    host.call(calls.after_loading_weights, mishap, path)
    with pytest.raises(HostError, match=f"cannot identify this engine.*{cause}"):
        weightless.prefiller(node, host=host, model_dir=path)
    assert node.rows("engines") == []


@newest_only
def test_the_same_mishap_in_a_reload_leaves_the_weights_unknown(weightless):
    node, cause = weightless.sidecar("node"), "a fault in digest_files"
    prefiller, decoder = weightless.prefiller(node), weightless.decoder(node, extra=PATIENT)
    prefiller.host.call(calls.break_kvlink("checkpoint", "digest_files"))
    prefiller.reload(write_checkpoint(weightless.folder / "model", "B"))
    assert decoder.run(prompt(1), prefiller.prefill(prompt(1)))["finish"] == "error"
    wait_equal(lambda: verdicts(node), {"P": "weights cannot be compared"})
    assert cause in node.faults()["weights"]
    assert cause in weightless.engine_log


@newest_only
@pytest.mark.parametrize("remedy", [{"kvlink_weights_id": 7}, {"enforce_handshake_compat": False}])
def test_each_remedy_lets_an_engine_with_an_unreadable_checkpoint_pair(weightless, remedy):
    node, host = weightless.sidecar("node"), weightless.host()
    host.call(calls.break_kvlink("checkpoint", "digest_files"))
    prefiller = weightless.prefiller(node, host=host, extra=remedy)
    load(prefiller, weightless.decoder(node, host=host, extra=remedy), 1)


@newest_only
@pytest.mark.parametrize(("config", "known"), [({"rms_norm_eps": 0.1}, False), ({}, True)])
def test_a_folder_that_comes_after_vllm_has_read_only_the_config(weightless, config, known):
    node, host = weightless.sidecar("node"), weightless.host()
    path = write_checkpoint(weightless.folder / "model", "A")
    write_checkpoint(weightless.folder / "next", "B", **config)
    host.call(calls.after_reading_the_config, checkpoints.rename_another_into_place, path)
    with nullcontext() if known else pytest.raises(HostError, match="was replaced while"):
        weightless.prefiller(node, host=host, model_dir=path)
    weightless.decoder(node, model_dir=path)
    assert verdicts(node) == ({"P": "ready"} if known else {})


@newest_only
def test_a_change_of_mode_during_the_start_is_no_mishap(weightless):
    """As when Kubernetes mounts the volume for another pod."""
    node, host = weightless.sidecar("node"), weightless.host()
    path = write_checkpoint(weightless.folder / "model", "A")
    host.call(calls.after_loading_weights, os.chmod, path / "model.safetensors", 0o660)
    weightless.prefiller(node, host=host, model_dir=path)
    assert weights(node)["P"].startswith("hash:")


def test_ranks_with_different_checkpoints_serve_nobody(weightless, nodes):
    node_p, node_d = nodes
    one, other = (write_checkpoint(weightless.folder / seed, seed) for seed in "AB")
    prefiller = weightless.prefiller(node_p, model_dir=one, tp=2)
    decoder = weightless.decoder(node_d, model_dir=one, extra=PATIENT)
    prefiller.host.call(calls.reload_one_rank, prefiller.name, str(other))
    assert decoder.run(prompt(1), prefiller.prefill(prompt(1)))["finish"] == "error"
    wait_equal(lambda: verdicts(node_d), {"P": "weights cannot be compared"})


def test_commits_of_one_hub_model(tmp_path, monkeypatch):
    first, second = "1" * 40, "2" * 40
    commits = {commit: write_checkpoint(tmp_path / commit, commit) for commit in (first, second)}
    branches = {"main": first}
    with hub(commits, branches) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with fork_server(RELEASES[-1]) as server, Fleet(server) as fleet:
            node = fleet.sidecar("node")

            def start(engine, name, model_dir=REPOSITORY, **options):
                return engine(node, name, model_dir=model_dir, **options)

            old = start(fleet.prefiller, "old main")
            start(fleet.prefiller, "old, no files", load_format="sharded_state")
            branches["main"] = second
            pinned = start(fleet.prefiller, "pinned", revision=second)
            start(fleet.prefiller, "pinned, no files", revision=second, load_format="sharded_state")
            local = start(fleet.prefiller, "local copy", commits[second])
            decoder = start(fleet.decoder, "D", extra=PATIENT)

            assert decoder.run(prompt(1), old.prefill(prompt(1)))["finish"] == "error"
            assert verdicts(node) == {
                "old main": "weights differ",
                "old, no files": BY_CHECKSUM,
                **dict.fromkeys(["pinned", "pinned, no files", "local copy"], "ready"),
            }
            check_loads(pinned, decoder, 2)
            check_loads(local, decoder, 3)


PLAIN = {"rope_type": "default", "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
DECIDE_KV = {
    "rope_parameters.rope_theta": {
        "hf_overrides": {"rope_parameters": PLAIN | {"rope_theta": 5e5}}
    },
    "rope_parameters.factor": {"hf_overrides": {"rope_parameters": PLAIN | YARN}},
    "rms_norm_eps": {"hf_overrides": {"rms_norm_eps": 0.1}},
    "hidden_act": {"hf_overrides": calls.use_gelu},
    "a_new_models_invention": {"hf_overrides": {"a_new_models_invention": [1, 2]}},
    "indexer_kv_dtype": {"attention_config": {"indexer_kv_dtype": "fp8"}},
    "kv_cache_dtype_skip_layers": {"kv_cache_dtype_skip_layers": ["0"]},
}
HARMLESS = {
    "lengths": {"max_model_len": 1024, "hf_overrides": {"max_position_embeddings": 4096}},
    "defaults": {"hf_overrides": {"rms_norm_eps": 1e-6, "eos_token_id": 7}, "seed": 5},
    "caching": {"enable_prefix_caching": False, "served_model_name": "other"},
}


@both_ends
def test_settings_that_decide_kv_keep_engines_apart_and_others_do_not(weightless, nodes, release):
    node_p, node_d = nodes
    decide_kv = dict(DECIDE_KV)
    if release == CPU_BUILD:  # Later releases have no Llama of their own.
        decide_kv["model_impl"] = {"model_impl": "transformers"}
    host = weightless.host()
    host.call(import_classes, "TransformersForCausalLM")
    prefillers = {
        name: weightless.prefiller(node_p, name, host=host, **options)
        for name, options in (decide_kv | HARMLESS).items()
    }
    decoder = weightless.decoder(node_d, extra=PATIENT)
    expected = {name: f"{name} differs" for name in decide_kv} | dict.fromkeys(HARMLESS, "ready")
    assert verdicts(node_d) == expected
    for seed, (name, prefiller) in enumerate(prefillers.items()):
        result = decoder.run(prompt(seed), prefiller.prefill(prompt(seed)))
        assert result["finish"] == ("length" if name in HARMLESS else "error")


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 1024,
    **dict.fromkeys(["short_factor", "long_factor"], [1.0] * 32),
}


@newest_only
@pytest.mark.parametrize(
    ("config", "options", "field"),
    [
        ({"rope_parameters": LONG_ROPE}, {"max_model_len": 1024}, "max_model_len"),
        ({"sliding_window": 2048}, {"disable_sliding_window": True}, "sliding_window"),
    ],
)
def test_a_setting_that_decides_kv_only_for_some_models(weightless, config, options, field):
    node, host = weightless.sidecar("node"), weightless.host()
    path = write_checkpoint(weightless.folder / "model", "A", **config)
    weightless.prefiller(node, host=host, model_dir=path, **options)
    weightless.decoder(node, host=host, model_dir=path)
    assert verdicts(node) == {"P": f"{field} differs"}


@newest_only
def test_a_pair_that_quantises_one_side_at_load_time_links_with_advice(weightless, nodes):
    node_p, node_d = nodes
    path, host = write_checkpoint(weightless.folder / "model", "A"), weightless.host()
    host.call(calls.claim_quantization, "fp8")
    prefiller = weightless.prefiller(node_p, host=host, model_dir=path)
    decoder = weightless.decoder(node_d, model_dir=path, extra={"policy": "recompute"})
    check_loads(prefiller, decoder, 1)
    for findings in (node_d.tool("doctor"), node_p.tool("doctor", "D", "P")):
        assert [(row["severity"], row["check"]) for row in findings] == [("advice", "quantization")]
