"""Reads a setting's value, given as a flag's or a variable's text, or as a TOML value.

Each function raises ValueError with what it expected.
"""

import re
from dataclasses import replace

from kvlink_proto import typed
from kvlink_proto.address import Address
from kvlink_proto.channels import socket_target
from kvlink_sidecar.core.limits import MAX_NAME_BYTES

_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
DEFAULT_LISTEN = Address("127.0.0.1", 7410)
DEFAULT_METRICS_LISTEN = Address("127.0.0.1", 7411)
_ANY_PORT = replace(DEFAULT_LISTEN, port=0)
MAX_DELAY = 10.0
MAX_COUNT = 65535


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("expected printable text")
    return value.strip()


def name(value: object) -> str:
    if len((parsed := text(value)).encode()) > MAX_NAME_BYTES:
        raise ValueError(f"expected at most {MAX_NAME_BYTES} bytes")
    return parsed


def path(value: object) -> str:
    return typed.path(text(value))


def socket_path(value: object) -> str:
    socket_target(parsed := typed.socket_path(text(value)))
    return parsed


def listen_address(value: object, default: Address = DEFAULT_LISTEN) -> Address:
    """Either half may be left out. As is usual, `:PORT` is on every interface."""
    spelled = str(value).strip() if isinstance(value, str) or type(value) is int else ""
    if spelled.isdecimal():
        spelled = f"{default.host}:{spelled}"
    elif re.fullmatch(r":[0-9]+", spelled):
        spelled = f"0.0.0.0{spelled}"
    elif ":" not in spelled or spelled.endswith("]"):
        spelled = f"{spelled}:{default.port}"
    return Address.parse(spelled)


def metrics_address(value: object) -> Address:
    return listen_address(value, DEFAULT_METRICS_LISTEN)


def peer_address(value: object) -> Address:
    address = listen_address(value)
    if address.wildcard or address.port == 0:
        raise ValueError("expected an address that can be dialled")
    return address


def advertised_address(value: object) -> Address:
    """Port 0 stands for the port that the sidecar listens on."""
    return replace(peer_address(value), port=listen_address(value, _ANY_PORT).port)


def peer_addresses(value: object) -> tuple[Address, ...]:
    return tuple(peer_address(item) for item in _items(value))


def backends(value: object) -> tuple[str, ...]:
    names = tuple(item.upper() for item in _items(value))
    if not all(re.fullmatch(r"[A-Z0-9_]+", backend) for backend in names):
        raise ValueError("expected NIXL backend names, such as UCX")
    return names


def log_format(value: object) -> str:
    if (spelled := str(value).strip().lower()) not in ("text", "json"):
        raise ValueError("expected text or json")
    return spelled


def count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value).strip()) or int(str(value)) > MAX_COUNT:
        raise ValueError(f"expected a whole number from 0 to {MAX_COUNT}")
    return int(str(value))


def boolean(value: object) -> bool:
    if (spelled := str(value).strip().lower()) not in _TRUE + _FALSE:
        raise ValueError("expected true or false")
    return spelled in _TRUE


def delay(value: object) -> float:
    return typed.duration(value, MAX_DELAY)


def _items(value: object) -> list[str]:
    """One item or a list of them, each of which may be a comma-separated list."""
    given = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) or type(item) is int for item in given):
        raise ValueError("expected text, or a list of it")
    return [part for item in given for part in re.split(r"[,\s]+", str(item)) if part]
