"""`make bench-gpu` on the CPU, at toy size. Its trials check that KV moved, and what it says."""

import json

from click.testing import CliRunner

import on_gpu


def test_every_row_is_measured(tmp_path):
    result = CliRunner().invoke(on_gpu.main, ["--toy", "--out", tmp_path], catch_exceptions=False)
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert len(rows) == len(result.stdout.splitlines()) - 2 == 7
    assert all(row["ratio"] > 0 for row in rows)
