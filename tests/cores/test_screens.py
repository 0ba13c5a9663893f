import pytest
from rich.console import Console

from kvlink_sidecar.cli import grid, render, status


def lines(drawn, width):
    with (console := Console(width=width, color_system=None)).capture() as captured:
        console.print(drawn)
    return [line.rstrip() for line in captured.get().splitlines()]


def link(decoder, prefiller, state="ready"):
    pair = {"decoder": f"decoder-{decoder:02}", "prefiller": f"{'long-' * 9}{prefiller:02}"}
    return pair | {
        "state": state,
        "reason": "why " * 50,
        "probe_seconds": 0.001,
        "transport": "tcp",
    }


@pytest.mark.parametrize(("width", "bands"), [(80, 2), (130, 1), (10_000, 1)])
def test_a_hundred_by_a_hundred_keeps_a_line_for_each_decoder(width, bands):
    links = [
        link(d, p, "stalled" if (d, p) == (42, 17) else "ready")
        for d in range(100)
        for p in range(100)
    ]
    drawn = lines(grid.draw(links, [], width), width)
    rows = [line for line in drawn if line.startswith("decoder-") and ".." in line]
    assert len(rows) == 100 * bands
    assert "".join(rows).count(".") == 9999
    header = drawn[0]
    assert rows[42].index("S") == header.index("10") + 7
    assert " 17 long-long~ng-long-17" in "\n".join(drawn)
    assert drawn[-1] == "links: 9999 ready, 1 stalled"


def test_the_status_of_a_crowded_node_fits_one_screen(monkeypatch):
    monkeypatch.setattr(render, "console", lambda: Console(width=80))
    about = dict.fromkeys(["node", "cluster", "version", "address", "metrics_address"], "x")
    listings = "nodes", "engines", "agents", "links", "leases", "reads", "releases"
    about |= {name: {"ready": 1000} for name in listings} | {"joined": True, "tls": True}
    engine = {"role": "kv_consumer", "state": "ready", "model": "m" * 200}
    engines = [engine | {"engine_id": f"decoder-{number:02}"} for number in range(16)]
    drawn = lines(status.draw(about, engines, [link(0, p, "failed") for p in range(64)]), 80)
    assert len(drawn) <= 24
    assert drawn[12].split()[:6] == ["decoder-00", "kv_consumer", "ready", "0", "of", "64"]
