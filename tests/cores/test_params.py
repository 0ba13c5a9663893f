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
        {"lora": "adapter"},
        {"cache_salt": "\ud800"},
        {"media": (("image", 0, 2),)},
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
    assert checked(params, BLIND).proof == Proof(3, text, seal(GRANT.token, text))
    del ticket["text_seal"]
    assert checked(params, RICH).proof == Proof(3, ticket["digest"], ticket["seal"])


def test_a_ticket_is_the_one_that_other_releases_issue_and_expect():
    content = replace(RICH, cache_salt="salt", embeddings=b"hash", position_delta=-1)
    assert issued(content) == STOCK_PARAMS | {
        "kvlink": {
            "incarnation": PREFILLER,
            "node": "node",
            "lease": GRANT.lease_id,
            "slot": "3",
            "digest": "8b64ea57d80c3387d930fb43e66753030b3ebeec7370ad2c1c768635d6272a0a",
            "seal": "2825c4d37581ad38e4a07faf47e2a73fdf68422050af03de5213df99bfbe398c",
            "text_digest": "fab69d9def0bfe652e8a3a6e6fbbc1535311ec17c2da6ae447baed6d6d5d295c",
            "text_seal": "d94e8fa049fe0ea6ab0d73e8853cdf8b12b9988a28e116a8360cd560b4d8ad3c",
            "media_digest": "89beeaa30215db544560b29a234cbb1e237a9a56ffa844dcc30f8b887a4ec498",
            "media_end": "2",
        }
    }
    huge = issued(replace(content, token_ids=[1, 2, 1 << 40]))["kvlink"]["digest"]
    assert huge == "d6f07909e6081bf56a6316e74011c2bc73c1394fd7f3c9cae431d89645b8c3e0"


@pytest.mark.parametrize(
    ("content", "has_one"),
    [(CONTENT, False), (BLIND, True), (replace(RICH, lora=None, adapter=""), True)],
)
def test_only_media_or_an_adapter_add_a_text_digest(content, has_one):
    assert ("text_digest" in issued(content)["kvlink"]) == has_one


def test_a_ticket_is_believed_only_as_far_as_a_digest_vouches_for_it():
    params = issued(RICH)
    ticket, source = params["kvlink"], checked(params, RICH)
    assert (source.peer, source.adapter_by_name) == (Peer("P", PREFILLER), False)
    assert (source.media_end, source.media_digest) == (2, ticket["media_digest"])
    del ticket["text_digest"]
    source = checked(params, RICH)
    assert (source.peer, source.adapter_by_name) == (Peer("P", PREFILLER), True)
    assert (source.media_end, source.media_digest) == (0, "")
    assert checked(GOOD).adapter_by_name is False


def test_an_unchecked_ticket_names_enough_to_give_its_lease_up():
    source = kv_params.read_ticket(issued(RICH))
    assert (source.peer, source.lease, source.media_end) == (Peer("", PREFILLER), GRANT.lease_id, 2)
    report = Attempt(source, "D", 0).report(OUTCOME_FAILED).notice.report
    assert report == Report(outcome=OUTCOME_FAILED, readers=1)


def test_a_prefiller_without_the_media_passes_their_digest_on():
    ticket = issued(RICH)["kvlink"]
    relayed = issued(replace(RICH, media=(), absent_media=ticket["media_digest"]))
    assert relayed["kvlink"]["text_digest"] == ticket["text_digest"]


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
        (GOOD, RICH, "digest", "another prompt$"),
        (issued(RICH), CONTENT, "digest", "another prompt or adapter"),
        (issued(RICH), replace(RICH, media=()), "media", "other media"),
    ],
)
def test_a_refusal_names_its_kind_and_its_cause(params, content, kind, words):
    with pytest.raises(Refused, match=words) as refusal:
        admit(params | {"delta": kv_params.read_position_delta(params)}, content)
    assert refusal.value.kind == kind
