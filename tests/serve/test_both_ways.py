"""Two `kv_both` engines with bidirectional transfer, on real `vllm serve`."""

import pytest

from rig.connector_config import transfer_config
from rig.model import prompt
from rig.pairs import EXACT, FREED, READS, own
from rig.waiting import wait_equal

pytestmark = pytest.mark.timeout(1200)


def test_a_conversation_goes_there_and_back(fleet, tiny_model):
    node = fleet.sidecar("node")
    extra = {"bidirectional_kv_xfer": True, "kv_lease_duration": 3600}
    a, b = (
        fleet.serve(
            *(name, tiny_model, transfer_config(name, "kv_both", node.socket, **extra)),
            flags=(*EXACT, "--no-enable-prefix-caching"),
        )
        for name in "AB"
    )
    a.wait_healthy()
    b.wait_healthy()
    assert node.links() == [("A", "B", "ready"), ("B", "A", "ready")]

    first = b.complete(prompt(1), a.prefill(prompt(1)))
    history = [*prompt(1), *first["choices"][0]["token_ids"], *prompt(2, 50)]
    params = a.complete(history, first["kv_transfer_params"], max_tokens=1)["kv_transfer_params"]
    assert b.tokens(history, params) == own(b, history)["token_ids"]

    # All of the first turn but its last token, which no engine has computed, came back to A.
    wait_equal(lambda: (a.loaded_tokens(), b.loaded_tokens()), (311, 300 + len(history)))
    wait_equal(lambda: (node.metric(READS, result="ok"), node.metric(FREED, cause="read")), (3, 3))
    wait_equal(lambda: a.metric("vllm:kv_cache_usage_perc"), 0)
    assert node.metric("kvlink_handshakes_total", trigger="request") == 0
