"""The results, as JSON, as lines of a Markdown table, and as a chart."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from versus.rows import GEOMEAN

HEADER = (
    "| Measure | Where | KVLink | Peer | Ratio | Target | Also |\n|---|---|---|---|---|---|---|"
)


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        **{name: version(name) for name in ("nixl", "grpcio")},
    }


def write_json(path, results):
    path.write_text(json.dumps({"machine": machine(), **results}, indent=1, ensure_ascii=False))


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ratio(found):
    if found["ratio"] is None:
        return ""
    interval = " ({:.3g} to {:.3g})".format(*found["interval"]) if found["interval"] else ""
    return f"{found['ratio']:.3g}{interval}"


def line(row):
    def shown(summary):
        return figure(summary[row["statistic"]])

    verdict = "met" if row["met"] else "**missed**"
    also = [f"{name}: {shown(summary)}" for name, summary in row["also"].items()]
    if "control" in row:
        also.append(f"stock against stock: {ratio(row['control'])}")
    cells = [
        _title(row),
        _where(row),
        f"{shown(row['kvlink'])} {row['unit']}",
        f"{row['peer']['name']}: {shown(row['peer'])}",
        ratio(row),
        f"{row['target']}: {verdict}{', within noise' if row['within_noise'] else ''}",
        "; ".join(also),
    ]
    return f"| {' | '.join(cells)} |"


def write_chart(path, rows):
    """Each time that has stock as its peer, on loopback."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["unit"] == "ms" and _stock(row) and not row["delayed"]]
    releases = list(dict.fromkeys(row["vllm"] for row in rows))
    if not releases:
        return
    chart = Figure(figsize=(4 + 3.5 * len(releases), 1 + 0.45 * len(rows) / len(releases)))
    panels = chart.subplots(1, len(releases), sharex=True, sharey=True, squeeze=False)[0]
    for panel, release in zip(panels, releases, strict=True):
        _draw(panel, [row for row in rows if row["vllm"] == release])
        panel.set_title(f"vLLM {release}", fontsize=10)
    panels[0].invert_yaxis()
    chart.legend(*panels[0].get_legend_handles_labels(), loc="lower left", ncols=2, frameon=False)
    chart.set_layout_engine("tight")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        chart.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw(panel, rows):
    arms = ("KVLink", "#0072b2", -0.2, lambda row: row["kvlink"]), ("stock", "#aaaaaa", 0.2, _stock)
    for name, colour, shift, pick in arms:
        values = [pick(row)[row["statistic"]] for row in rows]
        bars = panel.barh(
            [n + shift for n in range(len(rows))], values, 0.4, color=colour, label=name
        )
        panel.bar_label(bars, [figure(value) for value in values], padding=2, fontsize=8)
    labels = [", ".join(filter(None, [_title(row), row["case"]])) for row in rows]
    panel.set_yticks(range(len(rows)), labels, fontsize=9)
    panel.set(xscale="log", xlabel="ms (log scale; shorter is better)", xlim=(1, 1e5))
    panel.spines[["top", "right"]].set_visible(False)


def _stock(row):
    peers = {row["peer"]["name"]: row["peer"], **row["also"]}
    return next((summary for name, summary in peers.items() if name.startswith("stock")), None)


def _title(row):
    typical = row["statistic"] in ("median", GEOMEAN)
    return row["measure"] + ("" if typical else f" ({row['statistic']})")


def _where(row):
    return ", ".join(filter(None, [row["vllm"], row["case"], row["delayed"] and "delayed"]))
