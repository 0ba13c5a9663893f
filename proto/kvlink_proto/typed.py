"""Durations, paths and names of settings, as people type them. Both sides read them alike."""

import difflib
import os
import re
from collections.abc import Collection

_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?) ?(us|ms|s|m|h|)")
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "": 1.0}


def duration(value: object, longest: float) -> float:
    match = _DURATION.fullmatch(str(value).strip().lower())
    if match is None or (seconds := float(match[1]) * _SECONDS[match[2]]) > longest:
        raise ValueError(f"expected a duration of at most {longest:g}s, such as 100ms, 5s or 5")
    return seconds


def path(text: str) -> str:
    """With `~` and `$NAME` expanded, since no shell has seen a file's or JSON's text."""
    return os.path.expanduser(os.path.expandvars(text.strip()))


def socket_path(text: str) -> str:
    """Also in gRPC's forms, `unix:PATH` and `unix://PATH`."""
    return path(re.sub(r"(?i)\A\s*unix:(//)?", "", text))


def bare(name: str) -> str:
    """A setting's name, whatever its letter case and separators."""
    return re.sub(r"[\W_]", "", name).lower()


def nearest(name: str, known: Collection[str]) -> str | None:
    """The name that this one may be a slip for. A far one would only mislead."""
    by_bare = {bare(each): each for each in known}
    close = difflib.get_close_matches(given := bare(name), by_bare, n=1, cutoff=0.75)
    partial = [
        b for b in by_bare if given.startswith(b) or b.startswith(given) or b.endswith(given)
    ]
    return by_bare[found[0]] if (found := close or partial) and len(given) > 2 else None
