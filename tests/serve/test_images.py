"""A vision model. Its decoder is given the image, or only the prompt's expanded tokens."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from rig.connector_config import PREFILL, transfer_config
from rig.fleet import Fleet
from rig.model import prompt
from rig.pairs import EXACT, READS, WRONG_SEAL
from rig.processes import http
from rig.vision import IMAGE_TOKENS, chat, write_vision_model
from rig.waiting import wait_equal, wait_for

pytestmark = pytest.mark.timeout(1200)
# Each decoder's policy and flags. Both cache prefixes.
DECODERS = {"seeing": ("recompute", ()), "text-only": ("fail", ("--language-model-only",))}


@pytest.fixture(scope="module")
def job(tiny_model):
    with Fleet() as fleet:
        model = write_vision_model(fleet.folder / "model", tiny_model)
        node_p = fleet.sidecar("node-p")

        def serve(name, role, node, policy="fail", flags=()):
            transfer = transfer_config(
                name, role, node.socket, policy=policy, kv_lease_duration=3600
            )
            flags = (*EXACT, "--enable-prefix-caching", *flags)
            env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SERVER_DEV_MODE": "1"}
            return fleet.serve(name, model, transfer, flags=flags, env=env)

        prefiller, sides = serve("P", "kv_producer", node_p), {}
        for name, options in DECODERS.items():
            node = fleet.sidecar(f"node-{name}", join=node_p)
            decoder = serve(name, "kv_consumer", node, *options)
            sides[name] = SimpleNamespace(node=node, decoder=decoder)
        prefiller.wait_healthy()
        for name, side in sides.items():
            side.decoder.wait_healthy()
            wait_equal(side.node.links, [(name, "P", "ready")])
        yield SimpleNamespace(prefiller=prefiller, sides=sides)


@pytest.fixture(params=DECODERS)
def side(job, request):
    return job.sides[request.param]


@pytest.fixture
def question(request):
    """It comes first in the prompt, so no test finds another's blocks cached."""
    return request.node.name


def ask(engine, messages, params=None, max_tokens=12, **options):
    body = {"max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True} | options
    return engine.post("chat/completions", messages=messages, kv_transfer_params=params, **body)


def said(answer):
    return answer["choices"][0]["token_ids"]


def prefill(job, question, image):
    """The prefiller's work on an image, and the text that it would go on to give alone."""
    messages = chat(question, image)
    answer = ask(job.prefiller, messages, PREFILL, max_tokens=1)
    assert len(answer["prompt_token_ids"]) > IMAGE_TOKENS
    return SimpleNamespace(
        messages=messages,
        tokens=answer["prompt_token_ids"],
        params=answer["kv_transfer_params"],
        right=said(ask(job.prefiller, messages, cache_salt="alone")),
    )


@contextmanager
def one_read(job, side, result, loads=None):
    """The decoder counts one read with this result, and then no block is held on either side."""
    reads, loaded = side.node.metric(READS, result=result), side.decoder.loaded_tokens()
    yield
    wait_equal(lambda: side.node.metric(READS, result=result), reads + 1)
    if loads is not None:
        wait_equal(side.decoder.loaded_tokens, loaded + loads)
    for engine in (job.prefiller, side.decoder):
        wait_equal(lambda e=engine: e.metric("vllm:kv_cache_usage_perc"), 0)


def cut_blocks(params):
    return params | {"remote_block_ids": [blocks[1:] for blocks in params["remote_block_ids"]]}


def break_seals(params):
    seals = {key: WRONG_SEAL for key in params["kvlink"] if key.endswith("seal")}
    return params | {"kvlink": params["kvlink"] | seals}


spoiled_params = pytest.mark.parametrize(
    ("spoil", "result"), [(cut_blocks, "refused"), (break_seals, "stale")], ids=["refused", "stale"]
)


def test_a_decoder_with_the_same_image_loads(job, question):
    side, cat = job.sides["seeing"], prefill(job, question, "cat")
    with one_read(job, side, "ok", loads=len(cat.tokens)):
        assert said(ask(side.decoder, cat.messages, cat.params)) == cat.right


def test_a_decoder_with_another_image_answers_for_its_own(job, question):
    side, cat, dog = job.sides["seeing"], prefill(job, question, "cat"), chat(question, "dog")
    alone = ask(job.prefiller, dog)
    assert alone["prompt_token_ids"] == cat.tokens
    with one_read(job, side, "refused", loads=0):
        assert said(ask(side.decoder, dog, cat.params)) == said(alone) != cat.right


@spoiled_params
def test_a_decoder_with_the_image_computes_what_it_cannot_load(job, question, spoil, result):
    side, cat = job.sides["seeing"], prefill(job, question, "cat")
    with one_read(job, side, result):
        assert said(ask(side.decoder, cat.messages, spoil(cat.params))) == cat.right


def test_a_decoder_without_the_image_loads(job, side, question):
    cat = prefill(job, question, "cat")
    with one_read(job, side, "ok", loads=len(cat.tokens)):
        assert side.decoder.tokens(cat.tokens, cat.params) == cat.right


def test_images_with_the_same_tokens_do_not_share_a_decoders_cache(job, side, question):
    answers = []
    for image in ("cat", "dog"):
        shown = prefill(job, question, image)
        with one_read(job, side, "ok", loads=len(shown.tokens)):
            assert side.decoder.tokens(shown.tokens, shown.params) == shown.right
        answers.append(shown)
    cat, dog = answers
    assert cat.tokens == dog.tokens
    assert cat.right != dog.right


def test_placeholders_are_never_taken_for_text_when_params_are_lost(job, side, question):
    cat = prefill(job, question, "cat")
    no_ticket = {key: value for key, value in cat.params.items() if key != "kvlink"}
    with one_read(job, side, "ok", loads=len(cat.tokens)):
        assert side.decoder.tokens(cat.tokens, cat.params) == cat.right
    for params in (None, no_ticket):
        with pytest.raises(HTTPError, match="500"):
            side.decoder.tokens(cat.tokens, params)

    typed = [*prompt(question, 20), max(cat.tokens, key=cat.tokens.count), 1000]
    assert side.decoder.tokens(typed) == job.prefiller.tokens(typed)


def test_siblings_without_the_image_all_load(job, side, question):
    cat = prefill(job, question, "cat")
    answer = side.decoder.complete(cat.tokens, cat.params, n=3, temperature=1, top_k=1)
    assert [choice["token_ids"] for choice in answer["choices"]] == [cat.right] * 3
    wait_equal(lambda: job.prefiller.metric("vllm:kv_cache_usage_perc"), 0)


@spoiled_params
def test_a_decoder_without_the_image_fails_what_it_cannot_load(job, side, question, spoil, result):
    cat = prefill(job, question, "cat")
    with one_read(job, side, result), pytest.raises(HTTPError, match="500"):
        side.decoder.tokens(cat.tokens, spoil(cat.params))

    retry = prefill(job, question, "cat")
    with one_read(job, side, "ok"):
        assert side.decoder.tokens(retry.tokens, retry.params) == retry.right


def test_a_decoder_without_the_image_fails_a_request_that_it_has_preempted(job, side, question):
    """The loaded blocks are gone then, and vLLM would compute the prompt anew."""
    cat, decoder = prefill(job, question, "cat"), side.decoder
    with one_read(job, side, "ok"), ThreadPoolExecutor() as pool:
        answer = pool.submit(decoder.complete, cat.tokens, cat.params, max_tokens=1500)
        wait_for(lambda: decoder.metric("vllm:num_requests_running"))
        http.open(f"{decoder.url}/reset_prefix_cache?reset_running_requests=true", b"").close()
        with pytest.raises(HTTPError, match="500"):
            answer.result()
