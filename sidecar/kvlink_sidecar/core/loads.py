"""The recent loads of this node's engines that did not go well. Sans-IO."""

import itertools
import re
from collections import deque
from typing import NamedTuple

from kvlink_proto.loads import MAX_TEXT_BYTES, clip
from kvlink_proto.v1.admin_pb2 import LoadInfo
from kvlink_proto.v1.engine_pb2 import LoadReport, LoadResult

MAX_KEPT = 1000  # Of each result, so that a run of slow loads does not push out a failure.
MAX_LISTED = 1000  # At their longest, this many fit in a message between sidecars.
MAX_WANTED_BYTES = MAX_TEXT_BYTES - 64  # The rest is room for vLLM's prefixes.


class _Load(NamedTuple):
    at: float
    request_id: str
    decoder: str
    prefiller: str
    result: LoadResult.ValueType
    cause: str


class LoadBook:
    def __init__(self, node: str) -> None:
        self._node = node
        self._kept = {result: deque[_Load](maxlen=MAX_KEPT) for result in LoadResult.values()}

    def on_report(self, decoder: str, report: LoadReport, now: float) -> None:
        names = clip(report.request_id), clip(decoder), clip(report.prefiller)
        kept = self._kept.get(report.result, self._kept[LoadResult.LOAD_RESULT_UNSPECIFIED])
        kept.append(_Load(now - report.age_seconds, *names, report.result, clip(report.cause)))

    def count(self, result: LoadResult.ValueType, since: float) -> int:
        return sum(load.at > since for load in self._kept[result])

    def find(self, request_id: str, limit: int, now: float) -> list[LoadInfo]:
        """The newest of all, or of those for one request. Oldest first."""
        found = sorted(itertools.chain(*self._kept.values()))
        if request_id:
            pattern = _pattern(request_id)
            found = [load for load in found if pattern.search(load.request_id)]
        return [
            LoadInfo(
                request_id=load.request_id,
                decoder=load.decoder,
                prefiller=load.prefiller,
                result=load.result,
                cause=load.cause,
                node=self._node,
                age_seconds=round(now - load.at, 3),
            )
            for load in deque(found, maxlen=min(limit, MAX_LISTED))
        ]


def _pattern(request_id: str) -> re.Pattern[str]:
    """vLLM turns the id `X` into one like `1_cmpl-X-0-8f3a21bc`. `req-1` must not find `req-12`."""
    head = request_id.encode()[:MAX_WANTED_BYTES].decode(errors="ignore")
    end = r"(?![^\W_])" if head == request_id else ""
    return re.compile(rf"(?<![^\W_]){re.escape(head)}{end}")
