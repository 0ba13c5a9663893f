"""The three files of --tls-dir, checked in the way that a peer would check them."""

import stat
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import (
    CertificatePublicKeyTypes,
    PrivateKeyTypes,
)

from kvlink_sidecar.errors import StartupError
from kvlink_sidecar.tls import AUTHORITY, CERTIFICATE, KEY, SERVER_NAME, trial

_PEM = serialization.Encoding.PEM
MAX_FILE_BYTES = 4 << 20
# `cryptography` parses a certificate's fields only when they are used, so any use can raise these.
UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion)
_KEYS_TAKEN = "RSA, P-256 or P-384, and not RSA-PSS"


@dataclass(frozen=True)
class Files:
    """As they were read."""

    folder: Path
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Files":
        return cls(folder, *(_read(folder / name) for name in (AUTHORITY, CERTIFICATE, KEY)))


@dataclass(frozen=True)
class Identity:
    """Written out anew, in the one form that gRPC reads."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    expiry: dict[str, datetime]  # Of the node's certificate, and of its CA's.

    @classmethod
    def of(cls, files: Files) -> "Identity":
        """Raises StartupError, which names the file at fault. gRPC would name no cause."""
        try:
            return cls._checked(files)
        except StartupError:
            raise
        except Exception as error:  # No renewal may end a running sidecar.
            raise StartupError(f"cannot check the files in {files.folder}: {error!r}") from None

    @classmethod
    def _checked(cls, files: Files) -> "Identity":
        ca_path, path, key_path = (files.folder / name for name in (AUTHORITY, CERTIFICATE, KEY))
        trusted, listed = _parse(ca_path, files.authority), _parse(path, files.certificate)
        if not all(map(public_key_of, listed)):
            raise StartupError(f"{path} needs a key that gRPC takes: {_KEYS_TAKEN}")
        key = _parse_key(key_path, files.key)
        chain = sorted(listed, key=lambda each: each.public_key() != key.public_key())
        if chain[0].public_key() != key.public_key():
            raise StartupError(f"{key_path} is not the unencrypted PEM key of {path}")
        if not _suits_grpc(chain[0]):
            raise StartupError(f"{path} needs a key that gRPC takes: {_KEYS_TAKEN}")
        if (expiry := min(each.not_valid_after_utc for each in chain)) <= datetime.now(UTC):
            raise StartupError(f"{path} expired at {expiry:%F %T} UTC")
        issuers = [ca for ca in trusted if any(_has_issued(ca, each) for each in chain)] or trusted
        if (ca_expiry := max(ca.not_valid_after_utc for ca in issuers)) <= datetime.now(UTC):
            raise StartupError(f"the CA in {ca_path} expired at {ca_expiry:%F %T} UTC")

        pkcs8 = serialization.PrivateFormat.PKCS8
        pems = (
            b"".join(each.public_bytes(_PEM) for each in trusted),
            b"".join(each.public_bytes(_PEM) for each in chain),
            key.private_bytes(_PEM, pkcs8, serialization.NoEncryption()),
        )
        if refusal := trial.refusal_by_ssl(*pems):
            raise StartupError(
                f"peers would refuse {path}: {refusal}. It must come from a CA in "
                f"{AUTHORITY}, carry the DNS name {SERVER_NAME!r}, and suit clients and servers"
            )
        if refusal := trial.refusal_by_grpc(*pems):
            raise StartupError(f"gRPC refuses {path}: {refusal}")
        return cls(*pems, {"node": expiry, "ca": ca_expiry})


def public_key_of(certificate: x509.Certificate) -> CertificatePublicKeyTypes | None:
    """None for a broken key, and for a curve or algorithm that `cryptography` lacks."""
    try:
        return certificate.public_key()
    except UNREADABLE:
        return None


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        # A read of a pipe or a device may never end.
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            raise StartupError(f"{path} is not a file of at most {MAX_FILE_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _parse(path: Path, content: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(content)
    except UNREADABLE:
        raise StartupError(f"{path} holds no PEM certificate, or a broken one") from None


def _parse_key(path: Path, content: bytes) -> PrivateKeyTypes:
    try:
        return serialization.load_pem_private_key(content, None)
    except UNREADABLE:
        raise StartupError(f"{path} is not the unencrypted PEM key of any certificate") from None


def _suits_grpc(certificate: x509.Certificate) -> bool:
    key = certificate.public_key()
    if isinstance(key, ec.EllipticCurvePublicKey):
        return isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1)
    is_pss = certificate.public_key_algorithm_oid == x509.PublicKeyAlgorithmOID.RSASSA_PSS
    return isinstance(key, rsa.RSAPublicKey) and not is_pss


def _has_issued(issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (*UNREADABLE, InvalidSignature):
        return False
    return True
