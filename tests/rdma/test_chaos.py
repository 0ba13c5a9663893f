from rig.chaos import Chaos
from rig.soft_roce import VERBS_ONLY, packets


def test_a_short_chaos_run(weightless):
    before = packets("rxe0")
    chaos = Chaos(weightless, seed=1, transports=VERBS_ONLY, concurrency=8)
    print(counts := chaos.play(1000))
    assert counts["loaded"] > 500
    assert counts["fault: engine killed"] >= 3
    assert packets("rxe0") - before > counts["loaded"]
