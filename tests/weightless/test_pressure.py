"""Full caches, long queues and slow peers. Every engine has the policy `fail`."""

import itertools
import signal
import time
from collections import Counter

import pytest

from rig import calls
from rig.checkpoints import write_checkpoint
from rig.connector_config import PREFILL, push_legs
from rig.engines import assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

READS, FREED = "kvlink_reads_total", "kvlink_lease_releases_total"
PUSH = {"transfer_mode": "push"}
LOADED = "length", 1, 0
TO_PREFILLER, TO_DECODER = push_legs(None)

_transfers = itertools.count()


@pytest.fixture
def node(weightless):
    return weightless.sidecar("node")


@pytest.fixture
def pair(weightless, node):
    def start(extra=(), decoder=(), **options):
        options["extra"] = PUSH | dict(extra)
        prefiller = weightless.prefiller(node, **options)
        return prefiller, weightless.decoder(node, **options | dict(decoder))

    return start


def send_both(prefiller, decoder, tokens, transfer=None):
    to_prefiller, to_decoder = push_legs(transfer or f"transfer-{next(_transfers)}")
    request = decoder.send(tokens, to_decoder)
    prefiller.send(tokens, to_prefiller)
    return request, tokens


def assert_all_load(prefiller, decoder, sent):
    for request, tokens in sent:
        assert_loaded(decoder.wait(request), tokens)
    for engine in prefiller, decoder:
        wait_equal(engine.used_blocks, 0)


def assert_many_load(prefiller, decoder, count):
    wait_equal(decoder.unfinished, 0)
    wait_equal(lambda: Counter(decoder.outcomes()), {LOADED: count})
    wait_equal(prefiller.used_blocks, 0)


def cause_of(node, request):
    return wait_for(lambda: node.tool("loads", request))[0]["cause"]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"num_gpu_blocks_override": 97}, [2000] * 2 + [100] * 12),
        ({"num_gpu_blocks_override": 97, "max_num_inflight_kv_loads": 4}, [1200] * 3 + [100] * 4),
    ],
    ids=["blocks", "loads in flight"],
)
def test_short_prompts_leave_room_for_the_long_ones_before_them(pair, options, lengths):
    prefiller, decoder = pair(**options)
    prefiller.pause()
    sent = [send_both(prefiller, decoder, prompt(*each)) for each in enumerate(lengths)]
    prefiller.pause(False)
    assert_all_load(prefiller, decoder, sent)


def test_a_queued_request_costs_a_step_nothing_and_counts_as_waiting(pair):
    prefiller, decoder = pair(kind="rig.marking:Engine", max_model_len=40_000)
    decoder.submit_many(200, TO_DECODER, shared_tokens=32_768)
    decoder.lookups_in_steps(2)
    assert (decoder.lookups_in_steps(20), decoder.queued()) == (0, (200, 0))
    prefiller.submit_many(200, TO_PREFILLER, shared_tokens=32_768)
    assert_many_load(prefiller, decoder, 200)


def test_ten_thousand_requests_at_once(pair):
    prefiller, decoder = pair(kind="rig.marking:Engine")
    decoder.submit_many(10_000, TO_DECODER)
    prefiller.submit_many(10_000, TO_PREFILLER)
    assert_many_load(prefiller, decoder, 10_000)


def test_long_tickets_wait_for_a_decoder_whose_batch_is_full(pair):
    long = {"kind": "rig.marking:Engine", "max_model_len": 131_072}
    prefiller, decoder = pair(decoder={"max_num_seqs": 1}, max_num_batched_tokens=131_072, **long)
    running = decoder.send(prompt(0, 8), None, max_tokens=100_000)
    decoder.begin("submit_many", 360, TO_DECODER, 128_000)
    prefiller.submit_many(360, TO_PREFILLER, 128_000)
    decoder.host.finish()
    wait_equal(lambda: len(prefiller.outcomes()), 360)
    decoder.abort(running)
    assert_many_load(prefiller, decoder, 360)


def test_a_prefiller_that_stops_for_twelve_seconds_fails_nothing(node, pair):
    prefiller, decoder = pair(decoder={"max_num_seqs": 1})
    running = decoder.send(prompt(0, 8), None, max_tokens=2000)
    sent = [send_both(prefiller, decoder, prompt(seed, 40)) for seed in range(10)]
    wait_equal(lambda: len(node.rows("leases")), 10)
    prefiller.pause()
    sent += [send_both(prefiller, decoder, prompt(seed, 40)) for seed in range(10, 100)]
    prefiller.host.signal(signal.SIGSTOP)
    decoder.abort(running)
    wait_equal(node.links, [("D", "P", "stalled")])
    time.sleep(10)  # The rest of the stop.
    prefiller.host.signal(signal.SIGCONT)
    prefiller.pause(False)
    assert_all_load(prefiller, decoder, sent)


def test_a_finished_transfer_can_come_again_while_steps_are_long(node, pair):
    prefiller, decoder = pair(decoder={"enable_prefix_caching": False})
    prefiller.pace(2)
    prefiller.send(prompt(0, 8), None, max_tokens=5)
    for _ in range(2):
        request, tokens = send_both(prefiller, decoder, prompt(1), "again")
        assert_loaded(decoder.wait(request), tokens)
    prefiller.pace(0)
    assert_all_load(
        prefiller, decoder, [send_both(prefiller, decoder, tokens, "again") for _ in "ab"]
    )
    wait_equal(lambda: node.metric(FREED, cause="read"), 4)


def test_a_leg_that_comes_thirty_three_seconds_late_loads(pair):
    prefiller, decoder = pair()
    to_prefiller, to_decoder = push_legs("late")
    request = decoder.send(prompt(1), to_decoder)
    time.sleep(33)
    prefiller.send(prompt(1), to_prefiller)
    assert_all_load(prefiller, decoder, [(request, prompt(1))])


@newest_only
def test_vllms_checksums_come_with_the_ticket(weightless, pair):
    prefiller, decoder = pair(kind="rig.checksums:Engine", decoder={"faulty": True})
    assert_all_load(prefiller, decoder, [send_both(prefiller, decoder, prompt(1))])
    decoder.faults.on("wrong-block")
    assert decoder.wait(send_both(prefiller, decoder, prompt(2))[0])["finish"] == "error"
    assert "KV checksum mismatch" in weightless.engine_log


@pytest.mark.parametrize("arrives", ["before", "in the pause"])
def test_a_paused_decoder_keeps_its_leases(node, pair, arrives):
    prefiller, decoder = pair({"kv_lease_duration": 4})
    to_prefiller, to_decoder = push_legs("paused")
    decoder.set_paused("keep" if arrives == "in the pause" else None)
    request = decoder.send(prompt(1), to_decoder)
    decoder.set_paused("keep")
    prefiller.run(prompt(1), to_prefiller)
    prefiller.run(prompt(2), PREFILL)  # This one has no decoder.
    wait_for(lambda: node.metric(FREED, cause="expired"))
    decoder.set_paused(None)
    assert_all_load(prefiller, decoder, [(request, prompt(1))])


def test_a_client_that_leaves_during_the_last_read_frees_the_lease(pair):
    prefiller, decoder = pair(decoder={"faulty": True}, max_num_batched_tokens=256)
    decoder.faults.on("hold-reads")
    prefiller.pause()
    request, _ = send_both(prefiller, decoder, prompt(1, 20))
    prefiller.step()
    wait_for(decoder.used_blocks)
    decoder.pause()  # So its scheduler has not heard of the lease.
    prefiller.pause(False)
    wait_for(lambda: decoder.faults.struck("hold-reads"))
    decoder.abort(request)
    decoder.pause(False)
    wait_equal(prefiller.used_blocks, 0, timeout=10)


def test_a_request_that_the_decoders_api_rejects_frees_all_its_leases(pair):
    """As behind vllm-router."""
    prefiller, decoder = pair()
    for at in range(2):
        prefiller.run(prompt(at), TO_PREFILLER, request_id=f"cmpl-given-{at}-0123abcd")
    decoder.send([0], TO_DECODER | {"remote_request_id": "given"}, abort_immediately=True)
    wait_equal(prefiller.used_blocks, 0, timeout=10)


def test_a_prefiller_that_hangs_while_its_nixl_answers_ends_its_waits(node, pair):
    prefiller, decoder = pair(max_num_batched_tokens=256)
    prefiller.pause()
    begun, _ = send_both(prefiller, decoder, prompt(1, 1000))
    prefiller.step()
    wait_for(decoder.used_blocks)
    unseen, _ = send_both(prefiller, decoder, prompt(2))
    prefiller.lengthen_step(60)
    node.faults()  # It has the sidecar take the pulse now.
    for request in begun, unseen:
        assert decoder.wait(request)["finish"] == "error"
        assert "hangs" in cause_of(node, request)
    prefiller.pause(False)
    wait_equal(prefiller.used_blocks, 0)


def test_an_aborted_request_stops_costing_anything_and_its_late_leg_is_freed(pair):
    def is_quiet():
        before = decoder.host.call(calls.count_polls)
        decoder.run(prompt(next(_transfers), 8), None, max_tokens=50)
        return decoder.host.call(calls.count_polls) == before

    prefiller, decoder = pair({"push_registration_timeout": 3600})
    to_prefiller, to_decoder = push_legs("aborted")
    request = decoder.send(prompt(1), to_decoder)
    wait_for(lambda: not is_quiet())
    decoder.abort(request)
    wait_for(is_quiet, timeout=10)
    prefiller.run(prompt(1), to_prefiller)
    wait_equal(prefiller.used_blocks, 0)


def test_an_incompatible_prefiller_gives_the_real_cause(weightless, node):
    path = write_checkpoint(weightless.folder / "model", "A")
    prefiller = weightless.prefiller(node, extra=PUSH, model_dir=path)
    decoder = weightless.decoder(node, extra=PUSH, model_dir=write_checkpoint(path, "B"))
    request, _ = send_both(prefiller, decoder, prompt(1))
    assert decoder.wait(request)["finish"] == "error"
    assert "weights differ" in cause_of(node, request)


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_samples_all_load_on_a_decoder_with_no_prefix_cache(node, pair, mode):
    prefiller, decoder = pair({"transfer_mode": mode}, decoder={"enable_prefix_caching": False})
    ids, params = [f"{sample}_chatcmpl-a-0123abcd" for sample in range(4)], TO_DECODER
    for engine in [prefiller, decoder][:: 1 if mode == "pull" else -1]:
        for request_id in ids:
            leg = TO_PREFILLER if engine is prefiller else params
            engine.send(prompt(1), leg, request_id, external_req_id="chatcmpl-a")
        if engine is prefiller:
            params = [prefiller.wait(request_id) for request_id in ids][-1]["params"]
    assert_all_load(prefiller, decoder, [(request_id, prompt(1)) for request_id in ids])
    wait_equal(lambda: (node.metric(READS), node.metric(READS, result="ok")), (4, 4))


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize("kind", ["rig.weightless:Engine", "rig.sliding:Engine"])
def test_a_prefill_that_is_to_make_many_tokens_gives_the_prompts_kv(pair, mode, kind):
    prefiller, decoder = pair({"transfer_mode": mode}, kind=kind)
    to_prefiller, to_decoder = push_legs("many tokens")
    params = prefiller.run(prompt(1), to_prefiller, max_tokens=70)["params"]
    result = decoder.run(prompt(1), params if mode == "pull" else to_decoder)
    assert (result["finish"], result["computed_tokens"], result["wrong_bytes"]) == LOADED


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_engines_whose_caches_are_full_of_each_others_leases_go_on(weightless, node, mode):
    small = {"extra": {"transfer_mode": mode}, "max_model_len": 512, "num_gpu_blocks_override": 17}
    engines = [weightless.engine(name, "kv_both", node, **small) for name in "AB"]
    legs = []
    for name, engine in zip("AB", engines, strict=True):
        to_prefiller, to_decoder = push_legs(name, remote_engine_id=name)
        params = engine.run(prompt(name, 500), to_prefiller)["params"]
        legs.append((prompt(name, 500), params if mode == "pull" else to_decoder))
    sent = [(engine, engine.send(*leg)) for engine, leg in zip(engines[::-1], legs, strict=True)]
    for engine, request in sent:
        result = engine.wait(request)
        assert (result["finish"], result["wrong_bytes"]) == ("length", 0)
    wait_equal(lambda: [engine.used_blocks() for engine in engines], [0, 0])
    assert "full of its own leases" in wait_for(lambda: node.tool("loads"))[0]["cause"]


@pytest.mark.parametrize(
    "function",
    [
        "load.scheduler:LoadScheduler.admit",
        "load.scheduler:LoadScheduler.tokens_to_load",
        "load.scheduler:LoadScheduler.on_heard",
        "load.table:Load.next_part",
        "hold.scheduler:HoldScheduler.offer",
    ],
)
def test_an_error_in_one_requests_bookkeeping_fails_only_that_request(pair, function):
    prefiller, decoder = pair()
    (prefiller if function.startswith("hold") else decoder).host.call(calls.fail_once, function)
    assert decoder.wait(send_both(prefiller, decoder, prompt(1))[0])["finish"] == "error"
    assert_loaded(decoder.wait(send_both(prefiller, decoder, prompt(2))[0]), prompt(2))
    wait_equal(decoder.used_blocks, 0)
