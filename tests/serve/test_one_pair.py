"""The least that shows KVLink at work on `vllm serve`, for `make test`."""

import time

from rig.connector_config import transfer_config
from rig.model import prompt
from rig.waiting import wait_equal, wait_for


def assert_rests(engine):
    """Its core sleeps at each step, and vLLM's own pace would be hundreds a second."""
    core, started = engine.processes()[1], time.monotonic()
    before = core.num_ctx_switches().voluntary
    wait_for(lambda: core.num_ctx_switches().voluntary > before + 100)
    assert time.monotonic() - started > 0.5


def test_kv_crosses_and_gives_the_text_that_one_engine_gives(fleet, tiny_model):
    node = fleet.sidecar("node")
    prefiller, decoder = (
        fleet.serve(name, tiny_model, transfer_config(name, role, node.socket))
        for name, role in (("P", "kv_producer"), ("D", "kv_consumer"))
    )
    for engine in prefiller, decoder:
        engine.wait_healthy()
    tokens = prompt(1)
    alone = prefiller.tokens(tokens)
    params = prefiller.prefill(tokens)
    assert_rests(prefiller)
    assert decoder.tokens(tokens, params) == alone
    wait_equal(decoder.loaded_tokens, len(tokens))
    wait_equal(lambda: node.metric("kvlink_lease_releases_total", cause="read"), 1)
    assert node.metric("kvlink_handshakes_total", trigger="request") == 0

    seen = decoder.post("completions", prompt=tokens, max_tokens=1, kv_transfer_params=params)["id"]
    (replay,) = wait_for(lambda: node.tool("loads", seen))
    assert (replay["decoder"], replay["prefiller"], replay["result"]) == ("D", "P", "stale")
