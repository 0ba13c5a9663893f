"""A running sidecar whose socket, descriptors or certificates are taken from it."""

import os
import shutil
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from kvlink_proto.address import Address
from kvlink_sidecar.observe.tcp_server import MAX_CONNECTIONS
from rig import records
from rig.certificates import DAY, Authority, expiry_of, self_signed
from rig.processes import free_port, http
from rig.sidecar import Sidecar
from rig.waiting import wait_equal, wait_for
from stand_ins import attach_client, states


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def attach(stack, sidecar, name):
    for state in states(name, records.PRODUCER):
        attach_client(stack, sidecar, state)


def connect(stack, address):
    parsed = Address.parse(address)
    return stack.enter_context(socket.create_connection((parsed.host, parsed.port), timeout=60))


def test_a_deleted_socket_comes_back_and_attached_engines_notice_nothing(fleet, stack):
    sidecar = Sidecar(fleet.folder, "node")
    sidecar.socket = str((folder := fleet.folder / "run") / "node.sock")
    stack.callback(sidecar.start().process.kill)
    attach(stack, sidecar, "before")

    os.unlink(sidecar.socket)
    attach(stack, sidecar, "after")
    shutil.rmtree(folder)  # With the lock.
    attach(stack, sidecar, "last")

    expected = dict.fromkeys(("before", "after", "last"), "ready")
    wait_equal(lambda: sidecar.states("engines", "engine_id"), expected)
    assert "gone" not in sidecar.process.log
    assert "creating it again" in sidecar.process.log
    assert os.stat(sidecar.socket).st_mode & 0o777 == 0o660
    assert sidecar.process.stop() == 0


def test_a_sidecar_that_cannot_have_its_socket_again_says_why_and_exits(fleet):
    sidecar = fleet.sidecar("node")
    with socket.create_server(other := str(fleet.folder / "other"), family=socket.AF_UNIX):
        os.rename(other, sidecar.socket)
        assert sidecar.process.popen.wait(60) == 1
    assert "another program is serving the socket" in sidecar.process.log.splitlines()[-1]


def test_with_no_descriptor_left_it_rests_feeds_its_watchdog_and_recovers(fleet, stack):
    manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(str(fleet.folder / "notify"))
    env = {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "900000"}
    tls = Authority(fleet.folder / "ca").issue("tls")
    sidecar = fleet.sidecar("node", "--tls-dir", tls, "--join", f"localhost:{free_port()}", env=env)
    process = psutil.Process(sidecar.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))

    connect(stack, sidecar.address)
    connect(stack, sidecar.metrics_address)
    stack.enter_context(socket.socket(socket.AF_UNIX)).connect(sidecar.socket)
    started, before = time.monotonic(), sum(process.cpu_times()[:2])
    manager.settimeout(60)
    while "Too many open files" not in sidecar.process.log or time.monotonic() < started + 1:
        assert manager.recv(200)
    sidecar.process.check_running()
    assert sum(process.cpu_times()[:2]) - before < (time.monotonic() - started) / 5
    assert "cannot notify" not in sidecar.process.log

    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    attach(stack, sidecar, "P")
    wait_equal(lambda: sidecar.metric("kvlink_engines", state="ready"), 1)


def test_idle_callers_of_the_metrics_port_hold_few_descriptors_and_keep_nobody_out(fleet, stack):
    sidecar = fleet.sidecar("node")
    process = psutil.Process(sidecar.process.pid)
    before = process.num_fds()
    for _ in range(2 * MAX_CONNECTIONS):
        last = connect(stack, sidecar.metrics_address)
    assert http.open(f"http://{sidecar.metrics_address}/healthz").read() == b"ok\n"
    wait_for(lambda: process.num_fds() <= before + MAX_CONNECTIONS)
    last.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")  # So no timeout has closed them.
    assert last.recv(100).startswith(b"HTTP/1.0 200")


def test_a_renewal_on_an_unknown_curve_is_ignored_and_the_next_one_is_taken(fleet):
    ca = Authority(fleet.folder / "ca")
    sidecar = fleet.sidecar("node", "--tls-dir", tls := ca.issue("tls"))
    self_signed(fleet.folder, "ec", "-pkeyopt", "ec_paramgen_curve:secp160k1")
    os.replace(fleet.folder / "tls.crt", tls / "tls.crt")
    wait_for(lambda: sidecar.status() and "keeping the certificate" in sidecar.process.log)
    assert "tls.crt needs a key that gRPC takes" in sidecar.process.log

    ca.issue("tls", 2 * DAY)
    metric = "kvlink_certificate_expiry_timestamp_seconds"
    wait_equal(lambda: sidecar.metric(metric, certificate="node"), expiry_of(tls))
