"""Knows each LoRA adapter by its files' fingerprint, taken when vLLM loads it or first meets it."""

import json
import secrets
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvlink_connector.identity.fingerprint import fingerprint, sample_files
from kvlink_connector.logs import RateLimitedWarnings

CONFIG = "adapter_config.json"
TENSORS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM's order.
# The engine's settings that decide what an adapter does to KV.
SETTINGS = ("enable_embedding_modules", "enable_tower_connector_lora", "target_modules")

_Stamp = tuple[tuple[int, int, int], ...]


@dataclass
class _Known:
    identity: str
    files: tuple[Path, ...] = ()
    stamp: _Stamp = ()


class Adapters:
    """Only `identity` and `take_replaced` are for a step, since the rest reads files."""

    def __init__(self, lora_config: Any) -> None:
        self._settings = {name: getattr(lora_config, name, None) for name in SETTINGS}
        self._known: dict[tuple[int, str], _Known] = {}  # By vLLM's number and the path.
        self._latest: dict[tuple[str, str], str] = {}  # By name and path, as vLLM's prefix cache.
        self._replaced: deque[str] = deque()
        self._warnings = RateLimitedWarnings()

    def identity(self, lora: Any) -> str:
        if lora is None:
            return ""
        known = self._known.get((lora.lora_int_id, lora.lora_path))
        return known.identity if known and known.identity else f"name:{lora.lora_name}"

    def take_replaced(self) -> set[str]:
        """The names that have come to mean another adapter."""
        return {self._replaced.popleft() for _ in range(len(self._replaced))}

    def notice(self, lora: Any) -> None:
        if lora is None:
            return
        key = lora.lora_int_id, lora.lora_path
        if lora.load_inplace or key not in self._known:
            self._note_loaded(lora)
        elif (known := self._known[key]).stamp != (stamp := _stamp(known.files)) and stamp:
            # vLLM keeps the old adapter, until it evicts it and reads the files again.
            if self._read(lora).identity != known.identity:
                self._warnings.warn(
                    "rewritten",
                    "KVLink: no KV will cross for adapter %r until it is loaded again: "
                    "its files have changed",
                    lora.lora_name,
                )
                known.identity = _like_no_other()
            known.stamp = stamp

    def forget(self, number: int) -> None:
        for key in [key for key in self._known.copy() if key[0] == number]:
            del self._known[key]

    def _note_loaded(self, lora: Any) -> None:
        known = self._read(lora)
        for (number, _), former in self._known.copy().items() if lora.load_inplace else ():
            if number == lora.lora_int_id and former.identity != known.identity:
                former.identity = _like_no_other()  # For requests that still name the old path.
                self._replaced.append(lora.lora_name)
        self._known[lora.lora_int_id, lora.lora_path] = known
        key = lora.lora_name, lora.lora_path
        if self._latest.get(key, known.identity) != known.identity:
            self._replaced.append(lora.lora_name)
        self._latest[key] = known.identity

    def _read(self, lora: Any) -> _Known:
        from vllm.lora.utils import get_adapter_absolute_path

        try:
            folder = Path(get_adapter_absolute_path(lora.lora_path))
            tensors = next(
                (folder / n for n in TENSORS if (folder / n).exists()), folder / TENSORS[0]
            )
            files = folder / CONFIG, tensors
            stamp, config = _stamp(files), json.loads(files[0].read_bytes())
            config.pop("base_model_name_or_path", None)
            how = _in_order(config), _in_order(self._settings), lora.is_3d_lora_weight
            digests = sample_files([tensors]) | {"": json.dumps(how, sort_keys=True).encode()}
        except Exception as error:  # It is for vLLM to say whether the adapter can be used.
            self._warnings.warn(
                "unread", "KVLink: knowing adapter %r by its name alone: %r", lora.lora_name, error
            )
            return _Known("")
        return _Known(fingerprint(digests), files, stamp)


def _in_order(fields: dict[str, Any]) -> dict[str, Any]:
    """PEFT keeps the target modules in a set, and saves them in any order."""
    modules = fields.get("target_modules")
    return fields | {"target_modules": sorted(modules)} if isinstance(modules, list) else fields


def _stamp(files: tuple[Path, ...]) -> _Stamp:
    """Empty if the files are gone: vLLM cannot read them again either."""
    try:
        return tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, files))
    except OSError:
        return ()


def _like_no_other() -> str:
    return f"unknown:{secrets.token_hex(12)}"
