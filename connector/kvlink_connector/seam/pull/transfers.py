"""The operations on vLLM's NIXL worker that links and reads need. Its data path is only called."""

import copy
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.platforms import current_platform

from kvlink_connector.seam import hooks
from kvlink_connector.wire.push import Part
from kvlink_connector.wire.region import Region

Ranks = tuple[int, int]  # PP rank, TP rank.
Conversion = tuple[bool, ...]
_NO_CONVERSION: Conversion = False, False

hooks.divert_handshakes(base_worker)


class _PayloadSocket:
    """Stands in for the ZMQ socket of vLLM's handshake, and answers from payloads at hand."""

    def __init__(self, payloads: Mapping[Ranks, bytes], engine_key: str, as_hash: str) -> None:
        self._as_hash = as_hash
        self._payloads = payloads
        self._engine_key = engine_key
        self._asked: Ranks = (0, 0)

    def setsockopt(self, option: int, value: int) -> None:
        """Only a timeout is set, and this socket never waits."""

    def send(self, query: bytes) -> None:
        _, pp_rank, tp_rank = msgspec.msgpack.decode(query)
        self._asked = pp_rank, tp_rank

    def recv_multipart(self) -> list[bytes]:
        payload = msgspec.msgpack.decode(self._payloads[self._asked])
        metadata = msgspec.msgpack.decode(payload["agent_metadata_bytes"])
        metadata["engine_id"] = self._engine_key
        payload["compatibility_hash"] = self._as_hash or payload["compatibility_hash"]
        payload["agent_metadata_bytes"] = msgspec.msgpack.encode(metadata)
        # vLLM wants the peer's clock. The offset that it works out is thrown away.
        return [msgspec.msgpack.encode(payload), msgspec.msgpack.encode(time.perf_counter())]


class _PerThread(threading.local):
    def __init__(self) -> None:
        # How vLLM converts KV that has landed. A handshake sets this, and the step reads it.
        self.conversion = _NO_CONVERSION
        # vLLM reports these at the step's next poll, so the reading thread keeps its own.
        self.failures: set[str] = set()


def _flag(index: int) -> Any:
    def set_one(worker: "Transfers", value: bool) -> None:
        own = worker._own
        own.conversion = (*own.conversion[:index], value, *own.conversion[index + 1 :])

    return property(lambda worker: worker._own.conversion[index], set_one)


def _cut(blocks: list[int], logical: list[int], span: range) -> list[int]:
    """`span` counts logical blocks, each of which may be several of the kernel's."""
    each = len(blocks) // max(1, len(logical))
    return list(blocks[span.start * each : span.stop * each])


def _unless_empty(blocks: list[int], span: range) -> list[int]:
    return blocks if span else []


class Transfers(NixlPullConnectorWorker):  # type: ignore[misc]
    # vLLM has one of each for all peers, so one link that needs a conversion would have the reads
    # of every link converted. Here each thread has its own, and each link's are kept apart.
    enable_permute_local_kv = _flag(0)
    enable_heterogeneous_attn_post_process = _flag(1)
    _recv_failures: Any = property(
        lambda worker: worker._own.failures,
        lambda worker, failures: setattr(worker._own, "failures", failures),
    )

    def __init__(self, *arguments: Any, build_agent: hooks.Method) -> None:
        self._own = _PerThread()
        self._conversions: dict[str, Conversion] = {}  # By engine key.
        self._unconverted: set[str] = set()  # Good reads, within one `get_transfer_results`.
        with hooks.building_agent(base_worker, build_agent):
            super().__init__(*arguments)
        self._unposted: dict[str, Any] = {}  # By request id, vLLM's description of its read.
        self._posted: dict[str, set[Any]] = {}  # By request id, the handles of its READs.
        self._recording = threading.Lock()  # vLLM notes a READ's figures in several lists.

    def use_device(self) -> None:
        """A thread needs CUDA's context before it calls NIXL, or UCX will not use NVLink."""
        if not self.use_host_buffer:
            current_platform.set_device(self.device_id)

    def load_remote(
        self,
        engine_key: str,
        payloads: Mapping[Ranks, bytes],
        dcp_size: int,
        clock_offset: float | None,
        compatible: bool = False,
    ) -> tuple[dict[Ranks, str], int]:
        """Returns the agents loaded, and how many of this engine's ranks load each of them.

        `compatible` stands in for vLLM's check of the hash, which minds the model's name.
        """
        pp_size, tp_size = (max(ranks) + 1 for ranks in zip(*payloads, strict=True))
        before = set(self.nixl_wrapper.loaded)
        self._own.conversion = _NO_CONVERSION
        socket = _PayloadSocket(payloads, engine_key, self.compat_hash if compatible else "")
        try:
            with hooks.handshaking(socket):
                agents, _ = self._nixl_handshake("", 0, tp_size, engine_key, dcp_size, pp_size)
        except Exception:
            self._remote_agents[engine_key] = dict(enumerate(self.nixl_wrapper.loaded - before))
            self.unload_remote(engine_key)
            raise
        self._remote_agents[engine_key] = agents
        self._conversions[engine_key] = self._own.conversion
        if clock_offset is not None:
            self._engine_clock_offset[engine_key] = clock_offset
        return agents, self.transfer_topo.dcp_consumer_count(tp_size, dcp_size)

    def unload_remote(self, engine_key: str) -> None:
        self._conversions.pop(engine_key, None)
        self._cleanup_remote_engine(engine_key, log_eviction=False)

    def post_read(self, request_id: str) -> None:
        with self._posting(request_id):
            super()._read_blocks_for_req(request_id, self._unposted[request_id])

    def post_part(self, request_id: str, key: str, part: Part) -> None:
        """To vLLM, a part of a push request is a shorter prompt with a longer local hit."""
        whole = self._unposted[request_id]
        local, physical = whole.local_block_ids, whole.local_physical_block_ids
        whole.remote.engine_id = key
        read = whole if part.is_last else copy.copy(whole)
        with self._posting(request_id):
            spans = part.spans([len(blocks) for blocks in local])
            cached = list(whole.local_num_computed_blocks)
            for group, span in zip(self.kv_cache_config.transfer_group_ids, spans, strict=True):
                cached[group] += span.start
            read.local_num_computed_blocks = tuple(cached)
            # vLLM pairs blocks from the end, but takes none for all.
            remote = part.blocks if part.is_last else map(_unless_empty, part.blocks, spans)
            read.remote = replace(whole.remote, block_ids=tuple(remote), num_tokens=part.end)
            try:
                read.local_block_ids = tuple(map(_cut, local, local, spans))
                read.local_physical_block_ids = tuple(map(_cut, physical, local, spans))
                if part.is_last or any(spans):
                    super()._read_blocks_for_req(request_id, read)
            finally:  # At the end vLLM converts, or gives up, all of the request's blocks.
                whole.local_block_ids, whole.local_physical_block_ids = local, physical

    def can_fetch(self, key: str) -> bool:
        groups_match = getattr(self, "_groups_match", None)  # Only from 0.36 can they differ.
        return self.reads_in_parts(key) and (groups_match is None or groups_match(key))

    def post_fetch(self, fetch_id: str, blocks: Sequence[list[int]], tokens: int) -> None:
        """The peer's `blocks` go to the first of the fetch's own, in each group."""
        read, spans = self._unposted[fetch_id], [range(len(group)) for group in blocks]
        local, physical = read.local_block_ids, read.local_physical_block_ids
        with self._posting(fetch_id):
            read.remote.block_ids, read.remote.num_tokens = tuple(blocks), tokens
            read.local_block_ids = tuple(map(_cut, local, local, spans))
            read.local_physical_block_ids = tuple(map(_cut, physical, local, spans))
            super()._read_blocks_for_req(fetch_id, read)

    @contextmanager
    def _posting(self, request_id: str) -> Iterator[None]:
        """A poll then ends the read, also if nothing was posted."""
        try:
            yield
        except Exception:
            self._recv_failures.add(request_id)  # Or the part that was posted passes for the whole.
            raise
        finally:
            handles = self._recving_transfers[request_id]
            self._posted.setdefault(request_id, set()).update(handles)
            self.nixl_wrapper.moved.update(dict.fromkeys(handles, 0))

    def reads_in_parts(self, key: str) -> bool:
        """Between kernel blocks of two sizes, vLLM zeroes what the last read has not covered."""
        remote = self.transfer_topo.get_engine_info(key)
        theirs = remote.remote_block_size, remote.remote_physical_blocks_per_logical
        return theirs == (self.block_size, self._physical_blocks_per_logical_kv_block)

    def poll_reads(self) -> tuple[set[str], set[str]]:
        """Of the requests whose READs have all ended: those that landed, and those that failed."""
        with self._recording:
            ended, newly_failed = super()._pop_done_transfers(self._recving_transfers)
        failures = self._recv_failures | newly_failed
        self._recv_failures = failures - ended
        return ended - failures, ended & failures

    def get_kv_connector_stats(self) -> Any:
        if not self._recording.acquire(blocking=False):
            return None  # A later step gets them.
        try:
            return super().get_kv_connector_stats()
        finally:
            self._recording.release()

    def end_read(self, request_id: str) -> None:
        self._unposted.pop(request_id, None)

    def take_bytes(self, request_id: str) -> int:
        """How many its READs have moved. None may be in flight."""
        return sum(map(self.nixl_wrapper.moved.pop, self._posted.pop(request_id, ())))

    def get_transfer_results(self) -> Any:
        """vLLM converts all the reads of one call alike, so it gets a call for each conversion."""
        results = super().get_transfer_results()
        while self._unconverted:
            more = super().get_transfer_results()
            results.finished_sending |= more.finished_sending
            results.finished_recving |= more.finished_recving
            results.failed_recving |= more.failed_recving
        return results

    def take_alike(self, good: Iterable[str]) -> set[str]:
        """Returns good reads that need one conversion, and has vLLM make it. The rest wait."""
        reads, groups = self._recving_metadata, dict[Conversion, set[str]]()
        for request_id in *self._unconverted, *good:
            conversion = self._conversions[reads[request_id].remote.engine_id]
            groups.setdefault(conversion, set()).add(request_id)
        self._own.conversion, alike = groups.popitem() if groups else (_NO_CONVERSION, set())
        self._unconverted = set().union(*groups.values())
        return alike

    def allocate_like_kv(self, size: int) -> Any:
        device = "cpu" if self.nixl_memory_type == "DRAM" else self.device_type
        return torch.empty(size, dtype=torch.uint8, device=device)

    def registered(self) -> list[Region]:
        """The KV cache's memory."""
        kinds = {kind: name for name, kind in self.nixl_wrapper.nixl_mems.items() if name.isupper()}
        return [
            Region(address, size, kinds[listed.getType()], device)
            for listed in self._registered_descs
            for address, size, device, _ in (listed[n] for n in range(listed.descCount()))
        ]

    def largest_registered(self) -> Region | None:
        """On the device if any of it is."""
        return max(self.registered(), key=lambda r: (r.memory == "VRAM", r.size), default=None)

    def renew_own(self, request_ids: Iterable[str]) -> None:
        deadlines, renewed = self._reqs_to_send, time.perf_counter() + self._lease_extension
        for request_id in request_ids:
            if request_id in deadlines:
                deadlines[request_id] = max(deadlines[request_id], renewed)

    def stop_awaiting(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._reqs_to_process.discard(request_id)
            self._reqs_to_send.pop(request_id, None)

    def count_failed_notification(self) -> None:
        self.xfer_stats.record_failed_notification()

    def _evict_stale_engines(self) -> None:
        """The sidecar decides when an idle link closes."""

    def _cleanup_remote_engines(self) -> None:
        """vLLM's sweep would remove links behind the sidecar's back. Probes find the dead ones."""
