"""Real `vllm serve` in many shapes, all in one pool."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rig.connector_config import transfer_config
from rig.fleet import Fleet
from rig.model import prompt
from rig.pairs import EXACT, check_pair, own, same_tokens
from rig.processes import free_port
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for

pytestmark = pytest.mark.timeout(1200)
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


@pytest.fixture(scope="module")
def job(tiny_model):
    with Fleet() as fleet:
        seed = fleet.sidecar("head")
        nodes = {"head": seed}
        nodes |= {name: fleet.sidecar(name, join=seed) for name in ("tail", "dp", "multi", "tp2")}

        def config(name, role, node, **extra):
            extra |= {"policy": "recompute", "kv_lease_duration": 3600}
            return transfer_config(name, role, nodes[node].socket, **extra)

        def serve(name, transfer, *flags, **env):
            port = free_port()
            if name in ("head", "tp2"):
                transfer["kv_connector_extra_config"]["kvlink_http_address"] = f"127.0.0.1:{port}"
            flags = (*EXACT, *flags)
            return fleet.serve(name, tiny_model, transfer, flags=flags, env=env, port=port)

        spanning = (
            *("-tp", 2, "--nnodes", 2, "--distributed-executor-backend", "mp"),
            *("--master-addr", "127.0.0.1", "--master-port", free_port()),
        )
        mixed = {"kvlink_stock_peers": True}
        head = serve(
            *("head", config("spanning", "kv_producer", "head", **mixed), *spanning),
            VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()),
        )
        wait_for(lambda: "Initializing a V1 LLM engine" in head.process.log, timeout=400)
        assert seed.states("engines", "engine_id").get("spanning") != "ready"
        tail_config = config("spanning", "kv_producer", "tail", **mixed)
        tail = serve("tail", tail_config, *spanning, "--node-rank", 1, "--headless")

        ours = config("multi", "kv_consumer", "multi", **mixed)
        other = {
            "kv_connector": "IdleConnector",
            "kv_connector_module_path": "rig.idle_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"shared_storage_path": str(fleet.folder / "storage")},
        }
        multi = {
            "engine_id": ours.pop("engine_id"),
            "kv_connector": "MultiConnector",
            "kv_role": "kv_consumer",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"connectors": [other, ours]},
        }
        engines = {
            "head": head,
            "dp": serve("dp", config("dp", "kv_both", "dp"), "-dp", 2, "--api-server-count", 1),
            "multi": serve("multi", multi, **ONE_PROCESS),
            "tp2": serve("tp2", config("tp2", "kv_consumer", "tp2"), "-tp", 2),
        }
        for engine in engines.values():
            engine.wait_healthy()
        yield SimpleNamespace(fleet=fleet, nodes=nodes, engines=engines, tail=tail)


def check(job, prefiller, decoder, **options):
    engines, nodes = job.engines, job.nodes
    check_pair(engines[prefiller], nodes[prefiller], engines[decoder], nodes[decoder], **options)
    assert nodes[decoder].metric("kvlink_handshakes_total", trigger="request") == 0


def test_every_pair_is_linked_before_any_request(job):
    for decoder in ("multi", "tp2"):
        ready = [(decoder, prefiller, "ready") for prefiller in ("dp_dp0", "dp_dp1", "spanning")]
        assert job.nodes[decoder].links() == ready
    listed = {row["engine_id"]: row["nodes"] for row in job.nodes["multi"].rows("engines")}
    assert listed["spanning"] == ["head", "tail"]


@pytest.mark.parametrize("decoder", ["multi", "tp2"])
def test_a_prefiller_that_spans_two_nodes(job, decoder):
    check(job, "head", decoder)


@pytest.mark.parametrize(("rank", "decoder"), [("0", "multi"), ("1", "tp2")])
def test_each_rank_of_a_data_parallel_prefiller(job, rank, decoder):
    check(job, "dp", decoder, headers={"X-data-parallel-rank": rank})


@pytest.mark.parametrize("rank", ["0", "1"])
def test_each_rank_of_a_data_parallel_decoder(job, rank):
    def compare(decoder, tokens, params):
        answer = decoder.complete(tokens, params, headers={"X-data-parallel-rank": rank})
        assert answer["choices"][0]["token_ids"] == own(decoder, tokens)["token_ids"]

    def loaded_by_rank():
        labels = {"engine": rank, "source": "external_kv_transfer"}
        return job.engines["dp"].metric("vllm:prompt_tokens_by_source_total", **labels)

    assert (f"dp_dp{rank}", "spanning", "ready") in job.nodes["dp"].links()
    before = loaded_by_rank()
    check(job, "head", "dp", compare=compare)
    assert loaded_by_rank() == before + 540


def test_data_parallel_ranks_load_each_others_prefixes(job):
    def fetched():
        """The second rank may not have heard of it yet."""
        tokens = prompt(f"ranks {next(seeds)}", 1500)
        first, second = (
            job.engines["dp"].complete(tokens, headers={"X-data-parallel-rank": rank})["choices"]
            for rank in "01"
        )
        assert first[0]["token_ids"] == second[0]["token_ids"]
        return job.nodes["dp"].metric("kvlink_prefix_tokens_total", result="loaded") > before

    seeds = itertools.count()
    before = job.nodes["dp"].metric("kvlink_prefix_tokens_total", result="loaded")
    wait_for(fetched)


def test_several_clients_send_one_id_with_samples_to_two_api_servers(job, tiny_model):
    def client(seed):
        tokens, options = prompt(f"one id {seed}", 40), {"n": 4, "temperature": 1}
        params = prefiller.prefill(tokens, headers={"X-Request-Id": "the same"}, **options)
        return len(decoder.complete(tokens, params, max_tokens=1, **options)["choices"])

    transfer = transfer_config("two APIs", "kv_producer", job.nodes["head"].socket)
    flags = (*EXACT, "--api-server-count", 2)
    prefiller = job.fleet.serve("two-apis", tiny_model, transfer, flags=flags).wait_healthy()
    loaded = (decoder := job.engines["multi"]).loaded_tokens()
    with ThreadPoolExecutor(8) as clients:
        assert [*clients.map(client, range(48))] == [4] * 48
    wait_equal(decoder.loaded_tokens, loaded + 48 * 40)
    prefiller.process.kill()


@pytest.mark.parametrize("decoder", ["multi", "tp2"])
def test_vllms_own_connector_metrics_count_the_reads(job, decoder):
    engine, tokens = job.engines[decoder], prompt(f"metrics {decoder}")
    before = engine.metric("vllm:nixl_bytes_transferred_sum")
    engine.tokens(tokens, job.engines["head"].prefill(tokens))
    wait_for(lambda: engine.metric("vllm:nixl_bytes_transferred_sum") >= before + 300 * 4096)


def test_four_ranks_on_either_side(job, tiny_model):
    node = job.nodes["tp4"] = job.fleet.sidecar("tp4", join=job.nodes["head"])
    transfer = transfer_config("tp4", "kv_both", node.socket, policy="recompute")
    engine = job.engines["tp4"] = job.fleet.serve(
        "tp4", tiny_model, transfer, flags=(*EXACT, "-tp", 4)
    )
    engine.wait_healthy()
    check(job, "tp4", "multi")
    check(job, "tp4", "tp2")
    check(job, "dp", "tp4")
    engine.process.kill()


def test_a_stock_engine_reads_from_ours_and_is_read_by_ours(job, tiny_model):
    transfer = transfer_config("stock", "kv_both", None, module=None)
    env = ONE_PROCESS | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    stock = job.fleet.serve("stock", tiny_model, transfer, flags=EXACT, env=env).wait_healthy()
    ours_p, ours_d = job.engines["head"], job.engines["multi"]

    for prefiller, decoder in ((ours_p, stock), (stock, ours_d)):
        tokens, before = prompt(decoder.port), decoder.loaded_tokens()
        same_tokens(decoder, tokens, prefiller.prefill(tokens))
        wait_equal(decoder.loaded_tokens, before + len(tokens))
        wait_equal(lambda p=prefiller: p.metric("vllm:kv_cache_usage_perc"), 0)
    for node in ("head", "multi"):
        wait_equal(lambda n=node: job.nodes[n].metric("kvlink_unfenced_reads_total"), 1)
    stock.process.kill()


def test_a_feed_offers_each_api_once_and_a_drain_takes_all_its_ranks(job, tiny_model):
    node, port, path = job.nodes["tail"], free_port(), job.fleet.folder / "endpoints.json"
    address = {"kvlink_http_address": f"127.0.0.1:{port}"}
    transfer = transfer_config("ranks", "kv_producer", node.socket, **address)
    flags = (*EXACT, "-dp", 2, "--api-server-count", 1)
    engine = job.fleet.serve("ranks", tiny_model, transfer, flags=flags, port=port)
    feed = start_feed(job.fleet, job.nodes["multi"], "llm-d", path)
    engine.wait_healthy()

    def listed():
        endpoints = json.loads(path.read_text())["endpoints"]
        return sorted((int(e["port"]), e["labels"]["llm-d.ai/role"]) for e in endpoints)

    others = [(job.engines["head"].port, "prefill"), (job.engines["tp2"].port, "decode")]
    wait_equal(listed, sorted([*others, (port, "prefill")]))
    offered = {row["engine_id"] for row in node.tool("engines") if row["offered"]}
    assert offered == {"spanning", "tp2", "ranks_dp0", "ranks_dp1"}
    drained = node.run_tool("drain", "ranks").stdout
    assert drained.endswith("ranks_dp0 is drained; ranks_dp1 is drained\n")
    assert listed() == sorted(others)
    engine.process.kill()
    feed.stop()


def test_an_engine_is_withdrawn_when_one_of_its_nodes_goes(job):
    """This ends the prefiller, so it comes last."""
    tokens = prompt("orphan")
    params = job.engines["head"].prefill(tokens)
    job.tail.process.kill()
    node, decoder = job.nodes["tp2"], job.engines["tp2"]
    wait_equal(lambda: [prefiller for _, prefiller, _ in node.links()], ["dp_dp0", "dp_dp1"])
    assert "spanning" not in node.states("engines", "engine_id")
    assert decoder.tokens(tokens, params) == own(decoder, tokens)["token_ids"]
