"""Under async scheduling, a step may still be writing when the next one is scheduled."""

from rig.connector_config import PREFILL
from rig.marks import both_ends
from rig.model import prompt
from rig.turns import BOTH_WAYS
from rig.waiting import wait_equal


def test_a_steps_kv_and_result_come_only_after_the_next_steps_launch(weightless):
    prefiller = weightless.prefiller(weightless.sidecar("node"))
    prefiller.pause()
    painted = prefiller.paint_free_blocks()
    request = prefiller.send(prompt(1), PREFILL)
    assert prefiller.step()
    assert (prefiller.still_painted(painted), prefiller.result(request)) == (True, None)
    prefiller.step()
    assert not prefiller.still_painted(painted)
    assert prefiller.result(request)["params"]


@both_ends
def test_a_prefiller_that_loads_reuses_no_block_that_a_step_in_flight_will_write(weightless):
    prefiller = weightless.prefiller(weightless.sidecar("node"), extra=BOTH_WAYS)
    prefiller.pause()
    request = prefiller.send(prompt(1), None)
    assert prefiller.step()
    held = prefiller.used_blocks()
    prefiller.abort(request)
    assert prefiller.used_blocks() == held > 0
    prefiller.pause(False)
    wait_equal(prefiller.used_blocks, 0)
