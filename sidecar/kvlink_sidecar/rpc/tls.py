"""Mutual TLS between sidecars. A member is whoever holds a certificate from the CA."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from kvlink_sidecar.errors import StartupError

# Every certificate carries this DNS name, so that one secret can serve a whole fleet.
SERVER_NAME = "kvlink"


@dataclass(frozen=True)
class Identity:
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, folder: str) -> "Identity":
        authority, certificate, key = (Path(folder, n) for n in ("ca.crt", "tls.crt", "tls.key"))
        try:
            identity = cls(authority.read_bytes(), certificate.read_bytes(), key.read_bytes())
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None
        # gRPC would only say that it cannot bind.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_verify_locations(authority)
        except ssl.SSLError:
            raise StartupError(f"{authority} holds no PEM certificate") from None
        try:
            context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError:
            raise StartupError(
                f"{certificate} and {key} are not a PEM certificate and its unencrypted key"
            ) from None
        return identity

    def server_credentials(self) -> grpc.ServerCredentials:
        pairs = [(self.key, self.certificate)]
        return grpc.ssl_server_credentials(pairs, self.authority, require_client_auth=True)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)
