"""What stops a start, and the features of the newest vLLM that the seam has to mind."""

import base64
import re

import pytest

from kvlink_connector.links.table import CONNECTING
from rig import calls, releases, seam_calls
from rig.engines import HostError, assert_computed, assert_loaded, load
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

pytestmark = newest_only
RECOMPUTE = {"policy": "recompute"}
UNTESTED = {"kvlink_untested_vllm": True}
OLDEST, *_, NEWEST = releases.tested()
RANGE = re.escape(f"{OLDEST[:-2]} to {NEWEST[:-2]}") + r"\b"
PATCHED = f"{NEWEST[:-2]}.7"
NIXL_WORKER = (
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker:NixlPullConnectorWorker"
)


def test_an_untested_release_is_refused_before_the_weights_load(weightless):
    node, host = weightless.sidecar("node"), weightless.host()
    host.call(seam_calls.count_model_loads)
    for version in "0.31.0", "0.37.0", "0.37.0rc1", "0.35.1rc1.dev5+gabc", "dev":
        host.call(seam_calls.pretend_version, version)
        with pytest.raises(HostError, match=f"{re.escape(version)}.*kvlink_untested_vllm.*{RANGE}"):
            # With this option vLLM asks the connector the least while it builds its config.
            weightless.decoder(node, host=host, disable_hybrid_kv_cache_manager=True)
    assert host.call(seam_calls.count_model_loads) == 0
    host.call(seam_calls.pretend_version, f"{NEWEST}+cu130")
    weightless.decoder(node, host=host, extra=RECOMPUTE | UNTESTED)
    assert (host.call(seam_calls.count_model_loads), node.tool("doctor")) == (1, [])


def test_a_patch_release_serves_if_the_contract_holds(weightless):
    node, host = weightless.sidecar("node"), weightless.host()
    host.call(seam_calls.pretend_version, PATCHED)
    prefiller = weightless.prefiller(node, host=host)
    load(prefiller, weightless.decoder(node, host=host, extra=RECOMPUTE), 1)
    assert node.tool("doctor") == []
    host.call(seam_calls.remove, NIXL_WORKER, "_pop_done_transfers")
    with pytest.raises(HostError, match=f"cannot run on vLLM {PATCHED}.*has no _pop_done"):
        host.call(seam_calls.import_connector_again)


def test_with_the_key_an_untested_release_serves_and_doctor_says_so(weightless):
    node, host = weightless.sidecar("node"), weightless.host()
    host.call(seam_calls.pretend_version, "0.99.0")
    prefiller = weightless.prefiller(node, host=host, extra=UNTESTED)
    load(prefiller, weightless.decoder(node, host=host, extra=RECOMPUTE | UNTESTED), 1)
    causes = [finding["cause"] for finding in node.tool("doctor")]
    assert len(causes) == 2
    assert all(re.search(f"kvlink_untested_vllm.*0.99.0.*{RANGE}", cause) for cause in causes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((seam_calls.remove, NIXL_WORKER, "_pop_done_transfers"), "has no _pop_done_transfers"),
        ((seam_calls.remove, "vllm.v1.request:Request", "__init__"), "Request has no"),
        ((seam_calls.remove, "transformers:PreTrainedConfig", "to_dict"), "Config has no to_dict"),
        ((seam_calls.rename_parameters, NIXL_WORKER, "_send_heartbeats"), "takes.*renamed"),
    ],
)
def test_a_name_that_has_moved_stops_the_import(weightless, change, words):
    (host := weightless.host()).call(*change)
    with pytest.raises(HostError, match=f"cannot run on vLLM.*{words}"):
        host.call(seam_calls.import_connector_again)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((seam_calls.build_connectors_off_the_stack, "WORKER"), "without its WorkerBase"),
        ((seam_calls.build_connectors_off_the_stack, "SCHEDULER"), "without its Scheduler"),
        ((seam_calls.remove, "rig.replacing_weights:Model", "load_weights"), "no load_weights"),
        ((seam_calls.remove, "vllm.v1.engine.core:EngineCore", "add_lora"), "no add_lora"),
        ((seam_calls.derive_rank_from_a_vllm_worker,), "no reset_weights"),
    ],
)
def test_a_hook_whose_target_is_missing_stops_the_start(weightless, change, words):
    (host := weightless.host()).call(*change)
    with pytest.raises(HostError, match=f"cannot run on vLLM.*{words}"):
        weightless.decoder(weightless.sidecar("node"), host=host)


def test_process_checkpoints_are_refused_by_name(weightless):
    node, host = weightless.sidecar("node"), weightless.host()
    host.call(calls.allow_sleep_mode)
    with pytest.raises(HostError, match=r"process checkpoints.*--checkpoint-prepare-on-startup"):
        weightless.decoder(
            node, host=host, enable_sleep_mode=True, checkpoint_prepare_on_startup=True
        )
    assert not host.call(seam_calls.supports_checkpoint, weightless.decoder(node, host=host).name)


def test_vllms_checksums_pass_good_loads_and_fail_bad_ones(weightless, nodes):
    kind = "rig.checksums:Engine"
    prefiller = weightless.prefiller(nodes[0], kind=kind)
    decoder = weightless.decoder(nodes[1], kind=kind, faulty=True, extra=RECOMPUTE)
    assert base64.b64decode(load(prefiller, decoder, 1)["kv_checksums"])

    decoder.faults.on("wrong-block")  # The fence cannot see this.
    assert_computed(decoder.run(prompt(2), prefiller.prefill(prompt(2))), prompt(2))
    assert "KV checksum mismatch" in weightless.engine_log
    params = prefiller.prefill(prompt(3), image="cat")
    result = decoder.run(prompt(3), params, absent_image="cat")
    assert (result["finish"], result["computed_tokens"]) == ("error", 0)
    wait_equal(lambda: nodes[1].metric("kvlink_reads_total", result="failed"), 2)
    wait_equal(lambda: (prefiller.used_blocks(), decoder.used_blocks()), (0, 0))


def test_no_link_loads_while_the_worker_captures_graphs(weightless, nodes):
    decoder = weightless.decoder(nodes[1])
    decoder.host.call(calls.watch_loads)
    decoder.host.call(seam_calls.begin_capture, decoder.name)
    prefiller = weightless.prefiller(nodes[0])  # It has waited for that link, in vain.
    assert decoder.host.call(seam_calls.link_states, decoder.name) == [CONNECTING]
    assert decoder.host.call(calls.loads) == []
    decoder.host.call(seam_calls.end_capture)
    wait_equal(nodes[1].links, [("D", "P", "ready")])
    load(prefiller, decoder, 1)


def test_a_busy_decoder_starts_its_loads_after_the_launch_and_polls_meanwhile(weightless, nodes):
    prefiller, decoder = weightless.prefiller(nodes[0]), weightless.decoder(nodes[1], faulty=True)
    params = prefiller.prefill(prompt(1))
    decoder.host.call(seam_calls.watch_steps, decoder.name)
    decoder.faults.on("hold-reads")
    decoder.pause()
    decoder.send(prompt(2, 8), None, max_tokens=2000)
    request = decoder.send(prompt(1), params)
    decoder.step()
    decoder.step()
    first, second = decoder.host.call(seam_calls.steps)
    assert first == ["finish_forward", "start_load_kv", "get_transfer_results"]
    # Only now is the first step's output awaited.
    assert second[:5] == [*first, "get_transfer_results", "forward"]
    decoder.faults.off("hold-reads")
    decoder.pause(False)
    assert_loaded(decoder.wait(request), prompt(1))


def test_weights_that_only_the_worker_finds_to_differ_get_their_own_remedy(weightless, nodes):
    decoder = weightless.decoder(nodes[1])
    decoder.host.call(seam_calls.change_weights_unannounced, decoder.name)
    weightless.prefiller(nodes[0], "probe")
    assert "weights differ" in wait_for(lambda: nodes[1].faults().get("incompatible"))
    assert not {"nixl", "load"} & nodes[1].faults().keys()
