"""`kvlink drain` and `kvlink ready`, with real sidecars and feeds, and stand-ins for engines."""

import os
import pty
import signal
import subprocess
from contextlib import ExitStack

import pytest

from kvlink_proto.v1.engine_pb2 import LINK_STATE_STALLED
from kvlink_proto.v1.record_pb2 import HALT_PAUSED
from rig.apis import health_endpoint
from rig.certificates import Authority
from rig.namespace import lan
from rig.pretend_vllm import PretendEngine
from rig.processes import BIN, clean_environment
from rig.records import CONSUMER, PRODUCER
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for


@pytest.fixture
def engine(fleet):
    with ExitStack() as stack:

        def start(node, name, role, **options):
            address = stack.enter_context(health_endpoint()).address
            return stack.enter_context(PretendEngine(node.socket, name, role, address, **options))

        yield start


@pytest.fixture
def nodes(fleet):
    return (a := fleet.sidecar("a")), fleet.sidecar("b", join=a)


def see(node, **states):
    wait_equal(lambda: node.states("engines", "engine_id"), states)


def feed_on(fleet, node):
    feed = start_feed(fleet, node, "llm-d", fleet.folder / "endpoints")
    wait_for(lambda: feed.log.count("is offered") == 2)
    return feed


def ready(node, *name):
    done = node.run_tool("ready", *name, check=False)
    return done.returncode, (done.stdout + done.stderr).strip().removeprefix("Error: ")


def test_from_another_node_a_drain_waits_for_requests_and_outlasts_a_sidecar(fleet, nodes, engine):
    a, b = nodes
    (prefiller := engine(a, "P_dp0", PRODUCER)).busy = {"requests": 2}
    engine(a, "Q", PRODUCER)
    see(b, P_dp0="ready", Q="ready")
    drain = fleet.tool(b, "drain", "P")
    wait_for(lambda: "waits for 2 requests to end" in drain.log)
    see(b, P_dp0="draining", Q="ready")
    a.process.kill()
    wait_for(lambda: "no answer from node a" in drain.log)
    prefiller.busy = {"requests": 1}
    a.start()
    wait_for(lambda: "waits for 1 request to end" in drain.log)
    prefiller.busy = {}
    assert drain.popen.wait(60) == 0
    assert drain.log.endswith("P_dp0 is drained\n")
    assert ("stops no traffic" in drain.log, "the last" in drain.log) == (True, False)
    assert "Q is the last prefiller" in b.run_tool("drain", "Q").stderr


def test_an_undo_reaches_the_node_on_which_the_drain_began(nodes, engine):
    a, b = nodes
    engine(a, "P", PRODUCER, worker_socket=b.socket)
    see(b, P="ready")
    b.run_tool("drain", "P")
    see(a, P="draining")
    assert ready(a) == (1, "P is draining")
    a.run_tool("drain", "P", "--undo")
    see(a, P="ready")


def test_of_two_engines_with_one_id_a_node_drains_its_own(nodes, engine):
    a, b = nodes
    for node in a, b:
        engine(node, "twin", CONSUMER)
    wait_equal(lambda: len(a.rows("engines")), 2)
    a.run_tool("drain", "twin")
    twins = {row["nodes"][0]: row["state"] for row in a.rows("engines")}
    assert twins == {"a": "draining", "b": "ready"}


def test_an_id_that_is_unknown_or_ambiguous_drains_nothing(nodes, engine):
    a, b = nodes
    for name in "twin", "twin":
        engine(a, name, CONSUMER)
    wait_equal(lambda: [row["state"] for row in b.rows("engines")], ["ready", "ready"])
    for name, cause in ("twin", "several engines have the id"), ("twine", "finds no engine"):
        done = b.run_tool("drain", name, check=False)
        assert (done.returncode, cause in done.stderr) == (1, True)
    assert b.run_tool("drain").stdout == "no engine is on this node\n"
    assert [row["state"] for row in a.rows("engines")] == ["ready", "ready"]


def test_on_a_terminal_there_is_time_to_spare_the_last_engine(fleet, engine):
    engine(node := fleet.sidecar("node"), "D", CONSUMER)
    engine(node, "elsewhere", CONSUMER, pool="other")
    ours, theirs = pty.openpty()
    command = [BIN / "kvlink", "--socket", node.socket, "drain", "D"]
    with (
        subprocess.Popen(command, stdin=theirs, stderr=theirs, env=clean_environment()) as drain,
        os.fdopen(ours) as screen,
    ):
        os.close(theirs)
        assert "D is the last decoder" in screen.readline()
        assert "press Ctrl-C" in screen.readline()
        drain.kill()
    assert node.states("engines", "engine_id") == {"D": "ready", "elsewhere": "ready"}


def test_a_decoder_waits_for_a_long_step_and_for_a_prefiller_without_its_sidecar(
    fleet, nodes, engine
):
    a, b = nodes
    prefiller, _ = engine(a, "P", PRODUCER), engine(b, "D", CONSUMER)
    feed_on(fleet, b)
    prefiller.busy = {"requests": 1, "still_seconds": 8, "oldest_prefill_seconds": 600}
    drain = fleet.tool(b, "drain")
    wait_for(lambda: "waits for prefills on P" in drain.log)
    a.process.kill()
    wait_for(lambda: "waits for word from P" in drain.log)
    prefiller.busy = {}
    a.start()
    assert drain.popen.wait(60) == 0


def test_with_no_prefiller_a_decoder_waits_for_prefills_on_other_decoders(fleet, engine):
    engine(node := fleet.sidecar("node"), "D", CONSUMER)
    (other := engine(node, "E", CONSUMER)).busy = {"requests": 1, "oldest_prefill_seconds": 600}
    drain = fleet.tool(node, "drain", "D")
    wait_for(lambda: "waits for prefills on E" in drain.log)
    other.busy = {}
    assert drain.popen.wait(60) == 0


def test_a_drain_waits_for_a_feed_that_outlives_its_sidecar_and_not_for_one_that_left_with_it(
    fleet, nodes, engine
):
    a, pod = nodes
    engine(a, "P", PRODUCER), engine(a, "D", CONSUMER)
    feed = feed_on(fleet, pod)
    pod.process.stop()
    wait_equal(lambda: a.states("nodes", "name")["b"], "left")
    drain = fleet.tool(a, "drain", "P")
    wait_for(lambda: "waits for word from the feed on node b" in drain.log)
    pod.start()
    assert drain.popen.wait(60) == 0

    for process in feed, pod.process:
        process.signal(signal.SIGTERM)
    # These engines are never quiet for as long as a silent feed would take.
    assert a.run_tool("drain", "D", "--timeout", "20s").stdout.endswith("D is drained\n")


def test_a_drain_does_not_wait_for_a_feed_whose_pod_has_vanished(fleet, engine):
    with lan(2) as (here, there), here.entered():
        tls = "--tls-dir", Authority(fleet.folder / "ca").issue("tls")
        node = fleet.sidecar("a", *tls, place=here)
        pod = fleet.sidecar("pod", *tls, place=there, join=node)
        engine(node, "P", PRODUCER), engine(node, "D", CONSUMER)
        feed = feed_on(fleet, pod)
        wait_for(lambda: all(row["offered"] for row in node.tool("engines")))
        pod.process.kill()
        wait_equal(lambda: node.states("nodes", "name")["pod"], "dead")
        drain = fleet.tool(node, "drain", "P")
        wait_for(lambda: "waits for word from the feed on node pod" in drain.log)

        feed.kill()
        there.cut()
        # These engines are never quiet for as long as a silent feed would take.
        assert drain.popen.wait(60) == 0


def test_an_engine_is_ready_with_no_link_and_without_its_sidecar(fleet, engine):
    node = fleet.sidecar("node", "--max-links", 0)
    assert ready(node, "D") == (1, "no engine 'D' is known")
    prefiller, _ = engine(node, "P", PRODUCER), engine(node, "D_dp0", CONSUMER)
    see(node, P="ready", D_dp0="ready")
    assert (ready(node), ready(node, "D"), node.links()) == ((0, "ready"), (0, "ready"), [])
    prefiller.halt(HALT_PAUSED)
    wait_equal(lambda: ready(node), (1, "P is paused"))
    node.process.kill()
    assert ready(node) == (0, f"taken to be ready, since no sidecar answers at {node.socket}")
    node.socket = str(fleet.folder / "not mounted/sidecar.sock")
    assert ready(node)[0] == 1


def test_an_engine_is_not_ready_if_only_its_own_links_are_broken_or_it_hangs(fleet, engine):
    node = fleet.sidecar("node")
    prefiller = engine(node, "P", PRODUCER)
    engine(node, "cut", CONSUMER, links={"P": LINK_STATE_STALLED})
    wait_equal(node.links, [("cut", "P", "stalled")])
    assert ready(node) == (0, "ready")  # Either may be at fault, and there is no other.

    engine(node, "D", CONSUMER), engine(node, "new", PRODUCER, weights="hash:new")
    wait_for(lambda: {("D", "P", "ready"), ("D", "new", "incompatible")} <= set(node.links()))
    code, text = ready(node)
    assert (code, [part.partition("'s links")[0] for part in text.split("; none of ")]) == (
        1,
        ["none of cut", "new"],
    )
    prefiller.busy = {"requests": 1, "still_seconds": 100}
    start_feed(fleet, node, "llm-d", fleet.folder / "endpoints")  # For a pulse each second.
    wait_for(lambda: ready(node, "P")[1].startswith("P hangs"))
