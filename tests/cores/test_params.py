import json
from array import array
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.digest import Content, Proof, seal
from kvlink_connector.wire.fence import Grant
from kvlink_connector.wire.params import Refused

CONTENT = Content([1, 2, 3])
GOOD = kv_params.issue(
    {
        "do_remote_prefill": True,
        "remote_block_ids": ([4, 5],),
        "remote_engine_id": "P",
        "remote_host": "prefiller",
        "remote_num_tokens": 3,
        "remote_port": 5600,
        "remote_request_id": "request",
        "tp_size": 1,
        "dcp_size": 1,
        "pp_size": 1,
    },
    CONTENT,
    Grant("a" * 32, 7, b"sixteen bytes..."),
    "b" * 32,
    "node",
)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def checked(params, content=CONTENT):
    return kv_params.read_ticket(params).checked(kv_params.read_offer(params), lambda: content)


def admit(params, content=CONTENT):
    return kv_params.for_vllm(params, kv_params.read_offer(params), checked(params, content))


def test_what_routers_do_to_params_does_no_harm():
    routed = json.loads(json.dumps(GOOD, sort_keys=True), parse_int=float)
    routed |= {"remote_host": "rewritten", "router_key": "kept"}
    admitted = admit(routed)
    assert json.dumps(admitted["remote_block_ids"]) == "[[4, 5]]"
    assert admitted == admit(GOOD) | {"router_key": "kept"}


def test_vllm_gets_no_address_and_the_router_no_token():
    assert (admit(GOOD)["remote_host"], admit(GOOD)["remote_port"]) == ("", 0)
    assert all(isinstance(value, str) for value in GOOD["kvlink"].values())
    assert b"sixteen bytes...".hex() not in json.dumps(GOOD)


@pytest.mark.parametrize(
    "change",
    [
        {"token_ids": [1, 2, 4]},
        {"token_ids": [1, 2]},
        {"lora": "adapter"},
        {"cache_salt": "\ud800"},
        {"media": (("image", 0, 2),)},
        {"embeddings": b"hash"},
    ],
)
def test_the_digest_covers_all_that_decides_the_kv(change):
    with pytest.raises(Refused, match="another prompt"):
        admit(GOOD, replace(CONTENT, **change))


@pytest.mark.parametrize("typecode", "iq")
def test_the_digest_does_not_depend_on_how_a_release_stores_tokens(typecode):
    assert admit(GOOD, Content(array(typecode, [1, 2, 3]))) == admit(GOOD)


@given(st.sampled_from(sorted(kv_params.LOAD_KEYS - {"do_remote_prefill"})), json_values)
def test_a_changed_key_is_refused_or_changes_nothing(key, value):
    try:
        admitted = admit(GOOD | {key: value})
    except Refused:
        return
    assert admitted == admit(GOOD)


@given(st.sampled_from(["incarnation", "lease", "slot", "digest"]), json_values | st.just("c" * 32))
def test_a_changed_ticket_is_refused(key, value):
    if value != GOOD["kvlink"][key]:
        with pytest.raises(Refused):
            admit(GOOD | {"kvlink": GOOD["kvlink"] | {key: value}})


@pytest.mark.parametrize("text", ["\ud800", "x" * 2000])
def test_text_that_protobuf_cannot_carry_is_refused(text):
    with pytest.raises(Refused, match="malformed"):
        admit(GOOD | {"kvlink": GOOD["kvlink"] | {"node": text}})


def issued(content):
    params = {key: value for key, value in GOOD.items() if key != "kvlink"}
    return kv_params.issue(params, content, Grant("a" * 32, 7, b"token"), "b" * 32, "node")


def test_a_token_id_of_any_size_is_digested():
    huge = Content([1, 2, 1 << 40])
    assert admit(issued(huge), huge) == admit(GOOD)
    for params, content in ((GOOD, huge), (issued(huge), Content([1, 2, 0]))):
        with pytest.raises(Refused, match="another prompt"):
            admit(params, content)


RICH = Content([1, 2, 3], "tuned", media=(("cat", 0, 2),), adapter="sampled:a", media_end=2)
BLIND = replace(RICH, media=(), media_end=0)


def test_media_are_checked_only_by_a_decoder_that_has_them():
    assert admit(issued(RICH), BLIND) == admit(issued(RICH), RICH)
    with pytest.raises(Refused, match="other media"):
        admit(issued(RICH), replace(RICH, media=(("dog", 0, 2),)))


@pytest.mark.parametrize(
    "change",
    [{"token_ids": [1, 2, 4]}, {"adapter": "b"}, {"cache_salt": "s"}, {"position_delta": 1}],
)
def test_the_text_digest_covers_the_rest(change):
    with pytest.raises(Refused, match="another prompt"):
        admit(issued(RICH), replace(BLIND, **change))


@given(
    st.sampled_from(["lease", "slot", "text_digest", "media_digest", "media_end"]),
    json_values | st.sampled_from(["c" * 32, "c" * 64, "0", ""]),
)
def test_a_changed_ticket_for_media_is_refused(key, value):
    params = issued(RICH)
    if value != params["kvlink"][key]:
        with pytest.raises(Refused):
            admit(params | {"kvlink": params["kvlink"] | {key: value}}, BLIND)


def test_the_fence_gets_the_seal_of_the_digest_that_was_checked():
    params = issued(RICH)
    ticket = params["kvlink"]
    text = ticket["text_digest"]
    assert checked(params, BLIND).proof == Proof(7, text, seal(b"token", text))
    del ticket["text_seal"]
    assert checked(params, RICH).proof == Proof(7, ticket["digest"], ticket["seal"])
