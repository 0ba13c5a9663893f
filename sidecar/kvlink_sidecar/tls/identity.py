"""The three files of --tls-dir, checked in the way that a peer would check them."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from kvlink_sidecar.errors import StartupError
from kvlink_sidecar.tls import AUTHORITY, CERTIFICATE, KEY, SERVER_NAME


@dataclass(frozen=True)
class Identity:
    folder: Path
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Identity":
        try:
            return cls(folder, *((folder / n).read_bytes() for n in (AUTHORITY, CERTIFICATE, KEY)))
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None

    def check(self) -> dict[str, datetime]:
        """Returns when the node's certificate and its CA's expire. gRPC would name no cause."""
        trusted = self._parse(AUTHORITY, self.authority)
        chain = self._parse(CERTIFICATE, self.certificate)
        path, key = self.folder / CERTIFICATE, chain[0].public_key()
        if not isinstance(key, rsa.RSAPublicKey) and not (
            isinstance(key, ec.EllipticCurvePublicKey)
            and isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1)
        ):
            raise StartupError(f"{path} needs a key that gRPC takes: RSA, P-256 or P-384")
        expiry = min(certificate.not_valid_after_utc for certificate in chain)
        if expiry <= datetime.now(UTC):
            raise StartupError(f"{path} expired at {expiry:%F %T} UTC")
        self._greet_itself()
        issuers = [issuer for issuer in trusted if _has_issued(issuer, chain[-1])] or trusted
        return {"node": expiry, "ca": max(issuer.not_valid_after_utc for issuer in issuers)}

    def _parse(self, name: str, content: bytes) -> list[x509.Certificate]:
        try:
            return x509.load_pem_x509_certificates(content)
        except (ValueError, x509.InvalidVersion):
            raise StartupError(f"{self.folder / name} holds no PEM certificate") from None

    def _greet_itself(self) -> None:
        """A handshake in memory, with this identity on both sides."""
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = self._context(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(back, there, False, SERVER_NAME)
        server = self._context(ssl.PROTOCOL_TLS_SERVER).wrap_bio(there, back, True)
        try:
            for side in (client, server) * 3:
                with contextlib.suppress(ssl.SSLWantReadError):
                    side.do_handshake()
        except ssl.SSLError as error:
            raise StartupError(
                f"peers would refuse {self.folder / CERTIFICATE}: "
                f"{getattr(error, 'verify_message', error.reason)}. It must come from a CA in "
                f"{AUTHORITY}, carry the DNS name {SERVER_NAME!r}, and suit clients and servers"
            ) from None

    def _context(self, side: int) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            with _as_file(self.authority) as authority:
                context.load_verify_locations(authority)
            with _as_file(self.certificate) as certificate, _as_file(self.key) as key:
                context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError:
            raise StartupError(
                f"{self.folder / KEY} is not the unencrypted PEM key of {self.folder / CERTIFICATE}"
            ) from None
        return context


def _has_issued(issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` takes only paths, and the real files may have changed since they were read."""
    with open(os.memfd_create("kvlink-tls"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"
