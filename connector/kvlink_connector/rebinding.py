"""Swaps a collaborator that vLLM or NIXL gives no way to pass in, for one constructor call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def rebound(module: object, name: str, value: object) -> Iterator[None]:
    with _lock:
        original = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, original)
