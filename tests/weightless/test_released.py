"""Fleets upgrade one node at a time, so released sidecars, connectors and tickets must work."""

import itertools
import sys

import pytest

from rig import calls
from rig.apis import health_endpoint
from rig.checkpoints import write_adapter, write_checkpoint
from rig.clone import run
from rig.engines import assert_computed, assert_loaded
from rig.fleet import Fleet, fork_server
from rig.marks import newest_only
from rig.model import prompt
from rig.processes import ROOT
from rig.programs import need
from rig.routers import start_feed
from rig.waiting import wait_equal

RELEASED = "ada2245"


@pytest.fixture
def installed(tmp_path):
    need("git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone of the project")
    source, target = tmp_path / "source.tar", tmp_path / "installed"
    run("git", "archive", "--prefix", "kvlink/", "--output", source, RELEASED, cwd=ROOT)
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source)
    return target


@newest_only
def test_a_fleet_of_both_releases(weightless, release, installed):
    with fork_server(release, first_on_path=installed) as server, Fleet(server) as old:
        env = {"PYTHONPATH": str(installed)}
        nodes = {"old": old.sidecar("old", bin_dir=installed / "bin", env=env)}
        nodes["new"] = weightless.sidecar("new", join=nodes["old"])
        fleets = {"old": old, "new": weightless}
        hosts = {age: fleet.host() for age, fleet in fleets.items()}
        assert hosts["old"].call(calls.connector_file).startswith(str(installed))
        path = write_checkpoint(weightless.folder / "model", "A")
        lora = "tuned", write_adapter(weightless.folder / "adapter", "A")

        def start(role, connector, sidecar, **options):
            name, node = f"{role}: {connector} on {sidecar}", nodes[sidecar]
            start = getattr(fleets[connector], role)
            return start(node, name, host=hosts[connector], model_dir=path, **options)

        mixes = list(itertools.product(fleets, nodes))
        prefillers = {mix: start("prefiller", *mix) for mix in mixes}
        decoders = {mix: start("decoder", *mix) for mix in mixes}
        for node in nodes.values():
            assert [state for *_, state in node.links()] == ["ready"] * 8
        assert {row["check"] for row in nodes["new"].tool("doctor", "--all")} == {"older", "policy"}
        assert "weights" not in nodes["old"].tool("engines")[0]
        listed = {row["engine_id"]: row["weights"] for row in nodes["new"].rows("engines")}
        assert all(bool(weights) == (": new" in name) for name, weights in listed.items())

        pairs = itertools.product(prefillers.values(), decoders.values())
        for seed, (prefiller, decoder) in enumerate(pairs):
            tokens = prompt(seed, 40)
            for options in ({}, {"lora": lora}, {"image": "cat"}):
                params = prefiller.prefill(tokens, **options)
                assert_loaded(decoder.run(tokens, params, **options), tokens)
            params = prefiller.prefill(tokens, image="cat")
            assert_computed(decoder.run(tokens, params, image="dog"), tokens)
        wait_equal(lambda: sum(engine.used_blocks() for engine in prefillers.values()), 0)

        with health_endpoint() as one, health_endpoint() as other:
            # The old sidecar passes on what feeds need, without knowing it.
            for role, api in ("prefiller", one), ("decoder", other):
                extra = {"kvlink_http_address": api.address}
                getattr(weightless, role)(nodes["old"], role, model_dir=path, extra=extra)
            feed = start_feed(weightless, nodes["new"], "llm-d", weightless.folder / "endpoints")
            wait_equal(lambda: sum(row["offered"] for row in nodes["new"].tool("engines")), 2)
            feed.stop()

        # The old sidecar would link these two, and the decoder's worker does not let it.
        prefiller, decoder = prefillers["new", "new"], decoders["new", "old"]
        prefiller.reload(write_checkpoint(weightless.folder / "other", "B"))
        assert decoder.run(prompt("B"), prefiller.prefill(prompt("B")))["finish"] == "error"
        wait_equal(lambda: "weights differ" in str(nodes["old"].rows("links")), True)
