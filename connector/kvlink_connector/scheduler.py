"""The scheduler's half of the connector: it checks params, grants leases and claims them."""

import hashlib
import threading
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import (
    NixlPullConnectorScheduler,
)
from vllm.v1.request import RequestStatus

from kvlink_connector import params as kv_params
from kvlink_connector.claims import Claims
from kvlink_connector.client import SidecarClient
from kvlink_connector.describe import content_of
from kvlink_connector.leases import Leases
from kvlink_connector.logs import RateLimitedWarnings, log
from kvlink_connector.messages import StepOrders
from kvlink_connector.params import Refused, Ticket
from kvlink_connector.rank_messages import Published
from kvlink_connector.settings import Settings
from kvlink_connector.side_channel import Listener
from kvlink_connector.stock_params import read_stock
from kvlink_proto.metrics import READS
from kvlink_proto.v1.engine_pb2 import AttachResponse, Event, SchedulerState
from kvlink_proto.v1.lease_pb2 import Outcome
from kvlink_proto.v1.record_pb2 import EngineEntry, Profile, Rank


class Scheduler(NixlPullConnectorScheduler):  # type: ignore[misc]
    def __init__(
        self, vllm_config: Any, engine_id: str, kv_cache_config: Any, settings: Settings
    ) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._settings = settings
        self._entry = EngineEntry()
        self._listener: Listener | None = None
        self._generation = 0
        # Data-parallel engines step together, so one that waits would hold up the rest.
        self._steps_alone = vllm_config.parallel_config.data_parallel_size == 1
        self._computed = False
        self._draining = False
        self._started = threading.Event()
        self._warnings = RateLimitedWarnings()
        self._client = client = SidecarClient(settings.socket, self)
        self._leases = Leases(kv_cache_config.num_blocks, client.defer, client.tally)
        self._claims = Claims(client.defer, client.tally)

    # What vLLM calls.

    def set_xfer_handshake_metadata(self, metadata: dict[tuple[int, int], Published]) -> None:
        """Publishes the engine where stock vLLM opens its ZMQ port, and waits for its links."""
        ranks = [
            Rank(pp_rank=pp_rank, tp_rank=tp_rank, payload_hash=published.payload_hash)
            for (pp_rank, tp_rank), published in sorted(metadata.items())
        ]
        self._started.clear()  # vLLM calls this again after a sleep.
        self._entry = EngineEntry(
            engine_id=self.engine_id,
            incarnation=hashlib.sha256(b"".join(r.payload_hash for r in ranks)).hexdigest()[:32],
            profile=Profile.FromString(metadata[0, 0].profile),
            ranks=ranks,
        )
        self._claims.decoder = self._entry.incarnation
        self._generation += 1
        if self._settings.stock_peers and self._entry.profile.serves:
            host, port = self.side_channel_host, self.side_channel_port
            self._listener = self._listener or Listener(host, port)
            self._listener.serve({key: rank.stock_payload for key, rank in metadata.items()})
        timeout = self._settings.startup_timeout
        self._client.attach(timeout)
        if not self._started.wait(timeout):
            log.warning("KVLink: starting with links still connecting after %g s", timeout)
            self._started.set()

    def on_new_request(self, request: Any) -> None:
        given = request.kv_transfer_params
        if given is None:
            return
        # Always a new dict: siblings may share the old one.
        request.kv_transfer_params = (
            self._admit(request, given) if isinstance(given, dict) else None
        )
        super().on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._claims.waits_for_sibling(request.request_id):
            return None, False
        if not self._claims.will_load(request.request_id):
            return 0, False
        count, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return count, is_async

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        meta = super().build_connector_meta(scheduler_output)
        orders = StepOrders(rejected=self._claims.take_rejected())
        self._leases.fill(orders, meta.reqs_in_batch)
        for request_id, read in meta.reqs_to_recv.items():
            orders.attempts[request_id] = self._claims.dispatch(request_id, read.awaiting_kvs)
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

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if (news := connector_output.kv_connector_worker_meta) is not None:
            for request_id in news.stale:
                self._claims.on_stale(request_id)
            for request_id in news.expired:
                self._leases.on_expired(request_id)
            for request_id in news.read_by_stock:
                self._leases.on_read_by_stock(request_id)
        for request_id in connector_output.finished_recving or ():
            self._claims.on_loaded(request_id, request_id in connector_output.failed_recving)
        for request_id in connector_output.finished_sending or ():
            self._leases.on_freed(request_id)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        request_id = request.request_id
        self._claims.on_finished(request_id, request.status == RequestStatus.FINISHED_ABORTED)
        if not request.kv_transfer_params:
            return False, None
        # The claim's end is reported above, so vLLM need not send the workers an empty read.
        request.kv_transfer_params["do_remote_prefill"] = False
        grant = self._leases.grant_of(request_id)
        # Blocks that cannot be fenced are not offered.
        holds, params = super().request_finished(request, block_ids if grant else ())
        if not (grant and holds):
            self._leases.revoke(request_id)
            return False, None
        self._leases.hold(request_id, grant)
        content = content_of(request, params["remote_num_tokens"])
        if "remote_registration_generation" in params:  # Tells stock decoders to link anew.
            params["remote_registration_generation"] = self._generation
        incarnation = self._entry.incarnation
        return True, kv_params.issue(params, content, grant, incarnation, self._client.node)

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

    def _admit(self, request: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The params that vLLM may see. Without the keys for a load, it computes the prompt."""
        local = kv_params.without_load(given)
        if not kv_params.wants_load(given):
            return local
        ticket = None
        try:
            if self._settings.stock_peers and kv_params.KEY not in given:
                ticket, lease_terms = read_stock(given, kv_params.read_offer(given))
            else:
                ticket, lease_terms = kv_params.read_ticket(given), {}
            if request.abort_immediately:  # The API turned it down, and only wants the lease gone.
                self._claims.decline(ticket, Outcome.OUTCOME_REJECTED)
                return local
            engine_id, checked = self._check(request, given, ticket)
        except Refused as refusal:
            self._client.tally.count(READS, "refused")
            self._warnings.warn(
                refusal.kind,
                "KVLink: computing request %r locally, having refused its kv_transfer_params: %s",
                request.request_id,
                refusal,
            )
            if ticket is not None:
                self._claims.decline(ticket, Outcome.OUTCOME_FAILED)
            return local
        loads = self._claims.claim(request.request_id, ticket, engine_id)
        return checked | lease_terms if loads else local

    def _check(
        self, request: Any, given: dict[str, Any], ticket: Ticket
    ) -> tuple[str, dict[str, Any]]:
        offer = kv_params.read_offer(given)
        held = offer.remote_num_tokens
        if ticket.fenced:
            kv_params.check_digest(offer, ticket, content_of(request, held))
        if ticket.incarnation == self._entry.incarnation:
            raise Refused("own", "this engine made them itself")
        if not given.get("do_remote_prefill") and not (
            given.get("do_remote_decode") and self.is_bidirectional_kv_xfer_enabled
        ):
            raise Refused("direction", "they name blocks without do_remote_prefill")
        # vLLM pairs blocks from the end of each list, so any other count would shift them.
        request.kv_transfer_params = checked = kv_params.for_vllm(given, offer, ticket)
        loaded, _ = super().get_num_new_matched_tokens(request, 0)
        if loaded not in (0, held):
            raise Refused("length", f"they hold {held} tokens, and vLLM would load {loaded}")
        return offer.remote_engine_id, checked
