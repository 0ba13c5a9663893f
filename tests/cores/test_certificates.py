import os
import re

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID

from kvlink_sidecar.cli.main import main
from kvlink_sidecar.errors import StartupError
from kvlink_sidecar.tls import trial
from kvlink_sidecar.tls.credentials import RETRY_AFTER, Credentials
from rig.certificates import DAY, Authority, CertManager, expiry_of, mount, self_signed

FILES = "ca.crt", "tls.crt", "tls.key"
PEMS = re.compile(rb"-----BEGIN.*?END CERTIFICATE-----\n", re.S)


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


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("ca.crt", lambda pem: pem.rstrip() + pem),
        ("tls.crt", lambda pem: pem.replace(b"-\n-", b"--")),
        ("tls.crt", lambda pem: b"".join(PEMS.findall(pem)[::-1])),
        *((name, lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n")) for name in FILES),
    ],
)
def test_files_as_people_save_and_join_them(tmp_path, issuer, name, spoil):
    secret = issuer.secret()
    plain = Credentials(mount(tmp_path / "plain", secret))
    spoilt = Credentials(mount(tmp_path / "spoilt", secret | {name: spoil(secret[name])}))
    assert spoilt.expiry == plain.expiry


def test_an_rsa_pss_key_is_named_and_grpc_would_refuse_it(tmp_path):
    certificate, key = self_signed(tmp_path, "rsa-pss")
    (tmp_path / "ca.crt").write_bytes(certificate)
    with pytest.raises(StartupError, match=r"tls\.crt needs a key .* not RSA-PSS"):
        Credentials(tmp_path)
    assert trial.refusal_by_ssl(certificate, certificate, key) is None
    assert trial.refusal_by_grpc(certificate, certificate, key)


def test_a_curve_that_cryptography_lacks_is_named_and_harms_no_other_ca(tmp_path):
    certificate, key = self_signed(tmp_path, "ec", "-pkeyopt", "ec_paramgen_curve:secp160k1")
    ca = Authority(tmp_path / "ca")
    (ca.folder / "ca.crt").write_bytes(certificate + ca.certificate)
    secret = contents(tls := ca.issue("tls"))
    assert Credentials(tls).expiry["ca"] - Credentials(tls).expiry["node"] > DAY
    for name, content in ("tls.crt", certificate), ("tls.key", key):
        with pytest.raises(StartupError, match=f"{name} (needs a key|is not the unencrypted)"):
            Credentials(mount(tmp_path / "spoilt", secret | {name: content}))
    (ca.folder / "ca.key").write_bytes(key)
    assert "are not PEM" in certs("issue", "--ca", ca.folder, tls).output


def test_a_pipe_in_place_of_a_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "ca.crt")
    with pytest.raises(StartupError, match=r"ca\.crt is not a file"):
        Credentials(tmp_path)


def test_a_renewal_that_is_unusable_is_known_until_it_is_mended(tmp_path, issuer):
    credentials = Credentials(mount(tmp_path, secret := issuer.secret()))
    mount(tmp_path, secret | {"ca.crt": b""})
    assert (credentials.reload(1), credentials.rejection) == (False, "")  # It may be half written.
    credentials.reload(2)
    assert "ca.crt holds no PEM" in credentials.rejection
    mount(tmp_path, secret)
    assert (credentials.reload(3), credentials.rejection) == (False, "")


def test_rejected_files_are_tried_again_only_now_and_then(tmp_path, issuer, monkeypatch):
    credentials, trials = Credentials(mount(tmp_path, issuer.secret())), []

    def fail(*pems):
        trials.append(pems)
        raise OSError("an error that nobody foresaw")

    mount(tmp_path, issuer.secret())
    with monkeypatch.context() as patch:
        patch.setattr(trial, "refusal_by_ssl", fail)
        assert not any(credentials.reload(second) for second in range(int(RETRY_AFTER)))
    assert (len(trials), "nobody foresaw" in credentials.rejection) == (1, True)
    assert (credentials.reload(RETRY_AFTER), credentials.rejection) == (True, "")


def test_the_expiry_of_the_ca_is_that_of_the_one_in_use(tmp_path):
    ca = Authority(tmp_path / "ca")
    certs("init", tmp_path / "next", "--days", 900)
    tls = ca.issue("tls")
    (tls / "ca.crt").write_bytes((tmp_path / "next/ca.crt").read_bytes() + ca.certificate)
    assert Credentials(tls).expiry["ca"].timestamp() == expiry_of(ca.folder, "ca.crt")
