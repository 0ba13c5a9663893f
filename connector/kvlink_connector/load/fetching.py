"""A rank fetches a peer's cached prefix: it reads the tags, the KV, and the tags again.

NIXL cannot cancel a READ, and to cut the connection would fail the loads that requests depend on.
So a late fetch is only given up, and the scheduler keeps its blocks until the READ has ended.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec
import numpy as np

from kvlink_connector.links.bandwidth import Moved
from kvlink_connector.links.table import Link
from kvlink_connector.links.thread import Links
from kvlink_connector.nixl.agent import Agent, HostRead
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.prefixes import KEY_BYTES, TAG_BYTES, Fetch, Fetched, Taken
from kvlink_proto import transports

PATIENCE = 0.75
EVICTED = "the peer has evicted it"
_Tags = Any  # An array with a row of bytes for each block.


class Reader(Protocol):
    def can_fetch(self, key: str) -> bool: ...
    def post_fetch(self, fetch_id: str, blocks: Sequence[list[int]], tokens: int) -> None: ...
    def take_bytes(self, request_id: str) -> int: ...
    def end_read(self, request_id: str) -> None: ...


@dataclass(eq=False)
class _Job:
    id: str
    fetch: Fetch
    link: Link
    deadline: float
    steps: Generator[None, None, None] = field(init=False)
    tag_reads: list[HostRead] = field(default_factory=list)
    buffers: list[Any] = field(default_factory=list)
    posted: float = 0.0  # Its READs of KV, while they are in flight.
    broken: bool = False
    seconds: float = 0.0
    reported: bool = False


class Fetching:
    def __init__(
        self, vllm: Reader, agent: Agent, links: Links, report: Callable[[Fetched], None]
    ) -> None:
        self.ordered: dict[str, Fetch] = {}  # By id, until vLLM has named their blocks.
        self.jobs: dict[str, _Job] = {}
        self.drained: deque[str] = deque()  # For the scheduler: given up, and no longer in flight.
        self.last_posted = 0.0
        self._vllm, self._agent, self._links, self._report = vllm, agent, links, report
        self._spare: dict[int, list[Any]] = defaultdict(list)  # Registered buffers, by size.
        self._now = 0.0

    def start(self, fetch_id: str, now: float) -> None:
        fetch = self.ordered.pop(fetch_id)
        if (link := self._links.pin(fetch.holder)) is None:
            self._vllm.end_read(fetch_id)
            self._report(Fetched(fetch_id, fetch.start, error="the link to the peer is not ready"))
            return
        job = self.jobs[fetch_id] = _Job(fetch_id, fetch, link, now + PATIENCE)
        job.steps = self._steps(job)

    def on_polled(self, landed: set[str], broken: set[str], now: float) -> None:
        """Takes its own out of both sets."""
        for job in [self.jobs[each] for each in (*landed, *broken) if each in self.jobs]:
            # The link carries one read after another.
            job.seconds = now - max(job.posted, min(job.link.last_read, (job.posted + 3 * now) / 4))
            moved = Moved(self._vllm.take_bytes(job.id), now - job.posted, self._now - job.posted)
            job.posted, job.broken = 0.0, job.id in broken
            if not job.broken:
                self._links.on_read(job.link, moved, now)
            if job.reported:
                self.drained.append(job.id)
            landed.discard(job.id)
            broken.discard(job.id)

    def advance(self, now: float) -> None:
        self._now = now
        for job in list(self.jobs.values()):
            try:
                next(job.steps)
            except StopIteration:
                self._close(job)
            except Exception as error:  # vLLM asserts on block lists that do not fit.
                self._fail(job, str(error) if isinstance(error, ConnectionError) else repr(error))
                job.steps = self._settle(job)
            else:
                if now >= job.deadline:
                    self._fail(job, f"the peer has not sent it within {PATIENCE:g} s")

    def void_all(self) -> None:
        for job in self.jobs.values():
            self._fail(job, "this engine has slept, or its weights were replaced")

    def abandon(self) -> None:
        for job in self.jobs.values():
            for read in job.tag_reads:
                read.abandon()

    def _steps(self, job: _Job) -> Generator[None, None, None]:
        fetch, link = job.fetch, job.link
        assert link.remote is not None
        tables = link.remote.tables
        if not all(table.tags for table in tables) or not self._vllm.can_fetch(link.key):
            raise ConnectionError("the peer's cache has another shape")
        # There the peer's process does the copying, and would die if it slept meanwhile.
        if tables[0].may_unmap and link.transport in (transports.TCP, transports.UNKNOWN):
            raise ConnectionError("an engine in sleep mode cannot offer its cache over TCP")
        job.buffers = [self._buffer(table.slots * TAG_BYTES) for table in tables]
        ranks = [np.frombuffer(b, np.uint8).reshape(-1, TAG_BYTES) for b in job.buffers]
        yield from self._read_tags(job, tables, range(tables[0].slots))
        keys = [np.frombuffer(each, np.uint8).reshape(-1, KEY_BYTES) for each in fetch.keys]
        blocks = [_find(ranks[0][: tables[0].slots], wanted) for wanted in keys]
        before = [[tags[found] for found in blocks] for tags in ranks]
        end = min(_end_of(fetch, [t[:, :KEY_BYTES] for t in tags], keys) for tags in before)
        if end > fetch.start and not job.reported:
            if end < fetch.end:
                sizes = zip(blocks, fetch.block_sizes, strict=True)
                blocks = [found[: (end - fetch.start) // size] for found, size in sizes]
            yield from self._read_kv(job, blocks, end)
            read = np.concatenate(blocks)
            yield from self._read_tags(job, tables, range(read.min(), read.max() + 1))
            for tags, earlier in zip(ranks, before, strict=True):
                end = min(end, _end_of(fetch, [tags[found] for found in blocks], earlier))
            if end == fetch.end and not job.reported:
                self._tell_taken(tables[0], ranks[0], fetch.earlier, read)
        self._end(job, end, EVICTED * (end < fetch.end))

    def _tell_taken(self, table: RemoteTable, tags: _Tags, earlier: bytes, read: Any) -> None:
        keys = np.frombuffer(earlier, np.uint8).reshape(-1, KEY_BYTES)
        found = _find(tags[: table.slots], keys)
        copied = np.concatenate([found[(tags[found, :KEY_BYTES] == keys).all(axis=1)], read])
        with suppress(ConnectionError):  # A prefix is evicted from its end.
            self._agent.notify(table.agent, msgspec.msgpack.encode(Taken(copied[::-1].tolist())))

    def _read_tags(
        self, job: _Job, tables: Sequence[RemoteTable], blocks: range
    ) -> Generator[None, None, None]:
        at, length = blocks.start * TAG_BYTES, len(blocks) * TAG_BYTES
        self.last_posted = self._now
        for table, buffer in zip(tables, job.buffers, strict=True):
            target = ctypes.addressof(buffer) + at
            job.tag_reads.append(
                self._agent.gather(table.agent, [(table.tags + at, length)], target)
            )
        yield from self._settle(job)
        while job.tag_reads:
            job.tag_reads.pop().done()

    def _read_kv(self, job: _Job, blocks: Sequence[Any], end: int) -> Generator[None, None, None]:
        assert job.link.remote is not None
        job.posted = self.last_posted = self._now
        with self._agent.batching(table.agent for table in job.link.remote.tables):
            self._vllm.post_fetch(job.id, [found.tolist() for found in blocks], end)
        yield from self._settle(job)
        if job.broken:
            raise ConnectionError("NIXL's READ failed")

    def _settle(self, job: _Job) -> Generator[None, None, None]:
        while job.posted or any(read.in_flight() for read in job.tag_reads):
            yield

    def _fail(self, job: _Job, error: str) -> None:
        if not job.reported:
            self._links.probe(job.link.key)
            job.seconds = job.posted and self._now - job.posted
            self._end(job, job.fetch.start, error)

    def _end(self, job: _Job, end: int, error: str) -> None:
        if not job.reported:
            job.reported, evicted, holder = True, error == EVICTED, job.link.engine_id
            self._report(
                Fetched(job.id, end, holder, job.seconds, error, evicted, bool(job.posted))
            )

    def _close(self, job: _Job) -> None:
        del self.jobs[job.id]
        self._vllm.end_read(job.id)
        self._links.unpin(job.link)
        for buffer in job.buffers:
            self._spare[len(buffer)].append(buffer)

    def _buffer(self, size: int) -> Any:
        if spare := self._spare[size := 1 << (size - 1).bit_length()]:
            return spare.pop()
        self._agent.register_host(buffer := ctypes.create_string_buffer(size))
        return buffer


def _find(tags: _Tags, keys: Any) -> Any:
    """The block that has each key, or any other block where none does."""
    wanted = np.zeros(1 << 16, bool)  # By a key's first bytes, which rules out most blocks at once.
    wanted[keys[:, :2].copy().view(np.uint16)] = True
    likely = np.flatnonzero(wanted[tags.view(np.uint16)[:, 0]])
    if not len(likely):
        return np.zeros(len(keys), np.intp)
    order = np.argsort(heads := tags.view(np.uint64)[likely, 0])
    places = np.searchsorted(heads[order], keys[:, :8].copy().view(np.uint64)[:, 0])
    return likely[order[places.clip(max=len(likely) - 1)]]


def _end_of(fetch: Fetch, found: Sequence[_Tags], right: Sequence[_Tags]) -> int:
    """How far the fetch is of use, by where these tags first differ in each group."""
    end = fetch.end
    for ours, theirs, size in zip(found, right, fetch.block_sizes, strict=True):
        if len(wrong := np.flatnonzero((ours != theirs[: len(ours)]).any(axis=1))):
            good = int(wrong[0]) * size
            end = min(end, fetch.start + (fetch.unit and good - good % fetch.unit))
    return end
