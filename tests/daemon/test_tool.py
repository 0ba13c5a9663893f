import subprocess

import pytest

from rig.waiting import wait_equal


def test_listings_print_as_tables_and_as_json(fleet):
    a = fleet.sidecar("a")
    b = fleet.sidecar("[red]b", join=a)
    rows = [
        {"name": "[red]b", "address": b.address, "state": "alive"},
        {"name": "a", "address": a.address, "state": "alive"},
    ]
    wait_equal(lambda: a.tool("nodes"), rows)
    assert [line.split() for line in a.run_tool("nodes").stdout.splitlines()] == [
        ["NAME", "ADDRESS", "STATE"],
        *([*row.values()] for row in rows),
    ]
    for listing in ("engines", "agents", "links", "leases"):
        assert a.tool(listing) == []
        assert "STATE" in a.run_tool(listing).stdout

    status = a.tool("status")
    assert status.items() >= {"node": "a", "address": a.address, "joined": True}.items()
    assert status["nodes"] == {"alive": 2, "suspect": 0, "dead": 0, "left": 0}
    assert "2 alive" in a.run_tool("status").stdout


def test_with_no_sidecar_it_names_the_socket(fleet):
    sidecar = fleet.sidecar("node")
    sidecar.process.kill()
    with pytest.raises(subprocess.CalledProcessError) as failure:
        sidecar.run_tool("links")
    (line,) = failure.value.stderr.splitlines()
    assert f"no sidecar answers at {sidecar.socket}" in line
