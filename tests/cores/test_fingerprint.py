import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvlink_connector.identity.fingerprint import fingerprint, sample_files
from kvlink_connector.identity.weights import Weights
from rig.checkpoints import arrays, write_shards


def of(folder, tensors, shards=1):
    write_shards(folder, tensors, shards, save_file)
    return fingerprint(sample_files(folder.glob("*.safetensors")))


def test_the_fingerprint_is_the_one_that_other_releases_take(tmp_path):
    tensors = {"small": np.arange(6, dtype=np.int32), "large": np.arange(5000, dtype=np.float32)}
    assert (
        of(tmp_path, tensors)
        == of(tmp_path, tensors, shards=2)
        == "sampled:cb7280e1e8fc1b5ef5b54008"
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"renamed": t["norm"]},
        lambda t: t | {"embed": t["embed"].reshape(64, 300)},
        lambda t: t | {"embed": t["embed"].view(np.int32)},
        lambda t: t | {"layers.0.k": t["layers.1.k"], "layers.1.k": t["layers.0.k"]},
        lambda t: t | {"norm": np.append(t["norm"][:-1], np.float32(7))},
        lambda t: t | {"embed": np.vstack([t["embed"][:-1], t["embed"][:1]])},
    ],
)
def test_it_covers_names_shapes_types_and_bytes(tmp_path, change):
    assert of(tmp_path, change(arrays("A"))) != of(tmp_path, arrays("A"))


def test_it_does_not_see_a_change_between_its_samples(tmp_path):
    edited = arrays("A")
    edited["embed"][50] = 0
    assert of(tmp_path, edited) == of(tmp_path, arrays("A"))


@pytest.mark.parametrize(("name", "count"), [("mlp.up.weight", 4), ("mlp.experts.17.up.weight", 1)])
def test_a_large_tensor_costs_a_few_small_reads(tmp_path, monkeypatch, name, count):
    save_file({name: np.zeros(1 << 20, np.float32)}, tmp_path / "model.safetensors")
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: reads.append(call[1]) or pread(*call))
    sample_files([tmp_path / "model.safetensors"])
    assert reads[2:] == [1024] * count


A, B = {"k": b"1", "v": b"2"}, {"k": b"3", "v": b"4"}


def reload(weights, digests):
    weights.begin_checkpoint()
    weights.fill_in(digests)


def test_a_reload_is_known_by_what_was_loaded_though_its_files_have_changed_since():
    weights = Weights("name:m", A)
    weights.begin_checkpoint()
    weights.on_tensor("k", b"loaded")
    weights.fill_in(B)
    assert weights.identity == fingerprint({"k": b"loaded", "v": B["v"]})


def test_an_id_or_a_name_lasts_only_as_long_as_its_weights():
    for weights, first in (
        (Weights("name:m", A, "mine"), "mine"),
        (Weights("name:m", {}), "name:m"),
    ):
        assert weights.identity == first
        reload(weights, B)
        assert (weights.identity, weights.name) == (fingerprint(B), "")
    weights = Weights("name:m", A, "mine")
    reload(weights, B)
    reload(weights, A)
    assert weights.identity == "mine"


def test_a_partial_update_gives_the_checkpoint_that_results():
    weights = Weights("name:m", A)
    weights.on_tensor("k", B["k"])
    assert weights.identity == fingerprint({"k": B["k"], "v": A["v"]})


def test_unseen_tensors_are_unknown_until_each_has_been_seen():
    weights = Weights("name:m", A)
    weights.on_unseen()
    weights.on_tensor("k", B["k"])
    assert weights.identity == "unknown"
    weights.on_tensor("v", B["v"])
    assert weights.identity == fingerprint(B)


def test_an_update_that_never_finished_taints_the_next():
    weights = Weights("name:m", A)
    weights.begin_update()
    weights.on_tensor("k", B["k"])
    weights.begin_update()
    weights.on_tensor("v", B["v"])
    weights.finish_update()
    assert weights.identity == "unknown"


def test_only_a_new_version_names_unknown_weights():
    weights = Weights("name:m", A)
    weights.on_version("latest")
    assert weights.identity == f"{fingerprint(A)}@latest"
    weights.on_unseen()
    weights.on_version("latest")
    assert weights.identity == "unknown"
    weights.on_version("step 2")
    assert weights.identity == Weights("name:m", B, "step 2").identity == "step 2"


def test_a_blank_version_names_nothing_and_a_long_one_fits_a_record():
    weights, identities = Weights("name:m", A), []
    weights.on_unseen()
    for version in ("", " ", "x" * 10**6 + "1", "x" * 10**6 + "2"):
        weights.on_version(version)
        identities.append(weights.identity)
    assert identities[:2] == ["unknown", "unknown"]
    assert (len(set(identities[2:])), len(identities[2])) == (2, 256)
