"""The NIXL agent that vLLM's worker gets: named and configured by the sidecar, and quiet."""

import contextlib
import ctypes
import itertools
import os
import struct
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvlink_connector.nixl import ucx_patch, ucx_settings
from kvlink_connector.nixl.sockets import Connection, Socket, all_sockets, dialled_since
from kvlink_connector.rebinding import rebound
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.region import Region

# With these, NIXL's UCX backend opens several connections to each peer.
_MORE_CONNECTIONS = "num_threads", "num_workers"
# LIBFABRIC can load 255 agents in a process's life. The last of these are kept for requests.
LOADS_AHEAD = 192
MAX_IDLE = 1024
_BEFORE_NAME, _LENGTH = b"nixlSerDes|Agent", struct.Struct("N")  # How metadata begins.

_Pieces = tuple[Any, str]  # With their kind of memory.
_never_freed: list["Agent"] = []
_NixlAgent: Any = object  # See `Agent.over`.


class Agent(_NixlAgent):  # type: ignore[misc]
    """Drops the notifications that vLLM sends: they would precede the fence's verdict."""

    @classmethod
    def over(cls, base: type) -> type["Agent"]:
        """NIXL has a flavour for each GPU toolkit, and only the one that vLLM chose may load."""
        api = sys.modules[base.__module__]
        return type(cls.__name__, (cls, base), {"_api": api, "_bindings": api.nixlBind})

    def __init__(
        self,
        name: str,
        config: Any,
        progress_delay_us: int,
        backends: Sequence[str] = ("UCX",),
        patch_ucx: bool = True,
    ) -> None:
        # Only to UCX is the delay a poll's timeout. Others sleep through it, while READs wait.
        self.progress_delay_us = progress_delay_us if set(backends) == {"UCX"} else 0
        self.on_libfabric = "LIBFABRIC" in backends
        build_native = self._bindings.nixlAgent

        def build_quiet(name: str, native_config: Any) -> Any:
            native_config.pthrDelay = self.progress_delay_us  # NIXL's Python API fixes it at 0.
            return build_native(name, native_config)

        ucx_settings.apply(os.environ)
        self._patch_ucx = patch_ucx
        self.unprotected = ""  # Why a reader's death could crash this process.
        config.sync_mode = self._api.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW  # Links have a thread.
        with rebound(self._bindings, "nixlAgent", build_quiet):
            super().__init__(name, config)
        self._unmuted = False
        self.loaded: set[Any] = set()
        self.idle: dict[Any, None] = {}  # Removed by vLLM, and still in NIXL. Oldest first.
        self.connections: dict[Any, Connection] = {}  # By agent, for those known to be on TCP.
        self.suspects: dict[Any, list[Connection]] = {}  # Where other traffic has hidden which.
        self.dialled: dict[Any, list[Socket]] = {}  # UCX has one also if KV takes another way.
        self.deregistrations = 0
        self.moved: dict[Any, int] = {}  # Bytes moved, for each handle that a caller adds.
        self._buffers: list[tuple[Any, Any]] = []
        self._in_nixl: dict[Any, int] = {}  # By name, a hash of the metadata.
        self._renames: Counter[bytes] = Counter()
        self._loads = 0
        self._orphans: list[HostRead] = []
        self._orphans_lock = threading.Lock()

    @property
    def short_of_loads(self) -> bool:
        return self.on_libfabric and self._loads >= LOADS_AHEAD

    def raised(self, error: Exception) -> bool:
        """NIXL's errors share no base class."""
        return type(error) in vars(self._bindings).values()

    def create_backend(self, backend: str, params: Mapping[str, str] | None = None) -> None:
        """Keeps each READ on one connection, whatever the settings, so that an error is its end.

        NIXL's thread pool splits a long READ over its connections. When one breaks, NIXL reports
        the error and cannot cancel the rest, whose bytes then land in another request's blocks.
        """
        dropped = _MORE_CONNECTIONS if backend == "UCX" else ()
        kept = {name: value for name, value in (params or {}).items() if name not in dropped}
        try:
            super().create_backend(backend, kept)
        except self._bindings.nixlNotFoundError:
            raise ValueError(
                f"NIXL cannot load its plugin for {backend!r}: with NIXL_LOG_LEVEL=INFO it names "
                "the library that is missing"
            ) from None
        if backend == "UCX":
            try:
                if not self._patch_ucx:
                    raise ucx_patch.NotPatched("kvlink_patch_ucx is off")
                ucx_patch.apply()
            except ucx_patch.NotPatched as cause:
                self.unprotected = str(cause)

    def deregister_memory(self, *arguments: Any, **options: Any) -> None:
        self.deregistrations += 1
        super().deregister_memory(*arguments, **options)

    def require_backends(self, backends: Sequence[str]) -> None:
        where = "check --agent-backends, and `backends` in kv_connector_extra_config"
        for backend in (each for each in backends if each not in self.backends):
            if backend in self.plugin_list:
                cause = f"with sleep mode vLLM makes only the backend UCX, and not {backend!r}"
            else:
                cause = f"NIXL has no backend {backend!r} here, only {sorted(self.plugin_list)}"
            raise ValueError(f"{cause}: {where}")

    def get_xfer_telemetry(self, handle: Any) -> Any:
        """vLLM asks for each READ's as it ends, and keeps no note of whose it was."""
        telemetry = super().get_xfer_telemetry(handle)
        if handle in self.moved:
            self.moved[handle] = telemetry.totalBytes
        return telemetry

    def make_prepped_xfer(self, *arguments: Any, notif_msg: bytes = b"", **options: Any) -> Any:
        return super().make_prepped_xfer(*arguments, **options)

    def send_notif(self, remote_agent_name: str, notif_msg: bytes, backend: Any = None) -> None:
        if self._unmuted:
            self.notify(remote_agent_name, notif_msg)

    @contextlib.contextmanager
    def unmuted(self) -> Iterator[None]:
        self._unmuted = True
        try:
            yield
        finally:
            self._unmuted = False

    @contextlib.contextmanager
    def batching(self, agents: Iterable[str]) -> Iterator[None]:
        """Over TCP, UCX would send a segment for each piece of a READ, and wake the peer for each.

        That makes a scattered READ about three times as slow.
        """
        with contextlib.ExitStack() as corks:
            for connection in filter(None, map(self.connections.get, agents)):
                corks.enter_context(connection.requests.corked())
            yield

    def notify(self, remote_agent: str, notification: bytes) -> None:
        try:
            super().send_notif(remote_agent, notification)
        except Exception as error:  # NIXL's errors share no base class.
            raise ConnectionError(str(error)) from error

    def known_as(self, name: bytes) -> Any:
        """What this process calls the agent of that name."""
        return name + b"~%d" % self._renames[name] if name in self._renames else name

    def add_remote_agent(self, metadata: bytes) -> Any:
        """Reuses the connection of an idle agent."""
        if not metadata.startswith(_BEFORE_NAME):
            return self._add(metadata)
        start = len(_BEFORE_NAME) + _LENGTH.size
        (length,) = _LENGTH.unpack(metadata[len(_BEFORE_NAME) : start])
        name, rest = metadata[start : start + length], metadata[start + length :]

        def renamed() -> bytes:
            alias: bytes = self.known_as(name)
            return _BEFORE_NAME + _LENGTH.pack(len(alias)) + alias + rest

        try:
            return self._add(renamed())
        except self._bindings.nixlInvalidParamError:
            if name == self.name.encode():
                raise
            # If a connection breaks during a load, NIXL never loads or removes that name again.
            self._renames[name] += 1
            return self._add(renamed())

    def _add(self, metadata: bytes) -> Any:
        for name in list(self.idle):
            if name in metadata and self._in_nixl[name] != hash(metadata):  # It has slept since.
                self.drop(name)
        before = all_sockets()
        name = super().add_remote_agent(metadata)
        if name not in self._in_nixl and not self.on_libfabric:
            self.dialled[name] = dialled_since(before, metadata)
        self.loaded.add(name)
        self.idle.pop(name, None)
        self._loads += name not in self._in_nixl
        self._in_nixl[name] = hash(metadata)
        return name

    def remove_remote_agent(self, agent: Any) -> None:
        """It stays in NIXL until it is dropped: `links/keeper.py` says why.

        LIBFABRIC frees nothing for a removal, and a later load would count against its 255.
        """
        if agent in self.loaded:
            self.loaded.remove(agent)
            self.idle[agent] = None
        if len(self.idle) > MAX_IDLE:
            self.drop(next(iter(self.idle)))

    def drop(self, agent: Any) -> None:
        """Closes the connection of an idle agent."""
        if agent not in self.idle:
            return
        del self.idle[agent], self._in_nixl[agent]
        # NIXL drops an agent by itself when the connection to it breaks.
        with contextlib.suppress(self._bindings.nixlNotFoundError):
            super().remove_remote_agent(agent)
        self.suspects.pop(agent, None)
        if connection := self.connections.pop(agent, None):
            connection.close()
        for each in self.dialled.pop(agent, ()):
            Connection(each, each).close()

    def possible_connections(self, agent: str) -> Sequence[Connection]:
        """If its READs take TCP, one of these carries them."""
        known = self.connections.get(agent)
        return [known] if known else self.suspects.get(agent, ())

    def register_host(self, buffer: Any) -> int:
        self._register(buffer, region := Region(ctypes.addressof(buffer), ctypes.sizeof(buffer)))
        return region.address

    def register_tensor(self, tensor: Any) -> Region:
        place = ("DRAM", 0) if tensor.is_cpu else ("VRAM", tensor.get_device())
        self._register(tensor, region := Region(tensor.data_ptr(), tensor.nbytes, *place))
        return region

    def read_region(self, agent: str, source: Region, target: Region, size: int) -> "HostRead":
        """In pieces that all land on `target`, and that go round `source`."""
        piece = min(size, source.size, target.size)
        pieces = [
            (at % (source.size // piece * piece), min(piece, size - at))
            for at in range(0, size, piece)
        ]
        local = [(target.address, length, target.device) for _, length in pieces]
        remote = [(source.address + at, length, source.device) for at, length in pieces]
        return self._read(agent, (local, target.memory), (remote, source.memory))

    def read_host(self, table: RemoteTable, offset: int, target: int, length: int) -> "HostRead":
        source = table.address + offset, length, table.device
        return self._read(table.agent, ([(target, length, 0)], "DRAM"), ([source], table.memory))

    def gather(self, agent: str, pieces: Sequence[tuple[int, int]], target: int) -> "HostRead":
        starts = itertools.accumulate((length for _, length in pieces), initial=target)
        local = [(start, length, 0) for start, (_, length) in zip(starts, pieces, strict=False)]
        return self._read(agent, (local, "DRAM"), ([(*piece, 0) for piece in pieces], "DRAM"))

    def close(self) -> None:
        """Ends NIXL's threads, which live as long as the native agent does."""
        if self._orphans:
            _never_freed.append(self)
            return
        for _, descriptors in self._buffers:
            self.deregister_memory(descriptors)
        self.agent = None

    def adopt(self, read: "HostRead") -> None:
        """Keeps a READ until it ends. To free it sooner frees what LIBFABRIC's completion uses."""
        with self._orphans_lock:
            self._orphans = [orphan for orphan in (*self._orphans, read) if orphan.in_flight()]

    def _register(self, owner: object, region: Region) -> None:
        piece = region.address, region.size, region.device, ""
        self._buffers.append((owner, self.register_memory([piece], region.memory)))

    def _read(self, agent: str, local: _Pieces, remote: _Pieces) -> "HostRead":
        sides = self.get_xfer_descs(*local), self.get_xfer_descs(*remote)
        try:
            handle = self.initialize_xfer("READ", *sides, agent)
            self.transfer(handle)
        except Exception as error:
            raise ConnectionError(str(error)) from error
        return HostRead(self, handle)


class HostRead:
    def __init__(self, agent: Agent, handle: Any) -> None:
        self._agent = agent
        self._handle = handle
        self._state = "PROC"

    def in_flight(self) -> bool:
        if self._state == "PROC":
            try:
                self._state = self._agent.check_xfer_state(self._handle)
            except Exception as error:
                self._state = str(error)
            if self._state != "PROC":
                self._release()
        return self._state == "PROC"

    def done(self) -> bool:
        if not self.in_flight() and self._state != "DONE":
            raise ConnectionError(self._state)
        return self._state == "DONE"

    def abandon(self) -> None:
        if self._state == "PROC" and self._agent.on_libfabric:
            self._agent.adopt(self)
        elif self._state == "PROC":
            self._state = "abandoned"
            self._release()

    def _release(self) -> None:
        with contextlib.suppress(Exception):  # NIXL tries again when the handle is collected.
            self._handle.release()
