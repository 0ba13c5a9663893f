"""The `kvlink_*` keys of `kv_connector_extra_config`."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from kvlink_proto import DEFAULT_SOCKET
from kvlink_proto.address import http_address
from kvlink_proto.pairing import UNKNOWN_WEIGHTS

PREFIX = "kvlink_"
MAX_ID_LENGTH = 256
PULL_ONLY = "KVLink supports only transfer_mode 'pull': push mode needs vLLM's own connector"

Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]
Text = Annotated[str, msgspec.Meta(min_length=1)]


class Settings(msgspec.Struct, frozen=True, rename=lambda name: PREFIX + name):
    socket: Text = msgspec.field(
        default_factory=lambda: os.environ.get("KVLINK_SOCKET") or DEFAULT_SOCKET
    )
    pool: Text = "default"
    weights_id: (
        Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int | None
    ) = None
    http_address: str | None = None
    stock_peers: bool = False
    startup_timeout: Seconds = 30.0
    lookup_timeout: Seconds = 5.0


def read_settings(extra_config: Mapping[str, Any]) -> Settings:
    """Raises ValueError for a key that is misspelt, a bad value, or what KVLink cannot do."""
    known = Settings.__struct_encode_fields__
    for key in extra_config:
        if key.startswith(PREFIX) and key not in known:
            near = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise ValueError(
                f"unknown key {key!r} in kv_connector_extra_config; did you mean {near!r}?"
            )
    try:
        settings = msgspec.convert(extra_config, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad kv_connector_extra_config: {error}") from None
    if settings.weights_id is not None and str(settings.weights_id).strip() in (
        "",
        UNKNOWN_WEIGHTS,
    ):
        raise ValueError(f"kvlink_weights_id {settings.weights_id!r} names no weights")
    if extra_config.get("transfer_mode", "pull") != "pull":
        raise ValueError(PULL_ONLY)
    if settings.http_address is None:
        return settings
    try:
        address = http_address(settings.http_address)
    except ValueError as error:
        raise ValueError(f"bad kvlink_http_address {settings.http_address!r}: {error}") from None
    return msgspec.structs.replace(settings, http_address=str(address))
