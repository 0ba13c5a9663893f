"""The worker's half of the connector: vLLM's pull worker, with its agent under the sidecar."""

import copy
import ctypes
import threading
import time
from collections.abc import Container
from typing import Any

import msgspec
from vllm.distributed.parallel_state import (
    get_pcp_group,
    get_pp_group,
    get_tensor_model_parallel_rank,
)

from kvlink_connector.decode.worker import Reads
from kvlink_connector.links.thread import Link, Links, RankPayloads, Remote
from kvlink_connector.logs import log
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.prefill.holds import Holds
from kvlink_connector.seam.describe import profile_of
from kvlink_connector.seam.rank_messages import Published, WorkerNews
from kvlink_connector.seam.weight_watch import watch_weights
from kvlink_connector.seam.worker import Renewal, SeamWorker
from kvlink_connector.settings import Settings
from kvlink_connector.sidecar.client import SidecarClient, SidecarUnavailable
from kvlink_connector.stock.params import is_stock
from kvlink_connector.stock.side_channel import Dialler
from kvlink_connector.wire.fence import FenceReader, FenceTable, RemoteTable, Transfer
from kvlink_connector.wire.messages import (
    Attempt,
    Done,
    Payload,
    Renew,
    StockDone,
    StockRenew,
    read_notification,
    read_stock_notification,
)
from kvlink_proto import payload_hash
from kvlink_proto.pairing import obstacle
from kvlink_proto.v1.engine_pb2 import (
    AgentSettings,
    Assignment,
    AttachResponse,
    Event,
    WorkerState,
)
from kvlink_proto.v1.lease_pb2 import Outcome
from kvlink_proto.v1.record_pb2 import Profile

VLLM_DEFAULT_THREADS = 4
DROP_NOTIFICATIONS_EVERY = 10.0


class Worker(SeamWorker):
    def __init__(
        self, vllm_config: Any, engine_id: str, kv_cache_config: Any, settings: Settings
    ) -> None:
        parallel = vllm_config.parallel_config
        tp_rank, pp_rank = get_tensor_model_parallel_rank(), get_pp_group().rank_in_group
        stage_size = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
        if parallel.prefill_context_parallel_size > 1:
            tp_rank += get_pcp_group().rank_in_group * parallel.tensor_parallel_size
        self._settings = settings
        self._rank = pp_rank * stage_size + tp_rank
        self._readers = parallel.pipeline_parallel_size * stage_size
        self._state = WorkerState(engine_id=engine_id, tp_rank=tp_rank, pp_rank=pp_rank)
        self._state_lock = threading.Lock()
        self._assignment: Assignment | None = None
        self._assigned = threading.Event()
        self._news = WorkerNews()
        self._registrations = 0
        self._listed = False  # Whether the scheduler has the present payload.
        self._renewals: list[tuple[str, list[str]]] = []
        self._notifications_due = 0.0
        self._client = SidecarClient(settings.socket, self)
        self._links = Links(self, self._route, self._client.tally, settings.lookup_timeout)
        self._dialler = Dialler(self._links.on_connect, self._links.on_refusal)
        self._running = True
        try:
            self._build(vllm_config, engine_id, kv_cache_config)
        except BaseException:
            self._stop_threads()
            raise

    def _build(self, vllm_config: Any, engine_id: str, kv_cache_config: Any) -> None:
        self._client.attach(self._settings.startup_timeout)
        if not self._assigned.wait(self._settings.startup_timeout) or self._assignment is None:
            raise SidecarUnavailable(f"the sidecar at {self._settings.socket} assigned no agent")
        self._weights = watch_weights(vllm_config, self._settings.weights_id, self._on_asked)
        name, assigned = self._assignment.agent_name, self._assignment.settings
        vllm_config = _with_defaults(vllm_config, assigned)
        super().__init__(
            vllm_config,
            engine_id,
            kv_cache_config,
            build_agent=lambda _, config: Agent(name, config, assigned.progress_delay_us),
        )
        self._agent: Agent = self.nixl_wrapper
        self._agent.require_backends(self.nixl_backends)
        # Registered before the KV cache, so that the agent's metadata covers the table.
        self._table = FenceTable(self._agent, kv_cache_config.num_blocks)
        self._fence = FenceReader(self._agent)
        self._scratch = self._agent.register_host(ctypes.create_string_buffer(2))
        self._own = RemoteTable(name, self._scratch, slots=0)
        self._cold = [self._own]
        self._holds = Holds(self._table)
        self._reads = Reads(self, self._links, self._fence, self._report, self._client.tally)
        extra_config = vllm_config.kv_transfer_config.kv_connector_extra_config
        built_with = AgentSettings(
            backends=list(self._agent.backends),
            threads=int(extra_config.get("num_threads", VLLM_DEFAULT_THREADS)),
            progress_delay_us=assigned.progress_delay_us,
        )
        self._update_state(WorkerState(agent_name=name, settings=built_with))
        # Under replicated prefill context parallelism, rank 0 serves the KV of all.
        self._is_replica = self.pcp_rank > 0 and not self.pcp_dcp_sharded
        if self._is_replica:
            self._client.close()  # No scheduler would list it.

    # What vLLM calls.

    def register_kv_caches(self, kv_caches: Any) -> None:
        super().register_kv_caches(kv_caches)
        self._profile = profile_of(
            self.vllm_config, self._settings.pool, self.compat_hash, self.backend_name
        )
        if not self._is_replica:
            self._publish()

    def unregister_kv_caches(self) -> None:
        """For sleep, and for a weight update that borrows the cache's memory."""
        self._withdraw()
        super().unregister_kv_caches()

    def restore_kv_caches(self) -> None:
        super().restore_kv_caches()
        if not self._state.payload and self._registrations:
            self._publish()

    def hand_over(self) -> Published:
        self._listed = bool(self._state.payload)
        return self.published

    def start_load_kv(self, metadata: Any) -> None:
        self._links.pacing.on_step()
        self._follow_weights()  # They may have been replaced behind the scheduler's back.
        if (orders := getattr(metadata, "kvlink", None)) is not None:
            if not self._is_replica:
                self._holds.follow(orders)
            if not self._listed:  # These leases' tickets would name the former incarnation.
                self._holds.void_all()
            self.stop_awaiting(orders.revoked)
            for request_id, attempt in orders.attempts.items():
                self._reads.expect(request_id, attempt)
            for incarnation, engine_id in orders.needed.items():
                self._links.need(engine_id, incarnation)
            for attempt in orders.rejected:
                self._reads.give_up(attempt)
            for attempt in orders.shared:
                self._report(attempt, Outcome.OUTCOME_DONE)
                self._reads.give_up(attempt)
        super().start_load_kv(metadata)
        while self._renewals:
            self._renew(*self._renewals.pop())
        if orders is not None and orders.only_loading:
            self._reads.allow_waiting()

    def get_transfer_results(self) -> Any:
        results = super().get_transfer_results()
        for request_id in results.finished_sending:
            if self._holds.drop(request_id):  # Released ones are dropped already.
                self._news.expired.add(request_id)
        for request_id in results.finished_recving:
            self._reads.finish(request_id, failed=request_id in results.failed_recving)
        return results

    def on_finished(self, request_ids: set[str]) -> None:
        self._reads.on_aborted(request_ids)

    def take_news(self) -> WorkerNews | None:
        self._news.unlisted = not self._listed and bool(self._state.payload)
        if not self._news and not self._reads.stale:
            return None
        news, self._news = self._news, WorkerNews()
        news.stale, self._reads.stale = self._reads.stale, set()
        return news

    def shutdown(self) -> None:
        if getattr(self, "_running", False):  # vLLM calls this again from __del__.
            self._stop_threads()
            self._reads.abandon()
            super().shutdown()
            self._agent.close()

    # What the seam calls.

    def start_read(self, request_id: str, meta: Any) -> None:
        self._reads.start(request_id, meta)

    def confirm_reads(self, landed: set[str]) -> tuple[set[str], set[str]]:
        return self._reads.confirm(landed)

    def worth_waiting(self, any_ended: bool) -> bool:
        return self._reads.worth_waiting(any_ended)

    def take_released(self, awaited: Container[str]) -> set[str]:
        # Asking waits for any load in progress, and with no lease held all that comes is dropped.
        if not self._holds and time.monotonic() < self._notifications_due:
            return set()
        self._notifications_due = time.monotonic() + DROP_NOTIFICATIONS_EVERY
        for sender, messages in self._agent.get_new_notifs().items():
            for raw in messages:
                self._on_notification(sender, raw)
        return self._holds.take_released(awaited)

    def renew_remote(self, engine_key: str, lease_ids: list[str], as_stock: Renewal) -> None:
        if not is_stock(engine_key):  # Sent once this step's reads are under way.
            self._renewals.append((engine_key, lease_ids))
        elif link := self._links.pin(engine_key):
            with self._agent.unmuted():
                as_stock()
            self._links.unpin(link)

    # What links and reads call.

    def family(self, payloads: RankPayloads) -> str:
        try:
            return msgspec.msgpack.decode(payloads[0, 0], type=Payload).family
        except (msgspec.DecodeError, KeyError):
            return ""  # The load will say what is wrong.

    def load(self, incarnation: str, payloads: RankPayloads) -> Remote:
        ranks = {rank: msgspec.msgpack.decode(raw, type=Payload) for rank, raw in payloads.items()}
        stock = {rank: payload.vllm for rank, payload in ranks.items()}
        first = ranks[0, 0]
        # The sidecar's verdict is not enough: it may predate fingerprints, or our present weights.
        checked = bool(first.profile)
        for payload in ranks.values() if checked else ():
            if reason := obstacle(self._profile, Profile.FromString(payload.profile)):
                raise ValueError(reason)
        agents, senders = self.load_remote(
            incarnation, stock, first.dcp_size, first.clock_offset, compatible=checked
        )
        tables = [ranks[rank].table(agent) for rank, agent in agents.items()]
        return Remote(tables, senders, has_fingerprints=checked)

    def unload(self, incarnation: str) -> None:
        self.unload_remote(incarnation)

    def probe(self, table: RemoteTable) -> Transfer:
        return self._fence.probe(table)

    def warm_ups(self, remote: Remote) -> list[RemoteTable]:
        # A thread that runs begins to connect all its endpoints, also the one to its own agent.
        # One that is left half made keeps the progress thread at its far end spinning.
        tables, self._cold = [*self._cold, *remote.tables], []
        return self._for_each_thread(tables) if list(self._agent.backends) == ["UCX"] else []

    def warm(self, table: RemoteTable) -> Transfer:
        return self._agent.read_in_pool(table, self._scratch + 1)

    def sweep_reads(self) -> list[RemoteTable]:
        return self._for_each_thread([self._own]) if "UCX" in self._agent.backends else []

    def _for_each_thread(self, tables: list[RemoteTable]) -> list[RemoteTable]:
        """Each table, often enough in a row to reach all of NIXL's pool threads."""
        return [table for table in tables for _ in range(2 * self._state.settings.threads)]

    def notify_done(self, link: Link, attempt: Attempt) -> None:
        if link.remote is not None:
            self._notify(link, attempt.done(link.remote.senders))

    # What the client calls.

    def whole_state(self) -> list[Event]:
        state = WorkerState(links=self._links.reports())
        with self._state_lock:
            state.MergeFrom(self._state)
        return [Event(worker=state), *(e for e in self._links.lookups() if not _is_dial(e))]

    def reminders(self) -> list[Event]:
        return self._links.take_news()

    def on_order(self, order: AttachResponse) -> None:
        match order.WhichOneof("order"):
            case "assignment":
                self._assignment = order.assignment
                self._assigned.set()
            case "connect":
                self._links.on_connect(order.connect)
            case "probe":
                for incarnation in order.probe.incarnations:
                    self._links.on_probe(incarnation)
            case "close":
                self._links.on_close(order.close)
            case "refusal":
                self._links.on_refusal(order.refusal.incarnation, order.refusal.reason)
            case "drain":
                with self._state_lock:
                    self._state.draining = order.drain
                self._client.resend_state()

    def _on_asked(self) -> Published | None:
        """The scheduler asks after each call that may have replaced the weights."""
        self._follow_weights()
        return self.hand_over() if self._state.payload and not self._listed else None

    def _follow_weights(self) -> None:
        if self._weights.identity != self._profile.weights and self._state.payload:
            log.info("KVLink: the weights are now %r", self._weights.identity)
            self._withdraw()
            self._publish()

    def _withdraw(self) -> None:
        """Ends this incarnation. Publishing begins another."""
        self._listed = False
        self._holds.void_all()
        self._reads.void_all()
        self._links.sleep()
        with self._state_lock:
            self._state.payload = b""
            self._state.ClearField("profile")
        self._client.resend_state()

    def _publish(self) -> None:
        self._registrations += 1
        self._profile.weights = self._weights.identity
        self._profile.weights_name = self._weights.name
        profile = self._profile.SerializeToString()
        stock = msgspec.msgpack.encode(self.xfer_handshake_metadata)
        payload = msgspec.msgpack.encode(
            Payload(
                vllm=stock,
                dcp_size=self.dcp_size,
                fence_address=self._table.address,
                fence_slots=self._table.slots,
                family=self._agent.name,
                registration=self._registrations,
                profile=profile,
            )
        )
        ranks = self._state.pp_rank, self._state.tp_rank
        self.published = Published(payload_hash(payload), profile, stock, ranks)
        self._links.wake()
        self._update_state(WorkerState(payload=payload, profile=self._profile))

    def _on_notification(self, sender: str, raw: bytes) -> None:
        notification: object = read_notification(raw)
        if notification is None and self._settings.stock_peers:
            notification = read_stock_notification(raw)
        match notification:
            case Done():
                self._holds.on_done(sender, notification)
            case Renew(lease_ids=lease_ids):
                self.renew_own(self._holds.request_ids(lease_ids))
            case StockDone() if self._holds.on_stock_done(sender, notification):
                self._news.read_by_stock.add(notification.request_id)
            case StockRenew(request_ids):
                self.renew_own(request_ids)

    def _renew(self, incarnation: str, lease_ids: list[str]) -> None:
        if link := self._links.pin(incarnation):
            self._notify(link, msgspec.msgpack.encode(Renew(lease_ids)))
            self._links.unpin(link)

    def _notify(self, link: Link, notification: bytes) -> None:
        for table in link.remote.tables if link.remote else ():
            try:
                self._agent.notify(table.agent, notification)
            except ConnectionError:
                self.xfer_stats.record_failed_notification()
                self._links.on_probe(link.incarnation)

    def _route(self, event: Event) -> None:
        if _is_dial(event):
            self._dialler.dial(event.lookup)
        else:
            self._client.send(event)

    def _update_state(self, more: WorkerState) -> None:
        with self._state_lock:
            self._state.MergeFrom(more)
        self._client.resend_state()

    def _report(self, attempt: Attempt, outcome: Outcome.ValueType) -> None:
        self._client.defer(lambda: Event(notice=attempt.report(outcome, self._rank, self._readers)))

    def _stop_threads(self) -> None:
        self._running = False
        self._dialler.stop()
        self._links.stop()
        self._client.close()


def _is_dial(event: Event) -> bool:
    """No sidecar knows a stock engine, so the worker looks one up itself."""
    return is_stock(event.lookup.incarnation)


def _with_defaults(vllm_config: Any, assigned: AgentSettings) -> Any:
    """A copy of the config with the sidecar's settings where the engine has none of its own."""
    defaults: dict[str, Any] = {}
    if assigned.backends:
        defaults["backends"] = list(assigned.backends)
    if assigned.HasField("threads"):
        defaults["num_threads"] = assigned.threads
    vllm_config = copy.copy(vllm_config)
    transfer = vllm_config.kv_transfer_config = copy.copy(vllm_config.kv_transfer_config)
    transfer.kv_connector_extra_config = defaults | transfer.kv_connector_extra_config
    return vllm_config
