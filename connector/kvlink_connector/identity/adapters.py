"""Knows each LoRA adapter by its files' fingerprint, taken when vLLM loads it or first meets it."""

import json
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvlink_connector.identity.fingerprint import fingerprint, sample_files
from kvlink_connector.identity.request import Adapter
from kvlink_connector.logs import RateLimitedWarnings

CONFIG = "adapter_config.json"
TENSORS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM's order.

_Stamp = tuple[tuple[int, int, int], ...]


@dataclass
class _Known:
    identity: str
    files: tuple[Path, ...] = ()
    stamp: _Stamp = ()


class Adapters:
    """Only `identity` and `take_replaced` are for a step, since the rest reads files."""

    def __init__(self, settings: dict[str, Any], find_folder: Callable[[str], str]) -> None:
        """`settings` are those of the engine that decide what an adapter does to KV."""
        self._settings = settings
        self._find_folder = find_folder
        self._known: dict[tuple[int, str], _Known] = {}  # By vLLM's number and the path.
        self._latest: dict[tuple[str, str], str] = {}  # By name and path, as vLLM's prefix cache.
        self._replaced: deque[str] = deque()
        self._warnings = RateLimitedWarnings()

    def identity(self, adapter: Adapter | None) -> str:
        if adapter is None:
            return ""
        known = self._known.get((adapter.number, adapter.path))
        return known.identity if known and known.identity else f"name:{adapter.name}"

    def take_replaced(self) -> set[str]:
        """The names that have come to mean another adapter."""
        return {self._replaced.popleft() for _ in range(len(self._replaced))}

    def notice(self, adapter: Adapter | None) -> None:
        if adapter is None:
            return
        key = adapter.number, adapter.path
        if adapter.in_place or key not in self._known:
            self._note_loaded(adapter)
        elif (known := self._known[key]).stamp != (stamp := _stamp(known.files)) and stamp:
            # vLLM keeps the old adapter, until it evicts it and reads the files again.
            if self._read(adapter).identity != known.identity:
                self._warnings.warn(
                    "rewritten",
                    "KVLink: no KV will cross for adapter %r until it is loaded again: "
                    "its files have changed",
                    adapter.name,
                )
                known.identity = _like_no_other()
            known.stamp = stamp

    def forget(self, number: int) -> None:
        for key in [key for key in self._known.copy() if key[0] == number]:
            del self._known[key]

    def _note_loaded(self, adapter: Adapter) -> None:
        known = self._read(adapter)
        for (number, _), former in self._known.copy().items() if adapter.in_place else ():
            if number == adapter.number and former.identity != known.identity:
                former.identity = _like_no_other()  # For requests that still name the old path.
                self._replaced.append(adapter.name)
        self._known[adapter.number, adapter.path] = known
        key = adapter.name, adapter.path
        if self._latest.get(key, known.identity) != known.identity:
            self._replaced.append(adapter.name)
        self._latest[key] = known.identity

    def _read(self, adapter: Adapter) -> _Known:
        try:
            folder = Path(self._find_folder(adapter.path))
            tensors = next(
                (folder / n for n in TENSORS if (folder / n).exists()), folder / TENSORS[0]
            )
            files = folder / CONFIG, tensors
            stamp, config = _stamp(files), json.loads(files[0].read_bytes())
            config.pop("base_model_name_or_path", None)
            how = _in_order(config), _in_order(self._settings), adapter.is_3d
            digests = sample_files([tensors]) | {"": json.dumps(how, sort_keys=True).encode()}
        except Exception as error:  # It is for vLLM to say whether the adapter can be used.
            self._warnings.warn(
                "unread", "KVLink: knowing adapter %r by its name alone: %r", adapter.name, error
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
