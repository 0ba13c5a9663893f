"""The main job on `vllm serve`. The engines start once, and each test has its own prompts."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from rig.connector_config import transfer_config
from rig.faults import Faults
from rig.fleet import Fleet
from rig.model import prompt
from rig.waiting import wait_equal

HANDSHAKES = "kvlink_handshakes_total"
RELEASES = "kvlink_lease_releases_total"

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def job(tiny_model):
    """Decoder `early` is healthy before the prefiller starts, and `late` starts after it."""
    with Fleet() as fleet:
        node_p = fleet.sidecar("node-p")
        node_early = fleet.sidecar("node-early", join=node_p)
        node_late = fleet.sidecar("node-late", join=node_p)
        node_lazy = fleet.sidecar("node-lazy", "--max-links", "0", join=node_p)

        def serve(name, role, node, env=None, **extra):
            transfer = transfer_config(name, role, node.socket, **extra)
            return fleet.serve(name, tiny_model, transfer, env=env)

        alone = fleet.serve("alone", tiny_model)
        faults = Faults(fleet.folder / "faults")
        early = serve("early", "kv_consumer", node_early, faults.environment, module=Faults.MODULE)
        early.wait_healthy()
        lazy = serve("lazy", "kv_consumer", node_lazy)
        prefiller = serve("P", "kv_producer", node_p, kv_lease_duration=3600).wait_healthy()
        links_when_healthy = {"early": node_early.tool("links")}
        late = serve("late", "kv_consumer", node_late).wait_healthy()
        links_when_healthy["late"] = node_late.tool("links")

        yield SimpleNamespace(
            faults=faults,
            alone=alone.wait_healthy(),
            prefiller=prefiller,
            node_p=node_p,
            decoders={"early": early, "late": late, "lazy": lazy.wait_healthy()},
            nodes={"early": node_early, "late": node_late, "lazy": node_lazy},
            links_when_healthy=links_when_healthy,
        )


def wait_until_free(job):
    wait_equal(lambda: job.prefiller.metric("vllm:kv_cache_usage_perc"), 0)
    wait_equal(lambda: job.node_p.metric("kvlink_leases"), 0)


@pytest.fixture
def released(job):
    """Waits until exactly this many more leases have been released as `read`."""
    wait_until_free(job)
    prefills = job.prefiller.metric("vllm:request_success_total")
    wait_equal(lambda: job.node_p.metric(RELEASES, cause="read"), prefills)

    def wait(count):
        wait_until_free(job)
        wait_equal(lambda: job.node_p.metric(RELEASES, cause="read"), prefills + count)
        assert job.node_p.metric(RELEASES) == prefills + count

    return wait


@pytest.fixture
def faults(job):
    yield job.faults
    job.faults.clear()


@pytest.mark.parametrize("name", ["early", "late"])
def test_the_pair_is_ready_before_any_request_whichever_started_first(job, name):
    ready = {"decoder": name, "prefiller": "P", "state": "ready", "reason": ""}
    (link,) = job.links_when_healthy[name]
    assert link.items() >= ready.items()


@pytest.mark.parametrize("name", ["early", "late"])
def test_output_equals_one_engines_own_with_no_handshake_on_the_way(job, released, name):
    decoder, node = job.decoders[name], job.nodes[name]
    prompts = [prompt(f"{name}-{length}", length) for length in (5, 128, 300, 1000)]
    loaded_before = decoder.loaded_tokens()

    for tokens in prompts:
        params = job.prefiller.prefill(tokens)
        wait_equal(lambda: job.prefiller.metric("vllm:kv_cache_usage_perc") > 0, True)
        assert decoder.tokens(tokens, params) == job.alone.tokens(tokens)

    wait_equal(decoder.loaded_tokens, loaded_before + sum(map(len, prompts)))
    released(len(prompts))
    requests = decoder.metric("vllm:request_success_total")
    wait_equal(lambda: node.metric("kvlink_request_handshake_wait_seconds_count"), requests)
    assert node.metric("kvlink_request_handshake_wait_seconds_sum") == 0
    assert node.metric(HANDSHAKES, trigger="request") == 0
    assert node.metric(HANDSHAKES, trigger="preconnect", result="ok") == 1


def test_with_max_links_0_concurrent_requests_share_one_handshake(job, released):
    decoder, node = job.decoders["lazy"], job.nodes["lazy"]
    prompts = [prompt(f"lazy-{number}") for number in range(8)]
    offers = [job.prefiller.prefill(tokens) for tokens in prompts]
    assert node.tool("links") == []

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(decoder.tokens, prompts, offers))

    assert answers == [job.alone.tokens(tokens) for tokens in prompts]
    wait_equal(decoder.loaded_tokens, sum(map(len, prompts)))
    released(len(prompts))
    wait_equal(lambda: node.metric("kvlink_request_handshake_wait_seconds_count"), len(prompts))
    assert node.metric(HANDSHAKES, trigger="request", result="ok") == 1
    assert node.metric(HANDSHAKES) == 1


def test_with_nixls_notification_dropped_the_sidecars_free_the_blocks(job, released, faults):
    faults.on("drop-notifications")
    tokens = prompt("dropped")
    answer = job.decoders["early"].tokens(tokens, job.prefiller.prefill(tokens))
    assert answer == job.alone.tokens(tokens)
    released(1)
    assert faults.struck("drop-notifications")


def test_one_wrong_block_would_change_this_models_output(job, faults):
    faults.on("wrong-block")
    tokens = prompt("wrong block")
    answer = job.decoders["early"].tokens(tokens, job.prefiller.prefill(tokens))
    assert answer != job.alone.tokens(tokens)


def test_no_engine_opens_the_side_channel(job):
    def ports(server):
        return {
            connection.laddr.port
            for process in server.processes()
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        }

    for server in (job.prefiller, *job.decoders.values()):
        assert int(server.url.rpartition(":")[2]) in ports(server)
        assert 5600 not in ports(server)  # VLLM_NIXL_SIDE_CHANNEL_PORT's default.


def test_an_engine_with_no_sidecar_exits_and_names_the_socket(fleet, tiny_model):
    socket = fleet.folder / "nobody.sock"
    transfer = transfer_config("D", "kv_consumer", socket, kvlink_startup_timeout=1)
    process = fleet.serve("lonely", tiny_model, transfer).process
    assert process.popen.wait(400) != 0
    assert f"no sidecar answered at {socket} within 1 s" in process.log.splitlines()[-1]
    assert "Initializing a V1 LLM engine" not in process.log
