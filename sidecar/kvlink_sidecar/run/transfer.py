"""Adds KVLink to an engine's transfer config. What the user has set there stays."""

import hashlib
import os
import secrets
import socket
from typing import Any

from kvlink_proto import typed
from kvlink_proto.address import Address
from kvlink_proto.command import (
    DP,
    DP_ADDRESS,
    DP_PORT,
    OFFLOAD_BACKEND,
    OFFLOAD_SIZE,
    PCP,
    PP,
    TRANSFER,
    BadCommand,
    Command,
)

KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "replica": "kv_both"}
MODULE = "kvlink_connector"
_NIXL = "NixlConnector", "NixlPullConnector", "NixlPushConnector"
_EXTRA = "kv_connector_extra_config"
_POLICY = "kv_load_failure_policy"
_MULTI = "MultiConnector", "PdConnector"  # The second is Dynamo's.
# In the names of connectors that move no KV for P/D.
_STORES = "LMCache", "Offload", "Store", "Storage", "FlexKV", "HF3FS"


class Connector:
    """KVLink's part of a command's transfer config, which this changes in place."""

    def __init__(self, command: Command, role: str) -> None:
        _make_room(command)
        whole, kv_role = command.transfer, _kv_role(command, role)
        ours = _child(whole) if whole.get("kv_connector") in _MULTI else whole
        if (name := _default(ours, "kv_connector", _NIXL[0])) not in _NIXL:
            raise BadCommand(
                f"the command has the connector {name!r}: leave it out, or to keep it, "
                f"list it in the `connectors` of a MultiConnector in --{TRANSFER}"
            )
        if (module := _default(ours, "kv_connector_module_path", MODULE)) != MODULE:
            raise BadCommand(f"kv_connector_module_path is {module!r}: leave it out")
        # vLLM's examples give both sides kv_both, but a router needs to know the role.
        if ours.get("kv_role") not in (None, "kv_both", kv_role):
            raise BadCommand(f"kv_role {ours['kv_role']!r} contradicts --role {role}")
        ours["kv_role"] = kv_role
        _default(whole, "kv_role", kv_role)
        ours[_POLICY] = _default(whole, _POLICY, ours.get(_POLICY) or "recompute")
        self._extra = _extra(ours)
        if role == "replica":
            self.set("replica", True)
        elif self.get("replica").lower() == "true":
            raise BadCommand(f"kvlink_replica contradicts --role {role}")
        named = ours.get("engine_id") or whole.get("engine_id")
        self.headless = "headless" in command.flags
        self.needs_head = self.headless and _is_set(command, DP) and not self.get("http_address")
        self.engine_id = str(named or f"{role}-{_shared_name(command) or secrets.token_hex(4)}")
        (ours if ours.get("engine_id") else whole)["engine_id"] = self.engine_id

    def get(self, name: str) -> str:
        """A kvlink_* key, in any spelling that the connector takes. Empty if it is not set."""
        exact = {f"kvlink_{name}": self._extra.get(f"kvlink_{name}")}
        nested = [v for key, v in self._extra.items() if typed.bare(str(key)) == "kvlink"]
        for keys in exact, self._extra, *(inner for inner in nested if isinstance(inner, dict)):
            for key, value in keys.items():
                if value and typed.bare(str(key)).removeprefix("kvlink") == typed.bare(name):
                    return str(value)
        return ""

    def set(self, name: str, value: str | bool) -> None:
        self._extra[f"kvlink_{name}"] = value


def _kv_role(command: Command, role: str) -> str:
    """vLLM's NIXL connector allows these two kinds of parallelism only to a producer."""
    split = _is_set(command, PP) or _is_set(command, PCP)
    return "kv_producer" if role == "replica" and split else KV_ROLES[role]


def _is_set(command: Command, size: str) -> bool:
    return command.flags.get(size, "1").strip() != "1"


def _shared_name(command: Command) -> str:
    """The nodes of one engine all name the place where they meet, and no other engine's do."""
    for host, port in ("master-addr", "master-port"), (DP_ADDRESS, DP_PORT):
        if place := command.flags.get(host):
            place += socket.gethostname() * Address(place, 0).loopback
            return hashlib.sha256(f"{place}:{command.flags.get(port)}".encode()).hexdigest()[:8]
    return ""


def _make_room(command: Command) -> None:
    """Puts a connector that stores KV into a MultiConnector, with KVLink's own keys beside it."""
    given = command.transfer
    if any(word in str(given.get("kv_connector")) for word in _STORES):
        store, extra = given, _extra(given)
        own = {key: extra.pop(key) for key in [*extra] if typed.bare(str(key)).startswith("kvlink")}
        children = [{"kv_connector": _NIXL[0], _EXTRA: own}, store]
    elif store := _offloader(command):
        command.words += f"--{OFFLOAD_SIZE}", "None"  # Or vLLM would put it in KVLink's place.
        if given.get("kv_connector") in _MULTI:
            _default(_extra(given), "connectors", []).append(store)
            return
        extra = _extra(given)
        store[_EXTRA] = {k: v for k, v in extra.items() if "kvlink" not in str(k)} | store[_EXTRA]
        _default(given, "kv_connector", _NIXL[0])
        children = [given, store]
    else:
        return
    _default(store, "kv_role", "kv_both")
    shared = {key: given.pop(key) for key in ("engine_id", _POLICY) if key in given}
    command.transfer = {"kv_connector": _MULTI[0], **shared, _EXTRA: {"connectors": children}}


def _offloader(command: Command) -> dict[str, Any]:
    """The connector that vLLM would make for --kv-offloading-size, if that is given."""
    if (size := command.flags.get(OFFLOAD_SIZE, "None")) == "None":
        return {}
    if command.flags.get(OFFLOAD_BACKEND) == "lmcache":
        return {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", _EXTRA: {}}
    try:
        extra = {"cpu_bytes_to_use": int(float(size) * (1 << 30))}
    except (ValueError, OverflowError):
        raise BadCommand(f"--{OFFLOAD_SIZE} {size!r} is not a number of GiB") from None
    simple = os.environ.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0"
    name = "SimpleCPUOffloadConnector" if simple else "OffloadingConnector"
    return {"kv_connector": name, "kv_role": "kv_both", _EXTRA: extra}


def _child(multi: dict[str, Any]) -> dict[str, Any]:
    children = _default(_extra(multi), "connectors", [])
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise BadCommand("a MultiConnector's `connectors` must be a list of objects")
    found = [child for child in children if child.get("kv_connector") in _NIXL]
    if len(found) > 1:
        raise BadCommand("the MultiConnector has several NIXL connectors: keep one")
    if not found:  # First, since before vLLM 0.35 only the first connector's handshake counts.
        children.insert(0, {})
    ours: dict[str, Any] = (found or children)[0]
    return ours


def _extra(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(extra := _default(config, _EXTRA, {}), dict):
        raise BadCommand(f"{_EXTRA} must be a JSON object")
    return extra


def _default(config: dict[str, Any], key: str, value: object) -> Any:
    """Like setdefault, and it replaces a null too."""
    if config.get(key) is None:
        config[key] = value
    return config[key]
