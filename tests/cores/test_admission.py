"""What a decoder's scheduler makes of a request. tests/weightless has it on vLLM's scheduler."""

from dataclasses import replace

import numpy as np
import pytest

from kvlink_connector.identity.absent_media import UNKNOWN_MEDIA, AbsentMedia
from kvlink_connector.identity.place import Place
from kvlink_connector.identity.request import Adapter, Form, Media, Request
from kvlink_connector.load.scheduler import HOPELESS_AFTER, STUCK, STUCK_AFTER, Admission
from kvlink_connector.wire import params as kv_params
from kvlink_connector.wire.digest import Content
from kvlink_proto.metrics import READS, WITHOUT_PARAMS
from kvlink_proto.v1.lease_pb2 import OUTCOME_ABORTED, OUTCOME_FAILED, OUTCOME_REJECTED
from rig.admitting import IMAGE, Decoder
from rig.cores import GRANT, PREFILLER, STOCK_PARAMS, issued

TEXT = Request("r", [1, 2, 3], 3)
SEEING = Request("r", [7, 7, 3], 3, media=(Media("cat", 0, 2),))
BLIND = replace(SEEING, media=())
EMBEDDED = replace(SEEING, media=(Media("cat", 0, 2, Form.EMBEDDINGS),))
STAND_IN = replace(SEEING, media=(Media("zeros", 0, 2, Form.EMBEDDINGS),))
EXPANDED = Request("r", [IMAGE, IMAGE, 3], 3)
LATER_TURN = {"do_remote_prefill": False, "do_remote_decode": True}


def sent(request, prefilled=None, **more):
    """With the params that a prefiller gives for it, or for `prefilled`."""
    return replace(request, params=issued((prefilled or request).content(3, "")) | more)


@pytest.fixture
def decoder():
    return Decoder()


def test_good_params_claim_their_lease_and_load_all_that_is_not_cached(decoder):
    admission = decoder.admit(sent(TEXT, router_key="kept"))
    assert admission == Admission(admission.params)
    wanted = {"remote_engine_id": PREFILLER, "remote_request_id": GRANT.lease_id}
    assert (wanted | {"router_key": "kept"}).items() <= admission.params.items()
    assert [decoder.loads(cached=cached) for cached in (0, 2, 3, 4)] == [3, 1, 0, 0]
    assert (decoder.loads("other"), decoder.counted, decoder.counts.of(READS)) == (0, [], {})


@pytest.mark.parametrize("only_decodes", [True, False])
def test_a_request_with_nothing_to_load_is_computed(only_decodes):
    decoder = Decoder(only_decodes=only_decodes)
    given = {"do_remote_decode": True, "remote_host": "never dialled", "mrope_position_delta": 5}
    kept = {"do_remote_decode": True, "mrope_position_delta": 5}
    assert decoder.admit(replace(TEXT, params=given)) == Admission(kept)
    assert decoder.counts.of(WITHOUT_PARAMS) == ({"": 1} if only_decodes else {})


def test_a_request_that_the_api_turned_down_only_gives_its_lease_up(decoder):
    request = replace(sent(TEXT, router_key="kept"), token_ids=[0], turned_down=True)
    assert decoder.admit(request) == Admission({"router_key": "kept"})
    assert (decoder.outcomes, decoder.counts.of(READS)) == ([OUTCOME_REJECTED], {})


@pytest.mark.parametrize(
    ("request_", "kind", "words"),
    [
        (replace(sent(TEXT), token_ids=[1, 2, 4]), "digest", "another prompt"),
        (replace(sent(TEXT), cache_salt="salt"), "digest", "another prompt"),
        (replace(sent(TEXT), adapter=Adapter(1, "tuned", "/")), "digest", "or adapter"),
        (sent(TEXT, mrope_position_delta=1), "digest", "altered"),
        (sent(replace(SEEING, media=(Media("dog", 0, 2),)), SEEING), "media", "other media"),
        (sent(SEEING, BLIND), "media", "other media"),
        (sent(TEXT, do_remote_prefill=False), "direction", "without do_remote_prefill"),
        (sent(TEXT, **LATER_TURN), "direction", "without do_remote_prefill"),
    ],
)
def test_refused_params_load_nothing_and_give_the_lease_up(decoder, caplog, request_, kind, words):
    admission = decoder.admit(request_)
    assert "remote_block_ids" not in admission.params
    assert (admission.refusal.kind, admission.keeps_position_delta) == (kind, False)
    assert (decoder.loads(), decoder.outcomes) == (0, [OUTCOME_FAILED])
    assert words in decoder.counts.take().causes["refused"]
    assert decoder.counts.of(READS) == {"refused": 1}
    (message,) = caplog.messages
    assert "request 'r'" in message
    assert words in message


def test_each_kind_of_refusal_has_a_warning_of_its_own(decoder, caplog):
    for params in (STOCK_PARAMS, STOCK_PARAMS, STOCK_PARAMS | {"kvlink": 1}):
        decoder.admit(replace(TEXT, params=params))
    assert (len(caplog.messages), decoder.outcomes) == (2, [])


def test_an_engine_does_not_load_from_itself(decoder):
    decoder.claims.decoder = PREFILLER
    refusal = decoder.admit(sent(TEXT)).refusal
    assert (refusal.kind, str(refusal)) == ("own", "this engine made them itself")


@pytest.mark.parametrize(
    ("traits", "request_"),
    [
        ({"keeps_state": True}, sent(TEXT)),
        ({}, replace(sent(TEXT), prompt_length=2)),
        ({}, sent(TEXT, do_remote_decode=True)),
        ({"bidirectional": True}, sent(TEXT, **LATER_TURN)),
        ({"stock_peers": True}, replace(TEXT, params=STOCK_PARAMS)),
    ],
)
def test_where_vllm_counts_it_must_load_all_that_is_held_or_nothing(traits, request_):
    for count in (0, 3):
        decoder = Decoder(**traits)
        admission = decoder.admit(request_, count)
        assert (decoder.counted, decoder.loads()) == ([admission.params], "as vLLM counts")
    refusal = Decoder(**traits).admit(request_, 2).refusal
    assert (refusal.kind, str(refusal)) == ("length", "they hold 3 tokens, and vLLM would load 2")


def test_a_state_is_loaded_whole_if_one_token_is_left_to_compute():
    decoder = Decoder(keeps_state=True)
    decoder.admit(replace(sent(TEXT), token_ids=[1, 2, 3, 4], prompt_length=4))
    assert decoder.loads() == 3


def test_a_sibling_waits_for_the_first_load_and_makes_none(decoder):
    decoder.admit(sent(TEXT))
    assert decoder.admit(replace(sent(TEXT), id="sibling")) == Admission({})
    assert decoder.loads("sibling") is None
    decoder.claims.on_loaded("r", failed=False)
    assert decoder.loads("sibling") == 0


def test_a_sibling_gets_the_params_for_a_load_once_it_has_taken_over(decoder):
    for_load = decoder.admit(sent(TEXT)).params
    decoder.admit(replace(sent(TEXT), id="retry"))
    assert decoder.take_params_to_load("retry") is None
    decoder.on_finished("r", aborted=True)
    assert [decoder.take_params_to_load("retry") for _ in range(2)] == [for_load, None]
    assert decoder.loads("retry") == 3


@pytest.mark.parametrize("place", [Place(parent="r", sample=1), Place("list", 1)])
def test_a_sequence_that_comes_after_the_first_has_loaded_is_no_fault(decoder, place):
    decoder.admit(sent(TEXT))
    decoder.claims.on_loaded("r", failed=False)
    assert decoder.admit(replace(sent(TEXT), id="late", place=place)) == Admission({})
    assert (decoder.loads("late"), decoder.counts.of(READS)) == (0, {"ok": 1})


def test_of_samples_on_several_engines_only_the_first_reads(decoder):
    first, other = (Place(parent="r", sample=sample, scattered=True) for sample in (0, 1))
    decoder.admit(replace(sent(TEXT), id="alone", place=other))
    decoder.admit(replace(sent(TEXT), place=first))
    decoder.admit(replace(sent(TEXT), id="beside", place=other))
    assert [decoder.loads(each) for each in ("alone", "r", "beside")] == [0, 3, None]


def listed(*held):
    """A list's three requests, with the params of a prefiller that holds these prompts."""
    prompts = [Request(str(at), [at, 2, 3], 3, place=Place("list", at)) for at in range(3)]
    by_prompt = {
        at: issued(prompts[at].content(3, ""), replace(GRANT, lease_id=str(at) * 32)) for at in held
    }
    params = kv_params.of_list(by_prompt, whole=False) | {"router_key": "kept"}
    return [replace(prompt, params=params) for prompt in prompts]


def test_each_prompt_of_a_list_loads_its_own_lease_or_is_computed_with_no_fault(decoder):
    admissions = [decoder.admit(request) for request in listed(0, 2)]
    leases = [admission.params.get("remote_request_id") for admission in admissions]
    assert (leases, [*map(decoder.loads, "012")]) == (["0" * 32, None, "2" * 32], [3, 0, 3])
    assert {admission.params["router_key"] for admission in admissions} == {"kept"}
    assert (decoder.counts.of(READS), decoder.outcomes) == ({}, [])
    assert decoder.counts.of(WITHOUT_PARAMS) == {"": 1}


def test_a_prompt_in_anothers_place_is_refused_and_gives_up_only_that_lease(decoder):
    _, second, third = listed(0, 1, 2)
    assert decoder.admit(replace(second, place=third.place)).refusal.kind == "digest"
    assert [event.notice.lease_id for event in decoder.outlet.urgent] == ["2" * 32]


@pytest.mark.parametrize("others", [[], {"1": 1}, {"1": "[]"}, {"1": "{"}, {"1": "\ud800"}])
def test_a_lists_malformed_params_are_refused(decoder, others):
    request = listed(0)[1]
    request.params["kvlink"]["others"] = others
    refusal = decoder.admit(request).refusal
    assert (refusal.kind, "malformed" in str(refusal), decoder.outcomes) == ("malformed", True, [])


def test_a_list_that_the_api_turned_down_gives_up_every_lease(decoder):
    decoder.admit(replace(listed(0, 1, 2)[0], place=Place(), turned_down=True))
    assert [event.notice.lease_id[0] for event in decoder.outlet.urgent] == ["0", "1", "2"]
    assert decoder.outcomes == [OUTCOME_REJECTED] * 3


def test_a_stock_prefillers_params_are_only_for_a_lists_first_prompt():
    decoder = Decoder(stock_peers=True)
    decoder.admit(replace(TEXT, params=STOCK_PARAMS, place=Place("list", 1)))
    assert (decoder.loads(), bool(decoder.claims)) == (0, False)


def test_a_prompt_without_its_media_is_cached_apart_and_each_sibling_loads(decoder):
    for name in "r", "sibling":
        salted = [replace(each, id=name, cache_salt="salt") for each in (BLIND, SEEING)]
        admission = decoder.admit(sent(*salted))
        assert admission.cache_salt == f"salt/kvlink/{GRANT.lease_id}"
        assert (admission.keeps_position_delta, decoder.loads(name)) == (True, 3)
    assert decoder.absent.end_of("r") == 2
    assert decoder.absent.restore("r", Content([7, 7, 3], cache_salt="ours")) == salted[1].content(
        3, ""
    )
    decoder.absent.forget("r")
    decoder.absent.forget("r")
    assert (decoder.absent.end_of("r"), decoder.absent.restore("r", "as it was")) == (
        0,
        "as it was",
    )


def test_media_that_lie_past_the_held_tokens_are_absent_too(decoder):
    longer = Request("r", [1, 2, 3, 7, 7], 5)
    admission = decoder.admit(sent(longer, replace(longer, media=(Media("cat", 3, 2),))))
    assert (admission.refusal, decoder.absent.end_of("r")) == (None, 5)


def test_the_digest_of_media_changes_only_with_the_wire_version():
    digest = "a3ca124a83aa9b27d088d8cde0a89992e98bb47b478ef97517767ec3ae35da69"
    assert SEEING.content(3, "").media_digest == digest


def test_a_prompt_with_its_media_is_like_any_other(decoder):
    admission = decoder.admit(sent(SEEING))
    assert (admission, decoder.absent.end_of("r")) == (Admission(admission.params), 0)


@pytest.mark.parametrize(
    ("request_", "prefilled"), [(STAND_IN, SEEING), (STAND_IN, EMBEDDED), (EMBEDDED, SEEING)]
)
def test_embeddings_that_the_prefiller_did_not_have_count_as_absent(decoder, request_, prefilled):
    admission = decoder.admit(sent(request_, prefilled))
    assert (admission.refusal, admission.cache_salt) == (None, f"/kvlink/{GRANT.lease_id}")
    assert (decoder.loads(), decoder.absent.end_of("r")) == (3, 2)
    assert decoder.absent.restore("r", request_.content(3, "")) == prefilled.content(3, "")


def test_embeddings_that_the_prefiller_had_too_can_be_computed(decoder):
    admission = decoder.admit(sent(EMBEDDED))
    assert (admission, decoder.loads()) == (Admission(admission.params), 3)
    assert decoder.absent.end_of("r") == 0


@pytest.mark.parametrize(
    "request_",
    [
        sent(STAND_IN, BLIND),
        sent(STAND_IN, replace(SEEING, media=(Media("cat", 0, 1),))),
        sent(STAND_IN, SEEING, tp_size=2),
        replace(STAND_IN, params=STOCK_PARAMS),
        sent(replace(SEEING, media=(Media("dog", 0, 2, Form.UNSEEN),)), SEEING),
        sent(replace(SEEING, media=(Media("a", 0, 1), Media("b", 1, 1, Form.EMBEDDINGS))), SEEING),
    ],
)
def test_after_a_refusal_only_raw_media_are_computed(decoder, request_):
    assert decoder.admit(request_).refusal
    assert (decoder.loads(), decoder.absent.end_of("r")) == (0, 2)


def test_a_stock_prefiller_cannot_vouch_for_embeddings():
    decoder = Decoder(stock_peers=True)
    assert decoder.admit(replace(STAND_IN, params=STOCK_PARAMS)).refusal is None
    assert decoder.absent.end_of("r") == 2


def test_the_embeddings_of_a_prefill_or_of_a_plain_request_are_real():
    for request in (STAND_IN, sent(STAND_IN, SEEING, **LATER_TURN)):
        decoder = Decoder(bidirectional=True)
        decoder.admit(request)
        assert (decoder.loads(), decoder.absent.end_of("r")) == (0, 0)


def test_a_refused_ticket_still_says_that_media_are_absent(decoder):
    one, other = (decoder.admit(sent(BLIND, SEEING, tp_size=2)).cache_salt for _ in range(2))
    assert (one != other, len(one), decoder.absent.end_of("r")) == (True, len("/kvlink/") + 32, 2)
    assert decoder.absent.restore("r", Content([])).media_digest == UNKNOWN_MEDIA
    assert Decoder().admit(sent(SEEING, tp_size=2)).cache_salt == ""
    assert Decoder().admit(sent(TEXT, tp_size=2)).cache_salt == ""


@pytest.mark.parametrize("params", [{}, STOCK_PARAMS, STOCK_PARAMS | {"kvlink": 1}])
def test_where_no_ticket_speaks_of_media_their_placeholders_do(params):
    decoder = Decoder(stock_peers=True)
    admission = decoder.admit(replace(EXPANDED, params=params))
    assert (admission.cache_salt[:8], decoder.absent.end_of("r")) == ("/kvlink/", 2)
    assert admission.keeps_position_delta == (params == STOCK_PARAMS)
    assert Decoder(stock_peers=True).admit(replace(TEXT, params=params)).cache_salt == ""


def test_an_engine_that_also_prefills_computes_no_placeholders_either():
    decoder = Decoder(only_decodes=False)
    assert decoder.admit(EXPANDED).cache_salt
    assert decoder.absent.end_of("r") == 2


def test_placeholders_are_computed_by_an_engine_that_has_the_media():
    assert Decoder().admit(replace(EXPANDED, media=(Media("cat", 2, 1),))) == Admission({})


@pytest.mark.parametrize(
    ("tokens", "media", "end"),
    [
        ([], (), 0),
        ([IMAGE, 1, IMAGE], (), 0),
        ([1, IMAGE, IMAGE, 1, IMAGE, IMAGE, IMAGE, 1], (), 7),
        ([IMAGE, IMAGE, 1, IMAGE, IMAGE], (Media("cat", 3, 2),), 2),
        ([1, IMAGE, IMAGE, IMAGE, IMAGE], (Media("cat", 1, 2),), 5),
    ],
)
def test_absent_media_end_with_the_last_run_of_placeholders_that_nothing_fills(tokens, media, end):
    request = Request("r", [*tokens, IMAGE, IMAGE], len(tokens), media=media)
    absent, unaware = AbsentMedia([IMAGE]), AbsentMedia([])
    assert (bool(absent.note(request)), absent.end_of("r")) == (bool(end), end)
    assert unaware.note(request) == ""


def test_a_requests_content_is_that_of_its_first_tokens():
    rows = np.arange(12, dtype=np.uint8).reshape(3, 4)
    media = Media("cat", 0, 1), Media("dog", 2, 1)
    request = Request("r", [1, 2, 3], 3, {}, None, "salt", media, rows, [True, False, True], -4)
    content = request.content(2, "adapter")
    assert replace(content, embeddings=b"", media_digest="") == Content(
        [1, 2], "adapter", "salt", position_delta=-4, media_end=3
    )

    def differs(**change):
        return replace(request, **change).content(2, "adapter") != content

    assert differs(embeddings=rows[::-1].copy())
    assert differs(is_token_id=[False, False, True])
    assert differs(media=(Media("bird", 0, 1), media[1]))
    assert not differs(embeddings=rows[[0, 1, 0]], is_token_id=[True, False, False])
    assert not differs(media=(media[0], Media("bird", 2, 1)))
    assert TEXT.content(3, "") == Content([1, 2, 3])


def test_a_step_orders_the_queued_reads_and_renews_their_leases(decoder):
    decoder.admit(sent(TEXT))
    orders = decoder.step({"r": True})
    assert (orders.attempts["r"].source.lease, [*orders.renewals]) == (GRANT.lease_id, [PREFILLER])
    assert "r" in decoder.claims
    decoder.step({"r": False})
    assert "r" not in decoder.claims


def test_a_worker_may_wait_in_the_step_only_if_nothing_else_runs(decoder):
    assert decoder.step().only_loading is False
    decoder.admit(sent(TEXT))
    steps = [decoder.step(computing=computing) for computing in (False, True, False, False)]
    assert [orders.only_loading for orders in steps] == [True, False, False, True]
    together = Decoder(data_parallel=True)
    together.admit(sent(TEXT))
    assert together.step().only_loading is False


@pytest.mark.parametrize(("parent", "loads"), [("r", 3), ("", None)])
def test_with_no_prefix_cache_each_sample_loads_and_a_retry_still_waits(parent, loads):
    decoder = Decoder(caches_loads=False)
    for sample, name in enumerate(["r", "second"]):
        decoder.admit(replace(sent(TEXT), id=name, place=Place(parent=parent, sample=sample)))
    assert (decoder.loads(), decoder.loads("second")) == (3, loads)


def test_an_engine_that_is_stuck_on_its_own_leases_computes_its_queued_prompts(decoder):
    def queued(after, leases=2):
        decoder.on_stall(leases, 100 + after)
        return [each for each in ("r", "blind") if decoder.loads(each)]

    decoder.admit(sent(TEXT))
    blind = issued(SEEING.content(3, ""), replace(GRANT, lease_id="c" * 32))
    decoder.admit(replace(BLIND, id="blind", params=blind))
    for after, leases in (-30, 0), (-20, 0), (-10, 1), (0, 2), (STUCK_AFTER - 1, 2):
        assert queued(after, leases) == ["r", "blind"]
    decoder.on_finished("a client gave up", aborted=True)
    assert (queued(STUCK_AFTER), decoder.outcomes) == (["blind"], [OUTCOME_REJECTED])
    (report,) = decoder.counts.take().loads
    assert (report.prefiller, report.cause) == ("P", STUCK)
    assert queued(HOPELESS_AFTER - STUCK_AFTER) == ["blind"]
    assert queued(HOPELESS_AFTER) == []


@pytest.mark.parametrize("progress", ["a request has ended", "a read is under way"])
def test_an_engine_that_gets_on_is_not_stuck(decoder, progress):
    decoder.admit(sent(TEXT))
    decoder.on_stall(1, 100)
    if "read" in progress:
        other = issued(TEXT.content(3, ""), replace(GRANT, lease_id="c" * 32))
        decoder.admit(replace(TEXT, id="other", params=other))
        decoder.claims.commit("other")
    else:
        decoder.on_finished("other", aborted=False)
    decoder.on_stall(1, 100 + STUCK_AFTER)
    decoder.on_loaded("other", failed=False)
    loads = []
    for after in 2 * STUCK_AFTER - 1, 2 * STUCK_AFTER:
        decoder.on_stall(1, 100 + after)
        loads.append(decoder.loads())
    assert loads == [3, 0]


@pytest.mark.parametrize("prefiller", ["P", None])
def test_a_refusal_is_told_with_its_request_and_the_prefiller_that_it_names(decoder, prefiller):
    request = sent(TEXT, tp_size=2)
    if not prefiller:
        del request.params["remote_engine_id"]
    decoder.admit(request)
    (report,) = decoder.counts.take().loads
    assert (report.request_id, report.prefiller) == ("r", prefiller or "")


@pytest.mark.parametrize(
    ("end", "outcome"), [("failed", OUTCOME_FAILED), ("abort", OUTCOME_ABORTED)]
)
def test_a_loads_end_is_reported_and_leaves_nothing(decoder, end, outcome):
    for name in "r", "sibling":
        decoder.admit(replace(sent(TEXT), id=name))
    decoder.claims.commit("r")
    decoder.on_finished("sibling", aborted=True)
    decoder.on_loaded("r", failed=True) if end == "failed" else decoder.on_finished(
        "r", aborted=True
    )
    assert (decoder.outcomes, decoder.take_resumed()) == ([outcome], ([], []))
    assert decoder._standing_by == {}


@pytest.mark.parametrize(
    ("bidirectional", "request_", "outcome"),
    [
        (True, replace(sent(TEXT, **LATER_TURN), token_ids=[1, 2, 4]), OUTCOME_REJECTED),
        (True, replace(sent(TEXT), token_ids=[1, 2, 4]), OUTCOME_FAILED),
        (True, sent(SEEING, BLIND, **LATER_TURN), OUTCOME_FAILED),
        (False, replace(sent(TEXT, do_remote_decode=True), token_ids=[1, 2, 4]), OUTCOME_FAILED),
    ],
)
def test_only_a_chat_s_edited_history_is_no_fault(bidirectional, request_, outcome):
    decoder = Decoder(bidirectional=bidirectional)
    decoder.admit(request_)
    assert (decoder.loads(), decoder.outcomes) == (0, [outcome])
    assert decoder.counts.of(READS) == ({"refused": 1} if outcome == OUTCOME_FAILED else {})
