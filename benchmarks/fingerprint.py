"""What knowing the weights costs, on a checkpoint of random bytes in a warm page cache."""

import json
import multiprocessing
import re
import statistics
import time
import urllib.request
from pathlib import Path

import click
import psutil
import torch
from safetensors.torch import load_file, save_file

from kvlink_connector.identity import checksum
from kvlink_connector.identity.files import Cache, digest_files
from kvlink_connector.identity.fingerprint import fingerprint
from rig import model
from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.processes import http

HIDDEN, INNER, RANKS, TRIALS = 2048, 8192, 4, 5
EXPERTS, EXPERT_FILES = 92_000, 163  # As in DeepSeek-V3.


def write_llama(folder, gigabytes):
    heads, kv_heads = (n * model.HEAD_SIZE for n in (model.HEADS, model.KV_HEADS))
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (heads, HIDDEN),
        "self_attn.k_proj": (kv_heads, HIDDEN),
        "self_attn.v_proj": (kv_heads, HIDDEN),
        "self_attn.o_proj": (HIDDEN, heads),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
    }
    ends = dict.fromkeys(["model.embed_tokens", "lm_head"], (model.VOCABULARY, HIDDEN))
    layers = max(1, round((gigabytes * 1e9 / 2 - 2 * model.VOCABULARY * HIDDEN) / 53.5e6))
    shards = [{f"model.layers.{n}.{name}": layer[name] for name in layer} for n in range(layers)]
    for number, shapes in enumerate([ends | {"model.norm": (HIDDEN,)}, *shards]):
        tensors = {
            f"{name}.weight": torch.empty(shape).uniform_(-0.02, 0.02).bfloat16()
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / f"model-{number}.safetensors")
    path = model.write_config(folder) / "config.json"
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": layers}
    path.write_text(json.dumps(json.loads(path.read_text()) | sizes))
    return sorted(folder.glob("*.safetensors"))


def seconds(work, clock=time.perf_counter):
    times = []
    for _ in range(TRIALS):
        started = clock()
        work()
        times.append(clock() - started)
    return statistics.median(times)


def bytes_read(files, cache):
    before = psutil.Process().io_counters().read_chars
    digest_files(files, cache)
    return psutil.Process().io_counters().read_chars - before


def hashing(files, size, scratch):
    rate = size / seconds(lambda: digest_files(files), time.process_time) / 1e9
    print(f"Reading and hashing: {rate:.1f} GB/s a core")
    with multiprocessing.get_context("fork").Pool(RANKS) as ranks:
        read = ranks.starmap(bytes_read, [(files, Cache(scratch / "ranks", "run"))] * RANKS, 1)
    shares = ", ".join(f"{each / size:.0%}" for each in read)
    print(f"{RANKS} processes at once read {sum(read) / size:.4f} times its size: {shares}")


def many_tensors(scratch):
    files = [scratch / f"experts-{number}.safetensors" for number in range(EXPERT_FILES)]
    for number, file in enumerate(files):
        names = (f"mlp.experts.{n}.weight" for n in range(number, EXPERTS, EXPERT_FILES))
        save_file({name: torch.rand(4) for name in names}, file)
    digest_files(files, cache := Cache(scratch / "experts", "run"))
    took = seconds(lambda: fingerprint(digest_files(files, cache)))
    print(f"The cached fingerprint of {EXPERTS:,} tiny tensors: {took:.2f} s")


def checksums(files, size):
    tensors = [tensor.clone() for file in files for tensor in load_file(file).values()]
    whole = torch.nn.ParameterList(tensors)
    took = seconds(lambda: checksum.checksums(whole))
    print(f"A checksum of all parameters on the host: {took:.3f} s, {size / took / 1e9:.1f} GB/s")
    if torch.cuda.is_available():
        whole.cuda()
        print(f"The same on the GPU: {seconds(lambda: checksum.checksums(whole)):.3f} s")


def call(engine, method):
    body, headers = json.dumps({"method": method}).encode(), {"Content-Type": "application/json"}
    http.open(urllib.request.Request(f"{engine.url}/collective_rpc", body, headers)).close()


def start(fleet, node, folder, name):
    env = {"VLLM_CACHE_ROOT": str(fleet.folder / "cache"), "VLLM_SERVER_DEV_MODE": "1"}
    flags = "--skip-tokenizer-init", "--max-model-len", 256, "--max-num-batched-tokens", 256
    transfer, began = transfer_config(name, "kv_producer", node.socket), time.perf_counter()
    engine = fleet.serve(name, folder, transfer, env=env, flags=flags, plain=True).wait_healthy()
    whole, log = time.perf_counter() - began, engine.process.log
    ours, loading = (
        float(re.search(rf"{words} took ([\d.]+)", log)[1])
        for words in ("identifying the weights", "Loading weights")
    )
    print(
        f"The {name} start of vllm serve: {whole:.1f} s, of which vLLM read the weights for "
        f"{loading:.2f} s. KVLink identified them in {ours:.2f} s: {ours / (whole - ours):.1%} more"
    )
    return engine


@click.command(help=__doc__)
@click.option("--gigabytes", default=3.0, show_default=True, help="The checkpoint's size.")
def main(gigabytes):
    with Fleet() as fleet:
        (folder := Path(fleet.folder / "model")).mkdir()
        files = write_llama(folder, gigabytes)
        size = sum(file.stat().st_size for file in files)
        print(f"{size / 1e9:.1f} GB in {len(files)} files, on {psutil.cpu_count()} cores")
        hashing(files, size, fleet.folder)
        many_tensors(fleet.folder)
        checksums(files, size)
        node = fleet.sidecar("node")
        start(fleet, node, folder, "first").process.kill()
        engine = start(fleet, node, folder, "second")
        checked = seconds(lambda: call(engine, "reset_mm_cache"))
        plain = seconds(lambda: call(engine, "wake_up"))  # The CPU build ignores it.
        print(
            f"A collective_rpc: {checked * 1e3:.0f} ms with a checksum, {plain * 1e3:.0f} without"
        )


if __name__ == "__main__":
    main()
