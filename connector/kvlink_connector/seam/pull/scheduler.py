"""What vLLM's scheduler calls. Each call goes to `hold`, to `load` or to both."""

from functools import partial
from itertools import chain
from time import monotonic
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import (
    NixlPullConnectorScheduler,
)
from vllm.v1.core.sched.interface import PauseState, SchedulerInterface
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from kvlink_connector.hold.leases import Leases
from kvlink_connector.hold.scheduler import HoldScheduler, Progress
from kvlink_connector.hold.sequences import Sequences
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.load.claims import Claims
from kvlink_connector.load.scheduler import LoadScheduler
from kvlink_connector.seam import contract, frontend, hooks, model, sharing
from kvlink_connector.seam.api import Api
from kvlink_connector.seam.failures import Failures
from kvlink_connector.seam.old_kv import others
from kvlink_connector.seam.parking import Parking
from kvlink_connector.seam.placeholders import placeholders
from kvlink_connector.seam.prefixes import Prefixes
from kvlink_connector.seam.push import PushPrefiller, final_block_sizes, room_of
from kvlink_connector.seam.reloads import Reloads
from kvlink_connector.seam.request import apply, read_request
from kvlink_connector.seam.rest import Rest
from kvlink_connector.seam.steps import StepTimer
from kvlink_connector.seam.traces import Traces
from kvlink_connector.settings import Settings
from kvlink_connector.sidecar.client import SidecarClient
from kvlink_connector.sidecar.engine import ByRanks, EngineListing
from kvlink_connector.sidecar.pulse import Pulse
from kvlink_connector.stock import Stock
from kvlink_connector.wire.messages import Published, StepReport
from kvlink_connector.wire.params import MAX_PROMPTS, without_transfer
from kvlink_proto.v1.engine_pb2 import Activity, AttachResponse, Event
from kvlink_proto.v1.record_pb2 import EngineEntry, Halt, Profile


class Scheduler(NixlPullConnectorScheduler):  # type: ignore[misc]
    def __init__(
        self, vllm_config: Any, engine_id: str, kv_cache_config: Any, settings: Settings
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._scheduler, self._core = map(hooks.on_stack, (SchedulerInterface, EngineCore))
        self._client = client = SidecarClient(settings.socket, self)
        served_model, warnings = vllm_config.model_config.served_model_name, []
        if not contract.is_tested():
            cause = f"kvlink_untested_vllm lets it run on vLLM {vllm.__version__}"
            warnings.append(f"{cause}, which may give wrong text. {contract.tested_on()}")
        dp_rank = vllm_config.parallel_config.data_parallel_index
        api = frontend.traits_of(vllm_config)
        self._listing = EngineListing(
            engine_id, served_model, client, settings, *warnings, dp_rank=dp_rank, api=api
        )
        self._cache_full = False  # vLLM has failed to allocate blocks in this step.
        self._push, self._settings = settings.push, settings
        self._prefixes: Prefixes | None = None
        self._sharing = Profile()
        self._postings: PushPrefiller | None = None
        self._pulse = Pulse()
        self._timer = StepTimer(self._scheduler, self._pulse)
        self._traces = Traces(vllm_config)
        self._stock = Stock(settings.stock_peers)
        self._adapters = Adapters(model.adapter_settings(vllm_config), model.adapter_folder)
        loads = vllm_config.kv_transfer_config.is_kv_consumer and not settings.replica
        loads |= bool(self.is_bidirectional_kv_xfer_enabled)
        if (loads or settings.share_prefixes) and vllm_config.max_concurrent_batches > 1:
            # Or a step in flight may overwrite a load. Before 0.36 vLLM leaves out prefillers.
            self._scheduler.defer_block_free = True
        self._absent = AbsentMedia(placeholders(vllm_config.model_config) if loads else [])
        media = vllm_config.model_config.multimodal_config
        self._takes_embeddings = bool(media and media.enable_mm_embeds)
        self._leases = Leases(kv_cache_config.num_blocks, client)
        parts = self._listing, client, self._adapters, self._leases
        self._reloads = Reloads(self._core, self._scheduler, self, *parts, self._begin_incarnation)
        # A stock decoder would give back only the lease of a list's first prompt.
        self._sequences = Sequences(self._leases, 1 if self._stock.allowed else MAX_PROMPTS)
        self._api = Api(self._core, self._scheduler, self._sequences)
        Rest(self._core, self._scheduler, self._settled_leases)
        self._claims = Claims(client, longest_gap=self._heartbeat_interval)
        self._parking = Parking(self._scheduler)
        self._failures = Failures(self._scheduler, self._absent)
        keeps_state = self._has_mamba or self._bounded_replay
        self._hold = HoldScheduler(
            *(self._leases, self._adapters, self._absent),
            keeps_state=keeps_state,
            drops_old_blocks=self._is_hma_required,
            drafts=bool(vllm_config.speculative_config),
        )
        self._load = LoadScheduler(
            *(self._claims, self._adapters, self._absent, self._stock, client.tally),
            only_decodes=vllm_config.kv_transfer_config.kv_role == "kv_consumer",
            bidirectional=self.is_bidirectional_kv_xfer_enabled,
            keeps_state=keeps_state,
            data_parallel=vllm_config.parallel_config.data_parallel_size > 1,
            caches_loads=vllm_config.cache_config.enable_prefix_caching and not self._has_mamba,
        )

    def bind_cache(self, cache: Any) -> None:
        self._cache = cache
        if self._push:
            self._load.room = room_of(self, self._scheduler, cache)
            self._load.block_sizes = final_block_sizes(self, cache)
            if self.vllm_config.kv_transfer_config.is_kv_producer:
                self._postings = PushPrefiller(self, self._scheduler, cache)
        if self._settings.share_prefixes:
            self._sharing = sharing.traits_of(self, cache)
        if self._sharing.prefix_scheme:
            parts = self._client, self._adapters, self._parking, self._failures
            self._prefixes = Prefixes(self._scheduler, cache, *parts)
            self._timer.listener = self._prefixes.on_returned
        starting = self._prefixes.allocating if self._prefixes else None
        hooks.guard_allocations(cache, self._failures.may_compute, self._on_cache_full, starting)

    def set_xfer_handshake_metadata(self, metadata: ByRanks) -> None:
        """Publishes the engine where stock vLLM opens its ZMQ port."""
        if not all(isinstance(published, Published) for published in metadata.values()):
            raise ValueError(
                "KVLink got another connector's handshake: before vLLM 0.35, MultiConnector passes "
                "on only the first one, so put KVLink first in its `connectors`"
            )
        if not self._listing.ranks:
            self._reloads.watch()
            self._listing.watch_halts(self._halt)
            if self._prefixes and self._sharing.fetches:
                connector = self._scheduler.connector
                self._prefixes.compete(connector, [*others(connector, self)])
        self._reloads.on_published(metadata)
        self._listing.attach()

    def on_new_request(self, request: Any) -> None:
        self._pulse.on_arrival(request.request_id, request.arrival_time)
        if request.lora_request:
            self._reloads.drop_replaced_adapters()
        with self._failures.confined_to(request.request_id):
            if self._settings.replica:  # As on a plain server, no client can make it hold blocks.
                request.kv_transfer_params = without_transfer(request.kv_transfer_params)
            else:
                self._admit(request)
            if self._prefixes:
                self._prefixes.on_arrival(request.request_id)
            super().on_new_request(request)
        if request.request_id in self._failures.broken:
            request.kv_transfer_params = None  # They may not have been checked.
        elif self._load.waits(request.request_id):
            self._parking.park(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        request_id, count = request.request_id, None
        if request_id in self._failures.broken:
            return 0, False
        if self._prefixes and (plan := self._prefixes.fetches.plan):
            return plan.end - plan.start, True
        with self._failures.confined_to(request_id):
            if params := self._load.take_params_to_load(request_id):
                request.kv_transfer_params = (request.kv_transfer_params or {}) | params
            stock_count = partial(self._stock_count, request, num_computed_tokens)
            count = self._load.tokens_to_load(request_id, num_computed_tokens, stock_count)
        if count is None:
            self._parking.park(request)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._prefixes and self._prefixes.fetches.plan and num_external_tokens:
            self._prefixes.begin_fetch(blocks)
            num_external_tokens = 0
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if (request_id := request.request_id) in self._reqs_need_recv:
            self._claims.commit(request_id)
            if self._load.room:
                self._load.room.on_allocated(request_id, lambda: chain(*blocks.get_block_ids()))
        if not request.num_computed_tokens:
            self._leases.begin_anew(request_id)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        meta = super().build_connector_meta(scheduler_output)
        now, paused = monotonic(), self._paused
        self._timer.on_scheduled(scheduler_output, now)
        self._parking.after_scheduling()
        computing = scheduler_output.total_num_scheduled_tokens > 0
        full, self._cache_full = self._cache_full, False
        stalled = full and not self._scheduler.running
        if stalled:
            self._load.on_stall(self._leases.count, now)
        reads = {request_id: read.awaiting_kvs for request_id, read in meta.reqs_to_recv.items()}
        fetching = bool(self._prefixes and self._prefixes.fetches.flying)
        orders = self._load.take_orders(reads, computing, paused, now, fetching)
        orders.traced = [request_id for request_id in reads if request_id in self._traces.followed]
        # A pause is not complete while there are leases, so they stall that too.
        orders.renewed = self._sequences.on_step(now, full, stalled or paused)
        self._api.send_due()
        self._leases.fill(orders, meta.reqs_in_batch, stalled)
        if self._postings:
            orders.legs = self._postings.in_step(scheduler_output.num_scheduled_tokens)
        if self._prefixes:
            self._prefixes.fill(scheduler_output, meta, orders)
        self._resume_parked()
        if orders:
            meta.kvlink = orders
        return meta

    def has_pending_push_work(self) -> bool:
        """vLLM's one way for a connector to keep an idle engine stepping."""
        paused = self._push and self._paused and not self._core.model_executor.is_sleeping
        if self._prefixes and self._prefixes.needs_step and not self._paused:
            return True
        return self._load.needs_step(paused) or bool(self._postings and self._postings.has_news)

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if (from_workers := connector_output.kv_connector_worker_meta) is not None:
            self._on_report(from_workers.report)
        finished = connector_output.finished_recving or set()
        fetches = self._prefixes.fetches.flying.keys() if self._prefixes else set()
        for request_id in finished - fetches:
            with self._failures.confined_to(request_id):
                if self._prefixes and (attempt := self._claims.attempt_of(request_id)):
                    self._prefixes.on_lease_loaded(request_id, attempt.source.origin)
                self._load.on_loaded(request_id, request_id in connector_output.failed_recving)
            self._traces.forget(request_id)
        if self._prefixes and finished:
            self._prefixes.on_loaded(finished)
        for request_id in connector_output.finished_sending or ():
            self._leases.on_freed(request_id)
            if self._postings:
                self._postings.on_freed(request_id)
            with self._failures.confined_to(request_id):
                self._sequences.on_freed(request_id)
            self._api.send_due()  # No further step may come.
        self._resume_parked()

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        request_id, params = request.request_id, None
        self._parking.forget(request_id)
        with self._failures.confined_to(request_id):
            self._load.on_finished(request_id, request.status == RequestStatus.FINISHED_ABORTED)
        with self._failures.confined_to(request_id):
            params = self._offer(request, block_ids) if request.kv_transfer_params else None
        holds, failed = params is not None, request.status == RequestStatus.FINISHED_ERROR
        if not holds:
            self._reqs_need_send.pop(request_id, None)
            self._leases.revoke(request_id)
        with self._failures.confined_to(request_id):
            self._sequences.on_finished(request_id, holds, failed)
            if self._postings:
                held = params["remote_num_tokens"] if params else 0
                may_differ = held and (request.lora_request or held != request.num_prompt_tokens)
                keys = self._hold.push_keys(read_request(request), held) if may_differ else None
                params = self._postings.on_finished(request_id, params, keys)
        if self._prefixes:
            with self._failures.confined_to(request_id):
                self._prefixes.on_finished(request)
        self._absent.forget(request_id)
        self._failures.broken.discard(request_id)
        if request_id not in self._claims:  # Or its read has yet to be reported.
            self._traces.forget(request_id)
        self._pulse.on_end(request_id)
        return holds, params

    def shutdown(self) -> None:
        self._listing.close()
        self._client.close()
        self._stock.close()
        super().shutdown()

    def _begin_incarnation(self, entry: EngineEntry, by_ranks: ByRanks) -> None:
        own = entry.profile
        if not own.unshared:
            own.MergeFrom(self._sharing)
        if self._prefixes:
            self._prefixes.on_incarnation(entry)
        hooks.ask_workers(self._core, "listed", own.weights, own.weights_name, own.weights_error)
        self._listing.entry, self._claims.decoder = entry, entry.incarnation
        self._leases.void()
        if not self._stock.allowed:  # No fence would stop a stock decoder's read.
            self._leases.release_all()
        if entry.profile.serves:
            payloads = {key: rank.stock_payload for key, rank in by_ranks.items()}
            self._stock.serve(self.side_channel_host, self.side_channel_port, payloads)

    def _admit(self, request: Any) -> None:
        given, marks = read_request(request, self._takes_embeddings), dict[str, Any]()
        prefills = given.params.get("do_remote_decode")
        if prefills:  # Now, so that vLLM counts in the shorter prompt.
            request.kv_transfer_params = marks
            self._truncate_request_for_prefill(request)
            if self._hold.drops_old_blocks:  # More tokens would take its window past the prompt.
                fewest = max(1, request.sampling_params.min_tokens)
                request.max_tokens = min(request.max_tokens, fewest)

        def stock_count(params: dict[str, Any]) -> int:
            request.kv_transfer_params = params
            return self._stock_count(request, 0)

        admission = self._load.admit(given, stock_count)
        apply(admission, request, marks)
        if admission.refusal or given.id in self._claims:
            self._traces.follow(request)
        if admission.refusal:
            prefiller = given.params.get("remote_engine_id")
            self._traces.on_refusal(request.request_id, prefiller, admission.refusal)
        if self._postings and prefills:
            keys = self._hold.push_keys(read_request(request), request.num_prompt_tokens)
            self._postings.on_arrival(given.id, given.place, keys)
        elif prefills or self.is_bidirectional_kv_xfer_enabled:
            self._sequences.on_arrival(given.id, given.place)

    def _on_report(self, report: StepReport) -> None:
        if self._prefixes:
            self._prefixes.on_report(report)
        self._leases.on_report(report)
        self._leases.on_given_up(report.given_up, self._listing.entry.incarnation)
        for request_id, heard in report.heard:
            with self._failures.confined_to(request_id):
                self._load.on_heard(request_id, heard)
        for request_id in report.stale:
            self._claims.on_stale(request_id)
        for timing in report.timings:
            self._traces.on_timing(timing)
            self._claims.on_timing(timing)
        if report.unlisted:
            self._reloads.follow_ranks()

    def _resume_parked(self) -> None:
        siblings, answered = self._load.take_resumed()
        self._parking.resume(siblings, first=True)  # Before their prompt can be evicted.
        self._parking.resume(answered)

    def _stock_count(self, request: Any, cached: int) -> int:
        return int(super().get_num_new_matched_tokens(request, cached)[0])

    @property
    def _paused(self) -> bool:
        return bool(self._scheduler.pause_state != PauseState.UNPAUSED)

    def _settled_leases(self) -> int:
        # A pause or a shutdown waits for the leases to end.
        return 0 if self._halt() or self._sequences.needs_steps else self._leases.count

    def _on_cache_full(self) -> None:
        self._cache_full = True

    def _offer(self, request: Any, block_ids: Any) -> dict[str, Any] | None:
        """The params for a finished request's blocks, which are then held."""
        request_id, computed = request.request_id, request.num_computed_tokens
        # The scheduler reports the claim's end, so vLLM need not send the workers an empty read.
        request.kv_transfer_params["do_remote_prefill"] = False
        if self._leases.is_void(request_id):
            self._cache.evict_blocks({block for group in block_ids for block in group})
        counts = request.num_prompt_tokens, request.num_tokens, computed
        progress, held = Progress(*counts, request.num_in_flight_tokens), 0
        repeats = self._postings and not self._postings.may_hold(request_id)
        if not repeats and self._sequences.may_hold(request_id, bool(request.mm_features)):
            prompt_only = bool(request.kv_transfer_params.get("do_remote_decode"))
            held = self._hold.tokens_to_offer(request_id, progress, prompt_only)
        if 0 < held < computed:
            block_ids = self._cache.get_block_ids_for_computed_tokens(request_id, held)
        holds, params = super().request_finished(request, block_ids if held else ())
        if not holds:
            return None
        params["remote_num_tokens"] = held
        if self._push:  # A router that sees this sends both legs of its later requests at once.
            params["transfer_mode"] = "push"
        self._stock.stamp(params)
        incarnation, node = self._listing.entry.incarnation, self._client.node
        origin = self._prefixes.origin_of(request_id) if self._prefixes else ""
        offered = self._hold.offer(read_request(request), params, incarnation, node, origin)
        if not request.kv_transfer_params.get("do_remote_decode"):
            self._leases.mark_for_next_turn(request_id)
        return offered

    # What the sidecar's client calls, on its own threads.

    def whole_state(self) -> list[Event]:
        summaries = [self._prefixes.summary.whole()] if self._prefixes else []
        return [self._listing.state(self._leases.held()), *summaries]

    def reminders(self) -> list[Event]:
        heard = self._leases.take_claims(self._listing.entry.incarnation)
        return heard + self._claims.unsent_claims(monotonic(), self._paused)

    def on_order(self, order: AttachResponse) -> None:
        if order.HasField("release"):
            self._leases.on_release(order.release)
        elif order.HasField("summaries"):
            assert self._prefixes is not None
            for summary in order.summaries.summaries:
                self._prefixes.fetches.holders.on_summary(summary)
        elif order.HasField("welcome") and self._prefixes:
            self._prefixes.fetches.holders.clear()  # It withdraws only those that it has named.
        elif order.renew:
            self._leases.on_renewal(order.renew)
        elif order.pulse or order.roll_call:
            self._client.send(Event(activity=self._activity()))
        else:
            if order.drain:
                self._pulse.on_drain()
            self._listing.on_order(order)

    def _activity(self) -> Activity:
        requests = [r for r in list(self._scheduler.requests.values()) if not r.is_finished()]
        prefills = (r for r in requests if (r.kv_transfer_params or {}).get("do_remote_decode"))
        due_a_step = self._scheduler.get_num_unfinished_requests() > 0
        activity = self._pulse.take(len(requests), due_a_step, (r.request_id for r in prefills))
        activity.held_kv_share = self._leases.held_share()
        return activity

    def _halt(self) -> Halt.ValueType:
        if getattr(self._core, "shutdown_state", 0):  # Only a core in its own process has one.
            return Halt.HALT_SHUTTING_DOWN
        if (pause := self._scheduler.pause_state) == PauseState.UNPAUSED:
            return Halt.HALT_UNSPECIFIED
        return Halt.HALT_KEEPING if pause == PauseState.PAUSED_ALL else Halt.HALT_PAUSED
