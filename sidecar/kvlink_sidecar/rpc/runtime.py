"""Runs a node on the event loop: gives it the time, and carries out its actions."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, assert_never

from kvlink_proto.address import Address
from kvlink_proto.v1.engine_pb2 import AttachResponse
from kvlink_sidecar.core import directory
from kvlink_sidecar.core.gossip.actions import Close, Complain, Dial, Send
from kvlink_sidecar.core.gossip.protocol import TICK
from kvlink_sidecar.core.node import Action, CallRoll, Forward, Node, Tell, WarmUp
from kvlink_sidecar.core.planner import Fetch, Order
from kvlink_sidecar.observe import listings
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.courier import Courier
from kvlink_sidecar.rpc.gossip_streams import GossipStreams
from kvlink_sidecar.rpc.payloads import Payloads
from kvlink_sidecar.rpc.peer_client import Unreachable
from kvlink_sidecar.rpc.peers import Peers, resolve
from kvlink_sidecar.rpc.sessions import Session
from kvlink_sidecar.rpc.summaries import SummaryRelay

log = logging.getLogger(__name__)

HOUSEKEEPING_INTERVAL = 1.0
RESOLVE_WHILE_ALONE = 2.0
RESOLVE_IN_CLUSTER = 30.0
# The most that slow or lost decoders add to a prefiller's start.
DECODER_PATIENCE = 3.0
ROLL_CALL_TIMEOUT = 1.0
LEAVE_TIMEOUT = 1.0
# A feed that is told to stop makes no call after the first time. One that runs calls in the second.
LAST_CALL, FEED_CALL_TIMEOUT = 0.5, 1.5
SILENT_WORKER = "the prefiller's worker does not answer"


class Runtime:
    def __init__(
        self, node: Node, peers: Peers, refusals: Refusals, seeds: Sequence[Address]
    ) -> None:
        self.node = node
        self.streams = GossipStreams(node.gossip, peers, self.wake)
        self.sessions: dict[str, Session] = {}
        self.summaries = SummaryRelay(node, peers, self.sessions)
        self._peers = peers
        self._seeds = seeds
        self._payloads = Payloads(node, peers)
        self._courier = Courier(node, peers)
        self._refusals = refusals
        self._fetching: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._woken = asyncio.Event()
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(self) -> None:
        """Call after feeding the node. Events that come together are handled together."""
        self._woken.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        met = asyncio.get_running_loop().create_future()
        self._waiters[met] = condition
        self.wake()
        try:
            await met
        finally:
            del self._waiters[met]

    async def count_leases(self) -> dict[str, int]:
        """By incarnation. Schedulers batch their events, so a zero needs a roll call.

        Each scheduler's answer to that also brings its activity up to date.
        """
        counts = listings.lease_counts(self.node)
        lives = {name: engine.incarnation for name, engine in self.node.agents.schedulers.items()}
        heard = [lives[name] for name in await self._call_roll(lives)]
        fresh = listings.lease_counts(self.node)
        known = {life: count for life, count in counts.items() if count}
        return known | {life: fresh[life] for life in heard if life in fresh}

    async def workers_answer(self, hashes: Collection[bytes]) -> bool:
        """Whether those of this node's workers that have these payloads are running now."""
        readers = self.node.planner.readers.values()
        names = [reader.session for reader in readers if reader.payload_hash in hashes]
        return await self._call_roll(names) == names

    async def run_until(self, stop: asyncio.Event, *beside: Coroutine[Any, Any, None]) -> None:
        """A bug in any task ends the process, which is safe, rather than leave it half alive."""
        own = self._advance(), self._tick(), self._keep_house(), self._resolve_seeds()
        for loop in *own, self.summaries.run(), self._peers.follow_certificates(), *beside:
            self._spawn(loop)
        stopping: asyncio.Future[Any] = asyncio.create_task(stop.wait())
        await asyncio.wait([stopping, self._crash], return_when=asyncio.FIRST_COMPLETED)
        if self.node.feeds.reports() and not await self._feeds_go_on():
            self.node.gossip.remark(False, [])  # Or each drain would wait for word from them.
        # The record is final from here on, so the streams that now end retire nothing.
        self.node.publisher.flush()
        self.node.gossip.leave()
        for action in self.node.gossip.take_actions():
            self._carry_out(action)
        self.streams.close_all()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.until(lambda: self.streams.idle), LEAVE_TIMEOUT)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._peers.close_idle(0)
        if self._crash.done():
            self._crash.result()

    async def _feeds_go_on(self) -> bool:
        """A feed outlives its sidecar's restart, but stops with it when their pod ends."""
        await asyncio.sleep(LAST_CALL)
        since = time.monotonic()
        with contextlib.suppress(TimeoutError):
            called = self.until(lambda: self.node.feeds.heard_since(since))
            await asyncio.wait_for(called, FEED_CALL_TIMEOUT)
        return self.node.feeds.heard_since(since)

    async def _call_roll(self, names: Collection[str]) -> list[str]:
        """Those of these sessions that answer in time."""
        calls = {name: (self.sessions[name], self.sessions[name].call_roll()) for name in names}

        def heard() -> list[str]:
            return [name for name, (session, call) in calls.items() if session.answered >= call]

        with contextlib.suppress(TimeoutError):
            everyone = self.until(lambda: len(heard()) == len(calls))
            await asyncio.wait_for(everyone, ROLL_CALL_TIMEOUT)
        return heard()

    async def _advance(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            for action in self.node.advance(time.monotonic()):
                self._carry_out(action)
            self.summaries.follow()
            for met, condition in self._waiters.items():
                if not met.done() and condition():
                    met.set_result(None)

    async def _tick(self) -> None:
        while True:
            self.node.tick(time.monotonic())
            self.wake()
            await asyncio.sleep(TICK)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(HOUSEKEEPING_INTERVAL)
            self._payloads.prune()
            await self._peers.close_idle()

    async def _resolve_seeds(self) -> None:
        while self._seeds:
            self.node.gossip.on_seeds(await resolve(self._seeds), time.monotonic())
            self.wake()
            await asyncio.sleep(RESOLVE_WHILE_ALONE)
            with contextlib.suppress(TimeoutError):
                alone = self.until(lambda: not self.node.gossip.members.live)
                await asyncio.wait_for(alone, RESOLVE_IN_CLUSTER)

    def _carry_out(self, action: Action) -> None:
        match action:
            case Order(session, message):
                if orders := self.sessions.get(session):
                    orders.put(message)
            case CallRoll(session):
                if orders := self.sessions.get(session):
                    orders.call_roll()
            case Forward(node, notice):
                if self._courier.post(node, notice):
                    self._spawn(self._courier.deliver(node))
            case Fetch(engine):
                if engine.entry.incarnation not in self._fetching:
                    self._fetching.add(engine.entry.incarnation)
                    self._spawn(self._fetch(engine))
            case WarmUp():
                self._spawn(self._warm_up(action))
            case Dial(stream):
                self.streams.expect(stream)
                self._spawn(self.streams.dial(action))
            case Send(stream, message):
                self.streams.send(stream, message)
            case Close(stream):
                self.streams.close(stream)
            case Complain(cause, text):
                self._refusals.note(cause, text)
            case Tell(text):
                log.info("%s", text)
            case _:
                assert_never(action)

    async def _fetch(self, engine: directory.Engine) -> None:
        incarnation, planner = engine.entry.incarnation, self.node.planner
        # On LIBFABRIC, loading a worker that is silent blocks the decoder for a minute or more.
        if_answering = any(
            "LIBFABRIC" in agent.settings.backends for agent in self.node.agents.agents()
        )
        try:
            payloads = await self._payloads.of(engine, if_answering=if_answering)
            if if_answering and not await self.workers_answer(engine.homes):
                raise Unreachable(f"cannot fetch from node {self.node.name}: {SILENT_WORKER}")
            orders = planner.on_fetched(incarnation, payloads, time.monotonic())
        except Unreachable as error:
            orders = planner.on_fetch_failed(incarnation, str(error), time.monotonic())
        self._fetching.remove(incarnation)
        for order in orders:
            self._carry_out(order)
        self.wake()

    async def _warm_up(self, job: WarmUp) -> None:
        node, incarnation = self.node, job.incarnation
        await self.until(
            lambda: (
                job.session not in self.sessions
                or (node.gossip.joined and node.planner.settled(incarnation))
            )
        )
        if (engine := node.directory.engines.get(incarnation)) is None:
            return
        patience = dict.fromkeys(node.directory.nodes_that_read(engine), DECODER_PATIENCE)
        if engine.entry.profile.reads:
            # Its own workers on other nodes get as long as the engine is willing to wait.
            patience |= dict.fromkeys(engine.nodes, job.timeout)
        patience.pop(node.name, None)
        await asyncio.gather(*(self._await_links(incarnation, *p) for p in patience.items()))
        self._carry_out(Order(job.session, AttachResponse(warm=incarnation)))

    async def _await_links(self, incarnation: str, node: str, timeout: float) -> None:
        try:
            await self._peers.shared(self.node.address_of(node)).await_links(incarnation, timeout)
        except Unreachable as error:
            log.warning("an engine starts without word from node %s: %s", node, error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self._crash.done():
            self._crash.set_exception(error)
