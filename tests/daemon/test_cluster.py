"""Real sidecars on loopback."""

import datetime

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvlink_proto.channels import CHANNEL_OPTIONS, socket_channel
from kvlink_proto.v1 import admin_pb2, admin_pb2_grpc, engine_pb2, engine_pb2_grpc
from rig.waiting import wait_equal, wait_for


def members(sidecar):
    return lambda: sidecar.states("nodes", "name")


def write_tls_dir(folder):
    """A new CA, and one certificate from it."""
    now, pem = datetime.datetime.now(datetime.UTC), serialization.Encoding.PEM
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def certificate(subject, public_key, extension):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=public_key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(hours=1),
            not_valid_after=now + datetime.timedelta(hours=1),
        )
        return builder.add_extension(extension, False).sign(ca_key, hashes.SHA256())

    folder.mkdir()
    ca = certificate("ca", ca_key.public_key(), x509.BasicConstraints(True, None))
    own = certificate(
        "node", key.public_key(), x509.SubjectAlternativeName([x509.DNSName("kvlink")])
    )
    (folder / "ca.crt").write_bytes(ca.public_bytes(pem))
    (folder / "tls.crt").write_bytes(own.public_bytes(pem))
    (folder / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder


def test_nodes_join_die_leave_and_come_back(fleet):
    a = fleet.sidecar("a")
    b = fleet.sidecar("b", "--join", a.address.replace("127.0.0.1", "localhost"))
    c = fleet.sidecar("c", join=b)
    all_alive = dict.fromkeys("abc", "alive")
    for sidecar in (a, b, c):
        wait_equal(members(sidecar), all_alive)

    a.process.kill()
    assert b.process.stop() == 0
    wait_equal(members(c), {"a": "dead", "b": "left", "c": "alive"})

    a.start()  # It has no seed, so it is back only because the dead are dialled again.
    wait_equal(lambda: members(a)().get("c"), "alive")
    b.start()
    wait_equal(members(c), all_alive)


def test_sidecars_that_stop_together_log_only_their_own_lines(fleet):
    first = fleet.sidecar("n0")
    sidecars = [first, *(fleet.sidecar(f"n{number}", join=first) for number in (1, 2, 3))]
    for sidecar in sidecars:
        wait_equal(lambda s=sidecar: s.metric("kvlink_nodes", state="alive"), 4)
    for sidecar in sidecars:
        sidecar.process.popen.terminate()
    for sidecar in sidecars:
        assert sidecar.process.popen.wait(60) == 0
        assert {line.split()[2] for line in sidecar.process.log.splitlines()} <= {"INFO", "WARNING"}


def test_two_clusters_do_not_merge(fleet):
    ours = fleet.sidecar("ours")
    theirs = fleet.sidecar("theirs", "--cluster", "other", join=ours)
    wait_for(lambda: "node 'ours' is in cluster 'default'" in theirs.process.log)
    assert (members(ours)(), members(theirs)()) == ({"ours": "alive"}, {"theirs": "alive"})


def test_only_holders_of_a_certificate_from_the_ca_join(fleet):
    tls, other = write_tls_dir(fleet.folder / "tls"), write_tls_dir(fleet.folder / "other")
    (other / "ca.crt").write_bytes((tls / "ca.crt").read_bytes())  # It trusts us; we do not.
    a = fleet.sidecar("a", "--tls-dir", tls)
    fleet.sidecar("b", "--tls-dir", tls, join=a)
    outsiders = [fleet.sidecar("plain", join=a), fleet.sidecar("other", "--tls-dir", other, join=a)]
    for outsider in outsiders:
        wait_for(lambda o=outsider: f"no gossip with {a.address}" in o.process.log)
    wait_equal(members(a), {"a": "alive", "b": "alive"})


def test_the_tools_service_is_not_on_the_network(fleet):
    sidecar = fleet.sidecar("node")
    with grpc.insecure_channel(sidecar.address, CHANNEL_OPTIONS) as channel:
        stub = admin_pb2_grpc.AdminServiceStub(channel)
        with pytest.raises(grpc.RpcError) as refusal:
            stub.GetStatus(admin_pb2.GetStatusRequest(), timeout=60)
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_connector_of_another_protocol_is_refused_by_name(fleet):
    with socket_channel(fleet.sidecar("node").socket) as channel:
        first = engine_pb2.AttachRequest(protocol_version=99, session="s")
        with pytest.raises(grpc.RpcError, match="speaks protocol 1, not 99"):
            next(engine_pb2_grpc.EngineServiceStub(channel).Attach(iter([first]), timeout=60))
