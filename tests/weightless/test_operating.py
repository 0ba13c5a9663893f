"""`kvlink wait`, `drain`, `links --all` and `status`, on a working fleet."""

import re
import signal

import pytest

from rig.engines import assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

pytestmark = newest_only


@pytest.mark.parametrize("drained_from", ["the scheduler's node", "a rank's node"])
def test_drain_returns_after_the_last_of_ten_decodes(weightless, nodes, drained_from):
    node_p, node_d = nodes
    home = (
        node_p
        if drained_from == "the scheduler's node"
        else weightless.sidecar("rank", join=node_p)
    )
    prefiller = weightless.prefiller(node_p, rank_sockets=[home.socket])
    offers = [prefiller.prefill(prompt(seed)) for seed in range(10)]

    drain = weightless.tool(home, "drain", *(["P"] if home is node_p else []))
    wait_for(lambda: "10 leases left" in drain.log)
    wait_equal(lambda: node_d.states("engines", "engine_id"), {"P": "draining"})
    assert [agent["state"] for agent in home.rows("agents")] == ["draining"]
    decoder = weightless.decoder(node_d)
    assert node_d.links() == []  # It is not linked ahead, and a lease still gets its link.

    for seed, params in enumerate(offers):
        if seed == 5:  # Neither the order nor the wait ends with the sidecar.
            home.process.kill()
            wait_for(lambda: "no sidecar answers" in drain.log)
            home.start()
        if seed == 9:
            wait_for(lambda: "with 1 lease left" in drain.log)
            drain.check_running()
        assert_loaded(decoder.run(prompt(seed), params), prompt(seed))
    assert drain.popen.wait(60) == 0
    assert drain.log.endswith("P is drained\n")
    assert prefiller.used_blocks() == 0

    home.run_tool("drain", "--undo")
    wait_equal(lambda: node_d.states("engines", "engine_id")["P"], "ready")


def test_drain_fails_on_its_timeout_and_on_an_unknown_engine(weightless, nodes):
    node_p, node_d = nodes
    weightless.prefiller(node_p).prefill(prompt(1))
    late = node_p.run_tool("drain", "--timeout", "2s", check=False)
    assert (late.returncode, "not within 2 s: P" in late.stderr) == (1, True)
    assert "finds no engine 'Q'" in node_d.run_tool("drain", "Q", check=False).stderr
    assert node_d.run_tool("drain").stdout == "no engine is on this node\n"


def test_drain_takes_no_silent_schedulers_word_for_it(weightless, nodes):
    node_p, _ = nodes
    prefiller = weightless.prefiller(node_p)
    assert node_p.run_tool("drain").stdout.endswith("P is drained\n")

    prefiller.host.signal(signal.SIGSTOP)  # It may have a lease that it has not told of yet.
    assert node_p.run_tool("drain", "--timeout", "2s", check=False).returncode == 1
    prefiller.host.signal(signal.SIGCONT)
    assert node_p.run_tool("drain").stdout.endswith("P is drained\n")


def test_wait_returns_when_the_links_are_ready_on_either_side(weightless, nodes):
    node_p, node_d = nodes
    waiting = weightless.tool(node_d, "wait", "D")
    wait_for(lambda: "no engine 'D' is known" in waiting.log)
    weightless.decoder(node_d)
    wait_for(lambda: "D's links: none" in waiting.log)
    waiting.check_running()
    weightless.prefiller(node_p)
    assert waiting.popen.wait(60) == 0
    assert node_p.run_tool("wait", "--timeout", "0").stdout == "P's links: 1 ready\n"

    weightless.prefiller(node_p, "frozen").host.signal(signal.SIGSTOP)
    weightless.decoder(node_d, "late")
    look = "wait", "late", "--timeout", "0"
    assert "1 ready, 1 stalled" in node_d.run_tool(*look, check=False).stderr
    assert node_d.run_tool(*look, "--at-least", "1").returncode == 0


def test_the_grid_shows_the_whole_fleet_and_names_silent_nodes(weightless, nodes):
    node_p, node_d = nodes
    far = weightless.sidecar("far", join=node_p)
    weightless.prefiller(node_p, "P\x1b[2J\n")
    weightless.prefiller(node_p, "halves", dtype="float16")
    weightless.decoder(node_d)
    weightless.decoder(far, "E")

    screen = node_p.run_tool("links", "--all").stdout
    assert re.match(r"DECODER \\ PREFILLER +P\\x1b\[2J\\n +halves\n", screen)
    assert len(re.findall(r"^[DE] +\d+\.\d ms +incompatible$", screen, re.M)) == 2
    assert all(
        row["probe_seconds"] for row in node_p.tool("links", "--all") if row["state"] == "ready"
    )
    status = node_d.run_tool("status").stdout
    assert re.search(r"^D +kv_consumer +ready +1 of 2 ", status, re.M)
    assert "\x1b" not in screen + status + node_d.process.log

    far.process.signal(signal.SIGSTOP)
    assert "no answer from node far" in node_p.run_tool("links", "--all").stdout
    rows = (row for row in node_p.tool("links", "--all") if not row["for_prefixes"])
    assert {row["decoder"] for row in rows} == {"D"}
