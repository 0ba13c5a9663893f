import pytest

from kvlink_proto.pairing import meant_to_pair, obstacle
from rig.records import CONSUMER, profile

KNOWN = {"weights": "sampled:a", "weights_name": "name:m@1", "layout_hash": "layout"}


def verdict(reader=None, source=None):
    """`ready`, `apart` for engines that are not meant to pair, or the reason up to its colon."""
    pair = profile(CONSUMER, **KNOWN | (reader or {})), profile(**KNOWN | (source or {}))
    return (obstacle(*pair) or "ready").split(":")[0] if meant_to_pair(*pair) else "apart"


RENAMED = {"model": "other", "weights_name": "name:other", "compatibility_hash": "other"}
RELEASED = dict.fromkeys(KNOWN, "")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (RENAMED, "ready"),
        (RENAMED | {"weights": "sampled:b"}, "apart"),
        (RENAMED | {"pool": "other"}, "apart"),
        ({"weights": "sampled:b"}, "weights differ"),
        ({"weights": "sampled:b", "weights_name": ""}, "weights differ"),
        ({"revision": "2", "weights_name": "name:m@2"}, "ready"),
        ({"weights": "name:m@1"}, "ready"),
        (
            dict.fromkeys(["weights", "weights_name"], "name:m@2"),
            "revision differs, and so do the weights",
        ),
        ({"layout_hash": "other"}, "compatibility_hash differs"),
        (RELEASED, "ready"),
        (RELEASED | {"revision": "2"}, "revision differs"),
        (RELEASED | {"model": "other"}, "apart"),
    ],
)
def test_who_pairs(source, expected):
    assert verdict(source=source) == verdict(reader=source) == expected


def test_unknown_weights_equal_no_others():
    unknown = {"weights": "unknown", "weights_name": ""}
    assert verdict(unknown, unknown) == "weights cannot be compared"


def test_a_field_of_the_config_that_is_missing_has_its_default_and_a_setting_is_not_compared():
    plain = {"config": {"model_type": "llama"}, "settings": {"both": "1"}}
    assert verdict(plain, plain | {"settings": {"both": "1", "newer": "2"}}) == "ready"
    assert verdict(plain, plain | {"settings": {"both": "2"}}) == "both differs"
    assert verdict(plain, plain | {"config": {"model_type": "llama", "eps": "1"}}) == "eps differs"
    assert verdict(plain, plain | {"config": {}}) == "ready"


def test_leniency_lifts_all_but_the_pool():
    other = {"weights": "sampled:b", "settings": {"a": "1"}, "layout_hash": "other"}
    assert verdict({"lenient": True, "settings": {"a": "2"}}, other) == "ready"
    assert verdict({"lenient": True}, {"pool": "other"}) == "apart"
