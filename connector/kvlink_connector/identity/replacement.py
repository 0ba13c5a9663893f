"""Whether a checkpoint's files are still those that vLLM loaded.

Minutes can pass between vLLM's reading and ours, and rollouts write under the same path.
"""

import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from xxhash import xxh3_128

_WEIGHTS = ".bin", ".pt", ".safetensors"
_CONFIGS = "config.json", "params.json"


def survey(folder: Path) -> str:
    """Changes when a file of the checkpoint is written or replaced, or the path leads elsewhere."""
    files = (p for p in sorted(folder.iterdir()) if p.suffix in _WEIGHTS or p.name in _CONFIGS)
    found = [(file.name, file.stat()) for file in files if file.exists()]
    seen = [(name, it.st_ino, it.st_size, it.st_mtime_ns) for name, it in found]
    links = [path.lstat().st_mtime_ns for path in _way_to(folder) if path.is_symlink()]
    return xxh3_128(ascii((seen, links)).encode()).hexdigest()


def replaced(folder: Path, files: Iterable[Path], before: str | None, since: float) -> bool:
    """`before` is a survey from before vLLM began to read, at the time `since`."""
    if before is not None:
        if survey(folder) != before:
            return True
        files = [file for file in files if file.parent != folder or file.suffix not in _WEIGHTS]
    # For what no survey covers there are only the times, which a `chown` moves as well.
    now = time.time()

    def recent(moment: float) -> bool:
        return since < moment <= now  # A later time is another clock's.

    for file in files:
        for path in _way_to(file):
            found = path.lstat()
            if not recent(found.st_ctime):
                continue
            if path.is_symlink() or not path.is_dir():
                return True
            # A rename moves a folder's ctime and its parent's mtime. So do new entries in both,
            # as in /tmp, but those leave the folder's own two times equal.
            moved = found.st_ctime_ns != found.st_mtime_ns or path == file.parent
            if moved and recent(path.parent.stat().st_mtime):
                return True
    return False


def _way_to(path: Path) -> Iterator[Path]:
    """Every folder and symbolic link that leads to it, and itself."""
    for step in (path.absolute(), *path.absolute().parents):
        yield step
        if step.is_symlink():
            yield from _way_to(step.parent / os.readlink(step))
