"""What one worker calls its weights, through each kind of change."""

import pytest

from kvlink_connector.identity.fingerprint import fingerprint
from kvlink_connector.identity.weights import HIDDEN, Identity, Weights

A, B = {"k": b"1", "v": b"2"}, {"k": b"3", "v": b"4"}
SUMS, WRITTEN = {"kv": b"5", "norm": b"6"}, {"kv": b"7", "norm": b"6"}
PACKED = {HIDDEN + "kv": b"mark", "norm": b"6"}


def started(digests=A, sums=SUMS, given_id="", layout="rank 0 of 1"):
    """With no digests, its loader had no files."""
    weights = Weights(layout)
    weights.on_checkpoint(digests) if digests else weights.on_unseen()
    weights.on_checksums(sums, expected=True)
    weights.on_started(given_id)
    return weights


def name(weights):
    return weights.identity.weights


def test_a_checkpoint_has_a_fingerprint_and_the_checksum_that_names_a_copy_without_files():
    copy = started(None).identity
    assert copy.weights == copy.checksum
    assert (copy.weights[:7], len(copy.weights)) == ("memory:", 39)
    assert started().identity == Identity(fingerprint(A), copy.checksum)


def test_a_checksum_covers_the_parameters_the_layout_and_the_version():
    versioned = started(None)
    versioned.on_version("1")
    versioned.on_unseen()
    others = started(None, WRITTEN), started(None, layout="rank 1 of 2"), versioned
    assert len({name(each) for each in (started(None), *others)} - {"unknown"}) == 4


@pytest.mark.parametrize("options", [{"layout": None}, {"sums": {}}, {"sums": PACKED}])
def test_weights_without_files_that_no_checksum_covers_are_unknown(options):
    why = "KVLink has not seen them as a checkpoint, and no checksum covers this model"
    assert started(None, **options).identity == Identity("unknown", error=why)


def test_a_direct_write_leaves_the_checksum_until_every_tensor_is_loaded_again():
    weights = started()
    weights.on_checksums(dict(SUMS))
    assert name(weights) == fingerprint(A)
    weights.on_checksums(WRITTEN)
    weights.on_tensor("k", B["k"])
    assert weights.identity == started(None, WRITTEN).identity
    weights.on_tensor("v", B["v"])
    assert name(weights) == fingerprint(B)


def test_a_load_accounts_only_for_the_parameters_that_it_names():
    for loaded, prefix in ({"kv": b"7"}, "hash:"), ({"norm": b"6"}, "memory:"):
        weights = started()
        first = weights.identity
        weights.expect(loaded)
        assert (weights.identity != first) == ("kv" in loaded)
        weights.on_checksums(WRITTEN)
        assert name(weights).startswith(prefix)
    for before, after in (SUMS, PACKED), (PACKED, SUMS):
        weights = started(sums=before)
        weights.expect({key: value for key, value in after.items() if key != "norm"})
        weights.on_checksums(after)
        assert name(weights) == fingerprint(A)


def test_beside_packed_parameters_a_checksum_holds_only_with_their_checkpoint():
    def written(digests, mark=b"mark"):
        weights = started(digests, PACKED | {HIDDEN + "kv": mark})
        weights.on_checksums({HIDDEN + "kv": mark, "norm": b"written"})
        return weights

    assert name(written(A, b"another engine's")) == name(written(A)) != name(written(B))
    repacked, unseen = written(A), written(A)
    repacked.on_checksums(PACKED | {HIDDEN + "kv": b"packed anew"})
    repacked.on_checksums(PACKED | {HIDDEN + "kv": b"packed anew", "norm": b"later"})
    unseen.on_unseen(["k"])
    assert name(repacked) == name(unseen) == "unknown"
    unseen.on_checkpoint(A)
    assert unseen.identity.checksum == name(written(A))


def test_a_model_with_dummy_weights_has_the_fingerprint_of_what_it_is_sent():
    for sums, prefix in (SUMS, fingerprint(A)), (WRITTEN, "memory:"):
        weights = Weights("layout")
        weights.on_checksums(SUMS, expected=True)
        assert name(weights).startswith("memory:")
        weights.on_checksums(sums)
        for tensor in A.items():
            weights.on_tensor(*tensor)
        assert name(weights).startswith(prefix)


def test_an_id_lasts_only_as_long_as_its_weights():
    for digests, back in (A, "mine"), (None, fingerprint(A)):
        weights = started(digests, given_id="mine")
        weights.on_checksums(SUMS)
        assert weights.identity == Identity("mine")
        weights.on_checkpoint(B)
        assert name(weights) == fingerprint(B)
        weights.on_checkpoint(A)
        assert name(weights) == back
        weights.on_checksums(WRITTEN)
        assert name(weights).startswith("memory:")


def test_a_partial_update_gives_the_checkpoint_that_results():
    weights = started()
    weights.on_checkpoint({"k": B["k"]})
    assert name(weights) == fingerprint({"k": B["k"], "v": A["v"]})


def test_an_error_is_unknown_with_its_text_until_a_whole_load():
    weights = started()
    weights.on_error("x" * 1000)
    weights.on_tensor("k", B["k"])
    assert (weights.identity[:2], len(weights.identity.error)) == (("unknown", ""), 300)
    weights.on_checkpoint(B)
    assert name(weights) == fingerprint(B)


def test_weights_are_unknown_for_as_long_as_no_checksum_can_be_taken():
    for sums, prefix in (SUMS, "mine"), (WRITTEN, "memory:"):
        weights = started(given_id="mine")
        weights.on_blind("out of memory")
        assert weights.identity == Identity("unknown", error="out of memory")
        weights.on_checksums(sums)
        assert name(weights).startswith(prefix)


def test_an_update_is_unknown_until_it_ends_and_one_that_never_did_taints_the_next():
    for begun, prefix in (1, "hash:"), (2, "memory:"):
        weights = started()
        for _ in range(begun):
            weights.begin_update()
            weights.on_tensor("k", B["k"])
        assert weights.identity == Identity("unknown", error="a weight update has not finished")
        weights.finish_update()
        assert name(weights).startswith(prefix)


def test_only_a_new_version_names_weights_that_have_no_fingerprint():
    weights = started(layout=None)
    assert name(weights) == fingerprint(A)
    weights.on_version("latest")
    assert name(weights) == f"{fingerprint(A)}@latest"
    weights.on_unseen()
    weights.on_version("latest")
    assert name(weights) == "unknown"
    weights.on_version("step 2")
    later = started(B, given_id="step 2")
    later.on_version("step 2")
    assert weights.identity == later.identity == Identity("step 2")


def test_a_blank_version_names_nothing_and_a_long_one_fits_a_record():
    weights, names = started(None, layout=None), []
    for version in ("x" * 10**6 + "1", "x" * 10**6 + "2", "", " "):
        weights.on_version(version)
        names.append(name(weights))
    assert names[2:] == ["unknown", "unknown"]
    assert (len(set(names[:2])), len(names[0])) == (2, 256)


def test_only_an_error_that_leaves_the_weights_unknown_is_a_failure():
    def failure(given_id="", error="", blind=""):
        weights = Weights(None)
        if error:
            weights.on_error(error)
        if blind:
            weights.on_blind(blind)
        weights.on_started(given_id)
        return weights.identity.weights, weights.failure

    assert failure() == ("unknown", "")  # A trainer may yet send them.
    assert failure(error="bad file") == ("unknown", "bad file")
    assert failure(blind="no memory") == ("unknown", "no memory")
    assert failure("mine", error="bad file") == ("mine", "")
