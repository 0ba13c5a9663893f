"""Keeps the KV of former weights or adapters out of new requests.

vLLM leaves that to the operator. A prefiller would seal old KV under the new identity, and a
decoder would load only the rest of a prompt whose start it has cached.
"""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

from kvlink_connector.seam import hooks


class OldKv:
    def __init__(self, scheduler: Any, ours: object, warn: Callable[[str], None]) -> None:
        self._scheduler, self._ours, self._warn = scheduler, ours, warn
        self._weights_changed = False
        self._adapters: set[str] = set()

    def drop(self, cache: Any, adapters: set[str] | None = None) -> None:
        """After a change of these adapters, or else of the weights."""
        cache.evict_blocks(set(range(cache.block_pool.num_gpu_blocks)))
        for request in self._scheduler.requests.values():
            if request.num_computed_tokens and (adapters is None or _adapter(request) in adapters):
                # It will cache more blocks, which follow from its old ones. Nobody may find those.
                hashes = request.block_hashes
                hashes[:] = [secrets.token_bytes(len(each)) for each in hashes]
        if not (self._weights_changed or self._adapters):
            for connector in others(self._scheduler.connector, self._ours):
                self._distrust(connector)
        self._weights_changed |= adapters is None
        self._adapters |= adapters or set()

    def _distrust(self, connector: Any) -> None:
        """`reset_cache` would not do. Some connectors have none, vLLM's own keeps its tiers on
        disk, and other engines fill a shared store again."""
        hooks.ignore_hits(
            connector, lambda request: self._weights_changed or _adapter(request) in self._adapters
        )
        self._warn(
            f"{type(connector).__name__} may hold the KV of former weights or adapters, so this "
            "engine loads nothing from it for those that were replaced. Empty its store"
        )


def others(connector: Any, ours: object) -> Iterator[Any]:
    """The connectors beside the one whose scheduler is `ours`."""
    if hasattr(connector, "_connectors"):
        for child in connector._connectors:
            yield from others(child, ours)
    elif getattr(connector, "connector_scheduler", None) is not ours:
        yield connector


def _adapter(request: Any) -> str | None:
    return request.lora_request.name if request.lora_request else None
