"""Knows each LoRA adapter by a fingerprint, taken when vLLM loads it or first meets it."""

import json
import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvlink_connector.identity.files import Stamp, digest_files, stamp
from kvlink_connector.identity.fingerprint import Digests, digest_tensor, fingerprint
from kvlink_connector.identity.request import Adapter
from kvlink_connector.logs import RateLimitedWarnings, log

CONFIG = "adapter_config.json"
TENSORS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM's order.
MAX_REMEMBERED = 4096
_FORGOTTEN_CELLS = 1 << 20

_Stamp = tuple[Stamp, ...]


@dataclass
class _Known:
    identity: str
    files: tuple[Path, ...] = ()  # Empty if they could not be read.
    stamp: _Stamp = ()


class _History:
    """What each name and path last stood for. vLLM's prefix cache goes by those two."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[str, str], str] = OrderedDict()
        # By hash, the keys that have left the above. A collision only empties the prefix cache.
        self._forgotten = bytearray(_FORGOTTEN_CELLS)

    def replaces(self, adapter: Adapter, identity: str) -> bool:
        """Notes the identity, and returns whether KV of another one may be cached."""
        former = self._latest.pop(key := (adapter.name, adapter.path), None)
        was_forgotten = bool(self._forgotten[hash(key) % _FORGOTTEN_CELLS])
        self._latest[key] = identity
        if len(self._latest) > MAX_REMEMBERED:
            self._forgotten[hash(self._latest.popitem(last=False)[0]) % _FORGOTTEN_CELLS] = True
        return was_forgotten if former is None else former != identity


class Adapters:
    """Only `identity` and `take_replaced` are for a step, since the rest reads files."""

    def __init__(self, settings: dict[str, Any], find_folder: Callable[[str], str]) -> None:
        """`settings` are those of the engine that decide what an adapter does to KV."""
        self._settings = settings
        self._find_folder = find_folder
        self._known: dict[tuple[int, str], _Known] = {}  # By vLLM's number and the path.
        self._history = _History()
        self._changing = threading.RLock()  # vLLM's input thread calls `notice`.
        self._handed: dict[int, str] = {}  # To the workers, as tensors.
        self._names: dict[int, set[str]] = {}  # Under which requests have used each number.
        self._replaced: deque[str] = deque()
        self._warnings = RateLimitedWarnings()

    def identity(self, adapter: Adapter | None) -> str:
        if adapter is None:
            return ""
        known = self._known.get((adapter.number, adapter.path))
        if handed := self._handed.get(adapter.number):
            # If it has files as well, vLLM reads those after it has evicted the tensors.
            return handed if known and not known.files else _like_no_other()
        return known.identity if known else _like_no_other()

    def take_replaced(self) -> set[str]:
        """The names that have come to mean another adapter."""
        return {self._replaced.popleft() for _ in range(len(self._replaced))}

    def on_handed(self, by_rank: Sequence[Mapping[int, str]]) -> None:
        handed = {}
        for number in {number for rank in by_rank for number in rank}:
            found = [rank[number] for rank in by_rank if number in rank]
            handed[number] = found[0] if found == found[:1] * len(by_rank) else _like_no_other()
        for number in {*handed, *self._handed}:
            if handed.get(number) != self._handed.get(number):
                self._replaced.extend(self._names.get(number, set()).copy())
        gone, self._handed = self._handed.keys() - handed.keys(), handed
        for number in gone - {number for number, _ in self._known.copy()}:
            self._names.pop(number, None)

    @contextmanager
    def loading(self, adapter: Adapter) -> Iterator[None]:
        """Around vLLM's own reading, since the files may change between that and ours."""
        try:
            before = _stamp(self._files(adapter))
        except Exception:  # `notice` will say what is wrong.
            before = ()
        yield
        with self._changing:
            self.notice(adapter)
            known = self._known[adapter.number, adapter.path]
            if [each[:3] for each in known.stamp] != [each[:3] for each in before]:
                self._distrust(adapter, known)
                self._replaced.append(adapter.name)

    def notice(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            with self._changing:
                self._notice(adapter)

    def forget(self, number: int) -> None:
        with self._changing:
            for key in [key for key in self._known if key[0] == number]:
                del self._known[key]
            if number not in self._handed:  # Or `on_handed` has yet to report its names.
                self._names.pop(number, None)

    def _notice(self, adapter: Adapter) -> None:
        key = adapter.number, adapter.path
        self._names.setdefault(adapter.number, set()).add(adapter.name)
        if adapter.in_place or key not in self._known:
            self._note_loaded(adapter)
        elif (known := self._known[key]).stamp != (stamps := _stamp(known.files)) and stamps:
            # vLLM keeps the old adapter, until it evicts it and reads the files again.
            if self._read(adapter).identity != known.identity:
                self._distrust(adapter, known)
            known.stamp = stamps

    def _distrust(self, adapter: Adapter, known: _Known) -> None:
        self._warnings.warn(
            "rewritten",
            "KVLink: no KV will cross for adapter %r until it is loaded again: "
            "its files have changed",
            adapter.name,
        )
        known.identity = _like_no_other()
        # The prefix cache may come to hold KV of either version, so any load replaces it.
        self._history.replaces(adapter, known.identity)

    def _note_loaded(self, adapter: Adapter) -> None:
        known = self._read(adapter)
        if not known.files and (former := self._known.get((adapter.number, adapter.path))):
            known = known if former.files else former  # It is no news that it cannot be read.
        for (number, _), former in self._known.items() if adapter.in_place else ():
            if number == adapter.number and former.identity != known.identity:
                former.identity = _like_no_other()  # For requests that still name the old path.
                self._replaced.append(adapter.name)
        self._known[adapter.number, adapter.path] = known
        if self._history.replaces(adapter, known.identity):
            self._replaced.append(adapter.name)

    def _files(self, adapter: Adapter) -> tuple[Path, Path]:
        folder = Path(self._find_folder(adapter.path))
        tensors = (folder / name for name in TENSORS if (folder / name).exists())
        return folder / CONFIG, next(tensors, folder / TENSORS[0])

    def _read(self, adapter: Adapter) -> _Known:
        try:
            files = self._files(adapter)
            stamps, config = _stamp(files), json.loads(files[0].read_bytes())
            identity = _identity(digest_files(files[1:]), config, self._settings, adapter.is_3d)
        except Exception as error:  # It is for vLLM to say whether the adapter can be used.
            if adapter.number not in self._handed:
                message = "KVLink: no KV will cross for adapter %r, which it cannot read: %r"
                self._warnings.warn("unread", message, adapter.name, error)
            return _Known(_like_no_other())
        return _Known(identity, files, stamps)


def digest_handed(tensors: Any, config: Any, settings: dict[str, Any], is_3d: bool) -> str:
    """For a worker that is handed an adapter. It equals the adapter's files if the configs do."""
    try:
        digests = {name: digest_tensor(tensor) for name, tensor in tensors.items()}
        return _identity(digests, dict(config), settings, is_3d)
    except Exception as error:  # Of whatever a trainer has put there.
        log.warning(
            "KVLink: no KV will cross for an adapter whose tensors it cannot read: %r", error
        )
        return _like_no_other()


def _identity(
    digests: Digests, config: dict[str, Any], settings: dict[str, Any], is_3d: bool
) -> str:
    config.pop("base_model_name_or_path", None)
    how = _in_order(config), _in_order(settings), is_3d
    return fingerprint(digests | {"": json.dumps(how, sort_keys=True).encode()})


def _in_order(fields: dict[str, Any]) -> dict[str, Any]:
    """PEFT keeps the target modules in a set, and saves them in any order."""
    modules = fields.get("target_modules")
    if isinstance(modules, list | set):
        return fields | {"target_modules": sorted(modules)}
    return fields


def _stamp(files: tuple[Path, ...]) -> _Stamp:
    """Empty if the files are gone: vLLM cannot read them again either."""
    try:
        return tuple(map(stamp, files))
    except OSError:
        return ()


def _like_no_other() -> str:
    return f"unknown:{secrets.token_hex(12)}"
