"""Fleets upgrade one node at a time, so the last release must work beside this one."""

import itertools

import pytest

from rig import calls, released
from rig.apis import health_endpoint
from rig.checkpoints import write_adapter, write_checkpoint
from rig.engines import CPU_BUILD, assert_loaded
from rig.fleet import Fleet, fork_server
from rig.model import prompt
from rig.routers import start_feed
from rig.waiting import wait_equal


@pytest.mark.parametrize("release", [CPU_BUILD])  # One that both connectors run on.
def test_a_fleet_of_both_releases(weightless, release, tmp_path):
    installed = released.install(tmp_path)
    with fork_server(release, first_on_path=installed) as server, Fleet(server) as old:
        nodes = {"old": old.sidecar("old", **released.sidecar_options(installed))}
        nodes["new"] = weightless.sidecar("new", join=nodes["old"])
        fleets = {"old": old, "new": weightless}
        hosts = {age: fleet.host() for age, fleet in fleets.items()}
        assert hosts["old"].call(calls.connector_file).startswith(str(installed))
        path = write_checkpoint(weightless.folder / "model", "A")
        lora = "tuned", write_adapter(weightless.folder / "adapter", "A")

        def start(role, connector, sidecar, **options):
            name, node = f"{connector} {role} on {sidecar}", nodes[sidecar]
            start = getattr(fleets[connector], role)
            return start(node, name, host=hosts[connector], model_dir=path, **options)

        mixes = list(itertools.product(fleets, nodes))
        prefillers = {mix: start("prefiller", *mix) for mix in mixes}
        decoders = {mix: start("decoder", *mix) for mix in mixes}

        for node in nodes.values():
            wait_equal(lambda node=node: [state for *_, state in node.links()], ["ready"] * 8)
            assert node.faults("--all") == {}

        pairs = itertools.product(prefillers.values(), decoders.values())
        for seed, (prefiller, decoder) in enumerate(pairs):
            tokens = prompt(seed, 40)
            for options in ({}, {"lora": lora}, {"image": "cat"}):
                params = prefiller.prefill(tokens, **options)
                assert_loaded(decoder.run(tokens, params, **options), tokens)
            params = prefiller.prefill(tokens, image="dog")
            assert_loaded(decoder.run(tokens, params, absent_image="dog"), tokens)
        wait_equal(lambda: sum(engine.used_blocks() for engine in prefillers.values()), 0)

        with health_endpoint() as one, health_endpoint() as other:
            for role, api in ("prefiller", one), ("decoder", other):
                extra = {"kvlink_http_address": api.address}
                getattr(weightless, role)(nodes["old"], role, model_dir=path, extra=extra)
            feed = start_feed(weightless, nodes["new"], "llm-d", weightless.folder / "endpoints")
            wait_equal(lambda: sum(row["offered"] for row in nodes["new"].tool("engines")), 2)
            feed.stop()

        for asked, home in itertools.permutations(nodes):
            nodes[asked].run_tool("drain", name := f"new prefiller on {home}")
            assert nodes[home].states("engines", "engine_id")[name] == "draining"
