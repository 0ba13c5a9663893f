"""`make bench` at toy size. Its trials check that KV moved; nothing here looks at a time."""

import json
from xml.etree import ElementTree

from rig.engines import RELEASES
from versus import __main__ as versus
from versus import delay, push, report, warm
from versus.sizes import TOY


def test_every_trial_runs_and_is_reported(fork_servers, tmp_path):
    rows = list(versus.measure(TOY, [fork_servers(RELEASES[-1])], delayed=False))
    versus.write(tmp_path, TOY, rows)

    assert json.loads((tmp_path / "versus.json").read_text())["rows"] == rows
    assert len(rows) == 33
    assert {report.line(row).count("|") for row in rows} == {report.HEADER.count("|") // 2}
    assert (
        "First request on a pair, scattered"
        in ElementTree.parse(tmp_path / "versus.svg").getroot().itertext()
    )


def test_kv_crosses_the_delayed_link(fork_servers, tmp_path):
    with delay.delayed_link(tmp_path) as places:
        bench = versus.Bench(TOY, fork_servers(RELEASES[-1]), places)
        rows = list(bench.run([warm.warm]))
    assert min(bench.round_trips) >= 2 * delay.ONE_WAY  # No load can make the wire faster.
    assert [row["delayed"] for row in rows] == [True] * 4


def test_both_legs_at_once_cross_the_shaped_link_with_either_connector(fork_servers, tmp_path):
    with delay.delayed_link(tmp_path, push.BYTES_PER_SECOND) as places:
        rows = list(versus.Bench(TOY, fork_servers(RELEASES[-1]), places).run([push.push]))
    # No load can make a prefill or the wire faster.
    assert [row["kvlink"]["worst"] >= 2e3 * push.STEP for row in rows] == [True] * 2
