import signal

import psutil
import pytest

from rig import calls
from rig.engines import CPU_BUILD, HostError
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for


def agent_states(node):
    return [agent["state"] for agent in node.tool("agents")]


@pytest.mark.parametrize("end", ["goodbye", "kill"])
def test_an_agent_is_created_then_published_then_retired(weightless, nodes, end):
    node_p, node_d = nodes
    gate = weightless.folder / "gate"
    prefiller = weightless.prefiller(node_p, gate=str(gate), wait=False)
    wait_equal(lambda: agent_states(node_p), ["created"])
    wait_equal(lambda: node_d.states("engines", "engine_id"), {"P": "starting"})

    gate.touch()
    prefiller.host.finish()
    (agent,) = node_p.tool("agents")
    assert agent.items() >= {"engine_id": "P", "tp_rank": 0, "state": "published"}.items()
    assert prefiller.agent()["name"] == agent["name"]
    wait_equal(lambda: node_d.states("engines", "engine_id"), {"P": "ready"})

    prefiller.stop() if end == "goodbye" else prefiller.host.kill()
    wait_equal(lambda: agent_states(node_p), ["retired"])
    wait_equal(lambda: node_d.rows("engines"), [])


def test_the_sidecars_settings_shape_the_agent_and_the_engines_own_win(weightless):
    plain = weightless.sidecar("plain")
    tuned = weightless.sidecar("tuned", "--agent-backends", "UCX,POSIX")
    lean = weightless.sidecar("lean", "--agent-threads", "1")
    by_default = weightless.prefiller(plain).agent()
    with_backends = weightless.prefiller(tuned, "one").agent()
    with_threads = weightless.prefiller(lean).agent()
    overruled = weightless.prefiller(tuned, "two", extra={"num_threads": 2, "backends": ["UCX"]})

    assert by_default["backends"] == overruled.agent()["backends"] == ["UCX"]
    assert with_backends["backends"] == ["UCX", "POSIX"]
    # Settings of threads are taken, and no agent gets NIXL's thread pool.
    assert [a["threads"] for a in (by_default, with_threads, overruled.agent())] == [None] * 3
    listed = {agent["engine_id"]: agent for agent in tuned.tool("agents")}
    assert (listed["two"]["backends"], listed["two"]["threads"]) == (["UCX"], 0)
    assert [listed[name]["progress_delay_seconds"] for name in ("one", "two")] == [0, 0.1]


def test_the_progress_delay_decides_whether_an_idle_agent_spins(weightless):
    def cpu_seconds(engine):
        return sum(psutil.Process(engine.host.pid).cpu_times()[:2])

    by_default = weightless.prefiller(weightless.sidecar("plain"))
    spinning = weightless.prefiller(weightless.sidecar("eager", "--agent-progress-delay", "0"))
    default_before, spinning_before = cpu_seconds(by_default), cpu_seconds(spinning)
    wait_for(lambda: cpu_seconds(spinning) - spinning_before > 2, "the agent to spin", 30)
    assert cpu_seconds(by_default) - default_before < 1


def test_a_backend_that_nixl_lacks_is_named(weightless):
    node = weightless.sidecar("node", "--agent-backends", "UXC")
    with pytest.raises(HostError, match=r"NIXL has no backend 'UXC'.*--agent-backends"):
        weightless.prefiller(node)


@newest_only
def test_sleep_mode_is_named_as_why_another_backend_is_missing(weightless):
    node = weightless.sidecar("node", "--agent-backends", "UCX,POSIX")
    (host := weightless.host()).call(calls.allow_sleep_mode)
    with pytest.raises(HostError, match="with sleep mode vLLM makes only the backend UCX, and not"):
        weightless.prefiller(node, host=host, enable_sleep_mode=True)


@pytest.mark.parametrize("release", [CPU_BUILD])
def test_sleep_mode_is_refused_where_vllm_would_not_say_that_it_sleeps(weightless):
    (host := weightless.host()).call(calls.allow_sleep_mode)
    with pytest.raises(HostError, match=r"0\.32.*start without --enable-sleep-mode"):
        weightless.prefiller(weightless.sidecar("node"), host=host, enable_sleep_mode=True)


def test_an_engine_with_no_sidecar_names_the_socket_and_leaves_no_thread(weightless):
    host, socket = weightless.host(), weightless.folder / "nobody.sock"
    before = host.call(calls.python_threads)
    with pytest.raises(HostError, match=f"no sidecar answered at {socket} within 0.5 s"):
        weightless.decoder(socket, host=host, extra={"kvlink_startup_timeout": 0.5})
    wait_equal(lambda: host.call(calls.python_threads), before)


def test_shutdown_ends_pending_handshakes_and_leaves_no_thread(weightless, nodes):
    node_p, node_d = nodes
    host = weightless.host()
    weightless.decoder(node_d, "first", host=host).stop()  # Starts what libraries keep for good.
    frozen = weightless.prefiller(node_p, "frozen")
    unknown = weightless.prefiller(weightless.sidecar("island"), "unknown")
    offers = [frozen.prefill(prompt(0)), unknown.prefill(prompt(1))]
    frozen.host.signal(signal.SIGSTOP)
    wait_equal(lambda: host.call(calls.python_threads), ["MainThread"])
    native_before = host.call(calls.native_threads)

    decoder = weightless.decoder(node_d, host=host, extra={"kvlink_lookup_timeout": 3600})
    requests = [decoder.send(prompt(seed), params) for seed, params in enumerate(offers)]
    wait_for(decoder.used_blocks)
    assert [decoder.result(request) for request in requests] == [None, None]
    assert host.call(calls.native_threads) > native_before
    decoder.stop()

    wait_equal(lambda: host.call(calls.python_threads), ["MainThread"])
    wait_equal(lambda: host.call(calls.native_threads), native_before)
