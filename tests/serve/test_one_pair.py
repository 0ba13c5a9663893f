"""The least that shows KVLink at work on `vllm serve`, for `make test`."""

from rig.connector_config import transfer_config
from rig.model import prompt
from rig.waiting import wait_equal, wait_for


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
    assert decoder.tokens(tokens, params) == alone
    wait_equal(decoder.loaded_tokens, len(tokens))
    wait_equal(lambda: node.metric("kvlink_lease_releases_total", cause="read"), 1)
    assert node.metric("kvlink_handshakes_total", trigger="request") == 0

    seen = decoder.post("completions", prompt=tokens, max_tokens=1, kv_transfer_params=params)["id"]
    (replay,) = wait_for(lambda: node.tool("loads", seen))
    assert (replay["decoder"], replay["prefiller"], replay["result"]) == ("D", "P", "stale")
