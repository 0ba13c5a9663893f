"""`kvlink run`, with a real sidecar and a stand-in for vLLM."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from kvlink_connector.settings import read_settings
from rig.processes import BIN, TESTS, clean_environment
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for

VLLM = sys.executable, "-m", "rig.pretend_vllm", "serve"


@pytest.fixture
def node(fleet):
    return fleet.sidecar("node")


def start(fleet, node, model="M", *options, flags=("--port", 8123)):
    """Returns `kvlink run`, and its child."""
    run = fleet.run(
        f"run-{flags[1]}",
        [
            *("env", "--default-signal=INT"),  # A shell starts a background job with it ignored.
            *(BIN / "kvlink", "--socket", node.socket, "run", "--role", "decode", *options),
            *("--", *VLLM, model, *flags),
        ],
        clean_environment(PYTHONPATH=str(TESTS)),
    )
    found = wait_for(lambda: run.check_running() or re.search(r"serving .* as (\d+)\n", run.log))
    return run, psutil.Process(int(found[1]))


def set_busy(fleet, **activity):
    (draft := fleet.folder / "draft").write_text(json.dumps(activity))
    draft.rename(fleet.folder / "busy")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigterm_is_held_back_until_the_engine_has_drained_even_with_its_sidecar_away(fleet, node):
    set_busy(fleet, requests=1)
    run, _ = start(fleet, node)
    (row,) = wait_for(lambda: [row for row in node.rows("engines") if row["state"] == "ready"])
    assert (row["role"], row["http_address"]) == ("kv_consumer", "127.0.0.1:8123")

    node.process.kill()
    run.signal(signal.SIGTERM)  # To its whole group, as some supervisors do.
    wait_for(lambda: "no sidecar answers" in run.log)
    node.start()
    wait_for(lambda: "waits for 1 request to end" in run.log)
    assert "stopped by" not in run.log
    set_busy(fleet)
    assert run.popen.wait(60) == 0
    assert run.log.endswith(f"{row['engine_id']} is drained\nstopped by SIGTERM\n")


def test_a_second_signal_skips_the_drain_and_the_engines_status_is_kept(fleet, node):
    set_busy(fleet, requests=1)
    run, _ = start(fleet, node)
    run.signal(signal.SIGINT)
    wait_for(lambda: "waits for 1 request to end" in run.log)
    wait_for(lambda: run.signal(signal.SIGINT) or run.popen.poll() is not None)
    assert (run.popen.returncode, "stopped by SIGINT" in run.log) == (7, True)


def test_two_signals_at_once_are_one_request_to_stop(fleet, node):
    set_busy(fleet, requests=1)
    run, _ = start(fleet, node)
    os.kill(run.pid, signal.SIGSTOP)  # So that they arrive together, however busy the machine is.
    wait_equal(psutil.Process(run.pid).status, psutil.STATUS_STOPPED)
    for signum in signal.SIGTERM, signal.SIGINT, signal.SIGCONT:
        os.kill(run.pid, signum)
    wait_for(lambda: run.check_running() or "waits for 1 request to end" in run.log)
    set_busy(fleet)
    run.popen.wait(60)
    assert re.search(r"is drained\nstopped by SIG\w+\n\Z", run.log)


@pytest.mark.parametrize(
    ("model", "options", "still", "said"),
    [
        ("M", ("--drain-timeout", "1s"), 0, "has not drained within 1 s"),
        ("M", (), 100, "hangs, so its requests would never end"),
        ("starting", (), 0, "is not running"),
    ],
)
def test_a_drain_that_cannot_end_does_not_keep_the_engine(fleet, node, model, options, still, said):
    set_busy(fleet, requests=1, still_seconds=still)
    run, _ = start(fleet, node, model, *options)
    assert run.stop() == 0
    assert run.log.endswith(f"{said}\nstopped by SIGTERM\n")


def test_it_dies_as_its_engine_does_and_leaves_no_process(fleet, node):
    run, engine = start(fleet, node, "untidy")
    (leftover,) = engine.children()
    wait_equal(leftover.name, "sleep")
    engine.kill()
    assert run.popen.wait(60) == -signal.SIGKILL
    assert has_ended(leftover)


def test_an_engine_that_ends_unasked_has_failed_and_any_node_lists_it(fleet, node):
    far = fleet.sidecar("far", join=node)
    run, engine = start(fleet, node)
    engine.terminate()  # It exits with 0, and says no farewell.
    assert run.popen.wait(60) == 1
    (crash,) = wait_for(lambda: [e for e in far.tool("events") if e["event"] == "crashed"])
    assert (crash["node"], "without a word" in crash["cause"]) == ("node", True)
    assert f"starting {crash['subject']}," in run.log


def test_of_two_engines_with_one_id_only_the_signalled_one_drains(fleet, node):
    same = "--kv-transfer-config.engine_id=E"
    (leaving, _), _ = (start(fleet, node, flags=("--port", port, same)) for port in (8123, 8124))
    assert (leaving.stop(), "E is drained" in leaving.log) == (0, True)
    wait_equal(
        lambda: [(r["http_address"][-4:], r["state"]) for r in node.rows("engines")],
        [("8124", "ready")],
    )
    assert [e["event"] for e in node.tool("events")][-2:] == ["draining", "stopped"]


def test_an_engine_is_listed_while_it_loads_and_then_needs_no_sidecar_to_stop(fleet, node):
    far = fleet.sidecar("far", join=node)
    start_feed(fleet, far, "llm-d", fleet.folder / "endpoints")
    wait_equal(lambda: [*far.faults()], ["serving"])
    run, _ = start(fleet, node, "starting", "--pool", "east")
    assert f"in pool east, with programs in {os.path.dirname(sys.executable)}\n" in run.log
    wait_equal(
        lambda: [(r["state"], r["nodes"]) for r in far.rows("engines")], [("starting", ["node"])]
    )
    assert (far.tool("doctor", "--all"), node.rows("agents")) == ([], [])
    node.process.kill()
    assert run.stop() == 0
    assert run.log.endswith("is not running\nstopped by SIGTERM\n")


def test_headless_ranks_learn_the_address_of_a_head_that_has_none_and_drain_with_it(fleet, node):
    far, group = fleet.sidecar("far", join=node), ("-dp", 2, "-dpa", "10.0.0.1")
    words = "run", "--role=decode", *VLLM, "M", "--headless", *group
    ranks = fleet.tool(far, *words, PYTHONPATH=str(TESTS))
    wait_for(lambda: "waiting for the head's address" in ranks.log)
    flags = "--port", 8123, "--ssl-certfile=a.pem", "-dpl", 0, *group
    head, _ = start(fleet, node, "starting", flags=flags)
    wait_for(lambda: "at https://127.0.0.1:8123\n" in ranks.log)
    wait_equal(
        lambda: [(r["state"], r["nodes"], r["http_address"]) for r in node.rows("engines")],
        [("ready", ["far"], "127.0.0.1:8123")],
    )
    assert (head.stop(), "_dp0 is drained" in head.log) == (0, True)


def test_the_socket_can_follow_a_command(node):
    done = subprocess.run([BIN / "kvlink", "nodes", "--socket", node.socket], capture_output=True)
    assert (done.returncode, node.address in done.stdout.decode()) == (0, True)


def test_a_script_gets_the_setting_to_use(node):
    done = node.run_tool("run", "--role", "replica", "--", "sh", "start.sh", check=False)
    setting = json.loads(shlex.split(done.stderr.rpartition("--kv-transfer-config")[2])[0])
    settings = read_settings(setting["kv_connector_extra_config"])
    assert (done.returncode, settings.replica, settings.socket) == (2, True, node.socket)


def test_the_engine_stops_if_its_parent_is_killed(fleet, node):
    run, engine = start(fleet, node, "starting")
    os.kill(run.pid, signal.SIGKILL)
    wait_for(lambda: has_ended(engine))
    assert "stopped by SIGTERM" in run.log


def test_it_waits_for_the_sidecar_that_tells_it_its_address(fleet, node):
    node.process.kill()
    stopped, patient = (
        fleet.tool(node, "run", "--role=prefill", *VLLM, "starting", PYTHONPATH=str(TESTS))
        for _ in range(2)
    )
    wait_for(lambda: all("waiting for the sidecar" in run.log for run in (stopped, patient)))
    assert (stopped.stop(), "starting engine" in stopped.log) == (0, False)
    node.start()
    wait_for(lambda: re.search(r"starting engine prefill-\w+, at 127.0.0.1:8000", patient.log))


def test_a_bad_command_is_refused_in_plain_text(node):
    for words, cause in (
        (("--", "/no\x1b/vllm", "serve", "M"), r"there is no program '/no\x1b/vllm'"),
        ((*VLLM, "M", "--config", "\x1b[2J"), r"cannot read --config \x1b[2J"),
    ):
        done = node.run_tool("run", "--role", "decode", *words, check=False)
        assert (done.returncode, cause in done.stderr) == (2, True)
