"""A real model behind the real router, under both policies: what users send, and what they read.

The prompts end in the same word, so an answer is right only if the KV before it was.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from rig.connector_config import PREFILL, transfer_config
from rig.fleet import Fleet
from rig.model import REAL_MODEL, REAL_REVISION, copy_real_model
from rig.processes import http
from rig.waiting import wait_equal, wait_for

POLICIES = ["fail", "recompute"]
LEASE = 45  # It must outlast a step, which can take 17 s on a CPU that has only AVX2.
FRANCE, JAPAN = "The capital of France is", "The capital of Japan is"
LONG_JAPAN = "Every country has a capital city, where its government sits. " * 15 + JAPAN
CHAT = [{"role": "user", "content": "What is the capital of Japan? Answer in one word."}]
CAPITALS = {"France": " Paris", "Japan": " Tokyo"}
READS, RELEASES = "kvlink_reads_total", "kvlink_lease_releases_total"

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def job():
    with Fleet() as fleet:
        node_p = fleet.sidecar("node-p")

        def serve(name, role, node, model=REAL_MODEL, **extra):
            transfer = transfer_config(name, role, node.socket, kv_lease_duration=LEASE, **extra)
            # With no prefix cache, no test finds another's KV on the decoder.
            flags = ("--max-model-len", 512, "--no-enable-prefix-caching")
            flags += ("--revision", REAL_REVISION) if model == REAL_MODEL else ()
            env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SERVER_DEV_MODE": "1"}
            if role == "kv_producer":
                env["VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"] = "1"
            return fleet.serve(name, model, transfer, flags=flags, env=env)

        prefiller, sides = serve("P", "kv_producer", node_p), {}
        # One decoder has the hub's name for the model, and the other a local copy.
        copy = copy_real_model(fleet.folder / "copy", "*.json", "*.safetensors", "*.txt")
        for policy, model in zip(POLICIES, (copy, REAL_MODEL), strict=True):
            node = fleet.sidecar(f"node-{policy}", join=node_p)
            decoder = serve(policy, "kv_consumer", node, model, policy=policy)
            sides[policy] = SimpleNamespace(policy=policy, node=node, decoder=decoder)
        prefiller.wait_healthy()
        for side in sides.values():
            side.router = fleet.router([prefiller], [side.decoder.wait_healthy()])

        yield SimpleNamespace(prefiller=prefiller, node_p=node_p, sides=sides)

        for engine in (prefiller, *(side.decoder for side in sides.values())):
            wait_until_free(engine)


@pytest.fixture(params=POLICIES)
def side(job, request):
    return job.sides[request.param]


def wait_until_free(engine):
    wait_equal(lambda: engine.metric("vllm:kv_cache_usage_perc"), 0)


def texts(endpoint, prompt, params=None, **options):
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": params} | options
    return [choice["text"] for choice in endpoint.post("completions", **body)["choices"]]


def assert_right_or_an_error(side, prompt, params, right):
    if side.policy == "recompute":
        assert texts(side.decoder, prompt, params) == [right]
    else:
        with pytest.raises(HTTPError, match="500"):
            texts(side.decoder, prompt, params)


def reads_so_far(side, result):
    """A count that is exact: a refusal marks the point up to which the sidecar has been told."""
    refused = side.node.metric(READS, result="refused")
    texts(side.decoder, FRANCE, {"do_remote_prefill": True})
    wait_equal(lambda: side.node.metric(READS, result="refused") > refused, True)
    return side.node.metric(READS, result=result)


def test_a_hub_name_and_its_local_copy_are_linked_ahead(job):
    for policy, side in job.sides.items():
        assert side.node.links() == [(policy, "P", "ready")]
    engines = job.node_p.rows("engines")
    (weights,) = {row["weights"] for row in engines}
    assert (len({row["model"] for row in engines}), weights[:5]) == (2, "hash:")


@contextmanager
def no_fault_and_no_lease_left(job, side):
    """The alerts go by these counts."""

    def faults():
        loads = reads_so_far(side, "stale"), side.node.metric(READS, result="failed")
        return loads, job.node_p.metric(RELEASES, cause="expired")

    wait_until_free(job.prefiller)
    wait_equal(lambda: job.node_p.rows("leases"), [])
    before, refused = faults(), side.node.metric(READS, result="refused")
    yield
    wait_until_free(job.prefiller)
    wait_equal(lambda: job.node_p.rows("leases"), [])
    assert faults() == before
    assert side.node.metric(READS, result="refused") == refused + 1  # That of `reads_so_far`.


def test_each_prompt_of_a_list_loads_its_own_kv(job):
    side = job.sides["fail"]
    loaded = side.decoder.loaded_tokens()
    with no_fault_and_no_lease_left(job, side):
        body = {"prompt": [LONG_JAPAN, FRANCE, JAPAN], "max_tokens": 1, "logprobs": 1}
        answer = side.router.post("completions", **body)
    assert [choice["text"] for choice in answer["choices"]] == [" Tokyo", " Paris", " Tokyo"]
    wait_equal(side.decoder.loaded_tokens, loaded + answer["usage"]["prompt_tokens"])


def test_a_lists_prefill_keeps_its_logprobs_and_a_rejection_frees_all_its_leases(job):
    body = {"prompt": [FRANCE, LONG_JAPAN], "max_tokens": 1, "logprobs": 1}
    with no_fault_and_no_lease_left(job, side := job.sides["fail"]):
        answer = job.prefiller.post("completions", **body, kv_transfer_params=PREFILL)
        with pytest.raises(HTTPError, match="400"):
            texts(side.decoder, body["prompt"], answer["kv_transfer_params"], max_tokens=100_000)
    assert [each["logprobs"]["tokens"] for each in answer["choices"]] == [[" Paris"], [" Tokyo"]]


@pytest.mark.parametrize("prompt", [[JAPAN], [JAPAN, FRANCE]], ids=["one prompt", "a list"])
def test_with_no_prefix_cache_each_of_n_samples_loads(job, prompt):
    side = job.sides["fail"]
    loaded = side.decoder.loaded_tokens()
    with no_fault_and_no_lease_left(job, side):
        answers = texts(side.router, prompt, n=4, temperature=0.01, seed=1)
    assert answers == [*[" Tokyo"] * 4, *[" Paris"] * 4][: 4 * len(prompt)]
    wait_equal(side.decoder.loaded_tokens, loaded + 4 * 5 * len(prompt))


def test_a_list_that_is_larger_than_the_prefillers_cache_waits_for_no_lease(job):
    """Each prompt takes a block, of which the cache has 22."""
    side, countries = job.sides["fail"], [*CAPITALS] * 15
    prompts = [f"The capital of {each} is" for each in countries]
    loaded = side.decoder.loaded_tokens()
    with no_fault_and_no_lease_left(job, side):
        answer = side.router.post("completions", prompt=prompts, max_tokens=1)
    assert [choice["text"] for choice in answer["choices"]] == [*map(CAPITALS.get, countries)]
    assert 0.3 < (side.decoder.loaded_tokens() - loaded) / answer["usage"]["prompt_tokens"] < 1


def test_one_request_id_twice_gives_two_leases(job):
    side = job.sides["fail"]
    loaded = side.decoder.loaded_tokens()
    with no_fault_and_no_lease_left(job, side):
        offers = {each: job.prefiller.prefill(each, request_id="same") for each in (FRANCE, JAPAN)}
        assert [texts(side.decoder, *each) for each in offers.items()] == [[" Paris"], [" Tokyo"]]
    wait_equal(side.decoder.loaded_tokens, loaded + 10)


def test_params_that_are_sent_again_never_give_another_requests_text(job, side):
    other = job.sides[next(policy for policy in POLICIES if policy != side.policy)]
    stale = reads_so_far(side, "stale"), reads_so_far(other, "stale")
    params = job.prefiller.prefill(FRANCE)
    assert texts(side.decoder, FRANCE, params) == [" Paris"]
    take_the_blocks(job, params)

    assert texts(side.decoder, FRANCE, params) == [" Paris"]
    assert_right_or_an_error(other, FRANCE, params, " Paris")
    wait_equal(lambda: side.node.metric(READS, result="stale"), stale[0] + 1)
    wait_equal(lambda: other.node.metric(READS, result="stale"), stale[1] + 1)


def test_a_lease_that_ran_out_gives_no_wrong_text_and_a_paused_decoders_does_not_run_out(job):
    paused = job.sides["fail"].decoder
    with ThreadPoolExecutor() as pool:
        http.open(f"{paused.url}/pause?mode=keep", b"").close()
        try:
            kept = pool.submit(texts, paused, JAPAN, job.prefiller.prefill(JAPAN))
            params = job.prefiller.prefill(FRANCE)
            wait_for(lambda: len(job.node_p.rows("leases")) >= 2)
            wait_equal(lambda: [row["state"] for row in job.node_p.rows("leases")], ["claimed"])
            assert not kept.done()
        finally:
            http.open(f"{paused.url}/resume", b"").close()
        assert kept.result() == [" Tokyo"]
    wait_until_free(job.prefiller)
    take_the_blocks(job, params)
    for side in job.sides.values():
        stale = reads_so_far(side, "stale")
        assert_right_or_an_error(side, FRANCE, params, " Paris")
        wait_equal(lambda s=side: s.node.metric(READS, result="stale"), stale + 1)


def take_the_blocks(job, params):
    """Puts Japan where France was."""
    wait_for(lambda: job.prefiller.prefill(JAPAN)["remote_block_ids"] == params["remote_block_ids"])


@pytest.mark.parametrize("blocks", [[], [[]], [1, 2, 3]], ids=str)
def test_bad_block_ids_give_the_right_text(job, side, blocks):
    params = job.prefiller.prefill(FRANCE) | {"remote_block_ids": blocks}
    assert texts(side.decoder, FRANCE, params) == [" Paris"]


@pytest.mark.parametrize("key", ["remote_request_id", "remote_host", "remote_port"])
def test_params_load_without_the_keys_that_kvlink_does_not_need(job, side, key):
    params, loaded = job.prefiller.prefill(FRANCE), side.decoder.loaded_tokens()
    del params[key]
    assert texts(side.decoder, FRANCE, params) == [" Paris"]
    wait_equal(side.decoder.loaded_tokens, loaded + 5)


def test_a_request_that_the_api_rejects_frees_its_blocks_with_no_wait(job, side):
    aborted = job.node_p.metric(RELEASES, cause="aborted")
    with pytest.raises(HTTPError, match="400"):
        texts(side.decoder, FRANCE, job.prefiller.prefill(FRANCE), max_tokens=100_000)
    wait_equal(lambda: job.node_p.metric(RELEASES, cause="aborted"), aborted + 1)


# Each shape's path and body, and whether its KV can be loaded.
SHAPES = {
    "plain": ("completions", {"prompt": JAPAN}, True),
    "streamed": ("completions", {"prompt": JAPAN, "stream": True}, True),
    "chat": ("chat/completions", {"messages": CHAT}, True),
    "streamed chat": ("chat/completions", {"messages": CHAT, "stream": True}, True),
    "n": ("completions", {"prompt": JAPAN, "n": 3, "temperature": 0.01, "seed": 1}, True),
    "one prompt twice": ("completions", {"prompt": [JAPAN, JAPAN]}, True),
    "token ids": ("completions", {"prompt": [504, 3575, 282, 3185, 314]}, True),
    "one token": ("completions", {"prompt": "The"}, False),
    "two blocks": ("completions", {"prompt": LONG_JAPAN}, True),
    "truncated": ("completions", {"prompt": LONG_JAPAN, "truncate_prompt_tokens": 20}, True),
    "salted": ("completions", {"prompt": JAPAN, "cache_salt": "tenant"}, True),
    "logprobs": ("completions", {"prompt": JAPAN, "logprobs": 2}, True),
    "echo": ("completions", {"prompt": JAPAN, "echo": True}, True),
    "prompt logprobs": ("completions", {"prompt": JAPAN, "echo": True, "logprobs": 1}, False),
    "stop": ("completions", {"prompt": JAPAN, "stop": ["."]}, True),
    "beam search": ("completions", {"prompt": JAPAN, "use_beam_search": True, "n": 2}, False),
    "choice": (
        "completions",
        {"prompt": JAPAN, "structured_outputs": {"choice": [" Paris", " Tokyo"]}},
        True,
    ),
}


def said(answer):
    """The text of each choice, of a whole answer or of a stream."""
    by_index = {}
    for chunk in answer if isinstance(answer, list) else [answer]:
        for choice in chunk["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            text = choice.get("text") or message.get("content") or ""
            by_index[choice["index"]] = by_index.get(choice["index"], "") + text
    return by_index


@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_of_request_gives_what_one_engine_would(job, shape):
    path, body, loads = SHAPES[shape]
    reference = said(job.prefiller.post(path, **body, max_tokens=2))
    assert all(reference.values())
    for side in job.sides.values():
        loaded = side.decoder.loaded_tokens()
        assert said(side.router.post(path, **body, max_tokens=2)) == reference
        if loads:
            wait_equal(lambda s=side, before=loaded: s.decoder.loaded_tokens() > before, True)


def test_a_prefill_that_makes_several_tokens_gives_the_prompts_kv(job, side):
    loaded = side.decoder.loaded_tokens()
    limits = {"max_tokens": 1, "max_completion_tokens": 2, "ignore_eos": True}
    body = {"messages": CHAT, **limits}
    prefill = job.prefiller.post("chat/completions", **body, kv_transfer_params=PREFILL)
    body["kv_transfer_params"] = prefill["kv_transfer_params"]
    assert prefill["usage"]["completion_tokens"] == 2
    assert said(side.decoder.post("chat/completions", **body)) == said(prefill)
    wait_equal(side.decoder.loaded_tokens, loaded + prefill["usage"]["prompt_tokens"])
