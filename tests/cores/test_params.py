import json
from array import array
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.digest import Content, Proof, seal
from kvlink_connector.wire.params import Refused
from kvlink_connector.wire.source import Attempt, Peer
from kvlink_proto.v1.lease_pb2 import OUTCOME_FAILED, Report
from rig.cores import CONTENT, GRANT, PREFILLER, STOCK_PARAMS, checked, issued

GOOD = issued()
CAT, DOG = "c" * 64, "d" * 64

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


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
        {"adapter": "sampled:a"},
        {"cache_salt": "\ud800"},
        {"media_digest": CAT, "media_end": 2},
        {"position_delta": 1},
        {"embeddings": b"hash"},
    ],
)
def test_the_digest_covers_all_that_decides_the_kv(change):
    with pytest.raises(Refused, match="another prompt"):
        admit(GOOD, replace(CONTENT, **change))


@pytest.mark.parametrize(
    "change",
    [
        {"remote_block_ids": [[5, 4]]},
        {"remote_block_ids": [[4], [5]]},
        {"remote_engine_id": "Q"},
        {"remote_num_tokens": 2},
        {"tp_size": 2},
        {"dcp_size": 2},
        {"pp_size": 2},
    ],
)
def test_the_digest_covers_where_the_kv_is(change):
    for content in CONTENT, RICH:
        with pytest.raises(Refused, match="altered"):
            admit(issued(content) | change, content)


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


def test_a_token_id_of_any_size_is_digested():
    huge = Content([1, 2, 1 << 40])
    assert admit(issued(huge), huge) == admit(GOOD)
    for params, content in ((GOOD, huge), (issued(huge), Content([1, 2, 0]))):
        with pytest.raises(Refused, match="another prompt"):
            admit(params, content)


RICH = Content([1, 2, 3], adapter="sampled:a", media_digest=CAT, media_end=2)
BLIND = replace(RICH, media_digest="", media_end=0)


def test_media_are_checked_only_by_a_decoder_that_has_them():
    assert admit(issued(RICH), BLIND) == admit(issued(RICH), RICH)
    with pytest.raises(Refused, match="other media"):
        admit(issued(RICH), replace(RICH, media_digest=DOG))


@pytest.mark.parametrize(
    "change",
    [{"token_ids": [1, 2, 4]}, {"adapter": "b"}, {"cache_salt": "s"}, {"position_delta": 1}],
)
def test_a_decoder_without_the_media_checks_the_rest(change):
    with pytest.raises(Refused, match="another prompt"):
        admit(issued(RICH), replace(BLIND, **change))


@given(
    st.sampled_from(["lease", "slot", "digest", "wire", "media_digest", "media_end"]),
    json_values | st.sampled_from(["c" * 32, DOG, "0", ""]),
)
def test_a_changed_ticket_for_media_is_refused(key, value):
    params = issued(RICH)
    if value != params["kvlink"][key]:
        with pytest.raises(Refused):
            admit(params | {"kvlink": params["kvlink"] | {key: value}}, BLIND)


def test_the_fence_gets_the_seal_of_the_digest_that_was_checked():
    params = issued(RICH)
    digest, source = params["kvlink"]["digest"], checked(params, BLIND)
    assert source.proof == Proof(3, digest, seal(GRANT.token, digest))
    assert (source.peer, source.media_end, source.media_digest) == (Peer("P", PREFILLER), 2, CAT)


def test_a_ticket_changes_only_with_the_wire_version():
    content = replace(RICH, cache_salt="salt", embeddings=b"hash", position_delta=-1)
    assert issued(content) == STOCK_PARAMS | {
        "kvlink": {
            "incarnation": PREFILLER,
            "node": "node",
            "lease": GRANT.lease_id,
            "slot": "3",
            "digest": "268b2df6477c2729fb705ca34d592acbb186d1645d94a98183b53bcc66236ebf",
            "seal": "d5a9d6699a3541c2b8cd357ca0093bf1c4043fc34bbd02b5f74c85f5eeb661bd",
            "wire": "3",
            "media_digest": CAT,
            "media_end": "2",
        }
    }
    huge = issued(replace(content, token_ids=[1, 2, 1 << 40]))["kvlink"]["digest"]
    assert huge == "c6c8c81f649dd43c723cd381f5297c350686f3789593d7bcbb8253ba3991ef78"


def test_an_unchecked_ticket_names_enough_to_give_its_lease_up():
    source = kv_params.read_ticket(issued(RICH))
    assert (source.peer, source.lease, source.media_end) == (Peer("", PREFILLER), GRANT.lease_id, 2)
    report = Attempt(source, "D", 0).report(OUTCOME_FAILED).notice.report
    assert report == Report(outcome=OUTCOME_FAILED)


@pytest.mark.parametrize("first_turn", [True, False])
def test_vllm_knows_the_prefiller_by_its_incarnation_and_the_request_by_its_lease(first_turn):
    params = GOOD | {"do_remote_prefill": first_turn}
    assert kv_params.wants_load(params)
    assert admit(params) == STOCK_PARAMS | {
        "do_remote_prefill": first_turn,
        "remote_block_ids": [[4, 5]],
        "remote_engine_id": PREFILLER,
        "remote_request_id": GRANT.lease_id,
        "remote_host": "",
        "remote_port": 0,
    }


def test_params_that_name_no_blocks_and_ask_for_none_want_no_load():
    assert not kv_params.wants_load({"do_remote_decode": True, "remote_block_ids": None})
    assert kv_params.wants_load({"do_remote_prefill": True})


@pytest.mark.parametrize(("given", "read"), [(None, 0), (-3, -3), (2.0, 2)])
def test_a_position_delta_is_a_whole_number(given, read):
    assert kv_params.read_position_delta({"mrope_position_delta": given}) == read


@pytest.mark.parametrize(
    ("params", "content", "kind", "words"),
    [
        (STOCK_PARAMS, CONTENT, "foreign", "no 'kvlink' key"),
        (GOOD | {"kvlink": 1}, CONTENT, "malformed", "their 'kvlink' key is malformed: Expected"),
        (GOOD | {"tp_size": 0}, CONTENT, "malformed", "they are malformed: .*tp_size"),
        (GOOD | {"mrope_position_delta": 0.5}, CONTENT, "malformed", "'mrope_position_delta' is"),
        (
            GOOD | {"kvlink": GOOD["kvlink"] | {"wire": "1"}},
            CONTENT,
            "wire",
            "1, and not 3",
        ),
        (issued(RICH), CONTENT, "digest", "another prompt or adapter"),
        (issued(RICH), replace(RICH, media_digest=""), "media", "other media"),
    ],
)
def test_a_refusal_names_its_kind_and_its_cause(params, content, kind, words):
    with pytest.raises(Refused, match=words) as refusal:
        admit(params | {"delta": kv_params.read_position_delta(params)}, content)
    assert refusal.value.kind == kind


def test_a_list_in_which_a_prompt_states_no_cached_tokens_claims_none():
    by_prompt = {0: issued() | {kv_params.CACHED_TOKENS: 16}, 1: issued()}
    assert kv_params.of_list(by_prompt, whole=True)[kv_params.CACHED_TOKENS] == 0


def test_a_ticket_names_the_node_that_keeps_its_lease():
    assert kv_params.read_ticket(issued()).node == "node"


def test_a_replica_keeps_only_the_params_that_may_be_for_another_connector():
    params = {"do_remote_decode": True, "remote_host": "h", "kvlink": GOOD["kvlink"]}
    assert kv_params.without_transfer(params | {"other": 1}) == {"other": 1}
    assert [*map(kv_params.without_transfer, (params, "no object"))] == [None, None]
