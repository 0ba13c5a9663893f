"""Handshakes of an identity with itself. gRPC's is the one that counts, and `ssl` says why."""

import contextlib
import os
import secrets
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from kvlink_proto.channels import CHANNEL_OPTIONS
from kvlink_sidecar.tls import SERVER_NAME

TIMEOUT = 5.0


def refusal_by_ssl(authority: bytes, certificate: bytes, key: bytes) -> str | None:
    def context(side: int) -> ssl.SSLContext:
        made = ssl.SSLContext(side)
        made.verify_mode = ssl.CERT_REQUIRED
        made.load_verify_locations(cadata=authority.decode())
        with _as_file(certificate + key) as both:
            made.load_cert_chain(both, password="")
        return made

    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        client = context(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(back, there, False, SERVER_NAME)
        server = context(ssl.PROTOCOL_TLS_SERVER).wrap_bio(there, back, True)
        for side in (client, server) * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        return str(getattr(error, "verify_message", error.reason))
    return None


def refusal_by_grpc(authority: bytes, certificate: bytes, key: bytes) -> str | None:
    address = f"unix-abstract:kvlink-trial-{secrets.token_hex(8)}"
    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
    server = grpc.server(ThreadPoolExecutor(1))
    try:
        serving = grpc.ssl_server_credentials([(key, certificate)], authority, True)
        server.add_secure_port(address, serving)
    except RuntimeError:
        return "it cannot load it"
    server.start()
    dialling = grpc.ssl_channel_credentials(authority, key, certificate)
    try:
        with grpc.secure_channel(address, dialling, options) as channel:
            channel.unary_unary("/no/method", bytes, bytes)(b"", timeout=TIMEOUT)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # That answer follows a handshake.
            return str(error.details()).replace(address, "itself")
    finally:
        server.stop(None).wait()
    return None


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` takes a key only by its path."""
    with open(os.memfd_create("kvlink-tls"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"
