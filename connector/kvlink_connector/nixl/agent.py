"""The NIXL agent that vLLM's worker gets: named and configured by the sidecar, and quiet."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from vllm.distributed.nixl_utils import NixlWrapper

from kvlink_connector.seam.rebinding import rebound
from kvlink_connector.wire.fence import RemoteTable

if NixlWrapper is None:
    raise ImportError("KVLink needs NIXL: install the `vllm` extra of kvlink, or `nixl`")

# NIXL comes in one flavour for each CUDA version. Only the one that vLLM loaded may be imported.
_api = sys.modules[NixlWrapper.__module__]
_bindings = _api.nixlBind

# NIXL gives its pool a READ of this many pieces or more, in chunks of at least as many.
CHUNK_PIECES = 1024


class Agent(NixlWrapper):  # type: ignore[misc]
    """Drops the notifications that vLLM sends: they would precede the fence's verdict."""

    def __init__(self, name: str, config: Any, progress_delay_us: int) -> None:
        build_native = _bindings.nixlAgent

        def build_quiet(name: str, native_config: Any) -> Any:
            native_config.pthrDelay = progress_delay_us  # NIXL's Python API fixes it at 0.
            return build_native(name, native_config)

        config.sync_mode = _api.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW  # Links have a thread.
        with rebound(_bindings, "nixlAgent", build_quiet):
            super().__init__(name, config)
        self._unmuted = False
        self.loaded: set[Any] = set()
        self._host_buffers: list[tuple[Any, Any]] = []

    def require_backends(self, backends: Sequence[str]) -> None:
        if missing := [backend for backend in backends if backend not in self.backends]:
            raise ValueError(
                f"NIXL has no backend {missing[0]!r} here, only {sorted(self.plugin_list)}: "
                "check --agent-backends, and `backends` in kv_connector_extra_config"
            )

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

    def notify(self, remote_agent: str, notification: bytes) -> None:
        try:
            super().send_notif(remote_agent, notification)
        except Exception as error:  # NIXL's errors share no base class.
            raise ConnectionError(str(error)) from error

    def add_remote_agent(self, metadata: bytes) -> Any:
        name = super().add_remote_agent(metadata)
        self.loaded.add(name)
        return name

    def remove_remote_agent(self, agent: Any) -> None:
        self.loaded.discard(agent)
        # NIXL drops an agent by itself when the connection to it breaks.
        with contextlib.suppress(_bindings.nixlNotFoundError):
            super().remove_remote_agent(agent)

    def register_host(self, buffer: Any) -> int:
        address = ctypes.addressof(buffer)
        descriptors = self.register_memory([(address, ctypes.sizeof(buffer), 0, "")], "DRAM")
        self._host_buffers.append((buffer, descriptors))
        return address

    def read_host(self, table: RemoteTable, offset: int, target: int, length: int) -> "HostRead":
        source = table.address + offset, length, table.device
        return self._read(table, [(target, length, 0)], [source])

    def read_in_pool(self, table: RemoteTable, target: int) -> "HostRead":
        """Reads one byte through UCX. The other pieces are empty, and send nothing."""
        local, remote = (
            np.tile(np.array(piece, np.uint64), (CHUNK_PIECES, 1))
            for piece in ([target, 0, 0], [table.address, 0, table.device])
        )
        local[0, 1] = remote[0, 1] = 1
        return self._read(table, local, remote, "UCX")

    def close(self) -> None:
        """Ends NIXL's threads, which live as long as the native agent does."""
        for _, descriptors in self._host_buffers:
            self.deregister_memory(descriptors)
        self.agent = None

    def _read(self, table: RemoteTable, local: Any, remote: Any, *backends: str) -> "HostRead":
        local = self.get_xfer_descs(local, "DRAM")
        remote = self.get_xfer_descs(remote, table.memory)
        try:
            handle = self.initialize_xfer("READ", local, remote, table.agent, backends=[*backends])
            self.transfer(handle)
        except Exception as error:
            raise ConnectionError(str(error)) from error
        return HostRead(self, handle)


class HostRead:
    def __init__(self, agent: Agent, handle: Any) -> None:
        self._agent = agent
        self._handle = handle

    def done(self) -> bool:
        try:
            state = self._agent.check_xfer_state(self._handle)
        except Exception as error:
            state = str(error)
        if state == "PROC":
            return False
        self.abandon()
        if state != "DONE":
            raise ConnectionError(state)
        return True

    def abandon(self) -> None:
        with contextlib.suppress(Exception):  # NIXL tries again when the handle is collected.
            self._handle.release()
