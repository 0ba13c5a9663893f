"""The one model and pool that a feed serves. Sans-IO."""

import functools
from collections.abc import Iterable, Iterator

from kvlink_proto.address import http_address
from kvlink_proto.v1.record_pb2 import EngineEntry, Role
from kvlink_proto.v1.serving_pb2 import Candidate


class Ambiguous(Exception):
    pass


class Scope:
    """What the operator has left open is settled by the first engines that are seen.

    The pool then stays. The model is the earliest that still has a decoder or a replica, so the
    feed follows a replacement, and returns if its first model was only away.
    """

    def __init__(self, model: str, pool: str) -> None:
        self._asked = model, pool
        self.chosen: tuple[str, str] | None = (model, pool) if model and pool else None
        self._seen: dict[tuple[str, str], None] = {}  # In order.

    def select(
        self, candidates: Iterable[Candidate], serving: bool = False
    ) -> tuple[list[Candidate], dict[str, bool]]:
        """Those to serve, and each warning with whether it is a fault. Raises Ambiguous.

        `serving` says that the feed offers engines, whether or not a sidecar vouches for them.
        """
        everyone = [(c, _scope(c.entry)) for c in candidates]
        fitting = set(filter(self._fits, {scope for _, scope in everyone}))
        meant = [(c, scope) for c, scope in everyone if scope in fitting]
        usable = [(c, scope) for c, scope in meant if _is_address(c.entry.http_address)]
        scopes = {scope for c, scope in usable if c.vouched_for} or {scope for _, scope in usable}
        if self.chosen is None and len(scopes) > 1:
            raise Ambiguous(f"the fleet has several models or pools: give {_flags(scopes)}")
        self.chosen = self.chosen or min(scopes, default=None)
        if self.chosen:
            self._seen |= dict.fromkeys(s for s in sorted(scopes) if s[1] == self.chosen[1])
        if len(self._seen) > 1:
            alive = {scope for c, scope in usable if _decodes(c)}
            still = (s for s in self._seen if s in alive or (serving and s == self.chosen))
            self.chosen = next(still, self.chosen)
        warnings = dict.fromkeys(_unaddressed(c.entry for c, _ in meant), True)
        if others := scopes - {self.chosen}:
            text = f"this feed serves one model and pool, and not {_flags(others)}"
            warnings[text] = False  # Another feed may well serve those.
        if everyone and not meant:
            flags = _flags({scope for _, scope in everyone})
            warnings[f"no engine has that model and pool: the fleet has {flags}"] = True
        return [c for c, scope in usable if scope == self.chosen], warnings

    def _fits(self, scope: tuple[str, str]) -> bool:
        return all(asked in ("", has) for asked, has in zip(self._asked, scope, strict=True))


def _scope(entry: EngineEntry) -> tuple[str, str]:
    return entry.served_model, entry.profile.pool


def _decodes(candidate: Candidate) -> bool:
    entry = candidate.entry
    answers = entry.profile.role in (Role.ROLE_KV_CONSUMER, Role.ROLE_REPLICA)
    return answers and candidate.vouched_for and not entry.draining


def _flags(scopes: Iterable[tuple[str, str]]) -> str:
    return " or ".join(f"--model {model!r} --pool {pool!r}" for model, pool in sorted(scopes))


@functools.lru_cache(maxsize=1 << 14)
def _is_address(text: str) -> bool:
    try:
        return str(http_address(text)) == text
    except ValueError:
        return False


def _unaddressed(entries: Iterable[EngineEntry]) -> Iterator[str]:
    for entry in entries:
        if not _is_address(entry.http_address):
            yield f"engine {entry.engine_id} has no kvlink_http_address, so no router hears of it"
