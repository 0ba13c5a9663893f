"""Adds KVLink to an engine's transfer config. What the user has set there stays."""

import secrets
from typing import Any

from kvlink_proto import typed
from kvlink_sidecar.run.command import PCP, PP, TRANSFER, BadCommand, Command

KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "replica": "kv_both"}
MODULE = "kvlink_connector"
_NIXL = "NixlConnector", "NixlPullConnector", "NixlPushConnector"
_EXTRA = "kv_connector_extra_config"
_POLICY = "kv_load_failure_policy"
_USE_MULTI = f"list it in the `connectors` of a MultiConnector in --{TRANSFER}"


class Connector:
    """KVLink's part of a command's transfer config, which this changes in place."""

    def __init__(self, command: Command, role: str) -> None:
        if "kv-offloading-size" in command.flags:
            cause = "with --kv-offloading-size, vLLM puts an offloading connector in KVLink's place"
            raise BadCommand(f"{cause}: {_USE_MULTI} instead")
        whole, kv_role = command.transfer, _kv_role(command, role)
        ours = _child(whole) if whole.get("kv_connector") == "MultiConnector" else whole
        if (name := _default(ours, "kv_connector", _NIXL[0])) not in _NIXL:
            raise BadCommand(f"the command has the connector {name!r}: to keep it, {_USE_MULTI}")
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
        if "headless" in command.flags and not (named and self.get("http_address")):
            raise BadCommand(
                "a --headless node drains the engine that it is part of: give all its nodes the "
                f"same --{TRANSFER}.engine_id and --{TRANSFER}.{_EXTRA}.kvlink_http_address"
            )
        self.engine_id = str(named or f"{role}-{secrets.token_hex(4)}")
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
    split = any(command.flags.get(flag, "1").strip() != "1" for flag in (PP, PCP))
    return "kv_producer" if role == "replica" and split else KV_ROLES[role]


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
