import pytest
from rich.console import Console

from kvlink_sidecar.cli import engines, grid, render, status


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
        "for_prefixes": False,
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


def test_links_for_prefixes_have_a_grid_of_their_own_and_no_word_of_roles():
    shared = [link(1, 1, "failed") | {"decoder": "a", "prefiller": "b", "for_prefixes": True}]
    replicas = [{"engine_id": name, "role": "replica"} for name in "ab"]
    words = [line.split() for line in lines(grid.draw(shared, replicas, 100), 100)]
    assert words[:3] == [
        ["READER", "\\", "HOLDER", "a", "b"],
        ["a", "-", "failed"],
        ["b", "-", "-"],
    ]
    assert ["READER", "HOLDER", "STATE", "REASON"] in words
    both = lines(grid.draw([link(0, 0), *shared], replicas, 100), 100)
    assert [line.split()[0] for line in both if "\\" in line] == ["DECODER", "READER"]


def test_the_status_of_a_crowded_node_fits_one_screen(monkeypatch):
    monkeypatch.setattr(render, "console", lambda: Console(width=80))
    about = dict.fromkeys(["node", "cluster", "version", "address", "metrics_address"], "x")
    listings = "nodes", "engines", "agents", "links", "leases", "reads", "releases"
    about |= {name: {"ready": 1000} for name in listings} | {"joined": True, "tls": True}
    feed = {"router": "smg", "offered": {"decode": 2, "prefill": 1}, "left_out": 3, "faults": []}
    about |= {"feeds": [feed] * 9 + [feed | {"faults": ["no answer"]}], "feed_nodes": ["x", "y"]}
    about |= {"prompt_tokens": {"cache": 500, "peer": 1200, "computed": 300}}
    engine = {"role": "kv_consumer", "state": "ready", "served_model": "m" * 200}
    here = [engine | {"engine_id": f"decoder-{number:02}"} for number in range(16)]
    drawn = lines(status.draw(about, here, [link(0, p, "failed") for p in range(64)]), 80)
    assert len(drawn) <= 24
    assert drawn[10] == "prompts   2,000 tokens: 25% cached here, 60% from peers, 15% computed"
    assert drawn[11].startswith(
        "feeds     smg: 2 decode, 1 prefill offered, 3 left out (no answer)"
    )
    assert drawn[14].split()[:6] == ["decoder-00", "kv_consumer", "ready", "0", "of", "64"]


def engine(engine_id, nodes, **more):
    shared = {"served_model": "meta-llama/Llama-3.3-70B-Instruct", "weights": f"hash:{'0' * 32}"}
    own = {"engine_id": engine_id, "role": "kv_consumer", "state": "unreachable", "nodes": nodes}
    own["http_address"] = "10.0.0.5:8000"
    return own | shared | {"pool": "default", "offered": True, "reason": ""} | more


def test_engines_fit_100_columns_and_the_names_that_people_copy_stay_whole():
    uuid, pods = "0f8fad5b-d9cb-469f-a165-70867728950e_dp10", [f"{'pod-' * 15}{n}" for n in (1, 2)]
    out = {"offered": False, "reason": "no feed is running"}
    rows = [
        engine(uuid, pods, **out),
        engine("D", ["a"]),
        engine("[red]P", ["b"], served_model="\x1b[2J", **out),
    ]
    drawn = lines(engines.draw(rows, 100), 100)
    words = [line.split() for line in drawn]
    assert ["served_model", "meta-llama/Llama-3.3-70B-Instruct"] in words
    assert ["served_model", r"\x1b[2J"] in words
    assert ["D", "decode", "unreachable", "a", "10.0.0.5:8000", "yes"] in words
    assert ["[red]P", "decode", "unreachable", "b", "10.0.0.5:8000", "no", "(1)"] in words
    assert [uuid, "decode", "unreachable"] in [line[:3] for line in words]
    assert drawn[-2:] == ["", "(1) no feed is running"]


def test_engines_with_names_wider_than_the_screen_lose_no_character():
    row = engine("§" * 300, ["¶" * 253] * 3, served_model="µ" * 300)
    drawn = "".join(lines(engines.draw([row], 100), 100))
    assert [drawn.count(mark) for mark in "§¶µ"] == [300, 759, 300]
    assert "unreachable" in drawn
