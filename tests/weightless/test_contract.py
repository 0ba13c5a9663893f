"""What KVLink assumes of vLLM, on every official release. One test each, to import it only once."""

import pytest

from rig import calls, layouts, seam_calls
from rig.checkpoints import write_checkpoint
from rig.connector_config import push_legs
from rig.engines import OFFICIAL, HostError, assert_computed, assert_loaded
from rig.fleet import Fleet
from rig.model import prompt
from rig.processes import free_port
from rig.waiting import wait_equal


@pytest.mark.parametrize("version", OFFICIAL)
def test_every_hook_of_the_seam_does_its_job(fork_servers, version):
    with Fleet(fork_servers(version)) as fleet:
        assert fleet.host().call(calls.vllm_version) == version
        assert fleet.host().call(seam_calls.breaches) == []
        assert fleet.host().call(seam_calls.outdated_dependencies) == []
        node = fleet.sidecar("node")
        shared = {"kv_lease_duration": 6, "kvlink_stock_peers": True}
        prefiller = fleet.prefiller(node, tp=2, extra=shared, side_channel=free_port())
        decoder = fleet.decoder(node, extra=shared | {"policy": "recompute"})

        def count(metric, expected, **labels):
            wait_equal(lambda: node.metric(f"kvlink_{metric}_total", **labels), expected)

        # The digest covers the tokens held and no others, also those that were generated.
        assert decoder.host.call(calls.digested_tokens, [5, 6, 7], [], 2) == [5, 6]
        assert decoder.host.call(calls.digested_tokens, [5, 6, 7], [8, 9], 4) == [5, 6, 7, 8]

        # A link made ahead serves the first request as it is, and the lease ends once.
        decoder.host.call(calls.watch_loads)
        assert_loaded(decoder.run(prompt(1), prefiller.prefill(prompt(1))), prompt(1))
        assert decoder.host.call(calls.loads) == []
        count("lease_releases", 1, cause="read")

        # Renewals keep a queued request's lease, while an unclaimed one expires and is fenced off.
        decoder.hold_back("queued")
        decoder.send(prompt(2), prefiller.prefill(prompt(2)), request_id="queued")
        late = prefiller.prefill(prompt(3))
        count("lease_releases", 1, cause="expired")
        decoder.hold_back(None)
        assert_loaded(decoder.wait("queued"), prompt(2))
        assert_computed(decoder.run(prompt(3), late), prompt(3))
        count("reads", 1, result="stale")

        # A push request is out of vLLM's queue until its prefill has begun, and can end there.
        pushing = {"extra": {"transfer_mode": "push"}, "host": fleet.host()}
        asked, asker = (
            fleet.prefiller(node, "asked", **pushing),
            fleet.decoder(node, "asks", **pushing),
        )
        to_prefiller, to_decoder = push_legs("transfer", remote_engine_id="asked")
        aborted, request = (asker.send(prompt(seed), to_decoder) for seed in (4, 5))
        wait_equal(asker.queued, (2, 0))
        asker.abort(aborted)
        asked.send(prompt(5), to_prefiller)
        assert_loaded(asker.wait(request), prompt(5))
        wait_equal(lambda: (asker.queued(), asked.used_blocks()), ((0, 0), 0))
        pushing["host"].kill()

        # Only releases that join a block's layers keep them together.
        packed = fleet.prefiller(node, "packed")
        assert (packed.host.call(layouts.layout_of, packed.name) == "BLHNC") == (version >= "0.36")
        assert_loaded(decoder.run(prompt(9), packed.prefill(prompt(9))), prompt(9))
        packed.host.kill()

        # Both halves of the stock side channel.
        stock = fleet.stock("stock", "kv_both")
        assert_loaded(stock.run(prompt(4), prefiller.prefill(prompt(4))), prompt(4))
        assert_loaded(decoder.run(prompt(5), stock.prefill(prompt(5))), prompt(5))
        count("unfenced_reads", 2)
        wait_equal(lambda: (prefiller.used_blocks(), stock.used_blocks()), (0, 0))

        # A prompt without its media is never computed: not after a refusal, after a failed load,
        # or where vLLM skips the load.
        params = prefiller.prefill(prompt(7), image="cat")
        forged = params | {"kvlink": params["kvlink"] | {"seal": "0" * 64}}
        for given, logprobs in (params | {"tp_size": 3}, None), (forged, None), (params, 1):
            result = decoder.run(prompt(7), given, absent_image="cat", prompt_logprobs=logprobs)
            assert (result["finish"], result["computed_tokens"]) == ("error", 0)
        count("reads", 2, result="stale")

        # The engine core's calls reach the connector.
        prefiller.reload(write_checkpoint(fleet.folder / "new", "B"))
        wait_equal(lambda: ("D", "P", "incompatible") in node.links(), True)
        decoder.reload(fleet.folder / "new", forget_own_kv=True)
        assert_loaded(decoder.run(prompt(8), prefiller.prefill(prompt(8))), prompt(8))

        # Unloading leaves nothing in vLLM's tables.
        prefiller.host.kill()
        stock.host.kill()
        wait_equal(lambda: (decoder.remote_agents(), decoder.remote_engines()), (0, 0))

        if version < "0.35":
            with pytest.raises(HostError, match="cannot read KV from an engine with pipeline"):
                fleet.prefiller(node, pp=2)
        if version >= "0.33":
            stages = 1 if version < "0.35" else 2
            sleeper = fleet.prefiller(node, model_dir=fleet.folder / "new", pp=stages)
            sleeper.sleep()
            wait_equal(decoder.remote_agents, 0)
            sleeper.wake_up()
            assert_loaded(decoder.run(prompt(6), sleeper.prefill(prompt(6))), prompt(6))
            wait_equal(sleeper.used_blocks, 0)
