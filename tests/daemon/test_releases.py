"""The real sidecar of the last release, beside the working tree's sidecar."""

from contextlib import ExitStack

import pytest

from rig import records, released
from rig.apis import health_endpoint
from rig.routers import start_feed
from rig.waiting import wait_equal
from stand_ins import attach_client, states


@pytest.fixture(scope="module")
def previous(tmp_path_factory):
    folder = tmp_path_factory.mktemp("previous")
    return released.sidecar_options(released.install(folder))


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
        assert "node " not in node.run_tool("loads", "id").stdout  # None is silent.
