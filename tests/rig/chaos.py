"""Every fault at once, over a weightless fleet, with every KV byte, block and engine checked.

The seed fixes the random choices. Timing still varies, so a run is not repeated exactly.
"""

import signal
import time
from functools import partial
from random import Random

from rig import calls, model
from rig.checkpoints import write_checkpoint
from rig.connector_config import push_legs
from rig.fleet import TCP
from rig.traffic import HANG, Seat, Traffic, Witness, advance, lasting, until

LEASE = 6
# Engines in push mode also take legs in sequence, so one fleet gets both kinds of request.
PUSH = {"transfer_mode": "push", "push_registration_timeout": LEASE}
CHUNK = 96
BLOCKS = 600  # In each cache: an overload's requests need several times as many.
OVERLOAD = 400  # Requests. With more, steps on two cores take longer than these short leases.
AUDIT_EVERY = 5000
PUSH_MISHAPS = "other prompt", "prefill aborted", "decode aborted", "one leg"
MANGLINGS = [
    {"remote_block_ids": []},
    {"remote_block_ids": [[]]},
    {"remote_block_ids": [1, 2, 3]},
    {"remote_block_ids": [[1, 2, 3]]},
    {"remote_engine_id": "nobody"},
    {"remote_num_tokens": -1},
    {"tp_size": 64},
    {"kvlink": None},
]


class Chaos(Traffic):
    def __init__(self, fleet, seed, fence=True, transports=TCP, concurrency=48):
        fleet.transports = transports
        first = fleet.sidecar("node-0")
        self.nodes = [first, *(fleet.sidecar(f"node-{n}", join=first) for n in (1, 2, 3))]
        self._fleet, self._fence = fleet, fence
        self._homes = {}
        self._usual, self._other = (write_checkpoint(fleet.folder / n, seed=n) for n in "AB")
        prefillers, decoders, replicas = self._cast()
        super().__init__(prefillers, decoders, Random(seed), concurrency, replicas)
        self._fault_random = Random(f"faults {seed}")
        self._sidecars_out = self._engines_out = 0
        self._overloaded, self._burst = False, min(OVERLOAD, 8 * concurrency)

    def _cast(self):
        prefillers = [self._seat("P0", 0), self._seat("P1", 0, tp=2), self._seat("P2", 1)]
        decoders = [
            self._seat("D0", 2, "recompute"),
            self._seat("D1", 2, "fail", tp=2),
            self._seat("D2", 3, "recompute", tp=2),
            self._seat("D3", 1, "fail"),
        ]
        return prefillers, decoders, []

    def _seat(self, name, node, policy="fail", **options):
        def start(engine_id=name, **more):
            roles = {"P": self._fleet.prefiller, "D": self._fleet.decoder, "R": self._fleet.replica}
            self._prepare(host := self._fleet.host())
            return roles[name[0]](
                self._homes[name],
                engine_id,
                host=host,
                extra={"policy": policy, "kv_lease_duration": LEASE, **PUSH},
                long_prefill_token_threshold=0 if name[0] == "D" else CHUNK,
                faulty=True,
                model_dir=self._usual,
                **{"num_gpu_blocks_override": BLOCKS} | options | more,
            )

        self._homes[name] = self.nodes[node]
        return Seat(name, start, policy)

    def _prepare(self, host):
        if not self._fence:
            host.call(calls.open_the_fence)

    def _faults(self):
        return [
            *(partial(self.restart_engine, seats) for seats in (self.prefillers, self.decoders)),
            *(partial(self.freeze_engine, seats) for seats in (self.prefillers, self.decoders)),
            *(partial(self.change_weights, seats) for seats in (self.prefillers, self.decoders)),
            *(partial(self.break_nixl, f) for f in ("hold-reads", "fail-reads")),
            partial(self.break_nixl, "drop-notifications"),
            self.break_connection,
            *(partial(self.lose_sidecars, s) for s in ("SIGKILL", "SIGSTOP", "SIGTERM")),
            self.kill_engine_unseen,
            *(partial(self.overload, seats) for seats in (self.prefillers, self.decoders)),
        ]

    def play(self, requests):
        """Goes on past `requests` until each kind of fault has struck once."""
        while not self.counts["audits"] or self.counts["requests"] < requests:
            goal = min(self.counts["requests"] + AUDIT_EVERY, requests)
            self.run(self._strike(self._faults(), goal))
            self.audit()
        return self.counts

    def _strike(self, faults, goal):
        """Up to two faults at a time, in a shuffled order."""
        deck, active, dealt = [], [], False
        while deck or active or not dealt or self.counts["requests"] < goal:
            if not deck and (not dealt or self.counts["requests"] < goal):
                deck, dealt = self._fault_random.sample(faults, len(faults)), True
            if deck and len(active) < 2:
                active.append(self._after_a_lull(deck.pop()))
            active = [fault for fault in active if advance(fault)]
            yield

    def _after_a_lull(self, fault):
        yield from lasting(self._fault_random.uniform(0, 2))
        yield from fault()

    def audit(self):
        """With traffic stopped, every block comes free, and every pair is linked exactly once."""
        self.drain()
        for script in (
            until(lambda: not any(s.engine.used_blocks() for s in self.seats), "free blocks"),
            until(lambda: not any(node.rows("leases") for node in self.nodes), "no leases"),
            until(self._all_linked, "all links"),
        ):
            while advance(script):
                self.turn(new_requests=False)
        self.counts["audits"] += 1

    def _all_linked(self):
        states = [row["state"] for node in self.nodes for row in node.rows("links")]
        for_prefixes = (len(self.seats) - len(self.decoders)) * (len(self.seats) - 1)
        return states == ["ready"] * (len(self.prefillers) * len(self.decoders) + for_prefixes)

    # What happens to single requests.

    def request(self):
        if (draw := self.random.random()) < 0.85:
            if draw >= 0.65:
                return self.both_legs_at_once()
            return self.with_an_image() if draw < 0.05 else super().request()
        mishaps = [self.late, self.replayed, self.mangled, self.misdirected, self.aborted]
        return self._with(self.random.choice([*mishaps, self.rejected, self.siblings]))

    def both_legs_at_once(self, prefiller=None, decoder=None):
        """The router's id for the prefiller is stale after each restart that has changed it."""
        prefiller = prefiller or self.pick(self.prefillers)
        decoder = decoder or self.pick(self.decoders)
        witness = Witness(prefiller, decoder)
        prompt = model.prompt(self.random.random(), self.random.randint(8, 4 * CHUNK))
        mishap = self.random.choices([None, *PUSH_MISHAPS], [60, 2, 2, 2, 1])[0]
        legs = push_legs(str(self.random.random()), remote_engine_id=prefiller.name)
        on_decoder = self.send(
            decoder, self.prompt() if mishap == "other prompt" else prompt, legs[1]
        )
        if mishap != "one leg":
            on_prefiller = self.send(prefiller, prompt, legs[0])
            for _ in range(self.random.randint(0, 3)):
                yield
            if mishap == "prefill aborted":
                prefiller.abort(on_prefiller)
            elif mishap == "decode aborted":
                decoder.abort(on_decoder)
            yield from prefiller.result(on_prefiller)
        outcome = self.judge(decoder, result := (yield from decoder.result(on_decoder)))
        self.counts[f"push: {mishap or outcome}"] += 1
        assert outcome == "loaded" or mishap or witness.hit, (prefiller.name, decoder.name, result)

    def with_an_image(self):
        """A few prompts with many images, which the decoder gets or not. Some are sent twice."""
        prefiller, decoder = self.pick(self.prefillers), self.pick(self.decoders)
        witness, prompt = Witness(prefiller, decoder), model.prompt(self.random.randrange(3), 100)
        image = f"image {self.random.random()}"
        if params := (yield from self.prefill(prefiller, prompt, image=image)):
            how = self.random.choice(["image", "absent_image"])
            outcome = yield from self.decode(decoder, prompt, params, witness, **{how: image})
            self.counts[f"{how}: {outcome}"] += 1
            if self.random.random() < 0.2:
                yield from self.decode(self.pick(self.decoders), prompt, params, **{how: image})

    def _with(self, mishap):
        prefiller, decoder = self.pick(self.prefillers), self.pick(self.decoders)
        witness, prompt = Witness(prefiller, decoder), self.prompt()
        if params := (yield from self.prefill(prefiller, prompt)):
            self.counts[f"mishap: {mishap.__name__}"] += 1
            yield from mishap(decoder, prompt, params, witness)

    def late(self, decoder, prompt, params, _):
        self.concurrency += 1  # It only waits, so it leaves its place to another.
        yield from lasting(LEASE + self.random.uniform(-0.5, 2))
        self.concurrency -= 1
        yield from self.decode(decoder, prompt, params)

    def replayed(self, decoder, prompt, params, witness):
        yield from self.decode(decoder, prompt, params, witness)
        yield from self.decode(self.pick(self.decoders), prompt, params)

    def mangled(self, decoder, prompt, params, _):
        outcome = yield from self.decode(decoder, prompt, params | self.random.choice(MANGLINGS))
        assert outcome != "error"

    def misdirected(self, decoder, _prompt, params, witness):
        outcome = yield from self.decode(decoder, self.prompt(), params)
        assert outcome in ("computed", "lost") or (outcome == "abort" and witness.hit)

    def aborted(self, decoder, prompt, params, _):
        request_id = self.send(decoder, prompt, params)
        for _ in range(self.random.randint(0, 2)):
            yield
        decoder.abort(request_id)
        self.judge(decoder, (yield from decoder.result(request_id)))
        yield from self.decode(self.pick(self.decoders), prompt, params)

    def rejected(self, decoder, _prompt, params, _):
        request_id = self.send(decoder, [0], params, abort_immediately=True)
        self.judge(decoder, (yield from decoder.result(request_id)))

    def siblings(self, decoder, prompt, params, witness):
        for request_id in [self.send(decoder, prompt, params) for _ in range(3)]:
            result = yield from decoder.result(request_id)
            assert self.judge(decoder, result) != "error" or self.excused(witness, result, params)

    # What happens to processes.

    def _take(self, seats):
        yield from until(lambda: not all(seat.upset for seat in seats))
        seat = self._fault_random.choice([seat for seat in seats if not seat.upset])
        seat.mark(True)
        return seat

    def _start_again(self, seat):
        """An engine that starts while sidecars are away has no links, and promises need them."""
        yield from until(lambda: not self._sidecars_out)
        self.counts["fault: engine killed"] += 1
        new_id = f"{seat.name}-{self.counts['fault: engine killed']}"
        if self._fault_random.random() < 0.5:
            self._homes[seat.name] = self._fault_random.choice(self.nodes)
        yield from seat.start_again(engine_id=self._fault_random.choice([seat.name, new_id]))

    def restart_engine(self, seats):
        self._engines_out += 1
        seat = yield from self._take(seats)
        seat.kill()
        yield from self._start_again(seat)
        self._engines_out -= 1

    def freeze_engine(self, seats):
        seat = yield from self._take(seats)
        seat.engine.host.signal(signal.SIGSTOP)
        seat.frozen = True
        self.counts["fault: engine frozen"] += 1
        yield from lasting(self._fault_random.uniform(0.2, LEASE + 2))
        seat.engine.host.signal(signal.SIGCONT)
        seat.frozen = False
        seat.mark(False)

    def overload(self, seats):
        """A burst queues on one engine, which starts nothing for longer than every timeout.

        It goes on stepping, and the caches fill with leases. That excuses no request.
        """
        yield from until(lambda: not self._overloaded and not all(seat.upset for seat in seats))
        seat = self._fault_random.choice([seat for seat in seats if not seat.upset])
        self._overloaded = True
        seat.engine.fill_batch(True)
        self.counts["fault: overload"] += 1
        role = "prefiller" if seats is self.prefillers else "decoder"
        for _ in range(self._burst // 2):
            self.requests += (
                self.both_legs_at_once(**{role: seat}),
                self.in_sequence(**{role: seat}),
            )
        yield from lasting(LEASE + 2)
        yield from until(lambda: seat.up and not seat.frozen)
        seat.engine.fill_batch(False)
        self._overloaded = False

    def change_weights(self, seats):
        """One engine runs another checkpoint for a while. A prefiller keeps its own old KV."""
        self._engines_out += 1
        seat = yield from self._take(seats)
        self.counts["fault: weights changed"] += 1
        for checkpoint in (self._other, self._usual):
            seat.engine.reload(checkpoint, forget_own_kv=seats is not self.prefillers)
            yield from lasting(self._fault_random.uniform(0.2, 2))
            yield from until(lambda: not self._sidecars_out)
        yield from until(self._all_linked, "links after a change of weights")
        seat.mark(False)
        self._engines_out -= 1

    def break_nixl(self, fault, seats=None):
        harmless, seats = fault == "drop-notifications", seats or self.decoders  # It excuses none.
        seat = self.pick(seats) if harmless else (yield from self._take(seats))
        faults = seat.engine.faults
        faults.on(fault, self._fault_random.choice(["", "tp0"]))
        self.counts[f"fault: {fault}"] += 1
        yield from lasting(self._fault_random.uniform(0.2, 2))
        faults.off(fault)
        if not harmless:
            seat.mark(False)

    def break_connection(self):
        """One connection breaks in a long scattered read. Over RDMA the read is only long."""
        self._engines_out += 1
        seat = yield from self._take(self.decoders)
        yield from until(lambda: not self._sidecars_out)
        seat.engine.faults.on("break-connection")
        yield from until(lambda: not seat.engine.faults.is_on("break-connection"), "a read")
        self.counts["fault: connection broken"] += 1
        yield from lasting(self._fault_random.uniform(0.2, 2))
        # Only a read or a probe finds a broken connection, so it may yet fail a request.
        for prefiller in self.prefillers:
            yield from self._until_it_loads(prefiller, seat)
        seat.mark(False)
        self._engines_out -= 1

    def _until_it_loads(self, prefiller, decoder):
        deadline, outcome = time.monotonic() + HANG, None
        while outcome != "loaded":
            assert time.monotonic() < deadline, f"{decoder.name} has lost {prefiller.name}"
            yield
            if params := (yield from self.prefill(prefiller, prompt := self.prompt())):
                outcome = yield from self.decode(decoder, prompt, params)

    def lose_sidecars(self, fate, nodes=None, meanwhile=lambda: None):
        yield from until(
            lambda: not self._sidecars_out and not self._engines_out and self._all_linked()
        )
        self._sidecars_out += 1
        nodes = nodes or self._fault_random.sample(self.nodes, self._fault_random.randint(1, 4))
        for node in nodes:
            node.process.signal(getattr(signal, fate))
        self.counts[f"fault: sidecars got {fate}"] += 1
        meanwhile()
        yield from lasting(self._fault_random.uniform(0.2, 5))
        for node in nodes:
            if fate == "SIGSTOP":
                node.process.signal(signal.SIGCONT)
            else:
                yield from until(lambda node=node: node.process.popen.poll() is not None)
                node.launch()
        for node in nodes:
            yield from until(node.status)
        yield from until(lambda: all(self._knows_everyone(node) for node in self.nodes))
        self._sidecars_out -= 1

    def _knows_everyone(self, node):
        return [*node.states("nodes", "name").values()] == ["alive"] * len(self.nodes)

    def kill_engine_unseen(self):
        victims = []

        def kill():
            self._engines_out += 1
            victims.append(self._fault_random.choice([s for s in self.seats if not s.upset]))
            victims[0].kill()

        yield from self.lose_sidecars("SIGKILL", self.nodes, kill)
        yield from self._start_again(victims[0])
        self._engines_out -= 1
