"""The private names of vLLM's NIXL worker that KVLink touches, and the check that they are there.

`SeamWorker` turns vLLM's private hooks into a few methods for `Worker` to fill in, and offers the
few operations that `Worker` needs in return. vLLM's data path is called, never copied.
"""

import inspect
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
import vllm

from kvlink_connector.rebinding import rebound
from kvlink_connector.wire.region import Region

SUPPORTED = "0.32 to 0.35"
POLL = 0.00005

Ranks = tuple[int, int]  # PP rank, TP rank.
Renewal = Callable[[], None]  # Sends vLLM's own heartbeat, and notes it in vLLM's lease check.


class UnsupportedVllm(ImportError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"KVLink does not know vLLM {vllm.__version__}: {what}. It supports vLLM {SUPPORTED}."
        )


try:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import (
        NixlPullConnectorWorker,
    )
except ImportError as error:
    raise UnsupportedVllm(str(error)) from error

_MODULE_NAMES = ("NixlWrapper", "zmq_ctx")
# Each method, with the parameters that it must begin with.
_METHODS = {
    "_cleanup_remote_engine": ("engine_id", "log_eviction"),
    "_cleanup_remote_engines": (),
    "_evict_stale_engines": (),
    "_get_new_notifs": (),
    "_nixl_handshake": (
        "host",
        "port",
        "remote_tp_size",
        "expected_engine_id",
        "remote_dcp_size",
        "remote_pp_size",
    ),
    "_pop_done_transfers": ("transfers",),
    "_read_blocks_for_req": ("req_id", "meta"),
    "_send_heartbeats": ("metadata",),
    "get_transfer_results": (),
}
_ATTRIBUTES = (
    "_engine_clock_offset",
    "_failed_recv_reqs",
    "_lease_extension",
    "_ready_requests",
    "_recv_failures",
    "_recving_transfers",
    "_registered_descs",
    "_remote_agents",
    "_reqs_to_process",
    "_reqs_to_send",
    "device_type",
    "nixl_memory_type",
    "tp_mappings",
)


def check_hooks() -> None:
    for name in _MODULE_NAMES:
        if not hasattr(base_worker, name):
            raise UnsupportedVllm(f"its NIXL worker module has no {name}")
    for name, expected in _METHODS.items():
        method = getattr(NixlPullConnectorWorker, name, None)
        if method is None:
            raise UnsupportedVllm(f"its NIXL worker has no {name}")
        found = tuple(inspect.signature(method).parameters)[1:]
        if found[: len(expected)] != expected:
            raise UnsupportedVllm(f"its NIXL worker's {name} takes {found}")


check_hooks()


def require(owner: object, what: str, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise UnsupportedVllm(f"its {what} has no {name}")


def check_parallelism(parallel_config: Any) -> None:
    """Older releases start such an engine, and then no decoder can read from it."""
    reads_stages = hasattr(NixlPullConnectorWorker, "_add_remote_stage")
    if parallel_config.pipeline_parallel_size > 1 and not reads_stages:
        raise ValueError(
            f"vLLM {vllm.__version__} cannot read KV from an engine with "
            "pipeline_parallel_size > 1: that needs vLLM 0.35 or later"
        )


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


_loading = threading.local()
_stock_zmq_ctx = base_worker.zmq_ctx


@contextmanager
def _zmq_ctx(socket_type: Any, address: str) -> Iterator[Any]:
    """Outside our own loads this is vLLM's, so stock connectors in the process still work."""
    if (socket := getattr(_loading, "socket", None)) is not None:
        yield socket
    else:
        with _stock_zmq_ctx(socket_type, address) as socket:
            yield socket


base_worker.zmq_ctx = _zmq_ctx


class SeamWorker(NixlPullConnectorWorker, ABC):  # type: ignore[misc]
    def __init__(
        self,
        vllm_config: Any,
        engine_id: str,
        kv_cache_config: Any,
        build_agent: Callable[[str, Any], Any],
    ) -> None:
        with rebound(base_worker, "NixlWrapper", build_agent):
            super().__init__(vllm_config, engine_id, kv_cache_config)
        require(self, "NIXL worker", *_ATTRIBUTES)
        self._posted: dict[str, list[Any]] = {}  # By request id, the handles of its READs.

    @abstractmethod
    def start_read(self, request_id: str, meta: Any) -> None:
        """Calls `post_read`, `retry_read` or `fail_read`, now or later."""

    @abstractmethod
    def confirm_reads(self, landed: set[str]) -> tuple[set[str], set[str]]:
        """Takes the reads whose data is in, and returns those now proven good, and the bad."""

    @abstractmethod
    def worth_waiting(self, any_ended: bool) -> bool:
        """Whether to look at the reads again, rather than leave them to the next step."""

    @abstractmethod
    def take_released(self, awaited: Container[str]) -> set[str]:
        """The requests, out of those that vLLM awaits, whose blocks this rank lets go."""

    @abstractmethod
    def renew_remote(self, engine_key: str, lease_ids: list[str], as_stock: Renewal) -> None:
        """Keeps a prefiller's leases from expiring while their requests queue here."""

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
        _loading.socket = _PayloadSocket(
            payloads, engine_key, self.compat_hash if compatible else ""
        )
        try:
            agents, _ = self._nixl_handshake("", 0, tp_size, engine_key, dcp_size, pp_size)
        except Exception:
            self._remote_agents[engine_key] = dict(enumerate(self.nixl_wrapper.loaded - before))
            self.unload_remote(engine_key)
            raise
        finally:
            _loading.socket = None
        self._remote_agents[engine_key] = agents
        if clock_offset is not None:
            self._engine_clock_offset[engine_key] = clock_offset
        return agents, self.tp_mappings[engine_key].local_consumers

    def unload_remote(self, engine_key: str) -> None:
        self._cleanup_remote_engine(engine_key, log_eviction=False)

    def post_read(self, request_id: str, meta: Any) -> None:
        try:
            super()._read_blocks_for_req(request_id, meta)
        except Exception:
            self._recv_failures.add(request_id)  # Or the part that was posted passes for the whole.
            raise
        finally:
            handles = self._posted[request_id] = [*self._recving_transfers.get(request_id, ())]
            self.nixl_wrapper.moved.update(dict.fromkeys(handles, 0))

    def take_bytes_read(self, request_id: str) -> int:
        return sum(map(self.nixl_wrapper.moved.pop, self._posted.pop(request_id, ())))

    def allocate_like_kv(self, size: int) -> Any:
        device = "cpu" if self.nixl_memory_type == "DRAM" else self.device_type
        return torch.empty(size, dtype=torch.uint8, device=device)

    def largest_registered(self) -> Region | None:
        """Of the KV cache's memory, and on the device if any of it is."""
        kinds = {kind: name for name, kind in self.nixl_wrapper.nixl_mems.items() if name.isupper()}
        regions = (
            Region(address, size, kinds[listed.getType()], device)
            for listed in self._registered_descs
            for address, size, device, _ in (listed[n] for n in range(listed.descCount()))
        )
        return max(regions, key=lambda each: (each.memory == "VRAM", each.size), default=None)

    def retry_read(self, request_id: str, meta: Any) -> None:
        """Calls `start_read` again in the next step. For any thread."""
        self._ready_requests.put((request_id, meta))

    def fail_read(self, request_id: str) -> None:
        """Fails the load once no READ of it is in flight. For any thread."""
        self._failed_recv_reqs.put(request_id)

    def renew_own(self, request_ids: Iterable[str]) -> None:
        deadlines, renewed = self._reqs_to_send, time.perf_counter() + self._lease_extension
        for request_id in request_ids:
            if request_id in deadlines:
                deadlines[request_id] = max(deadlines[request_id], renewed)

    def stop_awaiting(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._reqs_to_process.discard(request_id)
            self._reqs_to_send.pop(request_id, None)

    def _read_blocks_for_req(self, req_id: str, meta: Any) -> None:
        self.start_read(req_id, meta)

    def _pop_done_transfers(self, transfers: Any) -> tuple[set[str], set[str]]:
        done: set[str] = set()
        failed: set[str] = set()
        while True:
            ended, newly_failed = super()._pop_done_transfers(transfers)
            failed |= newly_failed
            landed = ended - failed - self._recv_failures
            good, bad = self.confirm_reads(landed)
            done |= (ended - landed) | good | bad
            failed |= bad
            if not self.worth_waiting(any_ended=bool(done)):
                return done, failed
            time.sleep(POLL)  # A tight loop would keep the progress thread from its lock.

    def _get_new_notifs(self) -> set[str]:
        released = self.take_released(self._reqs_to_send)
        self.stop_awaiting(released)
        return released

    def _send_heartbeats(self, metadata: Any) -> None:
        for engine_key, heartbeat in metadata.heartbeat_by_engine.items():
            only = SimpleNamespace(heartbeat_by_engine={engine_key: heartbeat})
            as_stock = partial(super()._send_heartbeats, only)
            self.renew_remote(engine_key, list(heartbeat.req_ids), as_stock)

    def _evict_stale_engines(self) -> None:
        """The sidecar decides when an idle link closes."""

    def _cleanup_remote_engines(self) -> None:
        """vLLM's sweep would remove links behind the sidecar's back. Probes find the dead ones."""
