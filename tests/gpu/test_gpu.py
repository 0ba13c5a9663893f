"""Official vLLM on one NVIDIA GPU, which all engines share. `make test-gpu` runs it."""

import sys
from types import SimpleNamespace

import pytest

from rig import gpu
from rig.clone import run
from rig.fleet import Fleet
from rig.pairs import check_pair
from rig.waiting import wait_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not gpu.available(), reason="needs a GPU and official vLLM: make test-gpu"),
]
KV_BYTES = 2 << 30
EAGER = ("--enforce-eager",)  # It starts sooner.
# By the engine's name, which begins with its role. They link within a pool.
ENGINES = {
    "P1": {},
    "P2": {},
    "D": {},
    "P3": {"kvlink_pool": "others", "flags": EAGER},
    "P-sleeps": {"kvlink_pool": "others", "flags": (*EAGER, "--enable-sleep-mode")},
    "D-eplb": {"kvlink_pool": "others", "flags": EAGER, "module": "rig.earlier_agent"},
    "P-staged": {"kvlink_pool": "staged", "flags": EAGER, "buffer": "cpu"},
    "D-staged": {"kvlink_pool": "staged", "flags": EAGER, "buffer": "cpu"},
}


@pytest.fixture(scope="module")
def job(tiny_model):
    with Fleet() as fleet:
        node_p = fleet.sidecar("node-p")
        node_d, engines = fleet.sidecar("node-d", join=node_p), {}
        for name, options in ENGINES.items():
            role, node = ("kv_producer", node_p) if name[0] == "P" else ("kv_consumer", node_d)
            engines[name] = gpu.serve(
                fleet, name, role, node, tiny_model, KV_BYTES, policy="recompute", **options
            )
        for engine in engines.values():
            engine.wait_healthy()
        yield SimpleNamespace(node_p=node_p, node_d=node_d, engines=engines)


def transport(job, prefiller, decoder):
    links = {(row["prefiller"], row["decoder"]): row for row in job.node_d.rows("links")}
    return links[prefiller, decoder]["transport"]


def check(job, prefiller, decoder):
    check_pair(job.engines[prefiller], job.node_p, job.engines[decoder], job.node_d)


def test_the_self_check():
    """Its reads from a second prefiller must not wait for a running kernel."""
    said = run(sys.executable, "-m", "kvlink_connector.selfcheck")
    assert "beside a running kernel" in said
    assert "all checks passed" in said


@pytest.mark.parametrize("prefiller", ["P1", "P2"])
def test_packed_blocks_cross_by_cuda_ipc_with_or_without_nvlink(job, prefiller):
    for name in prefiller, "D":
        assert "Using BLHNC KV cache layout" in job.engines[name].process.log
    assert transport(job, prefiller, "D") == "nvlink"
    check(job, prefiller, "D")


def test_an_earlier_agent_costs_no_cuda_ipc(job):
    assert transport(job, "P3", "D-eplb") == "nvlink"
    check(job, "P3", "D-eplb")


def test_doctor_says_that_sleep_mode_turns_cuda_ipc_off(job):
    assert "sleep mode" in job.node_d.faults("D-eplb", "P-sleeps")["transport"]
    check(job, "P-sleeps", "D-eplb")


def test_host_buffers(job):
    check(job, "P-staged", "D-staged")


def test_a_dead_prefillers_memory_comes_back_with_no_sidecar(job):
    job.node_d.process.kill()  # So the link stays open.
    before = gpu.bytes_in_use()
    job.engines["P2"].process.kill()
    wait_for(lambda: gpu.bytes_in_use() < before - KV_BYTES, "its KV cache to be freed", 5)
