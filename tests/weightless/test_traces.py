import pytest

from rig import calls
from rig.apis import otlp_receiver, trace_headers, traced
from rig.engines import BYTES_A_TOKEN, assert_computed, assert_loaded
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

GOOD, REFUSED, REPLAYED = (digit * 32 for digit in "abc")


@pytest.mark.parametrize("tracing", [True, False])
def test_a_load_is_traced_only_if_vllm_traces(weightless, nodes, tracing):
    with otlp_receiver() as (endpoint, spans):
        (host := weightless.host()).call(calls.start_tracing, endpoint)
        options = {"otlp_traces_endpoint": endpoint} if tracing else {}
        prefiller = weightless.prefiller(nodes[0])
        decoder = weightless.decoder(nodes[1], host=host, **options)
        tokens = prompt(1, 256)
        params = prefiller.prefill(tokens)
        assert_loaded(decoder.run(tokens, params, trace_headers=trace_headers(GOOD)), tokens)
        host.call(calls.flush_traces)
        if not tracing:
            assert traced(spans, GOOD) == {}
            return
        source = {"kvlink.prefiller": "P"}
        assert [*traced(spans, GOOD).items()] == [
            ("kvlink.link_wait", source),
            ("kvlink.read", source | {"kvlink.bytes": 256 * BYTES_A_TOKEN}),
            ("kvlink.fence", source),
        ]

        other = prefiller.prefill(prompt(2))
        assert_computed(
            decoder.run(prompt(3), other, trace_headers=trace_headers(REFUSED)), prompt(3)
        )
        refusal = wait_for(lambda: traced(spans, REFUSED))["kvlink.refusal"]
        assert refusal["kvlink.prefiller"] == "P"
        assert "prompt" in refusal["kvlink.error"]

        wait_equal(prefiller.used_blocks, 0)  # Its lease is given up.
        late = decoder.run(prompt(2), other, trace_headers=trace_headers(REPLAYED))
        assert late["finish"] == "error"
        fence = wait_for(lambda: traced(spans, REPLAYED).get("kvlink.fence"))
        assert fence["kvlink.error"].startswith("its lease had ended")
