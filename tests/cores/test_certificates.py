import os

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID

from kvlink_sidecar.cli.main import main
from kvlink_sidecar.errors import StartupError
from kvlink_sidecar.tls.credentials import Credentials
from rig.certificates import DAY, Authority, CertManager, expiry_of, mount


def certs(*arguments):
    return CliRunner().invoke(main, ["certs", *map(str, arguments)], catch_exceptions=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def issuer():
    return CertManager()


def test_keys_are_private_and_a_renewal_keeps_the_mode_that_was_set(tmp_path):
    ca, tls = tmp_path / "ca", tmp_path / "tls"
    certs("init", ca, "--days", 10)
    certs("issue", "--ca", ca, tls)
    assert sorted(contents(tls)) == ["ca.crt", "tls.crt", "tls.key"]
    assert [os.stat(key).st_mode & 0o777 for key in (ca / "ca.key", tls / "tls.key")] == [0o600] * 2
    assert expiry_of(tls) == expiry_of(ca, "ca.crt")  # It cannot outlive its CA.

    (tls / "tls.key").chmod(0o640)
    before = contents(tls)
    assert certs("issue", "--ca", ca, tls).exit_code == 0
    assert contents(tls)["tls.key"] != before["tls.key"]
    assert os.stat(tls / "tls.key").st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["init", "ca"], "ca/ca.key exists"),
        (["init", "tls"], "tls/ca.crt exists"),
        (["issue", "--ca", "ca", "ca"], "holds a CA's key"),
        (["issue", "--ca", "tls", "new"], "tls/ca.key: No such file"),
        (["issue", "--ca", "ca", "tls", "--name", "x" * 65], "expected 1 to 64 bytes"),
        (["issue", "--ca", "ca", "tls", "--days", "0"], "--days"),
        (["issue", "--ca", "ca", "tls/ca.crt/below"], "Not a directory"),
    ],
)
def test_a_mistake_is_named_and_overwrites_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    folders = tmp_path / "ca", Authority(tmp_path / "ca").issue("tls")
    before = list(map(contents, folders))
    result = certs(*arguments)
    assert (result.exit_code != 0, cause in result.output) == (True, True), result.output
    assert list(map(contents, folders)) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dns_name": "other"}, "not valid for 'kvlink'"),
        ({"usages": [ExtendedKeyUsageOID.SERVER_AUTH]}, "certificate purpose"),
        ({"lifetime": -DAY}, "tls.crt expired at"),
        ({"key": ed25519.Ed25519PrivateKey.generate()}, "RSA, P-256 or P-384"),
        ({"key": ec.generate_private_key(ec.SECP521R1())}, "RSA, P-256 or P-384"),
    ],
)
def test_a_certificate_that_peers_would_refuse_is_named(tmp_path, issuer, options, cause):
    with pytest.raises(StartupError, match=cause):
        Credentials(mount(tmp_path, issuer.secret(**options)))


@pytest.mark.parametrize(
    ("name", "junk_cause", "foreign_cause"),
    [
        ("ca.crt", "ca.crt holds no PEM certificate", "must come from a CA in ca.crt"),
        ("tls.crt", "tls.crt holds no PEM certificate", "is not the unencrypted PEM key"),
        ("tls.key", "is not the unencrypted PEM key", "is not the unencrypted PEM key"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, issuer, name, junk_cause, foreign_cause):
    foreign = (Authority(tmp_path / "ca").issue("foreign") / name).read_bytes()
    secret = issuer.secret()
    for content, cause in ((b"", junk_cause), (b"\xff\0", junk_cause), (foreign, foreign_cause)):
        with pytest.raises(StartupError, match=cause):
            Credentials(mount(tmp_path / "tls", secret | {name: content}))


def test_the_expiry_of_the_ca_is_that_of_the_one_in_use(tmp_path):
    ca = Authority(tmp_path / "ca")
    certs("init", tmp_path / "next", "--days", 900)
    tls = ca.issue("tls")
    (tls / "ca.crt").write_bytes((tmp_path / "next/ca.crt").read_bytes() + ca.certificate)
    assert Credentials(tls).expiry["ca"].timestamp() == expiry_of(ca.folder, "ca.crt")
