import pytest

from kvlink_proto.pairing import as_one_engine, meant_to_pair, obstacle
from rig.records import CONSUMER, profile

KNOWN = {"weights": "hash:a", "weights_name": "memory:1", "layout_hash": "layout"}


def verdict(reader=None, source=None):
    """`ready`, `apart` for engines that are not meant to pair, or the reason up to its colon."""
    pair = profile(CONSUMER, **KNOWN | (reader or {})), profile(**KNOWN | (source or {}))
    return (obstacle(*pair) or "ready").split(":")[0] if meant_to_pair(*pair) else "apart"


RENAMED = {"model": "other", "weights_name": "memory:other"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (RENAMED, "ready"),
        (RENAMED | {"weights": "hash:b"}, "apart"),
        (RENAMED | {"pool": "other"}, "apart"),
        ({"weights": "hash:b"}, "weights differ"),
        ({"weights": "hash:b", "weights_name": ""}, "weights differ"),
        ({"weights": "", "weights_name": ""}, "weights differ"),
        ({"weights_name": "memory:2"}, "ready"),
        ({"weights": "memory:1"}, "ready"),
        (
            dict.fromkeys(["weights", "weights_name"], "memory:2"),
            "weights differ, or the layouts in which they were compared",
        ),
        ({"layout_hash": "other"}, "compatibility_hash differs"),
    ],
)
def test_who_pairs(source, expected):
    assert verdict(source=source) == verdict(reader=source) == expected


@pytest.mark.parametrize("lenient", [False, True])
def test_wire_versions_must_be_equal_and_are_named_before_all_but_the_pool(lenient):
    reader = profile(CONSUMER, lenient=lenient, wire_version=2)
    assert obstacle(reader, profile(weights="", layout_hash="other", wire_version=1)) == (
        "KVLink's wire version differs: the decoder has '2' and the prefiller '1'"
    )
    assert obstacle(reader, profile(wire_version=3)).startswith("KVLink's wire version differs")
    assert obstacle(reader, profile(wire_version=2)) is None
    assert obstacle(reader, profile(pool="other")).startswith("pool differs")


def test_unknown_weights_equal_no_others():
    unknown = {"weights": "unknown", "weights_name": ""}
    assert verdict(unknown, unknown) == "weights cannot be compared"


def test_a_field_of_the_config_that_is_missing_has_its_default_and_a_setting_is_not_compared():
    plain = {"config": {"model_type": "llama"}, "settings": {"both": "1"}}
    assert verdict(plain, plain | {"settings": {"both": "1", "newer": "2"}}) == "ready"
    assert verdict(plain, plain | {"settings": {"both": "2"}}) == "both differs"
    assert verdict(plain, plain | {"config": {"model_type": "llama", "eps": "1"}}) == "eps differs"
    assert verdict(plain, plain | {"config": {}}) == "ready"


def test_a_reason_says_what_stands_for_a_value_that_one_side_lacks():
    reader = profile(CONSUMER, config={"a": "1", "eps": "1"}, traits={"dtype": "half"})
    assert obstacle(reader, profile(config={"a": "1"})).endswith("the prefiller 'the default'")
    assert obstacle(reader, profile(layout_hash="other")).endswith("'half' and the prefiller ''")


def test_leniency_lifts_weights_and_settings_but_not_the_pool():
    other = {"weights": "hash:b", "settings": {"a": "1"}, "layout_hash": "other"}
    assert verdict({"lenient": True, "settings": {"a": "2"}}, other) == "ready"
    assert verdict({"lenient": True}, {"pool": "other"}) == "apart"


def whole(*ranks):
    """Each rank is its weights, its checksum and its error."""
    fields = "weights", "weights_name", "weights_error"
    profiles = as_one_engine([profile(**dict(zip(fields, rank, strict=False))) for rank in ranks])
    (stated,) = {tuple(getattr(each, field) for field in fields) for each in profiles}
    return stated


def test_an_engines_checksum_is_that_of_all_its_ranks_in_order():
    one, two = ("memory:1", "memory:1"), ("memory:2", "memory:2")
    both = "memory:666b201efa9f41b91f8a61df59c83615"
    assert whole(one) == (*one, "")
    assert whole(one, two) == whole(("hash:a", "memory:1"), two) == (both, both, "")
    assert whole(("hash:a", "memory:1"), ("hash:a", "memory:2")) == ("hash:a", both, "")
    assert whole(two, one)[0] != both
    assert whole(("mine", ""), ("mine", "")) == ("mine", "", "")


def test_ranks_that_disagree_make_the_engine_unknown():
    differ = "unknown", "", "its ranks have different weights"
    assert whole(("hash:a", "memory:1"), ("hash:b", "memory:2")) == differ
    assert whole(("memory:1", "memory:1"), ("mine", "")) == differ
    assert whole(("hash:a", "memory:1"), ("unknown", "", "why")) == ("unknown", "", "why")
