"""A decoder that gets the expanded prompt, and not its image."""

import json

import pytest

from rig import calls
from rig.engines import EVERY_RELEASE, assert_computed, assert_loaded
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal

RECOMPUTE = {"policy": "recompute"}


def assert_error(result):
    assert (result["finish"], result["wrong_bytes"]) == ("error", 0)


@pytest.mark.parametrize("release", EVERY_RELEASE)
def test_it_loads_and_never_computes_the_placeholders(weightless, nodes):
    node_p, node_d = nodes
    prefiller, host = weightless.prefiller(node_p), weightless.host()
    decoders = [
        weightless.decoder(node_d, policy, host=host, extra={"policy": policy})
        for policy in ("fail", "recompute")
    ]
    for decoder, other in zip(decoders, decoders[::-1], strict=True):
        for image in ("cat", "dog"):  # The same tokens, so vLLM's prefix cache would mix them up.
            params = prefiller.prefill(prompt(1), image=image)
            assert_loaded(decoder.run(prompt(1), params, absent_image=image), prompt(1))
        wait_equal(prefiller.used_blocks, 0)
        assert_error(other.run(prompt(1), params, absent_image=image))  # A failed load.

        params = prefiller.prefill(prompt(1), image="cat")
        no_media = {key: value for key, value in params["kvlink"].items() if key != "media_digest"}
        for change in ({"remote_block_ids": [[1]]}, {"kvlink": no_media}, {"tp_size": "many"}):
            assert_error(decoder.run(prompt(1), params | change, absent_image="cat"))
        assert_computed(decoder.run(prompt(1), params, image="bird"), prompt(1))
    wait_equal(lambda: [engine.used_blocks() for engine in (prefiller, *decoders)], [0] * 3)


@pytest.mark.parametrize("release", EVERY_RELEASE)
def test_stand_in_embeddings_are_loaded_over_and_never_computed(weightless, nodes):
    """As Dynamo gives its decoders for Qwen-VL."""
    prefiller = weightless.prefiller(nodes[0])
    decoder = weightless.decoder(nodes[1], extra=RECOMPUTE)

    def decode(params, meant, identifier="zeros", form="image_embeds"):
        return decoder.run(prompt(1), params, absent_image=meant, image=identifier, form=form)

    for image in ("cat", "dog"):  # One stand-in for both, which the prefix cache must not go by.
        assert_loaded(decode(prefiller.prefill(prompt(1), image=image), image), prompt(1))
    for identifier in ("zeros", "cat"):
        params = prefiller.prefill(prompt(1), image="cat")
        no_key = {key: value for key, value in params.items() if key != "kvlink"}
        stale = params | {"kvlink": params["kvlink"] | {"seal": "0" * 64}}
        for spoiled in (no_key, stale):
            assert_error(decode(spoiled, "cat", identifier))

    # Embeddings that the prefiller had too are real.
    real = {"image": "bird", "form": "image_embeds"}
    params = prefiller.prefill(prompt(1), **real)
    params["kvlink"]["seal"] = "0" * 64
    assert_computed(decoder.run(prompt(1), params, **real), prompt(1))
    wait_equal(decoder.used_blocks, 0)


@newest_only
def test_whatever_else_would_make_it_compute_them_ends_in_an_error(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, extra=RECOMPUTE, enable_prefix_caching=False)

    ends_in_the_image = prompt(1, 9)  # vLLM computes the last token again.
    params = prefiller.prefill(ends_in_the_image, image="cat")
    assert_error(decoder.run(ends_in_the_image, params, absent_image="cat"))

    params = prefiller.prefill(prompt(2), image="cat")
    request = decoder.send(prompt(2), params, absent_image="cat", max_tokens=1700)
    wait_equal(lambda: decoder.host.call(calls.preempt_if_running, decoder.name), True)
    assert_error(decoder.wait(request))
    wait_equal(lambda: (prefiller.used_blocks(), decoder.used_blocks()), (0, 0))


@pytest.mark.parametrize("sidecar", ["up", "down"])
def test_each_sibling_loads_and_the_lease_ends_once(weightless, nodes, sidecar):
    node_p, node_d = nodes
    prefiller, decoder = weightless.prefiller(node_p), weightless.decoder(node_d, tp=2)
    if sidecar == "down":
        node_p.process.kill()
    tokens = prompt(1, 20)  # Less than a block, so the prefix cache is of no help.
    params = prefiller.prefill(tokens, image="cat")
    decoder.pause()
    siblings = [decoder.send(tokens, params, absent_image="cat") for _ in range(3)]
    decoder.pause(False)
    for request in siblings:
        assert_loaded(decoder.wait(request), tokens)
    wait_equal(prefiller.used_blocks, 0)
    if sidecar == "up":
        wait_equal(lambda: node_p.metric("kvlink_lease_releases_total", cause="read"), 1)


@newest_only
def test_the_position_delta_reaches_the_workers_only_as_the_prefiller_gave_it(weightless, nodes):
    prefiller, decoder = weightless.prefiller(nodes[0]), weightless.decoder(nodes[1])
    prefiller.host.call(calls.report_position_delta, -5)
    decoder.host.call(calls.watch_position_deltas)
    params = prefiller.prefill(prompt(1), image="cat")
    routed = json.loads(json.dumps(params), parse_int=float)
    assert_loaded(decoder.run(prompt(1), routed, absent_image="cat"), prompt(1))
    for delta in (-4, None):
        params = prefiller.prefill(prompt(1), image="cat") | {"mrope_position_delta": delta}
        assert_error(decoder.run(prompt(1), params, absent_image="cat"))
    assert_loaded(decoder.run(prompt(2), prefiller.prefill(prompt(2))), prompt(2))
    assert decoder.host.call(calls.position_deltas) == [-5, None]


@newest_only
def test_a_later_turn_goes_back_from_a_decoder_that_never_had_the_image(weightless, nodes):
    both_ways = {"bidirectional_kv_xfer": True}
    prefiller = weightless.prefiller(nodes[0], extra=both_ways, enable_prefix_caching=False)
    decoder = weightless.decoder(nodes[1], extra=both_ways)
    history = [*prompt(1), *[1000] * 40, *prompt("more", 50)]
    for image, computed in (("cat", 51), ("dog", len(history))):
        params = prefiller.prefill(prompt(1), image="cat")
        turn = decoder.run(prompt(1), params, absent_image="cat", max_tokens=40)
        result = prefiller.run(history, turn["params"], image=image)
        assert (result["computed_tokens"], result["wrong_bytes"]) == (computed, 0)
