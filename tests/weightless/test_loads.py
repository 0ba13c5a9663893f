"""`kvlink loads` names each load that did not go well, with its pair and cause, on any node."""

import re
import time

from kvlink_proto.loads import SLOW_SECONDS
from rig.engines import assert_computed, assert_loaded, load
from rig.marks import newest_only
from rig.model import prompt
from rig.waiting import wait_equal, wait_for

pytestmark = newest_only


def test_each_kind_of_bad_load_is_listed_with_its_cause_and_a_good_one_is_not(weightless, nodes):
    node_p, node_d = nodes
    prefiller = weightless.prefiller(node_p)
    decoder = weightless.decoder(node_d, tp=2, faulty=True, extra={"policy": "recompute"})

    def named(word):
        return {"request_id": f"cmpl-{word}-0-8f3a21bc"}

    params = load(prefiller, decoder, 1)
    for word in "replayed", "again", "and-again":
        decoder.run(prompt(1), params, **named(word))
    wait_for(lambda: node_d.metric("kvlink_reads_total", result="stale") == 3)
    advice = node_d.run_tool("doctor", check=False).stdout
    assert ("were sent again" in advice, "kvlink loads" in advice) == (True, True)

    params = prefiller.prefill(prompt(2))
    assert_computed(decoder.run(prompt(3), params, **named("refused")), prompt(3))

    decoder.faults.on("fail-reads", "tp1")
    failed = decoder.run(prompt(4), prefiller.prefill(prompt(4)), **named("failed"))
    assert_computed(failed, prompt(4))
    decoder.faults.off("fail-reads")

    decoder.faults.on("hold-reads", "tp1")
    slow = decoder.send(prompt(5), prefiller.prefill(prompt(5)), **named("slow"))
    wait_for(decoder.reads_in_flight)
    time.sleep(SLOW_SECONDS)
    decoder.faults.off("hold-reads")
    assert_loaded(decoder.wait(slow), prompt(5))

    wait_equal(prefiller.used_blocks, 0)
    assert_computed(decoder.run(prompt(2), params, **named("late")), prompt(2))

    expected = {
        "replayed": ("stale", "were sent again"),
        "again": ("stale", "were sent again"),
        "and-again": ("stale", "were sent again"),
        "refused": ("refused", "prompt"),
        "failed": ("failed", "READ failed"),
        "slow": ("slow", r" s for .* MB: .* s waiting for the link, [1-9][0-9.]+ s reading"),
        "late": ("stale", "its lease had ended"),
    }
    wait_for(lambda: any("late" in row["request_id"] for row in node_d.rows("loads")))
    listed = {row["request_id"]: row for row in node_p.tool("loads", "--all")}
    for word, (result, cause) in expected.items():
        row = listed.pop(named(word)["request_id"])
        assert (row["decoder"], row["prefiller"], row["result"]) == ("D", "P", result)
        assert re.search(cause, row["cause"]), row
    assert {row["result"] for row in listed.values()} <= {"slow"}  # On a machine that is busy.
    assert [row["result"] for row in node_p.tool("loads", "cmpl-failed")] == ["failed"]
