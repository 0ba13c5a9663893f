"""Shared prefixes in vLLM's scheduler: it offers this engine's, and fetches those of its peers.

vLLM takes a fetch for a connector's load, but never learns that one has failed, so its policy for
failures does not apply. Ranks report a fetch under an id of its own, which outlasts the request.
"""

from collections import Counter
from itertools import chain
from time import monotonic
from typing import Any

from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.identity.request import Form
from kvlink_connector.load.fetches import Fetches, Outcome
from kvlink_connector.seam import hooks, sharing
from kvlink_connector.seam.failures import Failures
from kvlink_connector.seam.offering import Offering
from kvlink_connector.seam.parking import Parking
from kvlink_connector.seam.request import read_adapter, read_media
from kvlink_connector.sidecar.client import SidecarClient
from kvlink_connector.sidecar.summary import SummaryWriter
from kvlink_connector.wire.messages import StepOrders, StepReport
from kvlink_connector.wire.prefixes import Fetch, Prefix
from kvlink_proto import pairing
from kvlink_proto.v1.engine_pb2 import Summary
from kvlink_proto.v1.record_pb2 import EngineEntry


class Prefixes:
    def __init__(
        self,
        scheduler: Any,
        cache: Any,
        client: SidecarClient,
        adapters: Adapters,
        parking: Parking,
        failures: Failures,
    ) -> None:
        self.origin = ""  # Empty while the weights are unknown.
        self.fetches = Fetches(client.tally)
        self.summary = SummaryWriter(client, self._describe)
        self.held = Offering(cache.block_pool, self.summary, self._prefix_of)
        self._scheduler, self._cache, self._adapters = scheduler, cache, adapters
        self._parking, self._failures = parking, failures
        self._geometry, self._entry = sharing.geometry_of(cache), EngineEntry()
        self._spare = self._geometry.unit * sharing.has_unhashed_drafts(scheduler.vllm_config)
        self._orders: dict[str, tuple[Fetch, list[list[int]]]] = {}  # By the fetch's id, as are
        self._blocks: dict[str, list[Any]] = {}  # the blocks that READs may write to,
        self._in_flight: Counter[str] = Counter()  # and the ranks that do so after its end.

    def compete(self, connector: Any, others: list[Any]) -> None:
        """A MultiConnector takes the first answer, and the longest should win."""
        hooks.wrap(connector, "get_num_new_matched_tokens", self._matching)
        for other in others:
            hooks.ignore_hits(other, lambda _: self.fetches.plan is not None)

    @property
    def needs_step(self) -> bool:
        return self.held.needs_step or bool(self._blocks)

    def on_incarnation(self, entry: EngineEntry) -> None:
        self._entry, self.origin = entry, pairing.origin(entry.profile)
        self.held.void()

    def on_arrival(self, request_id: str) -> None:
        if self._entry.profile.fetches:
            self.fetches.on_arrival(request_id)

    def allocating(self, allocate: hooks.Method, request: Any, **options: Any) -> Any:
        """For a request that is not running."""
        request_id, loaded = request.request_id, options.get("num_external_computed_tokens", 0)
        if self.fetches.plan and loaded and not self.fetches.has_room():
            return None
        if begins := not request.num_computed_tokens:
            groups = hit.blocks if (hit := options.get("new_computed_blocks")) else ()
            found = (block.block_id for group in groups for block in group if not block.is_null)
            self.held.on_start(request_id, found, bool(loaded))
        if (blocks := allocate()) is None:
            if begins:
                self.held.forget(request_id)
        elif not options.get("delay_cache_blocks"):
            self.held.on_computing(request_id)
            cached = request.num_computed_tokens + options.get("num_new_computed_tokens", 0)
            self.fetches.on_computing(request_id, cached + loaded, request.num_prompt_tokens)
        return blocks

    def origin_of(self, request_id: str) -> str:
        return self.origin if self.held.vouches_for(request_id) else ""

    def on_lease_loaded(self, request_id: str, origin: str) -> None:
        if origin == self.origin:
            self.held.on_own_load(request_id)

    def begin_fetch(self, blocks: Any) -> None:
        fetch_id, plan = self.fetches.begin()
        self.held.on_own_load(plan.request_id)
        sizes, keys, targets = [group.block_size for group in self._geometry.groups], [], []
        for number, (size, group) in enumerate(zip(sizes, blocks.blocks, strict=True)):
            first = plan.start // size if self._geometry.divisible else 0
            places = enumerate(group[first : plan.end // size], first)
            lacking = {at: b for at, b in places if not (b.is_null or b.block_hash)}
            keys.append(b"".join(plan.prefix.keys(number, [*lacking])))
            targets.append([block.block_id for block in lacking.values()])
            self._blocks.setdefault(fetch_id, []).extend(lacking.values())
        unit = self._geometry.unit * self._geometry.divisible
        own = (plan.prefix.keys(n, range(plan.start // sizes[n])) for n in self._geometry.full)
        earlier = b"".join(chain.from_iterable(own))
        fetch = Fetch(plan.holder.incarnation, plan.start, plan.end, keys, sizes, unit, earlier)
        self._orders[fetch_id] = fetch, targets

    def fill(self, step: Any, meta: Any, orders: StepOrders) -> None:
        def reach(request_id: str) -> int:
            request = self._scheduler.requests.get(request_id)
            scheduled: int = step.num_scheduled_tokens.get(request_id, 0)
            return request.num_computed_tokens + scheduled if request else 0

        self.fetches.plan = None
        orders.tags = self.held.on_scheduled(step, reach)
        self.summary.send_soon()  # Not sooner, or a reader could come before the tags.
        for fetch_id, (fetch, targets) in self._orders.items():
            params = {"remote_engine_id": fetch.holder, "remote_request_id": fetch_id}
            unknown = {"remote_block_ids": (), "remote_host": "", "remote_port": 0}
            cached = tuple(fetch.start // size for size in fetch.block_sizes)
            meta.add_new_req_to_recv(fetch_id, tuple(targets), params | unknown, cached, True)
            orders.fetches[fetch_id] = fetch
        self._orders.clear()

    def on_returned(self, step: Any, seconds: float) -> None:
        self.held.on_returned(step)
        counts = step.total_num_scheduled_tokens, len(step.num_scheduled_tokens)
        self.fetches.times.on_step(*counts, seconds)

    def on_report(self, report: StepReport) -> None:
        for fetched in report.fetched:
            self.fetches.flying[fetched.fetch_id].reports.append(fetched)
        if report.taken and self._entry.profile.fetches:  # A decoder will need its copy again.
            self.held.evict_first(report.taken)
        self._in_flight.subtract(report.drained)
        for fetch_id in set(report.drained) - self.fetches.flying.keys():
            if not self._in_flight[fetch_id]:
                del self._in_flight[fetch_id]
                self._cache.block_pool.free_blocks(self._blocks.pop(fetch_id))

    def on_loaded(self, finished: set[str]) -> None:
        """Puts each fetch's request in its place, for vLLM to go on with."""
        for fetch_id in finished & self.fetches.flying.keys():
            outcome = self.fetches.on_ended(fetch_id, len(self._entry.ranks), monotonic())
            finished.remove(fetch_id)
            finished.add(outcome.plan.request_id)
            self._in_flight[fetch_id] += outcome.in_flight
            if self._in_flight[fetch_id]:
                self._cache.block_pool.touch(self._blocks[fetch_id])
            else:
                del self._in_flight[fetch_id], self._blocks[fetch_id]
            self._go_on(outcome)
            self._parking.resume(reversed(outcome.plan.followers), first=True)

    def on_finished(self, request: Any) -> None:
        self.fetches.forget(request.request_id)
        self.held.on_finished(request)

    def _go_on(self, outcome: Outcome) -> None:
        plan, end = outcome.plan, outcome.end
        if (request := self._scheduler.requests[plan.request_id]).is_finished():
            return
        whole, request.num_computed_tokens = end == request.num_computed_tokens, end
        if end > plan.start:  # Now, for its followers.
            self._cache.cache_blocks(request, end)
        if not whole or (self._geometry.divisible and self._has_more(plan.offered, request)):
            # As after a failed load, vLLM frees its blocks and looks the prompt up again.
            request.num_computed_tokens = 0
            self._scheduler.failed_recving_kv_req_ids.add(plan.request_id)

    def _has_more(self, offered: int, request: Any) -> bool:
        """Whether the peer has more, or this cache has what comes next."""
        prefix, after = self._prefix_of(request), request.num_computed_tokens + self._geometry.unit
        if after <= offered:
            return True
        pool = self._cache.block_pool
        return after <= prefix.length and bool(pool.get_cached_block(prefix.hash(after), [0]))

    def _matching(self, match: hooks.Method, request: Any, cached: int) -> tuple[int | None, bool]:
        self.fetches.plan, count = None, None
        answer: tuple[int | None, bool] = match(request, cached)
        if answer[0] is None or not self._may_fetch(request, cached):
            return answer
        with self._failures.confined_to(request.request_id):
            prefix, busy = self._prefix_of(request), bool(self._scheduler.running)
            wanted = range(cached, min(prefix.length, request.num_tokens - 1))
            count = self.fetches.choose(
                *(request.request_id, prefix, wanted, cached + answer[0], busy, monotonic()),
                spare=self._spare,
            )
        if count is None:
            self._parking.park(request)
            return None, False
        return match(request, cached) if count else answer

    def _may_fetch(self, request: Any, cached: int) -> bool:
        params = request.kv_transfer_params or {}
        return (
            self.fetches.may_fetch(request.request_id, cached)
            and bool(self.origin)
            and not params.get("remote_request_id")  # It has a lease to load.
            and not getattr(request, "skip_reading_prefix_cache", False)  # Until 0.33.
            and not getattr(request, "skip_reading_external_kv", False)
            and request.request_id not in self._failures.broken
        )

    def _prefix_of(self, request: Any) -> Prefix:
        origin = self.origin
        if request.lora_request:  # vLLM's hashes have only its name and path.
            origin += f"/{self._adapters.identity(read_adapter(request.lora_request))}"
        # A client can give embeddings the identifier of a real image.
        if any(read_media(item, False).form is Form.EMBEDDINGS for item in request.mm_features):
            origin += "/embeddings"
        return Prefix(self._geometry, request.block_hashes, origin)

    def _describe(self) -> Summary:
        prefill = self.fetches.times.prefill.seconds_per_token
        return Summary(incarnation=self._entry.incarnation, seconds_per_token=prefill)
