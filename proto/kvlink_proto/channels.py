"""gRPC settings that every KVLink channel and server needs."""

import os
from urllib.parse import quote

import grpc

MAX_MESSAGE_BYTES = 64 << 20
MAX_SOCKET_PATH_BYTES = 107

Options = list[tuple[str, int | str]]

_SHARED: Options = [
    # Otherwise each message draws a ping and its answer, by which gRPC tunes this window.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
CHANNEL_OPTIONS: Options = [
    *_SHARED,
    ("grpc.enable_http_proxy", 0),  # `http_proxy` would divert even loopback.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),  # The default grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's backoff.
]
SERVER_OPTIONS: Options = [
    *_SHARED,
    ("grpc.so_reuseport", 0),  # By default two servers share a port in silence.
]


def socket_target(path: str) -> str:
    """gRPC's name for a Unix socket. Raises ValueError if no socket can have this path."""
    absolute = os.fsencode(os.path.abspath(path))
    if len(absolute) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(
            f"{path!r} is {len(absolute)} bytes long, "
            f"and a Unix socket's path ends at {MAX_SOCKET_PATH_BYTES}"
        )
    return f"unix:{quote(absolute)}"


def socket_channel(path: str) -> grpc.Channel:
    return grpc.insecure_channel(socket_target(path), CHANNEL_OPTIONS)
