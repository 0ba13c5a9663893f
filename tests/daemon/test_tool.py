import json
import os
import pty
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version

import pytest

from kvlink_proto.v1.engine_pb2 import LOAD_RESULT_REFUSED, Event, LoadReport, Totals
from rig import records
from rig.apis import health_endpoint
from rig.clone import run
from rig.processes import BIN, clean_environment
from rig.programs import need
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for
from stand_ins import attach_client, states


def test_listings_print_as_tables_and_as_json(fleet):
    a = fleet.sidecar("a")
    b = fleet.sidecar("[red]b", join=a)
    rows = [
        {"name": "[red]b", "address": b.address, "state": "alive"},
        {"name": "a", "address": a.address, "state": "alive"},
    ]
    wait_equal(lambda: a.tool("nodes"), rows)
    assert [line.split() for line in a.run_tool("nodes").stdout.splitlines()] == [
        ["NAME", "ADDRESS", "STATE"],
        *([*row.values()] for row in rows),
    ]
    for listing in ("engines", "agents", "links", "leases"):
        assert a.tool(listing) == []
        assert "STATE" in a.run_tool(listing).stdout

    status = a.tool("status")
    assert status.items() >= {"node": "a", "address": a.address, "joined": True}.items()
    assert status["nodes"] == {"alive": 2, "suspect": 0, "dead": 0, "left": 0}
    assert "2 alive" in a.run_tool("status").stdout


def test_loads_are_found_from_any_node_and_a_clients_text_stays_text(fleet):
    here = fleet.sidecar("here")
    there, hostile = fleet.sidecar("there", join=here), "[red]\x1b]0;x\x07\n"
    with ExitStack() as stack:
        _, decoder = attach_client(stack, there, states("D", records.CONSUMER)[0])
        for request_id in f"cmpl-{hostile}-0", "cmpl-other-0":
            load = LoadReport(request_id=request_id, result=LOAD_RESULT_REFUSED, cause=hostile)
            decoder.send(Event(totals=Totals(loads=[load])))
        wait_equal(lambda: (len(there.rows("loads")), len(here.rows("engines"))), (2, 1))
        assert here.run_tool("loads").stdout.startswith("No recent load on this node")
        assert [row["node"] for row in here.tool("loads", "--all")] == ["there"] * 2
        assert here.run_tool("loads", hostile).stdout.splitlines()[1:] == [
            r"  request  cmpl-[red]\x1b]0;x\x07\n-0",
            r"  cause    [red]\x1b]0;x\x07\n",
        ]
        assert "the `id` in the response's body" in here.run_tool("loads", b"\xff").stdout
        there.process.stop()
    unanswered = here.run_tool("loads", "other", "--json")
    assert (unanswered.stdout, "no answer from node there" in unanswered.stderr) == ("[]\n", True)


def test_status_shows_feeds_and_engines_the_name_that_a_feed_takes(fleet):
    here = fleet.sidecar("here", "--max-links", 0)
    there = fleet.sidecar("there", join=here)
    with ExitStack() as stack:
        for name, role in ("P", records.PRODUCER), ("D", records.CONSUMER):
            scheduler, worker = states(name, role, model="/models/tiny")
            entry = scheduler.scheduler.engine
            entry.http_address = stack.enter_context(health_endpoint()).address
            entry.served_model = "served"
            attach_client(stack, here, worker)
            attach_client(stack, here, scheduler)
        start_feed(fleet, here, "llm-d", fleet.folder / "endpoints", "--model", "served")
        offered = [{"prefill": 1, "decode": 1}]
        wait_equal(lambda: [dict(feed.offered) for feed in here.status().feeds], offered)
        assert "1 decode, 1 prefill offered" in here.run_tool("status").stdout
        assert "served_model  served\n" in here.run_tool("engines").stdout
        wait_equal(lambda: there.tool("status")["feed_nodes"], ["here"])


def test_with_no_sidecar_it_names_the_socket(fleet):
    sidecar = fleet.sidecar("node")
    sidecar.process.kill()
    with pytest.raises(subprocess.CalledProcessError) as failure:
        sidecar.run_tool("links")
    (line,) = failure.value.stderr.splitlines()
    assert f"no sidecar answers at {sidecar.socket}" in line


@contextmanager
def on_a_terminal(sidecar, *arguments, **variables):
    """Gives a function that returns all that the tool has written so far."""
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    env = clean_environment(TERM="xterm", **{"NO_COLOR": ""} | variables)
    command = [BIN / "kvlink", "--socket", sidecar.socket, *arguments]
    written = bytearray()

    def screen():
        with suppress(BlockingIOError):
            written.extend(os.read(ours, 1 << 16))
        return written.decode(errors="replace")

    with subprocess.Popen(command, stdout=theirs, env=env) as tool:
        try:
            yield screen
        finally:
            tool.kill()
            os.close(ours)
            os.close(theirs)


def test_styles_are_for_terminals_and_no_color_turns_them_off(fleet):
    sidecar = fleet.sidecar("node")
    assert "\x1b" not in sidecar.run_tool("nodes").stdout
    for no_color, styled in (("", True), ("1", False)):
        with on_a_terminal(sidecar, "nodes", NO_COLOR=no_color) as screen:
            wait_for(lambda: "alive" in screen())
            assert ("\x1b" in screen()) == styled


def test_watch_follows_the_node_through_an_outage(fleet):
    sidecar = fleet.sidecar("node")
    with on_a_terminal(sidecar, "status", "--watch") as screen:
        wait_for(lambda: "1 alive" in screen())
        sidecar.process.kill()
        wait_for(lambda: "no sidecar answers" in screen())
        fleet.sidecar("other", join=sidecar.start())
        wait_for(lambda: "2 alive" in screen())


def test_bash_completes_commands_and_the_tool_knows_its_version():
    script = "source <(kvlink completion bash); COMP_WORDS=(kvlink do); COMP_CWORD=1; "
    script += '_kvlink_completion kvlink; echo "${COMPREPLY[@]}"; kvlink --version'
    env = clean_environment(PATH=f"{BIN}:{os.environ['PATH']}")
    printed = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert printed == f"doctor\nkvlink, version {version('kvlink')}\n"


def test_grpcurl_finds_the_services_and_their_health(fleet):
    need("grpcurl")
    grpcurl = "grpcurl", "-plaintext", f"unix://{fleet.sidecar('node').socket}"
    assert "kvlink_proto.v1.AdminService" in run(*grpcurl, "list")
    assert json.loads(run(*grpcurl, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert json.loads(run(*grpcurl, "kvlink_proto.v1.AdminService/GetStatus"))["node"] == "node"
