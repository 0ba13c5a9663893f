"""What vLLM's scheduler calls. Each call goes to the prefill half, the decode half or both."""

import time
from typing import Any

from vllm.v1.request import RequestStatus

from kvlink_connector.decode.claims import Claims
from kvlink_connector.decode.scheduler import DecodeScheduler
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.prefill.leases import Leases
from kvlink_connector.prefill.scheduler import PrefillScheduler
from kvlink_connector.seam.hooks import SeamScheduler
from kvlink_connector.seam.pull.messages import Published
from kvlink_connector.seam.traces import Traces
from kvlink_connector.settings import Settings
from kvlink_connector.sidecar.client import SidecarClient
from kvlink_connector.sidecar.engine import ByRanks, EngineListing
from kvlink_connector.sidecar.pulse import Pulse
from kvlink_connector.stock import Stock
from kvlink_connector.wire.messages import StepOrders
from kvlink_proto.v1.engine_pb2 import AttachResponse, Event
from kvlink_proto.v1.record_pb2 import EngineEntry


class Scheduler(SeamScheduler):
    def __init__(
        self, vllm_config: Any, engine_id: str, kv_cache_config: Any, settings: Settings
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._client = client = SidecarClient(settings.socket, self)
        names = EngineEntry(
            engine_id=engine_id,
            http_address=settings.http_address or "",
            served_model=vllm_config.model_config.served_model_name,
            stock_peers=settings.stock_peers,
        )
        self._listing = EngineListing(names, client, settings)
        self._pulse = Pulse()
        self._traces = Traces(vllm_config)
        self._stock = Stock(settings.stock_peers)
        self._adapters = Adapters(vllm_config.lora_config)
        self._absent = AbsentMedia(vllm_config.model_config)
        self._leases = Leases(kv_cache_config.num_blocks, client)
        self._claims = Claims(client)
        shared = self, self._adapters, self._absent
        self._prefill = PrefillScheduler(self._leases, *shared)
        self._decode = DecodeScheduler(
            self._claims, *shared, self._stock, client.tally, self._traces
        )

    def set_xfer_handshake_metadata(self, metadata: ByRanks) -> None:
        """Publishes the engine where stock vLLM opens its ZMQ port."""
        if not all(isinstance(published, Published) for published in metadata.values()):
            raise ValueError(
                "KVLink got another connector's handshake: before vLLM 0.35, MultiConnector passes "
                "on only the first one, so put KVLink first in its `connectors`"
            )
        if not self._listing.ranks:
            self.watch_core(
                after_rpc=self._follow_ranks,
                on_version=self._follow_ranks,
                on_adapter_added=self._on_adapter_added,
                on_adapter_removed=self._adapters.forget,
                on_adapter_used=self._adapters.notice,
            )
        self._begin_incarnation(metadata)
        self._listing.attach()

    def on_new_request(self, request: Any) -> None:
        self._pulse.on_request()
        if request.lora_request:
            self._prefill.drop_replaced_adapters()
        # Always a new dict: siblings may share the old one.
        request.kv_transfer_params = self._decode.admit(request) or None
        super().on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._decode.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if self.read_is_queued(request.request_id):
            self._claims.commit(request.request_id)
        if not request.num_computed_tokens:
            self._leases.begin_anew(request.request_id)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        meta, orders = super().build_connector_meta(scheduler_output), StepOrders()
        self._pulse.on_step()
        self._leases.fill(orders, meta.reqs_in_batch)
        self._decode.fill(orders, meta, computing=scheduler_output.total_num_scheduled_tokens > 0)
        if orders:
            meta.kvlink = orders
        return meta

    def has_pending_push_work(self) -> bool:
        """vLLM's one way for a connector to keep an idle engine stepping."""
        return self._claims.lingering

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if (from_workers := connector_output.kv_connector_worker_meta) is not None:
            self._leases.on_news(from_workers.news)
            for request_id in from_workers.news.stale:
                self._claims.on_stale(request_id)
            for timing in from_workers.news.timings:
                self._traces.on_timing(timing)
            if from_workers.news.unlisted:
                self._follow_ranks()
        for request_id in connector_output.finished_recving or ():
            self._claims.on_loaded(request_id, request_id in connector_output.failed_recving)
            self._traces.forget(request_id)
        for request_id in connector_output.finished_sending or ():
            self._leases.on_freed(request_id)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        request_id, incarnation = request.request_id, self._listing.entry.incarnation
        self._claims.on_finished(request_id, request.status == RequestStatus.FINISHED_ABORTED)
        if params := self._prefill.offer(request, block_ids, incarnation, self._client.node):
            self._stock.stamp(params)
        self._absent.forget(request_id)
        if request_id not in self._claims:  # Or its read has yet to be reported.
            self._traces.forget(request_id)
        self._pulse.on_request()
        return params is not None, params

    def shutdown(self) -> None:
        self._client.close()
        self._stock.close()
        super().shutdown()

    # What the client calls.

    def whole_state(self) -> list[Event]:
        return [self._listing.state(self._leases.held())]

    def reminders(self) -> list[Event]:
        heard = self._leases.take_claims(self._listing.entry.incarnation)
        return heard + self._claims.unsent_claims(time.monotonic())

    def on_order(self, order: AttachResponse) -> None:
        if order.HasField("release"):
            self._leases.on_release(order.release)
        elif order.pulse or order.roll_call:
            self._client.send(Event(activity=self._pulse.take(*self.open_requests())))
        else:
            if order.drain:
                self._pulse.on_drain()
            self._listing.on_order(order)

    # What a change of weights or adapters sets off.

    def _follow_ranks(self, version: str | None = None) -> None:
        """It does not wait for the new links, as the engine may be serving."""
        disagree = version is not None and self._listing.weights_differ
        if news := self.ask_ranks(version, disagree):
            self._begin_incarnation({**self._listing.ranks, **{rank.ranks: rank for rank in news}})
            self._client.resend_state()

    def _begin_incarnation(self, by_ranks: ByRanks) -> None:
        if (entry := self._listing.next_entry(by_ranks)) is None:
            return
        if entry.profile.weights != self._listing.entry.profile.weights:
            self._prefill.evict_prefix_cache()
        self._listing.entry, self._prefill.serves = entry, entry.profile.serves
        self._claims.decoder = entry.incarnation
        self._leases.void()
        if not self._stock.allowed:  # No fence would stop a stock decoder's read.
            self._leases.release_all()
        if entry.profile.serves:
            payloads = {key: rank.stock_payload for key, rank in by_ranks.items()}
            self._stock.serve(self.side_channel_host, self.side_channel_port, payloads)

    def _on_adapter_added(self, lora: Any) -> None:
        self._adapters.notice(lora)
        self._prefill.drop_replaced_adapters()
