"""The real sidecars and client of earlier releases, beside the working tree's sidecar."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from rig import records, released
from rig.apis import health_endpoint
from rig.processes import clean_environment
from rig.routers import start_feed
from rig.waiting import wait_equal, wait_for
from stand_ins import attach_client, states

STEP = "upgrade the whole fleet to commit bc00627 first, or restart"
ATTACH = """
import sys, types
from kvlink_connector.client import SidecarClient
SidecarClient(sys.argv[1], types.SimpleNamespace(whole_state=list, reminders=list)).attach(60)
"""


@pytest.fixture(scope="module")
def previous(tmp_path_factory):
    folder = tmp_path_factory.mktemp("previous")
    return released.sidecar_options(released.install(released.PREVIOUS, folder))


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refused")
    return released.sidecar_options(released.install(released.REFUSED, folder))


@pytest.fixture
def stack(fleet):
    with ExitStack() as stack:
        yield stack


def attach(stack, node, name, role, address="", **profile):
    scheduler, worker = states(name, role, **profile)
    scheduler.scheduler.engine.http_address = address
    scheduler.scheduler.engine.served_model = "tiny"
    for state in worker, scheduler:
        attach_client(stack, node, state)


@pytest.mark.parametrize("dialler", ["old", "new"])
def test_a_sidecar_of_a_refused_release_is_told_the_upgrade_step(fleet, refused, dialler):
    options = {"old": refused, "new": {}}
    (seed,) = options.keys() - {dialler}
    nodes = {seed: fleet.sidecar(seed, **options[seed])}
    nodes[dialler] = fleet.sidecar(dialler, join=nodes[seed], **options[dialler])
    for node in nodes.values():
        wait_for(lambda node=node: f"{STEP} node 'old'" in node.process.log)
    assert list(nodes["new"].states("nodes", "name")) == ["new"]
    assert STEP in nodes["new"].faults()["protocol"]


def test_a_connector_of_a_refused_release_is_told_the_upgrade_step(fleet, refused):
    node = fleet.sidecar("new")
    command, env = [sys.executable, "-c", ATTACH, node.socket], clean_environment(**refused["env"])
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    error = done.stderr.splitlines()[-1]
    assert "SidecarUnavailable" in error
    assert f"{STEP} the engine" in error
    assert STEP in node.faults()["protocol"]


def test_a_refused_releases_relayed_record_makes_no_link(fleet, stack, previous, refused):
    between = fleet.sidecar("between", **previous)
    old, new = fleet.sidecar("old", join=between, **refused), fleet.sidecar("new", join=between)
    attach(stack, old, "P", records.PRODUCER, weights="", layout_hash="")
    attach(stack, new, "D", records.CONSUMER, lenient=True)
    wait_equal(new.links, [("D", "P", "incompatible")])
    assert "states no weights" in new.faults("--all")["incompatible"]
    wait_for(lambda: STEP in new.faults().get("protocol", ""))
    assert len(new.targets()) == 2


@pytest.mark.parametrize("seed", ["old", "new"])
def test_sidecars_of_adjacent_releases_answer_for_each_other(fleet, stack, previous, seed):
    options = {"old": previous, "new": {}}
    (joiner,) = options.keys() - {seed}
    nodes = {seed: fleet.sidecar(seed, **options[seed])}
    nodes[joiner] = fleet.sidecar(joiner, join=nodes[seed], **options[joiner])
    for node in nodes.values():
        wait_equal(lambda node=node: len(node.rows("nodes")), 2)
        assert node.tool("doctor", "--all") == []

    apis = [stack.enter_context(health_endpoint()).address for _ in range(2)]
    attach(stack, nodes[seed], "P", records.PRODUCER, apis[0])
    attach(stack, nodes[joiner], "D", records.CONSUMER, apis[1])
    attach(stack, nodes[joiner], "other", records.CONSUMER, weights="hash:other")
    start_feed(fleet, nodes[seed], "llm-d", fleet.folder / "endpoints")
    for node in nodes.values():
        # The joiner learns of the offers by the same question that a drain asks of the seed.
        wait_equal(
            lambda node=node: {row["engine_id"]: row["offered"] for row in node.tool("engines")},
            {"P": True, "D": True, "other": False},
        )
        links = {row["decoder"]: row["state"] for row in node.tool("links", "--all")}
        assert links == {"D": "connecting", "other": "incompatible"}
        assert "weights differ" in node.faults("--all")["incompatible"]
        assert node.metric("kvlink_refusals_total") == 0
    assert "node old: its sidecar is of an earlier" in nodes["new"].run_tool("loads", "id").stdout
    elsewhere = "P" if seed == "old" else "D"
    refused = nodes["new"].run_tool("drain", elsewhere, check=False)
    assert (refused.returncode, "has an older sidecar" in refused.stderr) == (1, True)
