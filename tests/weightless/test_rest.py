"""When an engine rests between steps. tests/serve/test_one_pair.py has it in vLLM's own loop."""

import pytest

from rig.connector_config import PREFILL, push_legs
from rig.engines import assert_loaded
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

LOOPING = "rig.looping:Engine"
LONGEST_REST = 0.1  # As the docs have it.


@pytest.fixture
def node(weightless):
    return weightless.sidecar("node")


def come_to_rest(engine):
    """From then on it steps only when told to."""
    engine.pause(False)
    wait_equal(engine.next_rest, LONGEST_REST)
    engine.pause()


@pytest.mark.parametrize("steps", [1, 2], ids=["sync", "async"])
def test_an_engine_that_only_holds_leases_rests_until_an_input_comes(weightless, node, steps):
    prefiller = weightless.prefiller(node, kind=LOOPING, async_scheduling=steps > 1)
    assert prefiller.next_rest() == 0  # vLLM itself waits then.
    for seed in range(40):
        prefiller.prefill(prompt(seed, 40))
    come_to_rest(prefiller)
    assert prefiller.next_rest(engines=2) == 0
    assert prefiller.steps_until_taken("ADD") == 0
    assert prefiller.steps_until_taken("UTILITY") == steps


def test_it_never_rests_while_something_waits_for_a_step(weightless, node):
    engine = weightless.engine("both", "kv_both", node, kind=LOOPING)
    other = weightless.prefiller(node)
    engine.prefill(prompt("held"))

    come_to_rest(engine)
    engine.send(prompt("new"), PREFILL)
    assert engine.next_rest() == 0
    assert engine.step()
    assert engine.next_rest() == 0  # The workers have yet to hear of its lease.

    come_to_rest(engine)
    loading = engine.send(tokens := prompt("loaded"), other.prefill(tokens))
    while not engine.result(loading):
        assert engine.next_rest() == 0
        engine.step()
    assert_loaded(engine.result(loading), tokens)

    for mode in "wait", "keep":
        come_to_rest(engine)
        engine.set_paused(mode)
        assert engine.next_rest() == 0
        engine.set_paused(None)

    come_to_rest(engine)
    engine.request_shutdown()
    assert engine.next_rest() == 0


def test_it_does_not_rest_on_the_answer_to_a_list(weightless, node):
    prefiller = weightless.prefiller(node, kind=LOOPING)
    prefiller.pause()
    prefiller.await_more_prompts()
    ids = ["cmpl-list-0", "cmpl-list-1"]
    for each in ids:
        prefiller.send(prompt(each), PREFILL, each, external_req_id=each)
    for _ in range(3):
        prefiller.step()
    assert [bool(prefiller.result(each)) for each in ids] == [False, True]
    assert prefiller.next_rest() == 0


def test_it_does_not_rest_on_news_for_its_readers(weightless, node):
    push = {"transfer_mode": "push"}
    prefiller = weightless.prefiller(node, kind=LOOPING, extra=push)
    decoder = weightless.decoder(node, extra=push)
    prefiller.prefill(prompt("held"))
    to_prefiller, to_decoder = push_legs("transfer")
    prefiller.run(tokens := prompt("read"), to_prefiller)
    come_to_rest(prefiller)
    held = prefiller.used_blocks()
    assert_loaded(decoder.run(tokens, to_decoder), tokens)
    wait_for(lambda: prefiller.step() or prefiller.used_blocks() < held)
    assert prefiller.next_rest() == 0  # Its posting is still up.
    prefiller.step()
    assert prefiller.next_rest() == LONGEST_REST
