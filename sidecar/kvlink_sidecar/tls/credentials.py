"""Gives gRPC the current identity, and follows its files as they are replaced."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import grpc

from kvlink_sidecar.errors import StartupError
from kvlink_sidecar.tls import CERTIFICATE
from kvlink_sidecar.tls.callers import Callers
from kvlink_sidecar.tls.identity import Files, Identity

log = logging.getLogger(__name__)

# Files that were rejected can become good unchanged: a certificate may not have been valid yet.
RETRY_AFTER = 30.0


@dataclass(frozen=True)
class _Failure:
    files: Files | None  # None if they could not be read.
    at: float
    reason: str


class Credentials:
    def __init__(self, folder: str) -> None:
        """Raises StartupError."""
        self._files = Files.read(Path(folder))
        self._identity = self._served = Identity.of(self._files)
        self._failure: _Failure | None = None
        self.rejection = ""  # Why the files that are there now are not in use.
        self.callers = Callers()

    @property
    def expiry(self) -> dict[str, datetime]:
        return self._identity.expiry

    @property
    def expired(self) -> str | None:
        """Why peers refuse this node, if it is for its age."""
        if (expiry := min(self.expiry.values())) > datetime.now(UTC):
            return None
        return f"{self._files.folder / CERTIFICATE} or its CA expired at {expiry:%F %T} UTC"

    def reload(self, now: float) -> bool:
        """Returns whether it has taken up new files. Unusable ones change nothing.

        It reads files and makes handshakes, so call it on a thread.
        """
        found, last = None, self._failure
        try:
            found = Files.read(self._files.folder)
            if found == self._files:
                self._failure, self.rejection = None, ""
                return False
            if last and found == last.files and now < last.at + RETRY_AFTER:
                self._reject(last.reason)
                return False
            self._identity = Identity.of(found)
        except StartupError as error:
            self._failure = _Failure(found, now, str(error))
            if last and found == last.files:  # At first sight they may be only half replaced.
                self._reject(str(error))
            return False
        self._files, self._failure, self.rejection = found, None, ""
        log.info("took up a new certificate, good until %s UTC", f"{self.expiry['node']:%F %T}")
        return True

    def _reject(self, reason: str) -> None:
        if reason != self.rejection:
            log.warning("keeping the certificate that is in use: %s", reason)
        self.rejection = reason

    def for_server(self) -> grpc.ServerCredentials:
        def at_each_handshake() -> grpc.ServerCertificateConfiguration | None:
            self.callers.on_handshake()  # This runs on a thread of gRPC's.
            if (identity := self._identity) is self._served:
                return None
            self._served = identity
            return _configuration(identity)

        return grpc.dynamic_ssl_server_credentials(
            _configuration(self._served),
            at_each_handshake,  # type: ignore[arg-type]  # The stubs omit None, for "unchanged".
            require_client_authentication=True,
        )

    def for_channel(self) -> grpc.ChannelCredentials:
        """A channel keeps these for life."""
        identity = self._identity
        return grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)


def _configuration(identity: Identity) -> grpc.ServerCertificateConfiguration:
    pairs = [(identity.key, identity.certificate)]
    return grpc.ssl_server_certificate_configuration(pairs, identity.authority)
