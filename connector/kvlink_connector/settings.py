"""The `kvlink_*` keys of `kv_connector_extra_config`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from kvlink_proto import DEFAULT_SOCKET, transports, typed
from kvlink_proto.address import Address, api_ports
from kvlink_proto.pairing import UNKNOWN_WEIGHTS

PREFIX = "kvlink_"
MAX_ID_LENGTH = 256
LONGEST_TIMEOUT = 86400
LEG_TIMEOUTS = "push_registration_timeout", "decoder_kv_blocks_ttl"  # As vLLM reads them.

Seconds = Annotated[float, msgspec.Meta(gt=0, le=LONGEST_TIMEOUT)]
Text = Annotated[str, msgspec.Meta(min_length=1)]


class Keys(msgspec.Struct, frozen=True, rename=lambda name: PREFIX + name):
    socket: Text = msgspec.field(
        default_factory=lambda: os.environ.get("KVLINK_SOCKET") or DEFAULT_SOCKET
    )
    pool: Text = "default"
    weights_id: (
        Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int | None
    ) = None
    http_address: str | None = None
    transports: frozenset[str] | None = None
    replica: bool = False
    share_prefixes: bool = True
    stock_peers: bool = False
    untested_vllm: bool = False
    patch_ucx: bool = True
    startup_timeout: Seconds = 30.0
    lookup_timeout: Seconds = 5.0


class Settings(Keys, frozen=True):
    warnings: tuple[str, ...] = ()  # For the log and for `kvlink doctor`.
    push: bool = False
    leg_timeout: float = 480.0  # How long a push request waits for its prefill to arrive.

    def api(self, dp_rank: int) -> tuple[str, str]:
        """The scheme and HOST:PORT of this rank's API, as an `EngineEntry` states them."""
        if self.http_address is None:
            return "", ""
        scheme, first, count = api_ports(self.http_address)
        return scheme, str(Address(first.host, first.port + dp_rank % count))


_KEYS = {typed.bare(key): key for key in Keys.__struct_encode_fields__}


def read_settings(extra_config: Mapping[str, Any], push_class: bool = False) -> Settings:
    """Raises ValueError for a bad key or value under the exact prefix.

    A key in any other spelling is taken or ignored, with a warning.
    """
    given = {key: value for key, value in extra_config.items() if key in _KEYS.values()}
    keys, warnings = _read(given), []
    for spelled, value in _spelled_otherwise(extra_config):
        try:
            key = _key_for(spelled)
            if given.get(key, value) != value:
                raise ValueError(f"{key} is set as well")
            keys = _read(given | {key: value})
        except ValueError as error:
            if spelled.startswith(PREFIX):
                raise ValueError(
                    f"bad key {spelled!r} in kv_connector_extra_config: {error}"
                ) from None
            warnings.append(f"the key {spelled!r} is ignored: {error}")
        else:
            given[key] = value
            warnings.append(f"the key {spelled!r} is taken for {key}")
    return Settings(
        **msgspec.structs.asdict(keys),
        **_mode(extra_config, push_class),
        warnings=(*warnings, *_stray_variables()),
    )


def _mode(extra_config: Mapping[str, Any], push_class: bool) -> dict[str, Any]:
    given = extra_config.get("transfer_mode", "pull")
    if (mode := str(given).strip().lower()) not in ("pull", "push"):
        raise ValueError(f"bad transfer_mode {given!r}: expected 'pull' or 'push'")
    if not (push_class or mode == "push"):
        return {}
    if extra_config.get("bidirectional_kv_xfer"):
        raise ValueError("push mode does not support bidirectional_kv_xfer, as in vLLM's own")
    if (key := next((key for key in LEG_TIMEOUTS if key in extra_config), None)) is None:
        return {"push": True}
    try:
        timeout = typed.duration(extra_config[key], LONGEST_TIMEOUT)
    except ValueError as error:
        raise ValueError(f"bad {key}: {error}") from None
    return {"push": True, "leg_timeout": timeout}


def _spelled_otherwise(extra_config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for spelled, value in extra_config.items():
        bare = typed.bare(spelled)
        if bare == "kvlink" and isinstance(value, Mapping):
            yield from ((f"kvlink.{inner}", each) for inner, each in value.items())
        elif spelled not in _KEYS.values() and (
            bare.startswith("kvlink") or f"kvlink{bare}" in _KEYS
        ):
            yield spelled, value


def _key_for(spelled: str) -> str:
    bare = typed.bare(spelled).replace("kvlinkkvlink", "kvlink")
    if bare in _KEYS:
        return _KEYS[bare]
    near = _near(bare)
    raise ValueError(f"did you mean {near!r}?" if near else f"use {', '.join(_KEYS.values())}")


def _near(name: str) -> str | None:
    names = [key.removeprefix(PREFIX) for key in _KEYS.values()]
    near = typed.nearest(typed.bare(name).removeprefix("kvlink"), names)
    return near and PREFIX + near


def _stray_variables() -> Iterator[str]:
    """Not every other KVLINK_* one: the sidecar's may be here too, and those of Kubernetes."""
    for name in sorted(os.environ):
        if name != "KVLINK_SOCKET" and name.lower().startswith(PREFIX) and (key := _near(name)):
            yield f"the variable {name!r} is ignored: set {key} in kv_connector_extra_config"


def _read(given: Mapping[str, Any]) -> Keys:
    plain = dict(given)
    for key in (key for key in given if key.endswith("_timeout")):
        with suppress(ValueError):  # What is wrong with it is then said below.
            plain[key] = typed.duration(given[key], LONGEST_TIMEOUT)
    if given.get("kvlink_transports") is not None:
        plain["kvlink_transports"] = _transports(given["kvlink_transports"])
    try:
        keys = msgspec.convert(plain, Keys, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad kv_connector_extra_config: {error}") from None
    if keys.weights_id is not None and str(keys.weights_id).strip() in ("", UNKNOWN_WEIGHTS):
        raise ValueError(f"kvlink_weights_id {keys.weights_id!r} names no weights")
    try:
        address = None if keys.http_address is None else _spelled(*api_ports(keys.http_address))
    except ValueError as error:
        raise ValueError(f"bad kvlink_http_address {keys.http_address!r}: {error}") from None
    return msgspec.structs.replace(
        keys, socket=typed.socket_path(keys.socket), http_address=address
    )


def _spelled(scheme: str, first: Address, count: int) -> str:
    ports = f"-{first.port + count - 1}" if count > 1 else ""
    return f"{scheme}://{first}{ports}".removeprefix("://")


def _transports(value: object) -> list[str] | None:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if (names := re.findall(r"[^,;\s]+", text.lower())) == ["any"]:
        return None
    if not names or not set(names) <= set(transports.NAMED):
        known = ", ".join(transports.NAMED)
        raise ValueError(f"bad kvlink_transports {value!r}: expected some of {known}")
    return names
