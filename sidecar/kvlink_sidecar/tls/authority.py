"""Makes a CA, and issues nodes' certificates from it. Errors are ValueError or OSError."""

import os
import secrets
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kvlink_sidecar.tls import AUTHORITY, CERTIFICATE, KEY, SERVER_NAME
from kvlink_sidecar.tls.identity import UNREADABLE, public_key_of

AUTHORITY_KEY = "ca.key"
CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM

_Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def create(folder: Path, lifetime: timedelta) -> datetime:
    """Returns when the new CA expires."""
    for name in (AUTHORITY_KEY, AUTHORITY):
        if os.path.lexists(folder / name):
            raise ValueError(f"{folder / name} exists: a new CA needs a folder of its own")
    key = ec.generate_private_key(ec.SECP256R1())
    # An old and a new CA share a file during a rotation, and are told apart by name.
    name = f"KVLink CA {secrets.token_hex(4)}"
    builder = _begin(name, key, _now() + lifetime, is_authority=True)
    certificate = builder.issuer_name(_subject(name)).sign(key, hashes.SHA256())
    _write(folder / AUTHORITY_KEY, _key_bytes(key), 0o600)
    _write(folder / AUTHORITY, certificate.public_bytes(_PEM), 0o644)
    return certificate.not_valid_after_utc


def issue(authority: Path, folder: Path, name: str, lifetime: timedelta) -> datetime:
    """Writes a sidecar's --tls-dir, or renews it. Returns when the certificate expires."""
    issuer, issuer_key = _load(authority)
    if issuer.not_valid_after_utc <= _now():
        raise ValueError(f"the CA in {authority} expired on {issuer.not_valid_after_utc:%F}")
    if (folder / AUTHORITY_KEY).exists():
        raise ValueError(f"{folder} holds a CA's key, which no node should get: name a new folder")
    key = ec.generate_private_key(ec.SECP256R1())
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    certificate = (
        _begin(name, key, min(_now() + lifetime, issuer.not_valid_after_utc), is_authority=False)
        .issuer_name(issuer.subject)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .add_extension(signer, critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    _write(folder / AUTHORITY, (authority / AUTHORITY).read_bytes(), 0o644)
    _write(folder / KEY, _key_bytes(key), 0o600)
    _write(folder / CERTIFICATE, certificate.public_bytes(_PEM), 0o644)
    return certificate.not_valid_after_utc


def _load(authority: Path) -> tuple[x509.Certificate, _Key]:
    """The CA's key, and its own certificate among those that it trusts."""
    key_path, path = authority / AUTHORITY_KEY, authority / AUTHORITY
    try:
        key = serialization.load_pem_private_key(key_path.read_bytes(), None)
        trusted = x509.load_pem_x509_certificates(path.read_bytes())
    except UNREADABLE:
        raise ValueError(f"{path} and {key_path} are not PEM with an unencrypted key") from None
    own = [each for each in trusted if public_key_of(each) == key.public_key()]
    if not own or not isinstance(key, _Key):
        raise ValueError(f"{key_path} is not an RSA or ECDSA key of a certificate in {path}")
    return own[0], key


def _begin(name: str, key: _Key, expiry: datetime, is_authority: bool) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_now() - CLOCK_SKEW)
        .not_valid_after(expiry)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _now() -> datetime:
    return datetime.now(UTC)


def _key_bytes(key: _Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _write(path: Path, content: bytes, mode: int) -> None:
    """Whole or not at all. It takes the owner of the file that it replaces, or of the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    model = path.stat() if path.exists() else path.parent.stat()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, model.st_mode & 0o777 if path.exists() else mode)
            if os.geteuid() == 0:
                os.fchown(descriptor, model.st_uid, model.st_gid)
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
