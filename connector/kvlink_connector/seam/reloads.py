"""What a change of weights or adapters sets off in vLLM's scheduler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvlink_connector.hold.leases import Leases
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.seam import hooks, profile
from kvlink_connector.seam.old_kv import OldKv
from kvlink_connector.seam.request import read_adapter
from kvlink_connector.seam.weight_watch import could_write
from kvlink_connector.sidecar.client import SidecarClient
from kvlink_connector.sidecar.engine import ByRanks, EngineListing
from kvlink_connector.wire.messages import Published
from kvlink_proto.v1.record_pb2 import EngineEntry


class Reloads:
    def __init__(
        self,
        core: Any,
        scheduler: Any,
        ours: object,
        listing: EngineListing,
        client: SidecarClient,
        adapters: Adapters,
        leases: Leases,
        begin: Callable[[EngineEntry, ByRanks], None],
    ) -> None:
        """`ours` is the connector's scheduler. `begin` lists a new incarnation."""
        self._core, self._scheduler, self._begin = core, scheduler, begin
        self._listing, self._client = listing, client
        self._adapters, self._leases = adapters, leases
        self._old_kv = OldKv(scheduler, ours, self._warn)

    def watch(self) -> None:
        # All are called between steps, but the last, which runs on vLLM's input thread.
        listeners: dict[str, hooks.Method] = {
            "set_weight_version": self._on_version,
            "remove_lora": self._on_adapter_removed,
            "preprocess_add_request": self._on_adapter_used,
        }
        hooks.after_core_calls(self._core, listeners)
        guards = {"collective_rpc": self._calling_ranks, "add_lora": self._adding_adapter}
        hooks.around_core_calls(self._core, guards)

    def on_published(self, by_ranks: ByRanks) -> None:
        if (entry := self._listing.next_entry(by_ranks)) is None:
            return
        if entry.profile.weights != self._listing.entry.profile.weights:
            self._drop_old_kv()
        self._adapters.on_handed([rank.adapters for rank in by_ranks.values()])
        self.drop_replaced_adapters()
        self._begin(entry, by_ranks)

    def follow_ranks(self, may_have_written: bool = False, version: str | None = None) -> None:
        """Lists what the ranks have published anew. It does not wait for the new links."""
        differ = version is not None and self._listing.weights_differ
        answers = hooks.ask_workers(self._core, "after", may_have_written, version, differ)
        if fresh := {answer.ranks: answer for answer in answers if isinstance(answer, Published)}:
            self.on_published({**self._listing.ranks, **fresh})
            self._client.resend_state()

    def drop_replaced_adapters(self) -> None:
        if names := self._adapters.take_replaced():
            self._drop_old_kv(names)
            users = (r for r in self._scheduler.requests.values() if r.lora_request)
            self._leases.void(r.request_id for r in users if r.lora_request.name in names)

    @contextmanager
    def _calling_ranks(self, method: object) -> Iterator[None]:
        if could_write(method):
            hooks.ask_workers(self._core, "before")
        try:
            yield
        finally:  # A call that fails may have written too.
            self.follow_ranks(could_write(method))

    def _on_version(self, version: str) -> None:
        """Where steps move weights, checksums differ with no write."""
        self.follow_ranks(not profile.steps_move_weights(self._scheduler.vllm_config), version)

    def _on_adapter_used(self, request: Any) -> None:
        self._adapters.notice(read_adapter(request.lora_request))

    @contextmanager
    def _adding_adapter(self, lora: Any) -> Iterator[None]:
        adapter = read_adapter(lora)
        assert adapter is not None
        with self._adapters.loading(adapter):
            yield
        self.follow_ranks()  # It may have taken the place of one that was handed over as tensors.
        self.drop_replaced_adapters()

    def _on_adapter_removed(self, number: int) -> None:
        self._adapters.forget(number)
        self.follow_ranks()

    def _drop_old_kv(self, adapters: set[str] | None = None) -> None:
        if self._listing.entry.incarnation:  # Before the first, nothing is cached.
            self._old_kv.drop(self._scheduler.kv_cache_manager, adapters)

    def _warn(self, warning: str) -> None:
        self._listing.warn(warning)
        self._client.resend_state()
