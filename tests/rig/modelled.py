"""The connector's cores and a ledger, around a model of vLLM's scheduler with a very small cache.

There is no NIXL, thread or clock. A block holds the tokens that its KV stands for, so a wrong read
shows. Every engine has the policy `fail`.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from kvlink_connector.hold.answers import Answers
from kvlink_connector.hold.leases import Leases
from kvlink_connector.hold.postings import Postings, Running
from kvlink_connector.hold.scheduler import HoldScheduler, Progress
from kvlink_connector.hold.sequences import Sequences
from kvlink_connector.hold.worker import HoldWorker
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.identity.request import Request
from kvlink_connector.load.claims import Claims
from kvlink_connector.load.room import Room
from kvlink_connector.load.scheduler import LoadScheduler
from kvlink_connector.stock import Stock
from kvlink_connector.wire.fence import RemoteTable
from kvlink_connector.wire.messages import StepReport
from kvlink_connector.wire.ring import Rings
from kvlink_proto.v1.engine_pb2 import Release
from rig import reading
from rig.cores import STOCK_PARAMS, OwnMemory

BLOCK, CHUNK, LONGEST = 4, 16, 64  # In tokens.
LEASE = 30.0


def blocks_for(tokens):
    return -(-tokens // BLOCK)


@dataclass(eq=False)
class Sequence:
    request: Request
    steps_left: int = 0  # After its prompt.
    params: dict | None = None  # As vLLM has them.
    blocks: list = field(default_factory=list)
    computed: int = 0
    cached_blocks: int = 0
    preemptions: int = 0
    loaded: bool = False
    finish: str = ""
    answer: dict | None = None  # The params of its output, once that has left.
    answered: bool = False

    @property
    def id(self):
        return self.request.id

    @property
    def length(self):
        return len(self.request.token_ids)

    def kv(self, index, end=LONGEST):
        return tuple(self.request.token_ids[: min((index + 1) * BLOCK, end)])


class Cache:
    def __init__(self, blocks, caches_prefixes):
        self.free, self.kv, self.users = dict.fromkeys(range(blocks)), {}, Counter()
        self.cached, self._caches_prefixes = {}, caches_prefixes

    def find(self, sequence):
        hits = []
        while len(hits) < (sequence.length - 1) // BLOCK and sequence.kv(len(hits)) in self.cached:
            hits.append(self.cached[sequence.kv(len(hits))])
        return hits

    def allocate(self, sequence, hits, tokens):
        lacking = blocks_for(tokens) - len(sequence.blocks) - len(hits)
        if lacking > len(self.free.keys() - hits):
            return False
        new = [block for block in self.free if block not in hits][: max(0, lacking)]
        for block in new:
            if self.cached.get(old := self.kv.pop(block, None)) == block:
                del self.cached[old]
        for block in hits + new:
            self.free.pop(block, None)
            self.users[block] += 1
        sequence.blocks += hits + new
        return True

    def remember(self, sequence):
        for index in range(sequence.computed // BLOCK if self._caches_prefixes else 0):
            self.cached.setdefault(sequence.kv(index), sequence.blocks[index])

    def release(self, sequence):
        while sequence.blocks:
            self.users[block := sequence.blocks.pop()] -= 1
            if not self.users[block]:
                self.free[block] = None


class Agent(OwnMemory):
    def __init__(self, world, name):
        super().__init__()
        self.buffers, self._world, self._name = world.buffers, world, name

    def notify(self, agent, notification):
        self._world.engines[agent].agent.inbox.setdefault(self._name, []).append(notification)


class Mover(reading.Vllm):
    """A READ copies its blocks at some time after it was posted."""

    def __init__(self, engine):
        super().__init__()
        self._engine, self._flying = engine, {}

    def post_read(self, request_id):
        params = (sequence := self._engine.loading[request_id]).params
        spans = range(len(sequence.blocks) - sequence.cached_blocks)
        self._post(sequence, params["remote_engine_id"], params["remote_block_ids"], spans)

    def post_part(self, request_id, key, part):
        sequence = self._engine.loading[request_id]
        (span,) = part.spans([len(sequence.blocks) - sequence.cached_blocks])
        self._post(sequence, key, part.blocks, span)

    def _post(self, sequence, key, remote, span):
        source = self._engine.world.engines[key].cache
        places = [sequence.cached_blocks + index for index in span]
        copies = [(sequence.blocks[at], source, remote[0][at]) for at in places]
        self._flying.setdefault(sequence.id, []).extend(copies)

    def poll_reads(self):
        landed = [each for each in self._flying if self._engine.world.random.random() < 0.5]
        for block, source, remote in (copy for each in landed for copy in self._flying.pop(each)):
            self._engine.cache.kv[block] = source.kv.get(remote)
        return landed, ()


class Engine:
    def __init__(self, world, name, push, blocks, most_loads, caches_prefixes, kind=LoadScheduler):
        self.world, self.name, self.most_loads = world, name, most_loads
        self.key, self.cache = name.encode().hex().zfill(32), Cache(blocks, caches_prefixes)
        self.agent, self.sequences, self.expiries = Agent(world, self.key), {}, {}
        self.waiting, self.running, self.parked, self.loading = [], [], {}, {}
        self.ended, self.expired = [], []
        self.rank = reading.Rank(self.agent, Mover(self), leg_timeout=480)
        self.outlet, self.report, rings = self.rank.outlet, StepReport(), Rings(self.agent)
        answers = Answers(rings) if push else None
        self.holder = HoldWorker(
            self._renew, self.agent, blocks, Stock(False), self.report, answers
        )
        self.table = RemoteTable(self.key, self.holder.table.address, blocks, rings=rings.address)
        self.claims, self.leases = Claims(self.outlet), Leases(blocks, self.outlet)
        self.claims.decoder, shared = self.key, (Adapters({}, str), AbsentMedia([]))
        self.load = kind(self.claims, *shared, Stock(False), self.outlet.tally)
        self.load.caches_loads = caches_prefixes
        self.hold, self.lists = HoldScheduler(self.leases, *shared), Sequences(self.leases)
        self.postings = Postings((BLOCK,)) if push else None
        if push:
            self.load.block_sizes = (BLOCK,)
            self.load.room = Room(blocks - blocks_for(LONGEST), most_loads - 1, self._need)

    @property
    def at_rest(self):
        return not (self.sequences or self.claims or self.cache.users.total() or self.leases.count)

    def add(self, sequence):
        self.sequences[sequence.id], request = sequence, sequence.request
        self.lists.on_sighted(request.place, self.world.now)
        sequence.params = self.load.admit(request, lambda _: sequence.length).params
        if request.params.get("do_remote_decode") and self.postings:
            keys = self.hold.push_keys(request, sequence.length)
            self.postings.on_arrival(sequence.id, request.place, keys)
        elif request.params.get("do_remote_decode"):
            self.lists.on_arrival(sequence.id, request.place)
        self.waiting.append(sequence)

    def abort(self, sequence):
        self.lists.on_aborted([sequence.id])
        if sequence.id in self.sequences and not sequence.finish:
            self._finish(sequence, "abort")

    def step(self):
        now, self._full, self._reads = self.world.now, False, {}
        scheduled = self._schedule()
        stalled = self._full and not self.running
        if stalled:
            self.load.on_stall(self.leases.count, now)
        orders = self.load.take_orders(self._reads, bool(scheduled), False, now)
        orders.renewed = self.lists.on_step(now, self._full, stalled)
        prefills = [s.id for s in scheduled if s.request.params.get("do_remote_decode")]
        self.leases.fill(orders, prefills, stalled)
        if self.postings:
            blocks_of = lambda request_id: [self.sequences[request_id].blocks]  # noqa: E731
            legs = self.postings.take_news(prefills, self._running, blocks_of)
            self.holder.on_legs(legs, now)
        self.holder.follow(orders)
        self.rank.follow(orders, now)
        for request_id, loads in self._reads.items():
            self.rank.start(request_id, loads, now)
        self.rank.on_aborted([each for each in self.ended if each in self.loading], now)
        self.ended = []
        for sequence, tokens in scheduled.items():
            self._compute(sequence, tokens)
        self._take_results(now)

    def _need(self, request_id):
        return blocks_for((sequence := self.sequences[request_id]).length) - len(sequence.blocks)

    def _renew(self, request_ids):
        for request_id in self.expiries.keys() & set(request_ids):
            self.expiries[request_id] = self.world.now + LEASE

    def _running(self, request_id):
        if (sequence := self.sequences[request_id]) not in self.running:
            return None
        last_chunk = sequence.computed + CHUNK >= sequence.length
        return Running(sequence.computed, 0, last_chunk, sequence.preemptions)

    def _schedule(self):
        scheduled, budget = {}, 2 * CHUNK
        for sequence in list(self.running):
            tokens = min(CHUNK, budget, sequence.length - sequence.computed)
            while sequence in self.running and not self._allocate(sequence, [], tokens):
                self._preempt(self.running.pop())
            if sequence in self.running:
                scheduled[sequence], budget = tokens, budget - tokens
        while self.waiting and budget and not self._full and len(self.running) < 6:
            if tokens := self._admit(sequence := self.waiting[0], min(CHUNK, budget)):
                scheduled[sequence], budget = tokens, budget - tokens
            elif self.waiting and self.waiting[0] is sequence:
                break
        return scheduled

    def _admit(self, sequence, most):
        hits, external = [] if sequence.blocks else self.cache.find(sequence), 0
        if not sequence.blocks:
            sequence.params = self.load.take_params_to_load(sequence.id) or sequence.params
            external = self.load.tokens_to_load(sequence.id, len(hits) * BLOCK, None)
        if external is None:
            self.parked[sequence.id] = self.waiting.pop(0)
            return 0
        start = sequence.computed + len(hits) * BLOCK
        tokens = external or min(most, sequence.length - start)
        if external and len(self.loading) >= self.most_loads:
            return 0
        if not self._allocate(sequence, hits, start - sequence.computed + tokens):
            return 0
        self.waiting.pop(0)
        sequence.computed, sequence.cached_blocks = start, len(hits)
        if sequence.params.get("do_remote_prefill"):
            sequence.params["do_remote_prefill"] = False
            self.claims.commit(sequence.id)
            self._reads[sequence.id] = bool(external)
            if self.load.room:
                self.load.room.on_allocated(sequence.id, lambda: sequence.blocks)
        if external:
            sequence.computed += external
            self.loading[sequence.id] = sequence
            return 0
        self.running.append(sequence)
        return tokens

    def _allocate(self, sequence, hits, tokens):
        self._full |= not (fits := self.cache.allocate(sequence, hits, sequence.computed + tokens))
        return fits

    def _preempt(self, sequence):
        self.cache.release(sequence)
        sequence.computed, sequence.preemptions = 0, sequence.preemptions + 1
        holders = sum(bool(each.blocks) for each in self.waiting)
        self.waiting.insert(holders, sequence)

    def _compute(self, sequence, tokens):
        for index in range(sequence.computed // BLOCK):
            assert self.cache.kv[sequence.blocks[index]] == sequence.kv(index), "wrong KV"
        first, sequence.computed = sequence.computed // BLOCK, sequence.computed + tokens
        for index in range(first, blocks_for(sequence.computed)):
            self.cache.kv[sequence.blocks[index]] = sequence.kv(index, sequence.computed)
        self.cache.remember(sequence)
        if sequence.computed == sequence.length:
            sequence.steps_left -= 1
            if sequence.steps_left < 0:
                self._finish(sequence, "length")

    def _finish(self, sequence, finish):
        sequence.finish, request_id = finish, sequence.id
        self.ended.append(request_id)
        self.parked.pop(request_id, None)
        for queue in (queue for queue in (self.waiting, self.running) if sequence in queue):
            queue.remove(sequence)
        self.load.on_finished(request_id, finish == "abort")
        params = self._offer(sequence)
        self.lists.on_finished(request_id, bool(params), finish == "error")
        if params:
            self.expiries[request_id] = self.world.now + LEASE
        else:
            self.leases.revoke(request_id)
            if request_id not in self.loading:
                self._free(request_id)
        if self.postings:
            params = self.postings.on_finished(request_id, params)
        if not (params and self.lists.holds_back(request_id, params)):
            sequence.answer, sequence.answered = params, True

    def _offer(self, sequence):
        may_hold = self.lists.may_hold(sequence.id, False) and (
            not self.postings or self.postings.may_hold(sequence.id)
        )
        progress = Progress(sequence.length, sequence.length + 1, sequence.computed)
        held = self.hold.tokens_to_offer(sequence.id, progress, prompt_only=True)
        if not (sequence.finish == "length" and may_hold and held):
            return None
        own = {"remote_block_ids": [[*sequence.blocks]], "remote_engine_id": self.name}
        params = STOCK_PARAMS | own | {"remote_num_tokens": held}
        return self.hold.offer(sequence.request, params, self.key, "node")

    def _free(self, request_id):
        self.cache.release(self.sequences.pop(request_id))

    def _take_results(self, now):
        freed = self.holder.take_released(self.expiries, now)
        expired = [id_ for id_, at in self.expiries.items() if at <= now and id_ not in freed]
        self.holder.on_freed(expired)
        self.expired += expired
        report = self.report.take()
        self.leases.on_report(report)
        self.leases.on_given_up(report.given_up, self.key)
        while self.rank.heard:
            self.load.on_heard(*self.rank.heard.popleft())
        while self.rank.verdicts:
            self._on_verdict(self.rank.verdicts.popleft())
        everyone = dict(self.sequences)
        for request_id in *sorted(freed), *expired:
            del self.expiries[request_id]
            self.leases.on_freed(request_id)
            self.lists.on_freed(request_id)
            if self.postings:
                self.postings.on_freed(request_id)
            self._free(request_id)
        for request_id, params in self.lists.take_due():
            everyone[request_id].answer, everyone[request_id].answered = params, True
        siblings, answered = self.load.take_resumed()
        for request_id in filter(self.parked.__contains__, [*siblings, *answered]):
            holders = sum(bool(each.blocks) for each in self.waiting)
            at = holders if request_id in siblings else len(self.waiting)
            self.waiting.insert(at, self.parked.pop(request_id))

    def _on_verdict(self, verdict):
        if verdict.link:
            self.rank.table.unpin(verdict.link)
        self.load.on_loaded(verdict.request_id, verdict.failed)
        if (sequence := self.loading.pop(verdict.request_id)).finish:
            self._free(sequence.id)
        elif verdict.failed:
            self._finish(sequence, "error")
        else:
            sequence.computed, sequence.loaded = min(sequence.computed, sequence.length - 1), True
            self.cache.remember(sequence)
            self.waiting.insert(0, sequence)


class World:
    def __init__(self, random, ledger):
        self.random, self.ledger = random, ledger
        self.now, self.engines, self.buffers = 1000.0, {}, []

    def start(self, name, push, blocks, most_loads=math.inf, caches_prefixes=True, **options):
        new = Engine(self, name, push, blocks, most_loads, caches_prefixes, **options)
        for other in self.engines.values():
            for reader, source in (new, other), (other, new):
                reader.rank.link(engine_id=source.name, key=source.key, tables=[source.table])
        self.engines[new.key] = new
        return new

    def tick(self, seconds):
        self.now += seconds
        for engine in self.engines.values():
            if self.random.random() < 0.8:
                engine.step()
            engine.holder.listen(self.now)
            engine.rank.advance(self.now)
            self._tell_ledger(engine)
        for due in self.ledger.take_due(self.now):
            heard = [{"decoder": d, "attempt": n} for d, n in self.ledger.attempts(due.key)]
            release = Release(lease_id=due.key[1], cause=due.cause, heard=heard)
            self.engines[due.key[0]].leases.on_release(release)

    def _tell_ledger(self, engine):
        events = [*engine.outlet.batch(), *engine.outlet.urgent]
        engine.outlet.urgent.clear()
        for event in *events, *engine.leases.take_claims(engine.key):
            match event.WhichOneof("kind"):
                case "held":
                    self.ledger.on_held(engine.key, event.held, self.now)
                case "freed":
                    self.ledger.on_freed(engine.key, event.freed)
                case "notice":
                    self.ledger.on_notice(event.notice, self.now)
