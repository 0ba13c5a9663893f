import re
import signal
import sys

import psutil
import pytest

from rig.processes import ROOT, Process, clean_environment
from rig.waiting import wait_for

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def demo(fleet):
    env = clean_environment(TMPDIR=str(fleet.folder), PYTHONUNBUFFERED="1")
    # A shell starts a background job, and so perhaps these tests, with SIGINT ignored.
    command = ["env", "--default-signal=INT", sys.executable, ROOT / "scripts/demo.py"]
    demo = Process(command, fleet.folder / "demo.log", env)
    yield demo
    demo.stop()


def test_the_demo_sends_a_prompt_across_shares_a_prefix_and_drains_under_load(demo):
    assert demo.popen.wait() == 0, demo.log
    assert re.search(r"decoder +prefiller +ready", demo.log)
    assert re.search(r"Answer: .*Paris", demo.log)
    assert re.search(r"\n([1-9]\d*) of \1 prompt tokens came by NIXL", demo.log)
    assert re.search(r"kvlink_handshakes_total result=ok trigger=preconnect +2\n", demo.log)
    first, second = re.findall(r"first token in +[\d.]+ s, computed (\d+) of", demo.log)
    assert int(second) < int(first) / 4
    assert re.search(r"prefiller is drained\n.*\n0 of [1-9]\d* requests failed", demo.log, re.S)


def test_ctrl_c_leaves_nothing_behind(demo, fleet):
    def children():
        return psutil.Process(demo.pid).children(recursive=True)

    wait_for(lambda: len(children()) >= 9, "three sidecars, and three engines with their parents")
    started = children()
    demo.signal(signal.SIGINT)
    assert demo.popen.wait(60) == 130
    assert psutil.wait_procs(started, timeout=60)[1] == []
    assert list(fleet.folder.glob("kvlink-demo-*")) == []
