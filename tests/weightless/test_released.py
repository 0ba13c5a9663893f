"""Fleets upgrade one node at a time, so the last release must work beside this one."""

import itertools

import pytest

from rig import calls, released
from rig.apis import health_endpoint
from rig.checkpoints import write_adapter, write_checkpoint
from rig.engines import CPU_BUILD, assert_computed, assert_loaded
from rig.fleet import Fleet, fork_server
from rig.model import prompt
from rig.routers import start_feed
from rig.waiting import wait_equal

RECOMPUTE = {"policy": "recompute"}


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
        decoders = {mix: start("decoder", *mix, extra=RECOMPUTE) for mix in mixes}

        # Either sidecar links the engines of one wire version, and keeps the versions apart.
        for node in nodes.values():
            verdicts = [(d[:3] == p[:3], state) for d, p, state in node.links()]
            assert sorted(verdicts) == [(False, "incompatible")] * 4 + [(True, "ready")] * 4
            assert list(node.faults("--all")) == ["incompatible"]
        assert "wire version differs" in nodes["new"].faults()["incompatible"]

        pairs = itertools.product(prefillers.items(), decoders.items())
        for seed, ((source, prefiller), (reader, decoder)) in enumerate(pairs):
            tokens, same_wire = prompt(seed, 40), source[0] == reader[0]
            for options in ({}, {"lora": lora}, {"image": "cat"}):
                result = decoder.run(tokens, prefiller.prefill(tokens, **options), **options)
                (assert_loaded if same_wire else assert_computed)(result, tokens)
            result = decoder.run(tokens, prefiller.prefill(tokens, image="dog"), absent_image="dog")
            assert (result["finish"], result["wrong_bytes"]) == (
                "length" if same_wire else "error",
                0,
            )
        wait_equal(lambda: sum(engine.used_blocks() for engine in prefillers.values()), 0)

        # A decoder that compares no weights still loads nothing of another wire version.
        lenient = RECOMPUTE | {"enforce_handshake_compat": False}
        for age, other in itertools.permutations(fleets):
            decoder = fleets[age].decoder(
                nodes["old"], f"lenient {age}", model_dir=path, extra=lenient
            )
            params = prefillers[other, "old"].prefill(prompt(age))
            assert_computed(decoder.run(prompt(age), params), prompt(age))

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
