"""Passes on the summaries of engines' caches, which it does not look into. Sans-IO.

An engine's log has its last whole summary and the changes since. Each reader has a place in it, so
a slow reader makes nothing grow. Engines keep their logs short, by sending a whole one in time.
"""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field

from kvlink_proto.summaries import ANCHOR_BYTES, MAX_ANCHORS
from kvlink_proto.v1.engine_pb2 import Summary

PAGE_BYTES = MAX_ANCHORS * ANCHOR_BYTES
MAX_LOG_BYTES = 3 * PAGE_BYTES
_OVERHEAD = 64


@dataclass
class _Log:
    summaries: list[Summary] = field(default_factory=list)
    size: int = 0


Places = dict[str, tuple[_Log, int]]  # By incarnation, how far one reader has come.


class SummaryLogs:
    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}

    def add(self, summary: Summary) -> None:
        if summary.whole:
            self._logs[summary.incarnation] = _Log()
        if log := self._logs.get(summary.incarnation):
            log.size += _size(summary)
            if log.size <= MAX_LOG_BYTES:  # Otherwise it is out of date until the next whole one.
                log.summaries.append(copy(summary))  # It would keep its whole message alive.

    def keep_only(self, incarnations: Collection[str]) -> None:
        self._logs = {key: log for key, log in self._logs.items() if key in incarnations}

    def news(self, places: Places, wanted: Collection[str]) -> list[Summary]:
        """About a page of it, and moves the places on. An empty whole one withdraws an engine."""
        gone = [key for key in places if key not in wanted or key not in self._logs]
        found, size = [Summary(incarnation=key, whole=True) for key in gone], 0
        for key in gone:
            del places[key]
        for key in [*(key for key in wanted if key not in places), *places]:  # In turns.
            if (log := self._logs.get(key)) is None:
                continue
            read, count = places.get(key, (log, 0))
            if unread := log.summaries[count if read is log else 0 :]:
                places.pop(key, None)
                places[key] = log, len(log.summaries)
                found += unread
                if (size := size + sum(map(_size, unread))) >= PAGE_BYTES:
                    break
        return found


def _size(summary: Summary) -> int:
    return len(summary.added) + len(summary.removed) + _OVERHEAD
