"""What vLLM's worker calls. Each call goes to `hold`, to `load` or to both.

A worker has these threads. Each alone changes what is named beside it.

- The step: vLLM's books of requests and leases, the fence's table, the tags, and its report.
- `kvlink-reads`: the loads and fetches, and their READs. It also answers other engines' asks.
- `kvlink-links`: vLLM's tables of remote agents, which a pinned link keeps as they are for reads.
- The sidecar client's: they only pass on orders, to the link table or to `kvlink-reads`.

Locks are taken in this order: the turn of `kvlink-reads`, the turn of `kvlink-links`, the link
table's lock, and the client's. The others are never held while one more is taken.
"""

import base64
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import msgspec
from vllm.distributed import nixl_utils
from vllm.v1.worker.worker_base import WorkerBase

from kvlink_connector.hold.answers import Answers
from kvlink_connector.hold.tags import TagTable
from kvlink_connector.hold.worker import HoldWorker
from kvlink_connector.identity.weights import Identity
from kvlink_connector.links import watchdog
from kvlink_connector.links.table import LinkTable, LookUp, SidecarMessage
from kvlink_connector.links.thread import Links
from kvlink_connector.links.transport import Transport
from kvlink_connector.load.asks import Asks
from kvlink_connector.load.thread import ReadThread
from kvlink_connector.load.worker import LoadWorker, Verdict
from kvlink_connector.logs import log
from kvlink_connector.nixl.agent import Agent
from kvlink_connector.nixl.sampler import SCRATCH_BYTES
from kvlink_connector.seam import hooks, layout
from kvlink_connector.seam.profile import backends_of, place_of, profile_of, with_defaults
from kvlink_connector.seam.pull.messages import Handshake, WorkerMetadata
from kvlink_connector.seam.pull.transfers import Transfers
from kvlink_connector.seam.weight_watch import Watch
from kvlink_connector.settings import Settings
from kvlink_connector.sidecar.rank import RankListing
from kvlink_connector.stock import Stock
from kvlink_connector.wire.messages import Payload, StepOrders, StepReport
from kvlink_connector.wire.region import GRACE, OwnMark
from kvlink_connector.wire.ring import Rings
from kvlink_proto import payload_hash
from kvlink_proto.pairing import UNKNOWN_WEIGHTS
from kvlink_proto.v1.engine_pb2 import AgentSettings, WorkerState

_NO_ORDERS = StepOrders()

if nixl_utils.NixlWrapper is None:
    raise ImportError("KVLink needs NIXL: install the `vllm` extra of kvlink, or `nixl`")


class Worker(Transfers):
    def __init__(
        self, vllm_config: Any, engine_id: str, kv_cache_config: Any, settings: Settings
    ) -> None:
        self._settings = settings
        pp_rank, tp_rank = place_of(vllm_config.parallel_config)
        self._state = WorkerState(engine_id=engine_id, tp_rank=tp_rank, pp_rank=pp_rank)
        self._listing = RankListing(settings.socket, self._state)
        self._stock = Stock(settings.stock_peers)
        self._report = StepReport()
        self._registrations = 0
        self._listed = False  # Whether the scheduler has the present payload.
        self._running = True
        self._idle = False  # Whether this step has nothing to do but wait for loads.
        self._verdicts: list[Verdict] = []  # Those that vLLM is taking up.
        self._fetched: set[str] = set()
        try:
            self._build(vllm_config, engine_id, kv_cache_config)
        except BaseException:
            self._stop_threads()
            raise

    def _build(self, vllm_config: Any, engine_id: str, kv_cache_config: Any) -> None:
        assignment = self._listing.attach(self._settings.startup_timeout)
        worker, given_id = hooks.on_stack(WorkerBase), self._settings.weights_id
        self._watch = Watch(worker, vllm_config, given_id)
        hooks.answer_scheduler(
            worker, before=self._watch.before_call, after=self._on_asked, listed=self._on_listed
        )
        name, delay = assignment.agent_name, assignment.settings.progress_delay_us
        vllm_config = with_defaults(vllm_config, assignment.settings)
        vllm_config.cache_config = layout.as_usual(vllm_config, worker)
        backends, kind = backends_of(vllm_config), Agent.over(nixl_utils.NixlWrapper)
        patch_ucx, cores = self._settings.patch_ucx, os.sched_getaffinity(0)
        super().__init__(
            *(vllm_config, engine_id, kv_cache_config),
            build_agent=lambda _, config: kind(name, config, delay, backends, patch_ucx),
        )
        if self._settings.replica:  # On a CPU, vLLM's connector has pinned the step to one core.
            os.sched_setaffinity(0, cores)
        agent: Agent = self.nixl_wrapper
        agent.require_backends(self.nixl_backends)
        tally = self._listing.client.tally
        # These register memory before the KV cache does, so that the agent's metadata covers it.
        slots = kv_cache_config.num_blocks
        is_asked = self._settings.push and vllm_config.kv_transfer_config.is_kv_producer
        self._rings = Rings(agent) if is_asked else None
        answers = Answers(self._rings) if self._rings else None
        self._hold = HoldWorker(self.renew_own, agent, slots, self._stock, self._report, answers)
        self._tags = TagTable(agent, slots) if self._settings.share_prefixes else None
        if self._tags:
            hooks.before_steps(worker, self._change_tags)
        scratch = agent.register_tensor(self.allocate_like_kv(SCRATCH_BYTES))
        sleep_mode = vllm_config.model_config.enable_sleep_mode
        transport = Transport(self, agent, lambda: self._profile, scratch, sleep_mode)
        self._mark, self._machine, self._ipc = OwnMark(agent), transport.machine, transport.ipc
        recomputes = vllm_config.kv_transfer_config.kv_load_failure_policy == "recompute"
        # On LIBFABRIC each try at a silent peer locks the agent, and so the engine, for a minute.
        table = LinkTable(
            self._settings.lookup_timeout,
            tally,
            self._settings.transports or (),
            retry_on_request_only=agent.on_libfabric,
            # An engine that may compute the prompt gains nothing by waiting.
            grace=0 if recomputes else watchdog.SILENCE_LIMIT,
        )
        self._links = self._listing.links = Links(table, transport, self._say)
        settings, client = self._settings, self._listing.client
        asks = Asks(agent, self._links, settings.leg_timeout, settings.lookup_timeout)
        loads = LoadWorker(self, agent, self._links, client, asks)
        seldom = self._hold.listen_seldom if self._tags else None
        self._reads = ReadThread(loads, self.use_device, self._hold.listen if is_asked else seldom)
        self._listing.on_unfit = lambda peer, reason: self._reads.call(
            lambda _, now: asks.on_unfit(peer, reason, now)
        )
        # These threads call CUDA, which is illegal while another thread captures a graph.
        hooks.around_captures(worker, self._paused)
        built = AgentSettings(backends=agent.backends, progress_delay_us=agent.progress_delay_us)
        self._listing.update(agent_name=name, settings=built, unprotected=agent.unprotected)
        # Under replicated prefill context parallelism, rank 0 serves the KV of all.
        self._is_replica = self.pcp_rank > 0 and not self.pcp_dcp_sharded
        if self._is_replica:
            self._listing.client.close()  # No scheduler would list it.

    def register_kv_caches(self, kv_caches: Any) -> None:
        super().register_kv_caches(kv_caches)
        if not self._registrations:  # Later, the files may be another model's, or gone.
            self._profile = profile_of(self.vllm_config, self._settings, self.backend_name)
            if self._tags and self.nixl_wrapper.on_libfabric:
                self._profile.unshared = "on LIBFABRIC a silent peer would stop it for a minute"
            self._config_error = self._profile.weights_error
            self._refuse_unidentified()
        if not self._is_replica:
            self._publish()

    def unregister_kv_caches(self) -> None:
        """For sleep, and for a weight update that borrows the cache's memory."""
        self._mark.clear()
        cleared = time.monotonic()
        self._withdraw()
        time.sleep(max(0, cleared + GRACE - time.monotonic()))
        with self._reads.paused():
            super().unregister_kv_caches()
            self._links.on_slept()

    def restore_kv_caches(self) -> None:
        super().restore_kv_caches()
        if not self._state.payload and self._registrations:
            self._publish()

    def hand_over(self) -> Handshake:
        self._follow_weights()
        self._listed = bool(self._state.payload)
        return self.published

    def before_forward(self, metadata: Any) -> None:
        """Decoders read what the last step has computed while this one runs."""
        self._change_tags(metadata)  # For a runner that is not called through its worker.
        legs = getattr(metadata, "kvlink", _NO_ORDERS).legs
        if legs and self._hold.on_legs(legs, time.monotonic()):
            self._reads.wake(in_any_case=True)

    def _change_tags(self, metadata: Any) -> None:
        if changes := (orders := getattr(metadata, "kvlink", _NO_ORDERS)).tags:
            assert self._tags is not None
            orders.tags = {}
            self._follow_weights()
            if self._listed:  # Otherwise all are cleared, and these may be for other weights.
                self._tags.change(changes)

    def start_load_kv(self, metadata: Any) -> None:
        self._links.pacing.on_step()
        self._follow_weights()  # They may have been replaced behind the scheduler's back.
        orders = getattr(metadata, "kvlink", _NO_ORDERS)
        if orders is not _NO_ORDERS:  # Most steps have none.
            self._follow(orders)
        if not self._listed:  # These leases' tickets would name the former incarnation.
            self._hold.void_all()
        super().start_load_kv(metadata)
        self._reads.after_step(orders.paused)
        self._idle = orders.only_loading

    def _follow(self, orders: StepOrders) -> None:
        if not self._is_replica:
            self._hold.follow(orders)
        self.stop_awaiting(orders.revoked)
        if orders.for_loads:
            self._reads.hand_over(lambda loads, now: loads.follow(orders, now))

    def get_transfer_results(self) -> Any:
        results = super().get_transfer_results()
        if results.finished_sending:
            self._hold.on_freed(results.finished_sending)
        if self._fetched:  # vLLM has nothing to convert for these, and no failure to hear of.
            self._sync_device_after_direct_recv(self._fetched)
            results.finished_recving |= self._fetched
            self._fetched = set()
        while self._verdicts:
            if (verdict := self._verdicts.pop()).link:
                self._links.unpin(verdict.link)
            if verdict.checksums and hasattr(results, "kv_checksums"):  # From 0.36.
                results.kv_checksums[verdict.request_id] = base64.b64decode(verdict.checksums)
        return results

    def on_finished(self, request_ids: set[str]) -> None:
        self._reads.abort(request_ids)

    def take_report(self) -> WorkerMetadata | None:
        if self._settings.push:
            self._report.heard = self._reads.take_heard()
        if self._tags:
            self._report.drained = self._reads.take_drained()
            self._report.taken = self._hold.take_taken()
        self._report.unlisted = not self._listed and bool(self._state.payload)
        return WorkerMetadata(self._report.take()) if self._report else None

    def shutdown(self) -> None:
        if getattr(self, "_running", False):  # vLLM calls this again from __del__.
            self._mark.clear()
            if self._tags:
                self._tags.clear()
            self._stop_threads()
            super().shutdown()
            self.nixl_wrapper.close()

    # The private steps of vLLM's data path that KVLink replaces.

    def _read_blocks_for_req(self, req_id: str, meta: Any) -> None:
        """It only queues the read. `Transfers` has vLLM's method post it, on the other thread."""
        self._unposted[req_id] = meta
        self._reads.start(req_id, loads=meta.awaiting_kvs)

    def _pop_done_transfers(self, transfers: Any) -> tuple[set[str], set[str]]:
        """A read whose data has landed is done only when the fence has passed."""
        if self._unconverted:
            return self.take_alike(()), set()
        verdicts, self._idle = self._reads.take_verdicts(self._idle), False
        if not verdicts:
            return set(), set()
        for verdict in verdicts:
            if fetched := verdict.fetched:
                del self._recving_metadata[fetched.fetch_id]
                self._fetched.add(fetched.fetch_id)
                self._report.fetched.append(replace(fetched, end=0) if verdict.failed else fetched)
        verdicts = [each for each in verdicts if not each.fetched]
        self._report.stale.update(each.request_id for each in verdicts if each.stale)
        self._report.timings.update(each.timing for each in verdicts if each.timing)
        self._verdicts += verdicts
        failed = {each.request_id for each in verdicts if each.failed}
        return failed | self.take_alike({each.request_id for each in verdicts} - failed), failed

    def _get_new_notifs(self) -> set[str]:
        if self._reads.has_reads and not self._reqs_to_process:
            return set()  # None can matter, and NIXL's call would wait while a READ is posted.
        released = self._hold.take_released(self._reqs_to_send, time.monotonic())
        self.stop_awaiting(released)
        return released

    def _send_heartbeats(self, metadata: Any) -> None:
        """Only to stock prefillers. Claims renew the leases of the others."""
        for key, heartbeat in metadata.heartbeat_by_engine.items():
            if self._stock.takes_heartbeats(key):
                # A scheduler in this process goes on changing its own.
                self._reads.hand_over(partial(self._send_heartbeat, key, deepcopy(heartbeat)))

    def _send_heartbeat(self, key: str, heartbeat: Any, *_: object) -> None:
        """On the reading thread, or what vLLM says as it posts a READ would be unmuted too."""
        if link := self._links.pin(key):
            with self.nixl_wrapper.unmuted():
                super()._send_heartbeats(SimpleNamespace(heartbeat_by_engine={key: heartbeat}))
            self._links.unpin(link)

    # An incarnation's life.

    def _refuse_unidentified(self) -> None:
        """It would look healthy and pair with nobody, unless decoders compare no weights."""
        failure = self._config_error or self._watch.weights.failure
        if failure and not self._profile.lenient:
            remedy = "" if self._config_error else "name the weights with kvlink_weights_id, or "
            raise RuntimeError(
                f"KVLink cannot identify this engine, so no KV would cross: {failure}. "
                f"If a restart does not help, {remedy}turn off enforce_handshake_compat everywhere"
            )

    def _on_asked(self, may_have_written: bool, version: str | None, differ: bool) -> Any:
        """The scheduler asks after each call that may have replaced the weights."""
        if may_have_written:
            self._watch.suspect()
        self._watch.settle()
        if differ:
            self._watch.weights.on_unseen()
        if version is not None:
            self._watch.weights.on_version(version)
        self._follow_weights()
        return self.hand_over() if self._state.payload and not self._listed else None

    def _on_listed(self, *identity: str) -> None:
        """What all ranks have together. This one's links go by that, and its payload stays."""
        if self._listed and Identity(*identity) != self._stated():
            self._state_weights(Identity(*identity))
            self._listing.update(profile=self._profile)

    def _follow_weights(self) -> None:
        self._watch.settle()
        if self._state.payload and (self._identity(), self._watch.adapters) != self._in_payload:
            self._withdraw()
            self._publish()

    def _identity(self) -> Identity:
        if self._config_error:
            return Identity(UNKNOWN_WEIGHTS, error=self._config_error)
        return self._watch.weights.identity

    def _stated(self) -> Identity:
        profile = self._profile
        return Identity(profile.weights, profile.weights_name, profile.weights_error)

    def _state_weights(self, identity: Identity) -> None:
        profile = self._profile
        profile.weights, profile.weights_name, profile.weights_error = identity

    def _withdraw(self) -> None:
        self._listed = False
        self._hold.void_all()
        if self._tags:
            self._tags.clear()
        with self._reads.paused() as loads:
            loads.void_all(time.monotonic())
            self._links.sleep()
        self._listing.update(payload=None, profile=None)

    def _publish(self) -> None:
        self._registrations += 1
        self._in_payload = identity, adapters = self._identity(), dict(self._watch.adapters)
        if identity.error:
            log.warning(
                "KVLink: no KV will cross while the weights are unknown: %s", identity.error
            )
        elif identity.weights != self._profile.weights:
            log.info("KVLink: the weights are now %r", identity.weights)
        self._state_weights(identity)
        payload = Payload(
            vllm=msgspec.msgpack.encode(self.xfer_handshake_metadata),
            dcp_size=self.dcp_size,
            fence_address=self._hold.table.address,
            fence_slots=self._hold.table.slots,
            family=self.nixl_wrapper.name,
            registration=self._registrations,
            profile=self._profile.SerializeToString(),
            sample=self.largest_registered(),
            mark=self._mark.set(),
            machine=self._machine,
            rings=self._rings.address if self._rings else 0,
            tags=self._tags.address if self._tags else 0,
            may_unmap=self.vllm_config.model_config.enable_sleep_mode,
            gpu=self._ipc.export(self.registered()),
        )
        encoded, ranks = msgspec.msgpack.encode(payload), (self._state.pp_rank, self._state.tp_rank)
        self.published = Handshake(
            payload_hash(encoded), payload.profile, payload.vllm, ranks, adapters
        )
        with self._links.table() as table:
            table.asleep = False
        self._listing.update(payload=encoded, profile=self._profile)

    # What the links call.

    def _say(self, message: SidecarMessage) -> None:
        if not (isinstance(message, LookUp) and self._stock.look_up(message, self._links)):
            self._listing.say(message)
        if self.nixl_wrapper.short_of_loads and not self._state.links_on_request_only:
            log.warning(
                "KVLink: linking only on request now, as LIBFABRIC can load few more agents"
            )
            self._listing.update(links_on_request_only=True)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        with self._reads.paused(), self._links.paused():
            yield

    def _stop_threads(self) -> None:
        self._running = False
        if reads := getattr(self, "_reads", None):
            reads.stop()
        if self._listing.links:
            self._listing.links.stop()
        self._stock.close()
        self._listing.client.close()
