"""The one model and pool that a feed serves. Sans-IO."""

from collections.abc import Iterable, Iterator

from kvlink_proto.address import http_address
from kvlink_proto.v1.record_pb2 import EngineEntry
from kvlink_proto.v1.serving_pb2 import Candidate


class Ambiguous(Exception):
    pass


class Scope:
    """What the operator has left open is fixed by the first engines that are seen."""

    def __init__(self, model: str, pool: str) -> None:
        self._asked = model, pool
        self.chosen: tuple[str, str] | None = (model, pool) if model and pool else None

    def select(self, candidates: Iterable[Candidate]) -> tuple[list[Candidate], dict[str, bool]]:
        """Those to serve, and each warning with whether it is a fault. Raises Ambiguous."""
        everyone = list(candidates)
        meant = [c for c in everyone if self._fits(c.entry)]
        usable = [c for c in meant if _has_address(c.entry)]
        scopes = {_scope(c.entry) for c in usable if c.vouched_for} or {
            _scope(c.entry) for c in usable
        }
        if self.chosen is None and len(scopes) > 1:
            raise Ambiguous(f"the fleet has several models or pools: give {_flags(scopes)}")
        self.chosen = self.chosen or min(scopes, default=None)
        warnings = dict.fromkeys(_unaddressed(c.entry for c in meant), True)
        if others := scopes - {self.chosen}:
            text = f"this feed keeps to its first model and pool, and not {_flags(others)}"
            warnings[text] = False  # Another feed may well serve those.
        if everyone and not meant:
            flags = _flags({_scope(c.entry) for c in everyone})
            warnings[f"no engine has that model and pool: the fleet has {flags}"] = True
        return [c for c in usable if _scope(c.entry) == self.chosen], warnings

    def _fits(self, entry: EngineEntry) -> bool:
        pairs = zip(self._asked, _scope(entry), strict=True)
        return all(asked in ("", has) for asked, has in pairs)


def _scope(entry: EngineEntry) -> tuple[str, str]:
    return entry.served_model, entry.profile.pool


def _flags(scopes: Iterable[tuple[str, str]]) -> str:
    return " or ".join(f"--model {model!r} --pool {pool!r}" for model, pool in sorted(scopes))


def _has_address(entry: EngineEntry) -> bool:
    try:
        return str(http_address(entry.http_address)) == entry.http_address
    except ValueError:
        return False


def _unaddressed(entries: Iterable[EngineEntry]) -> Iterator[str]:
    for entry in entries:
        if not _has_address(entry):
            yield f"engine {entry.engine_id} has no kvlink_http_address, so no router hears of it"
