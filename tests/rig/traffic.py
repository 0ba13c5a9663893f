"""Requests through weightless engines, many at a time, as a router would send them.

A request is a generator, as is a fault. Each yields whenever it has to wait, and `Traffic.turn`
advances them all, so one thread drives everything and never calls an engine that is frozen.
"""

import itertools
import json
import math
import time
from collections import Counter

from rig import model
from rig.connector_config import PREFILL

HANG = 120.0
LOST = {"finish": "lost", "wrong_bytes": 0, "compared_bytes": 0, "computed_tokens": 0}


class Seat:
    """One engine's place in the fleet, through all its restarts."""

    def __init__(self, name, start, policy="fail"):
        self.name, self.policy, self._start = name, policy, start
        self.upsets = 0  # Grows whenever a fault begins or ends here.
        self.upset = False
        self._submissions, self._aborts, self._results = [], [], {}
        self.engine = start(wait=True)
        self.up = True  # Takes requests.
        self.frozen = False

    def submit(self, request_id, prompt, params, **options):
        self._results[request_id] = None if self.up else LOST
        if self.up:
            self._submissions.append((request_id, prompt, params, options))

    def abort(self, request_id):
        self._aborts.append(request_id)

    def result(self, request_id):
        deadline = time.monotonic() + HANG
        while self._results[request_id] is None:
            assert time.monotonic() < deadline, f"{request_id} hangs on {self.name}"
            yield
        return self._results.pop(request_id)

    def exchange(self):
        if self.up and not self.frozen:  # This fails if the engine has died by itself.
            self._results |= self.engine.exchange(self._submissions, self._aborts)
            self._submissions, self._aborts = [], []

    def mark(self, upset):
        self.upset = upset
        self.upsets += 1

    def kill(self):
        self.mark(True)
        self.engine.host.kill()
        self.up, self._submissions, self._aborts = False, [], []
        self._results = {id_: result or LOST for id_, result in self._results.items()}

    def start_again(self, **changes):
        self.engine = self._start(wait=False, **changes)
        while not self.engine.host.answered():
            yield
        self.engine.host.finish()
        self.up = True
        self.mark(False)


class Witness:
    """Tells whether a fault has hit any of these seats since now."""

    def __init__(self, *seats):
        self._before = {seat: None if seat.upset else seat.upsets for seat in seats}

    @property
    def hit(self):
        return any(seat.upsets != before for seat, before in self._before.items())


class Traffic:
    def __init__(self, prefillers, decoders, random, concurrency=8, replicas=()):
        self.prefillers, self.decoders, self.replicas = prefillers, decoders, replicas
        self.random, self.concurrency = random, concurrency
        self.counts = Counter()
        self.requests = []
        self._numbers = itertools.count()

    @property
    def seats(self):
        return [*self.prefillers, *self.decoders, *self.replicas]

    def turn(self, new_requests=True):
        while new_requests and len(self.requests) < self.concurrency and self._has_engines():
            self.requests.append(self.request())
        self.requests = [request for request in self.requests if advance(request)]
        for seat in self.seats:
            seat.exchange()
        time.sleep(0.002)  # Leaves the cores to the engines.

    def run(self, script):
        """Keeps the load up for as long as this generator runs."""
        while advance(script):
            self.turn()

    def more(self, count):
        """Waits until this many more requests have loaded their KV."""
        target = self.counts["loaded"] + count
        yield from until(lambda: self.counts["loaded"] >= target, f"{count} more loads")

    def drain(self):
        while self.requests:
            self.turn(new_requests=False)

    def request(self):
        return self.in_sequence()

    def in_sequence(self, prefiller=None, decoder=None):
        prefiller = prefiller or self.pick(self.prefillers)
        decoder = decoder or self.pick(self.decoders)
        witness, prompt = Witness(prefiller, decoder), self.prompt()
        if params := (yield from self.prefill(prefiller, prompt)):
            yield from self.decode(decoder, prompt, params, witness)

    def pick(self, seats):
        return self.random.choice([seat for seat in seats if seat.up] or seats)

    def prompt(self):
        return model.prompt(self.random.random(), self.random.randint(8, 150))

    def send(self, seat, prompt, params, **options):
        request_id = f"traffic-{next(self._numbers)}"
        seat.submit(request_id, prompt, params, **options)
        return request_id

    def prefill(self, prefiller, prompt, **options):
        result = yield from prefiller.result(self.send(prefiller, prompt, PREFILL, **options))
        assert result["finish"] in ("length", "lost"), result
        return json.loads(json.dumps(result.get("params")))

    def decode(self, decoder, prompt, params, witness=None, **options):
        """With a witness that saw no fault, the KV must be loaded. With none, it need not be."""
        result = yield from decoder.result(self.send(decoder, prompt, params, **options))
        outcome = self.judge(decoder, result, can_compute="absent_image" not in options)
        if outcome != "loaded" and witness is not None:
            assert self.excused(witness, result, params), (decoder.name, result, params)
        return outcome

    def excused(self, witness, result, params):
        """A fault hit the request, or a busy machine held this driver up for the whole lease."""
        if witness.hit:
            return True
        late = result.get("submitted_at", 0) >= (params["remote_blocks_expiry_time"] or math.inf)
        self.counts["sent late by the rig"] += late
        return late

    def judge(self, decoder, result, can_compute=True):
        outcome = result["finish"]
        if outcome == "length":
            outcome = "loaded" if result["computed_tokens"] == 1 else "computed"
        assert outcome != "error" or decoder.policy == "fail" or not can_compute, result
        self.counts.update({"requests": 1, outcome: 1, "compared bytes": result["compared_bytes"]})
        if result["wrong_bytes"]:
            raise WrongBytes(f"{decoder.name} used {result['wrong_bytes']} wrong bytes")
        return outcome

    def _has_engines(self):
        return all(any(seat.up for seat in seats) for seats in (self.prefillers, self.decoders))


class WrongBytes(AssertionError):
    pass


def advance(generator):
    """Runs it to its next wait, and returns whether it has more to do."""
    return next(generator, StopIteration) is not StopIteration


def until(condition, what=None):
    deadline = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what or condition}"
        yield from lasting(0.02)


def lasting(seconds):
    """For how long a fault lasts. Nothing is asserted about what happens within it."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
