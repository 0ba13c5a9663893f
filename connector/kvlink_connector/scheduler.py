"""The scheduler's half: it publishes the engine, and keeps its leases and claims."""

import hashlib
import threading
import time
from typing import Any

from vllm.v1.request import RequestStatus

from kvlink_connector.decode.claims import Claims
from kvlink_connector.decode.scheduler import Admission
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.logs import log
from kvlink_connector.prefill.leases import Leases
from kvlink_connector.prefill.scheduler import Offers
from kvlink_connector.seam.rank_messages import Published
from kvlink_connector.seam.scheduler import SeamScheduler
from kvlink_connector.settings import Settings
from kvlink_connector.sidecar.client import SidecarClient
from kvlink_connector.stock.side_channel import Listener
from kvlink_connector.wire.messages import StepOrders
from kvlink_proto.pairing import UNKNOWN_WEIGHTS
from kvlink_proto.v1.engine_pb2 import AttachResponse, Event, SchedulerState
from kvlink_proto.v1.record_pb2 import EngineEntry, Profile, Rank

# For decoders whose sidecar was away when an incarnation ended.
FORMER_LISTED = 8


class Scheduler(SeamScheduler):
    def __init__(
        self, vllm_config: Any, engine_id: str, kv_cache_config: Any, settings: Settings
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._settings = settings
        self._entry = EngineEntry()
        self._ranks: dict[tuple[int, int], Published] = {}
        self._listener: Listener | None = None
        self._generation = 0
        # Data-parallel engines step together, so one that waits would hold up the rest.
        self._steps_alone = vllm_config.parallel_config.data_parallel_size == 1
        self._computed = False
        self._draining = False
        self._started = threading.Event()
        self._client = client = SidecarClient(settings.socket, self)
        self._leases = Leases(kv_cache_config.num_blocks, client.defer, client.tally)
        self._claims = Claims(client.defer, client.tally)
        self._adapters = Adapters(vllm_config.lora_config)
        self._absent = AbsentMedia(vllm_config.model_config)
        self._offers = Offers(self, self._leases, self._adapters, self._absent)
        self._admission = Admission(
            self, self._claims, self._adapters, self._absent, client.tally, settings.stock_peers
        )

    # What vLLM calls.

    def set_xfer_handshake_metadata(self, metadata: dict[tuple[int, int], Published]) -> None:
        """Publishes the engine where stock vLLM opens its ZMQ port, and waits for its links."""
        if not all(isinstance(published, Published) for published in metadata.values()):
            raise ValueError(
                "KVLink got another connector's handshake: before vLLM 0.35, MultiConnector passes "
                "on only the first one, so put KVLink first in its `connectors`"
            )
        if not self._ranks:
            self.watch_core(
                after_rpc=self._follow_ranks,
                on_version=self._follow_ranks,
                on_adapter_added=self._on_adapter_added,
                on_adapter_removed=self._adapters.forget,
                on_adapter_used=self._adapters.notice,
            )
        self._started.clear()  # vLLM calls this again after a sleep.
        self._begin_incarnation(metadata)
        timeout = self._settings.startup_timeout
        self._client.attach(timeout)
        if not self._started.wait(timeout):
            log.warning("KVLink: starting with links still connecting after %g s", timeout)
            self._started.set()

    def on_new_request(self, request: Any) -> None:
        if request.lora_request:
            self._drop_replaced_adapters()
        given = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        # Always a new dict: siblings may share the old one.
        request.kv_transfer_params = self._admission.admit(request, given) or None
        super().on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._admission.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if self.read_is_queued(request.request_id):
            self._claims.commit(request.request_id)
        if not request.num_computed_tokens:
            self._leases.begin_anew(request.request_id)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        meta = super().build_connector_meta(scheduler_output)
        orders = StepOrders(rejected=self._claims.take_rejected())
        self._leases.fill(orders, meta.reqs_in_batch)
        for request_id, read in meta.reqs_to_recv.items():
            orders.attempts[request_id] = self._claims.dispatch(request_id, read.awaiting_kvs)
        if self._claims.lingering:
            orders.shared = self._claims.take_shared(time.monotonic())
        if meta.heartbeat_by_engine:  # Renewals need a link too.
            orders.needed = self._claims.waiting_prefillers()
        # The step before counts too, since with async scheduling it may still be running.
        computing = scheduler_output.total_num_scheduled_tokens > 0
        if self._claims and self._steps_alone and not (computing or self._computed):
            orders.only_loading = True
        self._computed = computing
        if orders:
            meta.kvlink = orders
        return meta

    def has_pending_push_work(self) -> bool:
        """vLLM's one way for a connector to keep an idle engine stepping."""
        return self._claims.lingering

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if (news := connector_output.kv_connector_worker_meta) is not None:
            for request_id in news.stale:
                self._claims.on_stale(request_id)
            for request_id in news.expired:
                self._leases.on_expired(request_id)
            for request_id in news.read_by_stock:
                self._leases.on_read_by_stock(request_id)
            if news.unlisted:
                self._follow_ranks()
        for request_id in connector_output.finished_recving or ():
            self._claims.on_loaded(request_id, request_id in connector_output.failed_recving)
        for request_id in connector_output.finished_sending or ():
            self._leases.on_freed(request_id)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        request_id = request.request_id
        self._claims.on_finished(request_id, request.status == RequestStatus.FINISHED_ABORTED)
        params = self._offers.make(request, block_ids, self._entry.incarnation, self._client.node)
        self._absent.forget(request_id)
        if params and "remote_registration_generation" in params:  # Stock decoders then link anew.
            params["remote_registration_generation"] = self._generation
        return params is not None, params

    def shutdown(self) -> None:
        self._client.close()
        if self._listener:
            self._listener.stop()
        super().shutdown()

    # What the client calls.

    def whole_state(self) -> list[Event]:
        state = SchedulerState(engine=self._entry, leases=self._leases.held())
        state.engine.draining = self._draining
        if not self._started.is_set():
            state.warm_up_seconds = self._settings.startup_timeout
        return [Event(scheduler=state)]

    def reminders(self) -> list[Event]:
        """Claims are repeated, since the prefiller's sidecar forgets them when it restarts."""
        return self._claims.open_claims()

    def on_order(self, order: AttachResponse) -> None:
        if order.HasField("release"):
            self._leases.on_release(order.release)
        elif order.HasField("drain"):
            self._draining = order.drain
            self._client.resend_state()
        elif order.warm and order.warm == self._entry.incarnation:
            self._started.set()

    # What a change of weights or adapters sets off.

    def _follow_ranks(self, version: str | None = None) -> None:
        """It does not wait for the new links, as the engine may be serving."""
        disagree = version is not None and _weights_differ(self._ranks)
        if news := self.ask_ranks(version, disagree):
            self._begin_incarnation(self._ranks | {rank.ranks: rank for rank in news})
            self._client.resend_state()

    def _begin_incarnation(self, by_ranks: dict[tuple[int, int], Published]) -> None:
        ranks = [
            Rank(pp_rank=pp_rank, tp_rank=tp_rank, payload_hash=published.payload_hash)
            for (pp_rank, tp_rank), published in sorted(by_ranks.items())
        ]
        incarnation = hashlib.sha256(b"".join(r.payload_hash for r in ranks)).hexdigest()[:32]
        if incarnation == self._entry.incarnation:
            return
        profile = Profile.FromString(by_ranks[0, 0].profile)
        if _weights_differ(by_ranks):
            log.warning("KVLink: no KV will cross, as this engine's ranks have different weights")
            profile.weights, profile.weights_name = UNKNOWN_WEIGHTS, ""
        if self._ranks and profile.weights != self._entry.profile.weights:
            self._evict_prefix_cache()
        former = [self._entry.incarnation, *self._entry.replaces] if self._ranks else []
        self._ranks = by_ranks
        self._entry = EngineEntry(
            engine_id=self.engine_id,
            incarnation=incarnation,
            profile=profile,
            ranks=ranks,
            replaces=former[:FORMER_LISTED],
        )
        self._claims.decoder = incarnation
        self._leases.void()
        self._generation += 1
        if not self._settings.stock_peers:  # No fence would stop a stock decoder's read.
            self._leases.release_all()
        elif profile.serves:
            host, port = self.side_channel_host, self.side_channel_port
            self._listener = self._listener or Listener(host, port)
            self._listener.serve({key: rank.stock_payload for key, rank in by_ranks.items()})

    def _on_adapter_added(self, lora: Any) -> None:
        self._adapters.notice(lora)
        self._drop_replaced_adapters()

    def _drop_replaced_adapters(self) -> None:
        if names := self._adapters.take_replaced():
            self._evict_prefix_cache()
            users = (r for r in self.requests() if r.lora_request and r.lora_request.name in names)
            self._leases.void(request.request_id for request in users)

    def _evict_prefix_cache(self) -> None:
        """vLLM leaves that to the operator, and we would offer old KV under the new identity."""
        if self._entry.profile.serves:
            self.cache.evict_blocks(set(range(self.cache.block_pool.num_gpu_blocks)))


def _weights_differ(by_ranks: dict[tuple[int, int], Published]) -> bool:
    return len({Profile.FromString(rank.profile).weights for rank in by_ranks.values()}) > 1
