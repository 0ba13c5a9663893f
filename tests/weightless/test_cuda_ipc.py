"""What a CPU can show of CUDA IPC, with a stand-in for the driver. tests/gpu has the rest."""

import json

import pytest

from rig import calls, pretend_cuda
from rig.engines import load
from rig.marks import newest_only
from rig.waiting import wait_equal

pytestmark = newest_only


@pytest.fixture
def start(weightless):
    def start(role, node, name, tls="tcp,cuda_ipc", driver=None, **options):
        host = weightless.host()
        host.call(pretend_cuda.install, **driver or {})
        host.call(calls.set_environment, UCX_TLS=tls)
        host.call(calls.allow_sleep_mode)
        return getattr(weightless, role)(node, name, host=host, **options)

    return start


def test_a_prefillers_cache_is_mapped_while_it_lives_and_is_linked(weightless, start):
    node = weightless.sidecar("node")
    first, second = (start("prefiller", node, name) for name in ("first", "second"))
    decoder = start("decoder", node, "D")

    def mapped():
        return decoder.host.call(pretend_cuda.mapped)

    assert mapped() == sorted([first.host.pid, second.host.pid])
    first.sleep()
    wait_equal(mapped, [second.host.pid])
    first.wake_up()
    load(first, decoder, 1)
    assert len(mapped()) == 2

    # With no sidecar, nothing probes the link or closes it.
    node.process.kill()
    second.host.kill()
    wait_equal(mapped, [first.host.pid])
    assert decoder.remote_agents() == 2
    decoder.stop()
    assert mapped() == []


@pytest.mark.parametrize(
    ("prefiller", "decoder", "cause", "remedy"),
    [
        ({"driver": {"pid_namespace": 7}}, {}, "different PID namespaces", "cuda-ipc.yaml"),
        ({"enable_sleep_mode": True}, {}, "in sleep mode", "without --enable-sleep-mode"),
        ({}, {"enable_sleep_mode": True}, "in sleep mode", "without --enable-sleep-mode"),
        ({"tls": "tcp"}, {}, "UCX_TLS", "add cuda_ipc"),
        ({"driver": {"broken": "export"}}, {}, "CUDA cannot share", "extensible"),
        ({}, {"driver": {"broken": "map_memory"}}, "cannot map", "both GPUs"),
    ],
)
def test_without_cuda_ipc_kv_still_moves_and_doctor_says_why(
    weightless, start, prefiller, decoder, cause, remedy
):
    node = weightless.sidecar("node")
    pair = start("prefiller", node, "P", **prefiller), start("decoder", node, "D", **decoder)
    load(*pair, 1)
    assert pair[1].host.call(pretend_cuda.mapped) == []
    findings = json.loads(node.run_tool("doctor", "--json", check=False).stdout)
    (finding,) = (f for f in findings if (f["check"], f["decoder"]) == ("transport", "D"))
    assert (finding["severity"], finding["prefiller"]) == ("fault", "P")
    assert "is on tcp and not on CUDA IPC" in finding["cause"]
    assert cause in finding["cause"]
    assert remedy in finding["remedy"]


def test_an_earlier_agent_such_as_eplbs_keeps_the_setting_that_it_has_fixed(weightless):
    host = weightless.host()
    assert host.call(pretend_cuda.cache_setting, earlier_agent=False) == "n"
    assert host.call(pretend_cuda.cache_setting, earlier_agent=True) == "None"
