"""Mutual TLS between real sidecars."""

import socket
import sys
import time
from datetime import timedelta

import grpc
import psutil
import pytest

from kvlink_proto.address import Address
from kvlink_proto.channels import CHANNEL_OPTIONS
from kvlink_proto.v1 import peer_pb2, peer_pb2_grpc
from rig.certificates import DAY, Authority, CertManager, expiry_of, mount
from rig.clone import run
from rig.processes import BIN
from rig.waiting import wait_equal, wait_for

EXPIRY = "kvlink_certificate_expiry_timestamp_seconds"


@pytest.fixture
def ca(fleet):
    return Authority(fleet.folder / "ca")


def wait_alive(sidecar, *names):
    wait_equal(lambda: sidecar.states("nodes", "name"), dict.fromkeys(names, "alive"))


def wait_refusal(sidecar, cause):
    wait_for(lambda: cause in sidecar.process.log, cause)
    assert sidecar.metric("kvlink_refusals_total", cause="tls") >= 1


def wait_rotated(sidecar, folder):
    wait_equal(lambda: sidecar.metric(EXPIRY, certificate="node"), expiry_of(folder))


def test_two_commands_make_what_a_cluster_needs(fleet):
    run(BIN / "kvlink", "certs", "init", "ca", cwd=fleet.folder)
    run(BIN / "kvlink", "certs", "issue", "--ca", "ca", "tls", cwd=fleet.folder)
    a = fleet.sidecar("a", "--tls-dir", tls := fleet.folder / "tls")
    fleet.sidecar("b", "--tls-dir", tls, join=a)
    wait_alive(a, "a", "b")
    assert a.metric(EXPIRY, certificate="node") == expiry_of(tls)
    assert a.metric(EXPIRY, certificate="ca") == expiry_of(tls, "ca.crt")


def test_outsiders_are_refused_with_the_cause_and_the_next_member_joins(fleet, ca):
    other = Authority(fleet.folder / "other-ca")
    stranger = other.issue("stranger")
    other.trust(other, ca)
    a, plain = fleet.sidecar("a", "--tls-dir", ca.issue("a")), fleet.sidecar("plain")
    outsiders = {
        "its certificate is not trusted here": fleet.sidecar("x", "--tls-dir", stranger, join=a),
        "it rejects this node's certificate": fleet.sidecar(
            "y", "--tls-dir", other.issue("trusting"), join=a
        ),
        "this node has no --tls-dir": fleet.sidecar("z", join=a),
        "it does not use TLS": fleet.sidecar("w", "--tls-dir", stranger, join=plain),
    }
    for cause, outsider in outsiders.items():
        wait_refusal(outsider, cause)
        wait_alive(outsider, outsider.name)
    address = Address.parse(a.address)
    with socket.create_connection((address.host, address.port)) as junk:
        junk.sendall(b"GET / HTTP/1.0\r\n\r\n")

    fleet.sidecar("b", "--tls-dir", ca.issue("b"), join=a)
    wait_alive(a, "a", "b")


def test_only_a_member_gets_as_far_as_asking_for_a_payload(fleet, ca):
    node = fleet.sidecar("node", "--tls-dir", ca.issue("node"))

    def outcome(folder=None):
        pair = [(folder / name).read_bytes() for name in ("tls.key", "tls.crt")] if folder else []
        credentials = grpc.ssl_channel_credentials(ca.certificate, *pair)
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", "kvlink")]
        with grpc.secure_channel(node.address, credentials, options) as channel:
            request = peer_pb2.FetchPayloadsRequest(hashes=[b"any"])
            call = peer_pb2_grpc.PeerServiceStub(channel).FetchPayloads(
                request, metadata=[("kvlink-cluster-bin", b"default")], timeout=60
            )
            return call.code().name

    foreign = Authority(fleet.folder / "other-ca").issue("foreign")
    expired = ca.issue("expired", timedelta(minutes=-1))
    assert [outcome(), outcome(foreign), outcome(expired)] == ["UNAVAILABLE"] * 3
    assert outcome(ca.issue("member")) == "NOT_FOUND"


def test_an_expired_certificate_is_refused_until_it_is_replaced(fleet, ca):
    a = fleet.sidecar("a", "--tls-dir", folder := ca.issue("a"))
    for seconds in (3, 10, 40):  # On a slow machine it can expire before it is taken up.
        ca.issue("a", timedelta(seconds=seconds))
        wait_for(lambda: time.time() > expiry_of(folder))
        if a.metric(EXPIRY, certificate="node") == expiry_of(folder):
            break
    wait_for(lambda: "peers will refuse this node" in a.process.log)
    b = fleet.sidecar("b", "--tls-dir", ca.issue("b"), join=a)
    wait_refusal(b, "certificate has expired")
    wait_alive(a, "a")

    ca.issue("a")
    wait_alive(b, "a", "b")


def test_cert_managers_files_work_and_rotate_and_bad_ones_change_nothing(fleet):
    issuer, folder = CertManager(), fleet.folder / "secret"
    a = fleet.sidecar("a", "--tls-dir", mount(folder, issuer.secret()))
    fleet.sidecar("b", "--tls-dir", folder, join=a)
    wait_alive(a, "a", "b")

    good = issuer.secret(lifetime=2 * DAY)
    wait_rotated(a, mount(folder, good))
    mount(folder, good | {"tls.key": b"half written"})
    wait_for(lambda: "keeping the certificate that is in use" in a.process.log)
    fleet.sidecar("c", "--tls-dir", mount(fleet.folder / "own", good), join=a)
    wait_alive(a, "a", "b", "c")


def test_a_ca_is_replaced_with_no_restart_and_the_old_one_is_then_refused(fleet, ca):
    new, old_member = Authority(fleet.folder / "new-ca"), ca.issue("old-member")
    a = fleet.sidecar("a", "--tls-dir", ca.issue("a"))
    b = fleet.sidecar("b", "--tls-dir", ca.issue("b"), join=a)
    wait_alive(a, "a", "b")

    for days, (issuer, trusted) in enumerate([(ca, [ca, new]), (new, [ca, new]), (new, [new])], 2):
        issuer.trust(*trusted)
        for sidecar in (a, b):
            wait_rotated(sidecar, issuer.issue(sidecar.name, days * DAY))

    c = fleet.sidecar("c", "--tls-dir", new.issue("c"), join=a)
    wait_alive(c, "a", "b", "c")
    (old_member / "ca.crt").write_bytes(ca.certificate + new.certificate)
    wait_refusal(fleet.sidecar("old", "--tls-dir", old_member, join=b), "rejects this node's")
    for sidecar in (a, b):
        assert "suspect" not in sidecar.process.log
        assert sidecar.metric("kvlink_refusals_total") == 0


def test_a_connection_does_not_outlive_the_trust_in_its_certificate(fleet, ca):
    # The same daemon, with connections that last 2 s in place of ten minutes.
    (fleet.folder / "kvlink-sidecar").write_text(
        f"#!{sys.executable}\nfrom kvlink_sidecar import main\n"
        "from kvlink_sidecar.daemon import process\nprocess.MAX_CONNECTION_AGE = 2\nmain.main()"
    )
    (fleet.folder / "kvlink-sidecar").chmod(0o755)
    a = fleet.sidecar("a", "--tls-dir", ca.issue("a"), bin_dir=fleet.folder)
    b = fleet.sidecar("b", "--tls-dir", ca.issue("b"), join=a, bin_dir=fleet.folder)
    wait_alive(a, "a", "b")

    def connections():
        return {c.laddr.port for c in psutil.Process(b.process.pid).net_connections() if c.raddr}

    seen = set()
    wait_for(lambda: seen.update(connections()) or len(seen) >= 5, "connections to be renewed")
    assert "suspect" not in a.process.log + b.process.log

    Authority(fleet.folder / "new-ca").issue("a")
    wait_equal(lambda: a.states("nodes", "name"), {"a": "alive", "b": "dead"})
    wait_equal(lambda: b.states("nodes", "name"), {"a": "dead", "b": "alive"})
