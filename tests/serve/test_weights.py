"""Real engines whose checkpoints and adapters differ, and then come to agree."""

import json
import shutil
import urllib.request
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest
import torch
from safetensors.torch import load_file, save_file

from rig.checkpoints import write_adapter, write_shards
from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.model import prompt, write_model
from rig.pairs import READS, own
from rig.processes import http
from rig.waiting import wait_equal

pytestmark = pytest.mark.timeout(1200)
ADMIN = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def job(tiny_model):
    """Both engines serve "model", and each finds another checkpoint under that name."""
    with Fleet() as fleet:
        node = fleet.sidecar("node")
        path = shutil.copytree(tiny_model, fleet.folder / "model")

        def serve(name, role, *flags):
            transfer = transfer_config(name, role, node.socket, kv_lease_duration=3600)
            flags = ("--enable-lora", "--max-model-len", 512, *flags)
            flags += ("--worker-extension-cls", "rig.trainer.Extension")
            return fleet.serve(name, path, transfer, flags=flags, env=ADMIN).wait_healthy()

        prefiller = serve("P", "kv_producer", "-tp", 2)
        write_model(path, seed=1)
        decoder = serve("D", "kv_consumer", "-tp", 2, "--no-enable-prefix-caching")
        yield SimpleNamespace(folder=fleet.folder, node=node, prefiller=prefiller, decoder=decoder)


def call(engine, path, **body):
    headers = {"Content-Type": "application/json"}
    http.open(urllib.request.Request(engine.url + path, json.dumps(body).encode(), headers)).close()


def reload(engine, **options):
    call(engine, "/collective_rpc", method="reload_weights", kwargs=options)


def first_token(engine, params=None, **options):
    return engine.complete(prompt(1), params, max_tokens=1, **options)["choices"][0]["token_ids"]


def check_apart(job):
    with pytest.raises(HTTPError, match="500"):
        job.decoder.tokens(prompt(1), job.prefiller.prefill(prompt(1)))
    wait_equal(job.node.links, [("D", "P", "incompatible")])
    assert job.node.rows("links")[0]["reason"].startswith("weights differ")


def check_loads(job, **options):
    """One prompt throughout, so the prefiller has it cached from whatever it ran before."""
    wait_equal(job.node.links, [("D", "P", "ready")])
    loaded = job.decoder.loaded_tokens()
    token = first_token(job.decoder, job.prefiller.prefill(prompt(1), **options), **options)
    assert token == own(job.decoder, prompt(1), max_tokens=1, **options)["token_ids"]
    wait_equal(job.decoder.loaded_tokens, loaded + len(prompt(1)))
    return token


def test_no_kv_crosses_until_both_have_the_same_weights(job, tiny_model):
    check_apart(job)
    reload(job.prefiller)
    second = check_loads(job)

    sharded = shutil.copytree(tiny_model, job.folder / "sharded")
    write_shards(sharded, load_file(tiny_model / "model.safetensors"), 3, save_file)
    reload(job.decoder, weights_path=str(sharded))
    check_apart(job)
    reload(job.prefiller, weights_path=str(tiny_model))
    assert check_loads(job) != second


def test_one_byte_of_the_embedding_keeps_them_apart(job, tiny_model):
    edited = shutil.copytree(tiny_model, job.folder / "edited")
    tensors = load_file(tiny_model / "model.safetensors")
    tensors["model.embed_tokens.weight"].view(torch.uint8)[prompt(1)[0], 1] ^= 128
    save_file(tensors, edited / "model.safetensors")
    reload(job.prefiller, weights_path=str(tiny_model))
    reload(job.decoder, weights_path=str(edited))
    check_apart(job)


def test_a_direct_write_keeps_them_apart_until_both_have_had_it(job, tiny_model):
    engines = job.prefiller, job.decoder
    for engine in engines:
        reload(engine, weights_path=str(tiny_model))
        call(engine, "/collective_rpc", method="get_model_inspection")  # It writes nothing.
    first = check_loads(job)
    call(job.prefiller, "/collective_rpc", method="negate_embeddings")
    check_apart(job)
    call(job.decoder, "/collective_rpc", method="negate_embeddings")
    assert check_loads(job) != first


def test_adapters_are_known_by_their_files(job, tiny_model):
    for engine in (job.prefiller, job.decoder):
        reload(engine, weights_path=str(tiny_model))

    def load(engine, folder, seed):
        path = str(write_adapter(job.folder / folder, seed))
        call(engine, "/v1/load_lora_adapter", lora_name="tuned", lora_path=path, load_inplace=True)

    load(job.prefiller, "of-p", "A")
    load(job.decoder, "of-d", "B")
    params, loaded = job.prefiller.prefill(prompt(1), model="tuned"), job.decoder.loaded_tokens()
    right = first_token(job.decoder, model="tuned")
    assert first_token(job.decoder, params, model="tuned") == right
    wait_equal(lambda: job.node.metric(READS, result="refused"), 1)
    assert job.decoder.loaded_tokens() == loaded

    load(job.prefiller, "of-p", "B")
    assert check_loads(job, model="tuned") == right != check_loads(job)
    wait_equal(lambda: job.prefiller.metric("vllm:kv_cache_usage_perc"), 0)
