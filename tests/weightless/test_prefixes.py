"""An engine loads a prefix that another has cached. The policy is `fail` throughout."""

import os
import signal

import pytest

from rig import calls, prefixes
from rig.architectures import LATENT_ATTENTION, MAMBA_HYBRID, MULTI_MODULE_MTP, host_for
from rig.checkpoints import arrays, write_adapter, write_checkpoint
from rig.connector_config import PREFILL, push_legs, transfer_config
from rig.engines import EVERY_RELEASE, OFFICIAL, Engine, assert_computed, assert_loaded
from rig.model import prompt
from rig.prefixes import (
    TOKENS,
    ask,
    assert_counted,
    assert_fetched,
    cache,
    heard,
    offers,
    wait_known,
)
from rig.waiting import wait_equal, wait_for

BLOCK, LENGTH, FILLER = 32, 1000, 1000
WHOLE = LENGTH // BLOCK * BLOCK
SMALL = {"num_gpu_blocks_override": 66}  # Room for two such prompts.
both_ends = pytest.mark.parametrize("release", sorted({OFFICIAL[0], *EVERY_RELEASE}))


@pytest.fixture
def node(weightless):
    return weightless.sidecar("node")


@pytest.fixture
def start(weightless, node):
    def replica(name, sidecar=node, role=weightless.replica, **options):
        engine = role(sidecar, name, **options)
        engine.host.call(prefixes.assume_quick_links)
        return engine

    return replica


def held_in_flight(reader, tokens):
    """Its tags have been read, and its KV has not."""
    reader.faults.on("hold-reads")
    request = reader.send(tokens, None)
    wait_for(reader.reads_in_flight)
    return request


def flush(engine, seed):
    for number in range(3):
        assert_computed(engine.run(other := prompt((seed, number).__repr__(), LENGTH), None), other)


@both_ends
def test_replicas_on_two_nodes_load_each_others_prefixes(weightless, node, start):
    far = weightless.sidecar("far", join=node)
    one, other = start("A"), start("B", far)
    cache(one, tokens := prompt(1, LENGTH), other)
    assert_fetched(other.run(longer := tokens + prompt(2, 500), None), longer, WHOLE)
    wait_known(other, one)
    assert_fetched(one.run(longer, None), longer, 1500 // BLOCK * BLOCK)
    assert_counted(far, loaded=WHOLE)
    assert_counted(node, loaded=1500 // BLOCK * BLOCK - WHOLE)
    sources = {"cache": 0, "peer": WHOLE, "computed": 1500 - WHOLE}
    wait_equal(
        lambda: {s: far.metric("kvlink_prompt_tokens_total", source=s) for s in sources}, sources
    )

    cache(one, tokens := prompt(3, LENGTH), other)
    branch = tokens[:600] + prompt(4, 100)  # It parts between two anchors.
    assert_fetched(other.run(branch, None), branch, 512)
    cache(one, tokens := prompt(5, 2 * BLOCK), other)
    assert one.run(tokens, PREFILL)["params"] is None
    wait_equal(lambda: [one.used_blocks(), other.used_blocks()], [0, 0])


def test_the_next_turn_loads_the_last_reply_from_its_decoder(weightless, node, start):
    first, second = (start(name, role=weightless.prefiller) for name in ("P1", "P2"))
    decoder = weightless.decoder(node)
    params = first.prefill(tokens := prompt(1, LENGTH))
    wait_known(first, second)
    assert_fetched(again := second.run(tokens, PREFILL), tokens, WHOLE)
    assert_loaded(weightless.decoder(node, "D2").run(tokens, again["params"]), tokens)

    cache(decoder, tokens, second, params=params, max_tokens=200)
    turn = tokens + [FILLER] * 200 + prompt(2, 50)
    assert_fetched(result := second.run(turn, PREFILL), turn, 1199 // BLOCK * BLOCK)
    assert_loaded(decoder.run(turn, result["params"]), turn)
    assert node.faults() == {}


def test_a_prefiller_in_push_mode_loads_too(weightless, node, start):
    push = {"extra": {"transfer_mode": "push"}}
    holder, prefiller = start("R"), start("P", role=weightless.prefiller, **push)
    decoder = weightless.decoder(node, **push)
    cache(holder, tokens := prompt(1, LENGTH), prefiller)
    to_prefill, to_decode = push_legs("transfer")
    request = decoder.send(tokens, to_decode)
    assert_fetched(prefiller.run(tokens, to_prefill), tokens, WHOLE)
    assert_loaded(decoder.wait(request), tokens)


def test_nothing_crosses_between_other_salts_media_or_adapters(weightless, start):
    holder, reader = start("A", enable_lora=True), start("B", enable_lora=True)
    folder = write_adapter(weightless.folder / "adapter", 1)
    kinds = [{"cache_salt": "one"}, {"image": "cat"}, {"lora": ("name", folder)}]
    others = [{"cache_salt": "two"}, {"image": "dog"}, {"image": "cat", "form": "image_embeds"}, {}]
    for seed, kind in enumerate(kinds):
        cache(holder, tokens := prompt(seed, LENGTH), reader, **kind)
        assert_fetched(reader.run(tokens, None, **kind), tokens, WHOLE)
    for seed, other in zip((0, 1, 4, 2), others, strict=True):
        cache(holder, tokens := prompt(seed, LENGTH), reader, image="cat")
        assert_computed(reader.run(tokens, None, **other), tokens)

    cache(holder, tokens := prompt(3, LENGTH), reader, lora=("name", folder))
    reader.add_adapter("name", write_adapter(folder, 2), in_place=True)
    assert_computed(reader.run(tokens, None, lora=("name", folder)), tokens)


def test_nothing_crosses_between_other_engines_although_they_are_lenient(weightless, node, start):
    def lenient(name, **extra):
        options = {key: extra.pop(key) for key in ("model_dir", "host") if key in extra}
        return start(name, extra={"enforce_handshake_compat": False, **extra}, **options)

    quantized = weightless.host()
    quantized.call(calls.claim_quantization, "fp8")
    strangers = [
        lenient("weights", model_dir=write_checkpoint(weightless.folder / "other", "B")),
        lenient("quantized", host=quantized),
        lenient("pool", kvlink_pool="other"),
        lenient("off", kvlink_share_prefixes=False),
    ]
    holder, twin = lenient("holder"), lenient("twin")
    cache(holder, tokens := prompt(1, LENGTH), twin)
    assert {(reader, source) for reader, source, _ in node.links(for_prefixes=True)} == {
        ("holder", "twin"),
        ("twin", "holder"),
    }
    for stranger in strangers:
        assert_computed(stranger.run(tokens, None), tokens)


def test_a_decoder_does_not_offer_what_it_loaded_from_other_weights(weightless, node):
    prefiller = weightless.prefiller(node, model_dir=write_checkpoint(weightless.folder / "b", "B"))
    decoder = weightless.decoder(node, extra={"enforce_handshake_compat": False})
    params = prefiller.prefill(tokens := prompt(1, LENGTH))
    assert decoder.run(tokens, params, max_tokens=100)["computed_tokens"] == 100
    decoder.run(tokens + prompt(2, 500), None)  # On top of that KV.
    assert offers(decoder) == set()
    decoder.run(prompt(3, LENGTH), None)
    assert offers(decoder)


@pytest.mark.parametrize("mishap", ["reload", "write", "sleep", "reset", "restart"])
def test_a_stale_summary_costs_only_a_miss(weightless, node, start, mishap):
    holder, reader = start("A"), start("B")
    cache(holder, tokens := prompt(1, LENGTH), reader)
    reader.host.call(prefixes.stop_hearing)
    node.process.signal(signal.SIGSTOP)  # So the reader keeps its link.
    if mishap == "reload":
        holder.reload(write_checkpoint(weightless.folder / "other", "B"))
    elif mishap == "write":
        holder.behind_the_cores_back("extension_that_writes", arrays=arrays("B"))
    elif mishap == "sleep":
        holder.sleep()
    elif mishap == "reset":
        assert holder.reset_prefix_cache()
    else:
        holder.host.kill()
    if mishap in ("reload", "write"):  # The same prefix, from other weights.
        holder.run(tokens, None)
    if mishap not in ("restart", "sleep"):
        offers(holder)  # Until its ranks have set their tags.
    assert_computed(reader.run(tokens, None), tokens)
    node.process.signal(signal.SIGCONT)
    wait_equal(reader.used_blocks, 0)


@both_ends
@pytest.mark.parametrize("refilled", [False, True])
def test_blocks_that_are_reused_in_mid_read_are_not_used(node, start, refilled):
    holder, reader = start("A", **SMALL), start("B", faulty=True)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    request = held_in_flight(reader, tokens)
    if refilled:  # In the very same blocks.
        holder.refill(tokens)
    else:
        flush(holder, 2)
    reader.faults.off("hold-reads")
    assert_computed(reader.wait(request), tokens)
    assert_counted(node, failed=WHOLE)
    (load,) = node.tool("loads")
    assert (load["result"], load["prefiller"], load["request_id"]) == ("unfetched", "A", request)
    assert "evicted" in load["cause"]


def test_without_the_second_look_at_the_tags_the_bytes_are_wrong(start):
    holder, reader = start("A", **SMALL), start("B", faulty=True)
    reader.host.call(prefixes.check_no_tags_after_reading)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    request = held_in_flight(reader, tokens)
    flush(holder, 2)
    reader.faults.off("hold-reads")
    assert reader.wait(request)["wrong_bytes"]


def test_what_is_left_of_a_prefix_is_used(node, start):
    holder, reader = start("A", **SMALL), start("B", faulty=True)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    request = held_in_flight(reader, tokens)
    holder.run(prompt(2, 44 * BLOCK), None)  # That takes the last ten of its 31 blocks.
    reader.faults.off("hold-reads")
    assert_fetched(reader.wait(request), tokens, 21 * BLOCK)
    assert_counted(node, loaded=21 * BLOCK, failed=10 * BLOCK)


def test_one_rank_that_has_moved_on_spoils_the_fetch(start):
    holder, reader = start("A", tp=2), start("B", faulty=True)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    request = held_in_flight(reader, tokens)
    holder.move_on(rank=1)
    reader.faults.off("hold-reads")
    assert_computed(reader.wait(request), tokens)


@both_ends
def test_a_block_has_no_tag_until_its_step_has_returned(start):
    holder, reader = start("A", **SMALL), start("B")
    cache(holder, tokens := prompt(1, LENGTH), reader)
    reader.host.call(prefixes.stop_hearing)
    flush(holder, 2)
    offers(holder)
    holder.pause()
    holder.send(tokens, None)
    holder.step()  # It is hashed and launched, and its KV is not written.
    assert_computed(reader.run(tokens, None), tokens)


def test_a_preempted_holder_offers_only_what_it_has(start):
    holder, reader = start("A", num_gpu_blocks_override=70), start("B")
    prompts = [prompt(seed, LENGTH) for seed in (1, 2)]
    for request in [holder.send(tokens, None, max_tokens=400) for tokens in prompts]:
        assert holder.wait(request)["wrong_bytes"] == 0
    wait_known(holder, reader)
    results = [reader.run(tokens + [FILLER] * 400, None) for tokens in prompts]
    assert [result["wrong_bytes"] for result in results] == [0, 0]
    assert results[1]["computed_tokens"] <= BLOCK


@pytest.mark.parametrize(("holder_tp", "reader_tp"), [(1, 2), (4, 2)])
def test_mixed_tensor_parallelism(start, holder_tp, reader_tp):
    holder, reader = start("A", tp=holder_tp), start("B", tp=reader_tp)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    assert_fetched(reader.run(tokens, None), tokens, WHOLE)


def test_latent_attention(weightless, start):
    shared = host_for(weightless, LATENT_ATTENTION, "rig.context_parallel:Engine")
    shared["host"].call(prefixes.cache_although_on_a_cpu)
    holder, reader = start("A", tp=2, **shared), start("B", **shared)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    assert_fetched(reader.run(tokens, None), tokens, WHOLE)


def test_a_pipeline_offers_its_prefixes(weightless, start):
    holder, reader = start("A", role=weightless.prefiller, pp=2), start("B")
    cache(holder, tokens := prompt(1, LENGTH), reader)
    assert_fetched(reader.run(tokens, None), tokens, WHOLE)


@both_ends
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [({"architectures": ["LlamaForCausalLM"]}, "sliding"), (MAMBA_HYBRID, "recurrent")],
)
def test_windows_and_states_cross_where_the_holder_has_them(weightless, start, architecture, kind):
    shared = host_for(weightless, architecture, f"rig.{kind}:Engine")
    holder, reader = (start(name, enable_prefix_caching=True, **shared) for name in "AB")
    cache(holder, tokens := prompt(1, LENGTH), reader)
    assert_fetched(result := reader.run(longer := tokens + prompt(2, 300), None), longer, WHOLE)
    assert result.get("compared_state_bytes", 1)
    wait_known(reader, holder)
    assert_fetched(holder.run(longer, None), longer, 1300 // BLOCK * BLOCK)
    cache(holder, tokens := prompt(3, LENGTH), reader)
    assert reader.run(tokens[:700] + prompt(4, 100), None)["wrong_bytes"] == 0
    wait_equal(reader.used_blocks, 0)


@both_ends
def test_speculation(weightless, start):
    shared = host_for(weightless, MULTI_MODULE_MTP, "rig.scripted:Engine")
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    holder, reader = (start(name, **drafts, **shared) for name in "AB")
    tokens, answer = prompt(1, LENGTH), prompt(2, 200)
    cache(holder, tokens, reader, answer=answer, right_drafts=1, max_tokens=200)
    result = reader.run(tokens + answer + prompt(3, 50), None)
    assert (result["finish"], result["wrong_bytes"]) == ("length", 0)
    assert result["computed_tokens"] <= 50 + 3 * BLOCK


def test_beside_an_offloading_connector_the_longer_hit_wins(weightless, node, start):
    ours = transfer_config("B", "kv_both", node.socket, kvlink_replica=True)
    store = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    store["kv_connector_module_path"] = "rig.offloading"
    multi = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "engine_id": ours.pop("engine_id"),
    }
    multi["kv_connector_extra_config"] = {"connectors": [ours, store]}
    (host := weightless.host()).call(calls.start_engine, "B", weightless.model_dir, multi)
    host.call(prefixes.assume_quick_links)
    reader, holder = Engine(host, "B"), start("A")
    reader.run(tokens := prompt(1, LENGTH), None)
    wait_equal(reader.reset_prefix_cache, True)
    wait_equal(lambda: (offers(reader), ask(holder, heard)), (set(), set()))
    cache(holder, tokens[:600], reader)
    assert_fetched(reader.run(tokens, None), tokens, WHOLE)
    assert offers(reader) == set()  # Nothing vouches for a store.

    cache(holder, other := prompt(2, LENGTH), reader)
    assert_fetched(reader.run(other, None), other, WHOLE)
    assert_counted(node, loaded=WHOLE)


def test_an_engine_whose_cache_cannot_be_shared_serves_and_says_so(node, start):
    engine = start("A", enable_prefix_caching=False)
    assert_computed(engine.run(tokens := prompt(1), None), tokens)
    assert "prefix caching is off" in node.run_tool("doctor").stdout


def test_a_replica_on_a_cpu_keeps_its_cores(start):
    assert os.sched_getaffinity(start("A").host.pid) == os.sched_getaffinity(0)


def test_a_frozen_holder_fails_no_request(node, start):
    holder, reader = start("A"), start("B")
    reader.host.call(prefixes.limit_patience, 0.75)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    holder.host.signal(signal.SIGSTOP)
    results = [reader.wait(r) for r in [reader.send(tokens, None) for _ in range(5)]]
    assert sorted(result["computed_tokens"] for result in results) == [8] * 4 + [LENGTH]
    assert_counted(node, failed=WHOLE)
    assert "has not sent it" in node.tool("loads")[0]["cause"]
    wait_equal(reader.used_blocks, 0)


@both_ends
@pytest.mark.parametrize("aborted", [False, True])
def test_a_late_read_lands_in_blocks_that_nobody_uses(start, aborted):
    holder, reader = start("A"), start("B", faulty=True, num_gpu_blocks_override=100)
    reader.host.call(prefixes.limit_patience, 2)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    request = held_in_flight(reader, tokens)
    if aborted:
        reader.abort(request)
    else:
        assert_computed(reader.wait(request), tokens)
    wait_equal(lambda: (reader.unfinished(), reader.used_blocks()), (0, WHOLE // BLOCK))
    painted = reader.paint_free_blocks()
    reader.faults.off("hold-reads")
    wait_equal(reader.used_blocks, 0)
    assert reader.still_painted(painted)


def test_a_failed_read_is_computed(node, start):
    holder, reader = start("A"), start("B", faulty=True)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    reader.faults.on("fail-reads")
    assert_computed(reader.run(tokens, None), tokens)
    assert_counted(node, failed=WHOLE)


def test_a_thousand_requests_fetch_their_prefix_once(node, start):
    holder, reader = (start(name, kind="rig.marking:Engine") for name in "AB")
    cache(holder, prompt("shared", 1024), reader)
    reader.submit_many(1000, {}, shared_tokens=1024)
    wait_equal(lambda: reader.outcomes(), [("length", 16, 0)] * 1000)
    assert_counted(node, loaded=1024)


def test_engines_with_full_caches_fetch_from_each_other(start):
    engines = [start(name, num_gpu_blocks_override=100) for name in "AB"]
    prompts = [prompt(seed, LENGTH) for seed in range(6)]
    for number, tokens in enumerate(prompts):
        cache(engines[number % 2], tokens, engines[1 - number % 2])
    rounds = [(tokens + prompt(f"tail {n}", 40)) for n in range(5) for tokens in prompts]
    sent = [(e, e.send(tokens, None, max_tokens=20)) for tokens in rounds for e in engines]
    results = [engine.wait(request) for engine, request in sent]
    assert {(result["finish"], result["wrong_bytes"]) for result in results} == {("length", 0)}
    assert any(result["computed_tokens"] < 100 for result in results[:4:3])
    wait_equal(lambda: [engine.used_blocks() for engine in engines], [0, 0])


@both_ends
def test_the_holder_evicts_first_what_a_peer_has_taken(start):
    holder, reader = start("A", **SMALL), start("B")
    older, taken = prompt(1, LENGTH), prompt(2, LENGTH)
    for tokens in older, taken:
        cache(holder, tokens, reader)
    assert_fetched(reader.run(taken[:600], None), taken[:600], 512)
    wait_for(holder.has_heard_of_copies)
    assert_fetched(holder.run(taken, None), taken, WHOLE)  # It is the newest again.
    assert_fetched(reader.run(taken, None), taken, WHOLE)  # Its start was there already.
    wait_for(holder.has_heard_of_copies)
    holder.run(prompt(3, 1), None)  # A step takes that word to the scheduler.
    holder.run(prompt(4, 900), None)
    assert_fetched(holder.run(older, None), older, WHOLE)


def test_an_engine_measures_its_link_and_then_loads_the_rest(weightless, node):
    holder, reader = weightless.replica(node, "A"), weightless.replica(node, "B")
    holder.pace_prefill(0.002)
    reader.host.call(prefixes.limit_patience, 60)
    cache(holder, tokens := prompt(1, LENGTH), reader)
    assert_fetched(reader.run(tokens, None), tokens, WHOLE)
    assert_counted(node, loaded=WHOLE)
    assert node.metric(TOKENS, result="skipped") == 0


def test_summaries_come_again_after_the_sidecars_restart(weightless, node, start):
    far = weightless.sidecar("far", join=node)
    holder, reader = start("A"), start("B", far)
    cache(holder, prompt(1, LENGTH), reader)
    for sidecar in node, far:
        sidecar.process.kill()
        holder.run(tokens := prompt(sidecar.name, LENGTH), None)
        sidecar.start()
        wait_known(holder, reader)
        assert_fetched(reader.run(tokens, None), tokens, WHOLE)

    far.process.kill()
    holder.host.kill()
    far.start()
    wait_equal(lambda: ask(reader, heard), set())
