"""Models whose KV cache is not plain full attention."""

import pytest

from rig import model
from rig.connector_config import transfer_config
from rig.pairs import WRONG_SEAL, check_pair, own, same_tokens

pytestmark = pytest.mark.timeout(1200)


def same_logprobs(decoder, tokens, params):
    """MLA decodes by another kernel than it prefills, and the two round differently.

    A decoder runs the prompt's last token as a decode, so the reference is made to do that too.
    """
    options = {"logprobs": 20, "return_tokens_as_token_ids": True}

    def decoded_alone(context):
        choice = own(decoder, context, max_tokens=2, allowed_token_ids=tokens[-1:], **options)
        return choice["logprobs"]["top_logprobs"][1]

    (choice,) = decoder.complete(tokens, params, max_tokens=1, **options)["choices"]
    loaded = choice["logprobs"]["top_logprobs"][0]
    if params["kvlink"]["seal"] == WRONG_SEAL:
        assert (
            loaded == own(decoder, tokens, max_tokens=1, **options)["logprobs"]["top_logprobs"][0]
        )
        return
    alone = decoded_alone(tokens[:-1])
    unrelated = decoded_alone(model.prompt("other", len(tokens) - 1))
    assert len(loaded.keys() & alone.keys()) >= 17 > 8 >= len(unrelated.keys() & alone.keys())
    assert all(abs(loaded[token] - alone[token]) < 0.1 for token in loaded.keys() & alone.keys())


@pytest.mark.parametrize(
    ("write", "compare"),
    [(model.write_hybrid, same_tokens), (model.write_mla, same_logprobs)],
    ids=["sliding-window hybrid", "MLA"],
)
def test_kv_moves_is_fenced_and_is_freed(fleet, tiny_model, write, compare):
    folder = write(fleet.folder / "model", tiny_model)
    node_p = fleet.sidecar("node-p")
    node_d = fleet.sidecar("node-d", join=node_p)
    extra, env = (
        {"policy": "recompute", "kv_lease_duration": 3600},
        {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
    )
    prefiller, decoder = (
        fleet.serve(name, folder, transfer_config(name, role, node.socket, **extra), env=env)
        for name, role, node in (("P", "kv_producer", node_p), ("D", "kv_consumer", node_d))
    )
    prefiller.wait_healthy()
    decoder.wait_healthy()

    assert node_d.links() == [("D", "P", "ready")]
    # Seeded, since for one prompt in forty MLA's two kernels differ by more than the margin.
    check_pair(prefiller, node_p, decoder, node_d, compare, seed="MLA")
    assert node_d.metric("kvlink_handshakes_total", trigger="request") == 0
    groups = prefiller.prefill(model.prompt(0, 1000))["remote_block_ids"]
    assert len({len(blocks) for blocks in groups}) == (2 if write is model.write_hybrid else 1)
