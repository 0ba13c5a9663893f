"""The chaos run for shared prefixes: chats whose turns land on any engine, in small caches."""

from functools import partial

from rig import model, prefixes
from rig.chaos import Chaos
from rig.connector_config import PREFILL
from rig.traffic import Witness, lasting, until

BLOCKS = 150  # In each cache. The chats need about twice what all of them hold.
CHATS, LONGEST, FILLER = 60, 1200, 1000
PATIENCE = 2.5  # Longer than a read is held back, and shorter than a holder may be frozen.


class SharingChaos(Chaos):
    def __init__(self, fleet, seed, tags=True, **options):
        self._tags = tags
        super().__init__(fleet, seed, **{"concurrency": 12} | options)
        self._chats = [[] for _ in range(CHATS)]

    def _cast(self):
        seat = partial(self._seat, num_gpu_blocks_override=BLOCKS)
        replicas = [seat("R0", 0), seat("R1", 1, tp=2), seat("R2", 2, "recompute")]
        return [seat("P0", 3)], [seat("D0", 2)], replicas

    def _prepare(self, host):
        host.call(prefixes.assume_quick_links)
        host.call(prefixes.limit_patience, PATIENCE)
        if not self._tags:
            host.call(prefixes.check_no_tags_after_reading)

    def _faults(self):
        return [
            *(partial(fault, self.seats) for fault in (self.restart_engine, self.freeze_engine)),
            *(partial(self.change_weights, seats) for seats in (self.replicas, self.decoders)),
            *(partial(self.break_nixl, f, self.replicas) for f in ("hold-reads", "fail-reads")),
            partial(self.break_nixl, "hold-reads", self.replicas),
            partial(self.lose_sidecars, "SIGKILL"),
            self.kill_engine_unseen,
            self.reset_cache,
            self.stampede,
        ]

    def request(self):
        """The next turn of a chat, or now and then another branch of it."""
        number, draw = self.random.randrange(CHATS), self.random.random()
        history = self._chats[number]
        if not history or len(history) > LONGEST:
            history = model.prompt(f"system {number % 3}", 300)
        elif draw < 0.1:
            history = history[: self.random.randrange(len(history))]
        prompt, length = history + self.prompt(), self.random.randint(1, 12)
        self._chats[number] = prompt + [FILLER] * length
        options = {"cache_salt": str(number % 2)}
        if draw > 0.85:
            return self.on_a_pair(prompt, length, **options)
        return self.on_a_replica(self.pick(self.replicas), prompt, max_tokens=length, **options)

    def on_a_replica(self, seat, prompt, **options):
        """Nothing that happens to a peer excuses a failure."""
        witness, request_id = Witness(seat), self.send(seat, prompt, None, **options)
        if aborted := self.random.random() < 0.03:
            for _ in range(self.random.randint(0, 2)):
                yield
            seat.abort(request_id)
        self.judge(seat, result := (yield from seat.result(request_id)))
        assert result["finish"] == "length" or aborted or witness.hit, (seat.name, result)
        assert result["finish"] != "error", (seat.name, result)

    def on_a_pair(self, prompt, length, **options):
        (prefiller,), (decoder,) = self.prefillers, self.decoders
        result = yield from prefiller.result(self.send(prefiller, prompt, PREFILL, **options))
        assert self.judge(prefiller, result) in ("computed", "loaded", "lost"), result
        if params := result.get("params"):
            yield from self.decode(decoder, prompt, params, max_tokens=length, **options)

    def reset_cache(self):
        """vLLM does so only while no request has a block, so the engine first takes no more."""
        seat = yield from self._take(self.replicas)
        seat.engine.fill_batch(True)
        yield from lasting(0.5)
        self.counts["fault: cache reset"] += seat.engine.reset_prefix_cache()
        seat.engine.fill_batch(False)
        seat.mark(False)

    def stampede(self):
        """Each replica gets many requests for one prefix at once."""
        self.counts["fault: stampede"] += 1
        history = max(self._chats[::2], key=len)[:LONGEST]
        for seat in self.replicas * 40:
            self.requests.append(self.on_a_replica(seat, history + self.prompt(), cache_salt="0"))
        yield from until(lambda: len(self.requests) <= self.concurrency, "the stampede's end")

    def audit(self):
        super().audit()
        for result in "loaded", "failed":  # A sidecar's restart has lost some.
            counted = sum(node.metric(prefixes.TOKENS, result=result) for node in self.nodes)
            self.counts[f"prefix tokens {result}"] = int(counted)
