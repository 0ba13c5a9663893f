"""What an operator sees when a sidecar starts, cannot start, and stops."""

import json
import os
import socket
import subprocess
import sys

import pytest

from rig.processes import BIN, clean_environment, free_port, http
from rig.waiting import wait_equal


def attempt(folder, *flags, **variables):
    """Starts a sidecar that should refuse to, and returns its one line."""
    free = {
        "KVLINK_SOCKET": str(folder / "second.sock"),
        "KVLINK_LISTEN": "127.0.0.1:0",
        "KVLINK_METRICS_LISTEN": "127.0.0.1:0",
    }
    done = subprocess.run(
        [BIN / "kvlink-sidecar", *flags],
        env=clean_environment(**free | variables),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode != 0
    (line,) = (done.stdout + done.stderr).splitlines()
    return line


def test_a_taken_socket_or_port_is_named_and_its_owner_is_unharmed(fleet):
    first = fleet.sidecar("first")
    assert attempt(fleet.folder, "--socket", first.socket) == (
        f"kvlink-sidecar: another sidecar is serving the socket {first.socket}"
    )
    for flag, address in (("--listen", first.address), ("--metrics-listen", first.metrics_address)):
        assert attempt(fleet.folder, flag, address) == (
            f"kvlink-sidecar: cannot listen on {address} ({flag}): Address already in use"
        )

    assert first.tool("status")["node"] == "first"
    fleet.sidecar("third", join=first)
    wait_equal(lambda: first.metric("kvlink_nodes", state="alive"), 2)


def test_what_else_lies_at_the_sockets_path_is_left_alone(fleet):
    file, foreign = fleet.folder / "notes", fleet.folder / "foreign.sock"
    file.write_text("precious")
    assert attempt(fleet.folder, "--socket", file).endswith(f"{file} exists and is not a socket")
    assert file.read_text() == "precious"
    with socket.create_server(str(foreign), family=socket.AF_UNIX):
        assert "another program is serving" in attempt(fleet.folder, "--socket", foreign)
        assert foreign.is_socket()


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--max-links", "many"], {}, "bad value 'many' for --max-links"),
        ([], {"KVLINK_JOIN": "host:port\n"}, r"bad value 'host:port\n' for KVLINK_JOIN"),
        (["--max-link", "3"], {}, "--max-link"),
        (["--seeds", "a"], {}, "did you mean '--join'?"),
        (["--config", "/nonexistent.toml"], {}, "cannot read /nonexistent.toml"),
        (["--socket", "/" + "x" * 120], {}, "a Unix socket's path ends at 107"),
        (["--socket", "/proc/kvlink/s.sock"], {}, "cannot create the socket /proc/kvlink/s.sock"),
        (["--tls-dir", "/nonexistent"], {}, "cannot read /nonexistent/ca.crt"),
        (["--check", "--listen", "0.0.0.0:7410"], {}, "set --tls-dir, or --insecure"),
    ],
)
def test_a_bad_setting_ends_in_one_line_that_names_it(fleet, flags, variables, cause):
    assert cause in attempt(fleet.folder, *flags, **variables)


def test_it_is_ready_when_it_says_so_and_stops_cleanly(fleet):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(fleet.folder / "notify"))
        manager.settimeout(60)
        sidecar = fleet.sidecar("node", env={"NOTIFY_SOCKET": manager.getsockname()})
        assert manager.recv(100) == b"READY=1"
        for path in ("healthz", "readyz"):
            assert http.open(f"http://{sidecar.metrics_address}/{path}").read() == b"ok\n"
        assert os.stat(sidecar.socket).st_mode & 0o777 == 0o660

        assert sidecar.process.stop() == 0
        assert manager.recv(100).startswith(b"WATCHDOG=1\nSTATUS=joined; nodes: 1,")
        while manager.recv(100) != b"STOPPING=1":
            pass
    assert not os.path.exists(sidecar.socket)


def test_an_advertised_host_gets_the_port_that_is_listened_on(fleet):
    port = free_port()
    sidecar = fleet.sidecar("node", "--advertise", "localhost", listen=f"127.0.0.1:{port}")
    assert sidecar.address == f"localhost:{port}"


def test_json_logs_have_one_object_a_line(fleet):
    sidecar = fleet.sidecar("a", "--log-format", "json")
    fleet.sidecar('"b"', join=sidecar)
    wait_equal(lambda: sidecar.metric("kvlink_nodes"), 2)
    entries = [json.loads(line) for line in sidecar.process.log.splitlines()]
    assert ("info", 'node "b": alive') in [(entry["level"], entry["message"]) for entry in entries]


def test_the_sidecar_imports_nothing_heavy_and_not_the_connector():
    code = "import sys, kvlink_sidecar.main, kvlink_sidecar.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {module.partition(".")[0] for module in modules}
    assert "grpc" in packages
    assert not packages & {"torch", "vllm", "nixl", "numpy", "kvlink_connector"}
