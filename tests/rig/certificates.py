"""Certificates from KVLink's own CA, and in the shapes that other issuers give."""

import os
import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from kvlink_sidecar.tls import authority
from rig.clone import run
from rig.programs import need

DAY = timedelta(days=1)
PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder):
        self.folder = folder
        authority.create(folder, 30 * DAY)
        self.certificate = (folder / "ca.crt").read_bytes()

    def issue(self, name, lifetime=DAY):
        authority.issue(self.folder, folder := self.folder.parent / name, name, lifetime)
        return folder

    def trust(self, *authorities):
        """What goes in the ca.crt of those that it issues from now on."""
        (self.folder / "ca.crt").write_bytes(b"".join(a.certificate for a in authorities))


class CertManager:
    """Follows cert-manager's defaults: RSA in PKCS#1, no subject, and no extended key usage.

    Its issuer is an intermediate CA, which tls.crt carries after the leaf.
    """

    def __init__(self):
        root_key, self._key = _rsa_key(), _rsa_key()
        is_ca = x509.BasicConstraints(True, None)
        self._root = _sign("CN=root", root_key, "CN=root", root_key, [is_ca])
        self._issuer = _sign("CN=issuer", self._key, "CN=root", root_key, [is_ca])

    def secret(self, dns_name="kvlink", key=None, usages=None, lifetime=DAY):
        key = key or _rsa_key()
        extensions = [x509.SubjectAlternativeName([x509.DNSName(dns_name)])]
        extensions += [x509.ExtendedKeyUsage(usages)] if usages else []
        leaf = _sign("", key, "CN=issuer", self._key, extensions, lifetime)
        formats = serialization.PrivateFormat
        layout = formats.TraditionalOpenSSL if isinstance(key, rsa.RSAPrivateKey) else formats.PKCS8
        return {
            "ca.crt": self._root,
            "tls.crt": leaf + self._issuer,
            "tls.key": key.private_bytes(PEM, layout, serialization.NoEncryption()),
        }


def mount(folder, secret):
    """As the kubelet does: each file is a link through `..data`, which is swapped in one step."""
    (version := folder / f"..{secrets.token_hex(4)}").mkdir(parents=True)
    for name, content in secret.items():
        (version / name).write_bytes(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    os.replace(folder / "..new", folder / "..data")
    return folder


def self_signed(folder, *newkey):
    """Writes tls.crt and tls.key, with a kind of key that only OpenSSL makes."""
    need("openssl")
    run(
        *("openssl", "req", "-x509", "-newkey", *newkey, "-nodes", "-subj", "/CN=kvlink"),
        *("-addext", "subjectAltName=DNS:kvlink", "-keyout", "tls.key", "-out", "tls.crt"),
        cwd=folder,
    )
    return [(folder / name).read_bytes() for name in ("tls.crt", "tls.key")]


def expiry_of(folder, name="tls.crt"):
    certificate = x509.load_pem_x509_certificate((folder / name).read_bytes())
    return certificate.not_valid_after_utc.timestamp()


def _rsa_key():
    return rsa.generate_private_key(65537, 2048)


def _sign(subject, key, issuer, issuer_key, extensions, lifetime=30 * DAY):
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(issuer),
        subject_name=x509.Name.from_rfc4514_string(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.now(UTC) - 2 * DAY,
        not_valid_after=datetime.now(UTC) + lifetime,
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM)
